"""Rights and backtraces are right across interrupts, NMIs, sleep and migration."""

import re
from enum import IntEnum

import pytest

from support.kernels import companion
from support.pks import compartments, trials
from support.pks.subjects import (
    BYSTANDERS,
    INITIAL,
    PAGE,
    VALUE,
    WAITING,
    allowed,
    killed_for,
    prepared,
    refused_store,
    with_keys,
)
from support.pks.trials import Driver, Outcome, request

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

# From disturb.c.
Event = IntEnum("Event", "INTERRUPT NMI SLEEP PREEMPTION MIGRATION", start=0)
NMI_STORM = len(Event)


def disturbed(driver: Driver, module: str, event: Event, target: int) -> Outcome:
    word = prepared(driver, f"{module}:own_word")
    outcome = driver.attempt(
        "core:disturbed", event, word, f"{module}:wait_then_store", target, VALUE
    )
    assert driver.peek(word) == VALUE
    return outcome


@pytest.mark.parametrize("event", Event, ids=lambda event: event.name.lower())
def test_rights_are_the_same_after(driver, enforce, event):
    target, stores = prepared(driver, "victim:own_word"), driver.counter("strict", "stores")
    violation = killed_for(disturbed(driver, "strict", event, target))
    assert violation == refused_store(target, "wait_then_store", "data:victim:own_word 0 8")
    assert driver.peek(target) == INITIAL
    # Only the foreign store trapped, and under checks not even that.
    assert driver.counter("strict", "stores") == stores + (enforce == "keys")
    assert driver.call("core:handler_rights") == driver.call("core:core_rights") != 0

    allowed(disturbed(driver, "granted", event, target))
    assert driver.peek(target) == VALUE


@with_keys
def test_an_nmi_that_the_monitor_defers_arrives_though_the_module_calls_nothing(driver):
    before = int(companion.status(driver.guest)["deferred-nmis"])
    allowed(disturbed(driver, "strict", NMI_STORM, driver.address("strict:own_slots")))
    assert driver.call("core:count_late_nmis") == 0
    assert int(companion.status(driver.guest)["deferred-nmis"]) > before


@with_keys
@pytest.mark.parametrize("module", ["strict", "logging"])
def test_a_sleeper_does_not_wake_with_the_key_that_it_has_lost(driver, module):
    word, choice = (
        prepared(driver, name) for name in (f"{module}:own_word", "trial_driver:trial_private")
    )
    words = request(f"{module}:block_then_store", choice, VALUE)
    driver.check(f"(echo {words} >{trials.DIRECTORY}/run) & echo $! >/tmp/sleeper")
    # The driver has one result, which the sleeper's request would overwrite in the middle of ours.
    companion.wait_until(driver.guest, "grep -q trial_block /proc/$(cat /tmp/sleeper)/wchan")
    assert driver.peek(word) == WAITING
    key = compartments.read(driver.guest)[module].key

    driver.load(*BYSTANDERS)
    keys = {name: each.key for name, each in compartments.read(driver.guest).items()}
    assert keys[module] is None
    (heir,) = (name for name in BYSTANDERS if keys[name] == key)
    target = driver.address(f"{heir}:table") | PAGE - 8  # beyond its variables
    before = driver.peek(target)
    driver.call("core:poke", choice, target)

    driver.check(f"echo core:unblock >{trials.DIRECTORY}/run")
    companion.wait_until(driver.guest, "[ ! -e /proc/$(cat /tmp/sleeper)/cwd ]")
    (violation,) = driver.new_violations()
    assert (violation.kind, violation.address, violation.compartment) == ("store", target, module)
    assert driver.peek(word) == VALUE
    assert driver.peek(target) == (before if module == "strict" else VALUE)
    driver.check(f"rmmod {' '.join(BYSTANDERS)}")


def assert_backtrace_has(driver: Driver, *wanted: str) -> None:
    """In this order, among the frames that the unwinder vouches for."""
    trace = str(driver.guest.log()).partition("Call Trace:")[2]
    found = re.findall(r"^(?: |RIP: 0010:)(\w+)[.\w]*\+0x\S+(?: \[(\w+)\])?$", trace, re.MULTILINE)
    frames = [f"{module}:{name}" if module else name for name, module in found]
    assert [frame for frame in frames if frame in wanted] == list(wanted), trace


def test_a_backtrace_leads_through_compartments(driver):
    allowed(driver.attempt("victim:lend_frame", "strict:trace", 0))
    assert_backtrace_has(
        driver,
        *("dump_stack_lvl", "strict:ask_for_trace", "strict:trace", "trial_driver:trial_lend"),
        *("victim:lend_frame", "trial_driver:run_write", "vfs_write", "do_syscall_64"),
    )


@pytest.mark.parametrize(
    ("event", "handler"),
    [(Event.INTERRUPT, "__hrtimer_run_queues"), (Event.NMI, "exc_nmi")],
)
def test_a_backtrace_leads_from_a_handler_through_the_module(driver, event, handler):
    allowed(disturbed(driver, "strict", event, driver.address("strict:own_slots")))
    assert_backtrace_has(
        driver,
        *("dump_stack_lvl", handler, "strict:wait_for_event", "strict:wait_then_store"),
        *("trial_driver:run_write", "vfs_write", "do_syscall_64"),
    )
