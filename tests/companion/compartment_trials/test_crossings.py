"""Calls, returns, gates and arguments are held to the policy."""

import pytest

from support.pks.subjects import (
    CORE_FUNCTION,
    INITIAL,
    LOST_GATE,
    VALUE,
    allowed,
    assert_arguments_cross,
    killed_for,
    prepared,
    refused_store,
    start_of,
    with_checks,
    with_keys,
)
from support.pks.trials import Violation

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

EPERM = 2**64 - 1


def test_a_call_that_the_policy_lacks(driver):
    target, function = prepared(driver, "trial_driver:trial_private"), driver.address(CORE_FUNCTION)
    violation = killed_for(driver.attempt("strict:call", target, VALUE, function))
    assert violation == Violation("call", function, 0, "call", "strict", f"call {CORE_FUNCTION}")
    assert driver.peek(target) == INITIAL

    allowed(driver.attempt("granted:call", target, VALUE, function))
    assert driver.peek(target) == VALUE


def test_storing_the_address_of_a_function_that_the_policy_lacks(driver):
    target = prepared(driver, "trial_driver:trial_granted", 8)
    function = driver.address(CORE_FUNCTION)
    violation = killed_for(driver.attempt("strict:store", target, function))
    assert violation == Violation("call", function, 0, "store", "strict", f"call {CORE_FUNCTION}")
    assert driver.peek(target) == INITIAL

    allowed(driver.attempt("granted:store", target, function))
    assert driver.peek(target) == function


@with_keys
def test_a_return_at_the_wrong_depth(driver):
    violation = killed_for(driver.attempt("strict:return_deep", VALUE))
    frame = violation.value
    assert violation == Violation(
        "return", frame - 8, frame, "return_deep", "strict", "return_deep"
    )

    outcome = driver.attempt("logging:return_deep", VALUE)
    assert (outcome.result, [each.kind for each in outcome.violations]) == (VALUE, ["return"])


@with_checks
@pytest.mark.parametrize("module", ["strict", "logging"])
@pytest.mark.parametrize("how", ["return_deep", "return_into"])
def test_a_return_to_anywhere_but_its_caller(driver, module, how):
    """The control is `unconfined`, in the next trial."""
    target, function = prepared(driver, "trial_driver:trial_private"), driver.address(CORE_FUNCTION)
    violation = killed_for(driver.attempt(f"{module}:{how}", target, VALUE, 0, function))
    assert (violation.kind, violation.by, violation.compartment) == ("return", how, module)
    assert driver.peek(target) == INITIAL


@with_keys
def test_a_return_into_a_core_function_gains_no_rights(driver):
    """Such a return passes no gate. The function runs, as part of the compartment."""
    target, function = prepared(driver, "trial_driver:trial_private"), driver.address(CORE_FUNCTION)
    violation = killed_for(driver.attempt("strict:return_into", target, VALUE, 0, function))
    assert violation == refused_store(target, CORE_FUNCTION, "data:trial_driver:trial_private 0 8")
    assert driver.peek(target) == INITIAL

    allowed(driver.attempt("unconfined:return_into", target, VALUE, 0, function))
    assert driver.peek(target) == VALUE


def test_a_module_with_a_gate_that_its_policy_lacks_is_refused(driver):
    """With the policy as it was compiled it loads: see test_panics.py."""
    assert driver.guest.run("load halting").status != 0
    # insmod tries two system calls. The stub that the log blames is gone, and so has no name.
    logged = {(v.kind, v.address, v.compartment, v.target) for v in driver.new_violations()}
    assert logged == {("gate", driver.address("vmalloc_noprof"), "halting", "vmalloc_noprof")}
    assert f"halting: refused: its policy does not allow the {LOST_GATE}" in driver.check("dmesg")
    assert "halting" not in driver.check("cat /proc/modules /sys/kernel/bulkhead/compartments")


def test_the_monitor_registers_only_what_the_policy_has(driver, policy):
    def number(module: str) -> int:
        return sum(line.startswith("module ") for line in policy[: start_of(policy, module) + 1])

    # Rules are numbered from 1, across all modules.
    spare_exit = start_of(policy, "victim") - number("victim") + 1
    spare_entry, victim = spare_exit + 1, number("victim")
    function, own = driver.address(CORE_FUNCTION), driver.address("victim:store")

    def assert_refused(compartment: int, gate: int, target: int) -> None:
        outcome = driver.attempt("core:register_gate", compartment, gate, target)
        assert outcome.result == EPERM
        assert outcome.violations == [Violation("gate", target, gate, "register_gate", None, None)]

    assert_refused(victim, spare_exit, driver.address("commit_creds"))
    assert_refused(victim, spare_entry, function)
    assert_refused(victim, spare_entry, driver.address("strict:store"))
    assert_refused(victim, spare_entry, driver.address("victim:own_word"))
    assert_refused(number("strict"), spare_exit, function)
    assert_refused(victim, len(policy), function)
    # A gate is registered once, so these also show that the refusals changed nothing.
    for gate, target in (spare_exit, function), (spare_entry, own):
        assert allowed(driver.attempt("core:register_gate", victim, gate, target)) == 0
        assert_refused(victim, gate, target)


@pytest.mark.parametrize("index", [-1, 4])
@pytest.mark.parametrize("side", ["entry", "exit"])
def test_an_argument_out_of_range(driver, side, index):
    how, gate, by = {
        "entry": ("set_slot", "set_slot", "run_write"),
        "exit": ("set_core_slot", "trial_set_slot", "set_core_slot"),
    }[side]

    def slot(module: str, number: int) -> int:
        slots = f"{module}:own_slots" if side == "entry" else "trial_driver:trial_slots"
        return prepared(driver, slots, 8 * (1 + number))

    limit = min(max(index, 0), 3)
    target = slot("strict", limit)
    allowed(driver.attempt(f"strict:{how}", limit, VALUE))
    assert driver.peek(target) == VALUE

    target = slot("strict", index)
    violation = killed_for(driver.attempt(f"strict:{how}", index % 2**32, VALUE))
    assert violation == Violation("argument", 0, index % 2**32, by, "strict", gate)
    assert driver.peek(target) == INITIAL

    target = slot("granted", index)
    allowed(driver.attempt(f"granted:{how}", index, VALUE))
    assert driver.peek(target) == VALUE


def test_stack_arguments_and_varargs_cross_both_ways(driver):
    entries, exits = (driver.counter("strict", name) for name in ("entries", "exits"))
    assert_arguments_cross(driver, "strict")
    assert driver.counter("strict", "entries") == entries + 2
    assert driver.counter("strict", "exits") == exits + 3
