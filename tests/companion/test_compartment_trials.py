"""What a compartment is stopped from doing, each with a control in which the same act succeeds.

One source, trial_modules/subject.c, is loaded under several names. `strict` lacks the rule that a
trial needs and `granted` has it; `logging` lacks it too, but its action is `log`.
"""

import re
from collections.abc import Iterator
from enum import IntEnum

import pytest

from bulkhead_verify.errors import LostGuest
from support import companion, compartments, trials
from support.trials import Built, Driver, Outcome, Violation, request

pytestmark = pytest.mark.kernel

# From trial.h and disturb.c.
INITIAL, WAITING = 0x1111, 0x7777
Memory = IntEnum("Memory", "KMALLOC KMALLOC_LARGE CACHE PAGES VMALLOC", start=0)
Event = IntEnum("Event", "INTERRUPT NMI SLEEP PREEMPTION MIGRATION", start=0)

VALUE = 0x4242
EPERM = 2**64 - 1
KEY_FAULT_ON_WRITE = 0x23
PAGE = 4096
CORE_FUNCTION = "set_normalized_timespec64"  # it stores its second argument at its first
CORE_DATA = "sysctl_admin_reserve_kbytes"
SIGNATURE_MARKER = b"~Module signature appended~\n"


def rules(*names: str) -> str:
    return "\n".join((trials.SOURCES / f"policies/{name}.rules").read_text() for name in names)


STRICT = rules("subject", "checked", "giving")
POLICIES = {
    "strict": STRICT,
    "granted": rules("subject", "giving", "granted"),
    "logging": f"action log\n{STRICT}",
    "halting": f"action halt\n{STRICT}",
    "sealed": f"sealed yes\n{STRICT}",
    "victim": rules("subject"),
    "receiver": rules("receiver"),
}
SOURCES = dict.fromkeys([*POLICIES, "unconfined"], "subject.c") | {"receiver": "receiver.c"}

# Enough to take every shared key as they start. Each has a variable `table`.
BYSTANDERS = [f"nls_cp{number}" for number in (850, 852, 855, 857, *range(860, 867))]

# The shared guest's policy is edited: `halting` loses a gate, and `victim` gains two spare ones.
LOST_GATE = "exit vmalloc"
SPARE_GATES = (f"exit {CORE_FUNCTION}", "entry spare 0")


@pytest.fixture(scope="module")
def built(tmp_path_factory) -> Built:
    return trials.build(tmp_path_factory.mktemp("trials"), SOURCES, POLICIES)


@pytest.fixture(scope="module")
def policy(built) -> list[str]:
    lines = built.policy.read_text().splitlines()
    del lines[lines.index(LOST_GATE, start_of(lines, "halting"))]
    first = start_of(lines, "victim") + 1
    lines[first:first] = SPARE_GATES
    return lines


def start_of(policy: list[str], module: str) -> int:
    return next(n for n, line in enumerate(policy) if line.startswith(f"module {module} "))


@pytest.fixture(scope="module")
def shared(built, policy) -> Iterator[Driver]:
    text = "\n".join([*policy, ""]).encode()
    with trials.boot(built, "preempt=full", policy=text, modules=BYSTANDERS) as driver:
        driver.load(*(name for name in SOURCES if name != "halting"))
        yield driver
        assert "problems: 0\n" in driver.check("cat /sys/kernel/bulkhead/check")


@pytest.fixture
def driver(shared) -> Iterator[Driver]:
    yield shared
    unexpected, log = shared.new_violations(), shared.check("dmesg -c")
    assert unexpected == []
    assert "WARNING:" not in log, log


def prepared(driver: Driver, symbol: str, offset: int = 0) -> int:
    target = driver.address(symbol) + offset
    driver.call("core:poke", target, INITIAL)
    return target


def killed_for(outcome: Outcome) -> Violation:
    assert outcome.was_killed, outcome
    (violation,) = outcome.violations
    return violation


def allowed(outcome: Outcome) -> int:
    assert (outcome.status, outcome.violations) == (0, []), outcome
    return outcome.result


def refused_store(target: int, by: str, rule: str, size: int = 8) -> Violation:
    return Violation("store", target, size, by, "strict", f"write {rule}")


def assert_needs_grant(driver: Driver, target: int, rule: str, how: str = "store") -> None:
    assert driver.peek(target) == INITIAL
    violation = killed_for(driver.attempt(f"strict:{how}", target, VALUE))
    assert violation == refused_store(target, how, rule)
    assert driver.peek(target) == INITIAL

    allowed(driver.attempt(f"granted:{how}", target, VALUE))
    assert driver.peek(target) == VALUE


def assert_works(driver: Driver, module: str = "strict") -> None:
    """The compartment can still be entered, allocate, call out and free."""
    target = driver.call(f"{module}:allocate", Memory.KMALLOC, 64)
    allowed(driver.attempt(f"{module}:fill", target, VALUE))
    assert driver.peek(target) == VALUE
    allowed(driver.attempt(f"{module}:release", target, Memory.KMALLOC))


@pytest.mark.parametrize("kind", Memory, ids=lambda kind: kind.name.lower())
def test_a_store_to_the_heap_of_another(driver, kind):
    assert_needs_grant(driver, driver.call("victim:allocate", kind, 64), "heap:victim 0 1")


def test_a_store_to_the_data_of_another(driver):
    assert_needs_grant(driver, prepared(driver, "victim:own_word"), "data:victim:own_word 0 8")


def test_no_grant_reaches_the_other_mapping_of_a_page(driver):
    target = prepared(driver, "victim:own_word")
    alias = driver.call("core:alias", target)
    violation = killed_for(driver.attempt("granted:store", alias, VALUE))
    assert violation == Violation("store", alias, 8, "store", "granted", "write alias 0 1")
    assert driver.peek(target) == INITIAL

    allowed(driver.attempt("unconfined:store", alias, VALUE))
    assert driver.peek(target) == VALUE


@pytest.mark.parametrize(("lender", "module"), [("victim", "victim"), ("core", "trial_driver")])
def test_a_store_to_the_frame_of_a_caller(driver, lender, module):
    violation = killed_for(driver.attempt(f"{lender}:lend_frame", "strict:store", VALUE))
    target = driver.call("core:lent")
    offset = violation.target.split()[2]
    assert violation == refused_store(target, "store", f"stack:{module}:lend_frame {offset} 8")
    assert driver.peek(target) == INITIAL

    assert allowed(driver.attempt(f"{lender}:lend_frame", "granted:store", VALUE)) == VALUE


@pytest.mark.parametrize("how", ["store", "fill", "print"])
def test_a_store_to_core_data_by_itself_or_by_a_deputy(driver, how):
    assert_needs_grant(driver, prepared(driver, CORE_DATA), f"data:{CORE_DATA} 0 8", how)


def test_a_store_to_core_data_through_memcpy(driver):
    target = prepared(driver, CORE_DATA)
    violation = killed_for(driver.attempt("strict:copy", target, VALUE))
    assert "memcpy" in violation.by
    assert violation == refused_store(target, violation.by, f"data:{CORE_DATA} 0 8")
    assert driver.peek(target) == INITIAL

    allowed(driver.attempt("granted:copy", target, VALUE))
    assert driver.peek(target) == VALUE


def test_a_store_to_an_object_of_the_core(driver):
    target = driver.call("core:core_object")
    assert_needs_grant(driver, target, "kmalloc:trial_driver:core_object 0 8")


@pytest.mark.parametrize(
    ("how", "offset", "size"),
    [("store_byte", 7, 1), ("store_byte", 16, 1), ("store", 7, 8), ("store", 9, 8)],
)
def test_a_store_beside_a_grant(driver, how, offset, size):
    inside = prepared(driver, "trial_driver:trial_granted", 8)
    allowed(driver.attempt("strict:store", inside, VALUE))
    assert driver.peek(inside) == VALUE

    target, ones = prepared(driver, "trial_driver:trial_granted", offset), 256**size - 1
    violation = killed_for(driver.attempt(f"strict:{how}", target, ones))
    rule = f"data:trial_driver:trial_granted {offset} {size}"
    assert violation == refused_store(target, how, rule, size)
    assert driver.peek(target) == INITIAL

    allowed(driver.attempt(f"granted:{how}", target, ones))
    assert driver.peek(target) == INITIAL | ones


def test_a_store_to_credentials_that_are_being_prepared(driver):
    violation = killed_for(driver.attempt("core:lend_credential", "strict:store", VALUE))
    target = driver.call("core:lent")
    assert violation == refused_store(target, "store", "slab:cred_jar 8 8")
    assert driver.peek(target) == 0  # root's uid and gid

    # No policy can grant this.
    assert allowed(driver.attempt("core:lend_credential", "unconfined:store", VALUE)) == VALUE


def test_freeing_the_object_of_another(driver):
    target = driver.call("victim:allocate", Memory.KMALLOC, 192)
    violation = killed_for(driver.attempt("strict:release", target, Memory.KMALLOC))
    assert violation == Violation("free", target, 0, "release", "strict", "free heap:victim")
    # The heap hands out the lowest free object of a page.
    assert driver.call("victim:allocate", Memory.KMALLOC, 192) != target

    allowed(driver.attempt("granted:release", target, Memory.KMALLOC))
    assert driver.call("victim:allocate", Memory.KMALLOC, 192) == target


def test_freeing_an_object_of_the_core(driver):
    target, rule = driver.call("core:core_object"), "free kmalloc:trial_driver:core_object"
    link = target + 32  # where SLUB chains a free object of this size
    driver.call("core:poke", link, INITIAL)
    violation = killed_for(driver.attempt("strict:release", target, Memory.KMALLOC))
    assert violation == Violation("free", target, 0, "release", "strict", rule)
    assert driver.peek(link) == INITIAL

    allowed(driver.attempt("granted:release", target, Memory.KMALLOC))
    assert driver.peek(link) != INITIAL


@pytest.mark.parametrize("place", ["data", "alias", "heap", "vmalloc"])
def test_the_core_writing_sealed_memory(driver, place):
    def target_in(module: str) -> int:
        if place in ("heap", "vmalloc"):
            kind = Memory.KMALLOC if place == "heap" else Memory.VMALLOC
            return driver.call(f"{module}:allocate", kind, 64)
        word = driver.address(f"{module}:own_word")
        allowed(driver.attempt(f"{module}:store", word, INITIAL))
        return driver.call("core:alias", word) if place == "alias" else word

    target, what = target_in("sealed"), "its sealed data, written by the core"
    violation = killed_for(driver.attempt("core:poke", target, VALUE))
    assert violation == Violation("store", target, KEY_FAULT_ON_WRITE, "poke", "sealed", what)
    assert driver.peek(target) == INITIAL

    target = target_in("strict")
    allowed(driver.attempt("core:poke", target, VALUE))
    assert driver.peek(target) == VALUE


def test_even_a_compartment_that_only_logs_cannot_write_sealed_memory(driver):
    target = driver.call("sealed:allocate", Memory.KMALLOC, 64)
    violation = killed_for(driver.attempt("logging:store", target, VALUE))
    assert violation == Violation("store", target, 8, "store", "logging", "write sealed 0 1")
    assert driver.peek(target) == INITIAL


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


def test_a_return_at_the_wrong_depth(driver):
    violation = killed_for(driver.attempt("strict:return_deep", VALUE))
    frame = violation.value
    assert violation == Violation(
        "return", frame - 8, frame, "return_deep", "strict", "return_deep"
    )

    outcome = driver.attempt("logging:return_deep", VALUE)
    assert (outcome.result, [each.kind for each in outcome.violations]) == (VALUE, ["return"])


def test_a_return_into_a_core_function_gains_no_rights(driver):
    """Such a return passes no gate. The function runs, as part of the compartment."""
    target, function = prepared(driver, "trial_driver:trial_private"), driver.address(CORE_FUNCTION)
    violation = killed_for(driver.attempt("strict:return_into", target, VALUE, 0, function))
    assert violation == refused_store(target, CORE_FUNCTION, "data:trial_driver:trial_private 0 8")
    assert driver.peek(target) == INITIAL

    allowed(driver.attempt("unconfined:return_into", target, VALUE, 0, function))
    assert driver.peek(target) == VALUE


def test_a_module_with_a_gate_that_its_policy_lacks_is_refused(driver):
    """With the policy as it was compiled it loads: see the test of the action `halt`."""
    assert driver.guest.run("load halting").status != 0
    # insmod tries two system calls. The stub that the log blames is gone, and so has no name.
    logged = {(v.kind, v.address, v.compartment, v.target) for v in driver.new_violations()}
    assert logged == {("gate", driver.address("vmalloc"), "halting", "vmalloc")}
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


def test_a_transfer_moves_the_page_and_copies_nothing(driver):
    page = driver.call("strict:allocate", Memory.PAGES, PAGE)
    before = [driver.counter(name, "pages") for name in ("strict", "receiver")]
    stacks = driver.counter("receiver", "stacks")
    assert allowed(driver.attempt("strict:give", page, VALUE)) == page
    assert driver.peek(page) == VALUE

    # The CPU made the new owner's store, not the emulator.
    assert driver.counter("receiver", "stores") == 0
    stack_pages = 2 * (driver.counter("receiver", "stacks") - stacks)
    after = [driver.counter(name, "pages") for name in ("strict", "receiver")]
    assert after == [before[0] - 1, before[1] + 1 + stack_pages]


def test_the_old_owner_writing_after_a_transfer(driver):
    page, given = driver.call("strict:allocate", Memory.PAGES, PAGE), 0x2222
    violation = killed_for(driver.attempt("strict:give_then_store", page, given, VALUE))
    assert violation == refused_store(page, "give_then_store", "heap:receiver 0 1")
    assert driver.peek(page) == given

    page = driver.call("granted:allocate", Memory.PAGES, PAGE)
    allowed(driver.attempt("granted:give_then_store", page, given, VALUE))
    assert driver.peek(page) == VALUE


def test_only_the_owner_of_a_page_can_give_it(driver):
    page = driver.call("victim:allocate", Memory.PAGES, PAGE)
    violation = killed_for(driver.attempt("strict:give", page, VALUE))
    assert violation == Violation("transfer", page, 0, "give", "strict", "receiver_take")
    # Nor can it be taken from an owner whose policy does not give it.
    violation = killed_for(driver.attempt("victim:give", page, VALUE))
    assert (violation.kind, violation.address, violation.compartment) == (
        "transfer",
        page,
        "receiver",
    )
    assert driver.peek(page) == INITIAL


def test_a_heap_overflow_ends_with_the_compartment(driver):
    size = PAGE // 2

    def object_below_victim(module: str) -> int:
        found = driver.call("core:neighbours", f"{module}:allocate", "victim:allocate", size)
        assert found
        return found

    start = object_below_victim("strict")
    violation = killed_for(driver.attempt("strict:overflow", start, size, VALUE))
    assert violation == refused_store(start + size, "overflow", "heap:victim 0 1")
    assert (driver.peek(start + size - 8), driver.peek(start + size)) == (VALUE, INITIAL)
    assert_works(driver)

    start = object_below_victim("granted")
    allowed(driver.attempt("granted:overflow", start, size, VALUE))
    assert driver.peek(start + size) == VALUE


def test_a_use_after_free_cannot_steer_the_allocator(driver):
    target = prepared(driver, "trial_driver:trial_memory")
    handed_out = allowed(driver.attempt("strict:use_after_free", target, VALUE))
    assert (driver.peek(target), driver.peek(handed_out)) == (INITIAL, VALUE)
    assert_works(driver)

    assert allowed(driver.attempt("unconfined:use_after_free", target, VALUE)) == target
    assert driver.peek(target) == VALUE


def test_a_use_after_free_cannot_reach_the_next_owner(driver):
    page = driver.call("core:recycled", "strict:allocate", "strict:release", "victim:allocate")
    assert page
    assert_needs_grant(driver, page, "heap:victim 0 1")


def test_a_double_free_does_not_hand_an_object_out_twice(driver):
    outcome = driver.attempt("strict:free_twice")
    (violation,) = outcome.violations
    assert (violation.kind, violation.compartment) == ("free", "strict")
    assert violation.target == "an object that is not allocated"
    assert outcome.status == 0 != outcome.result
    assert_works(driver)

    assert allowed(driver.attempt("unconfined:free_twice")) == 0


@pytest.mark.parametrize(
    ("how", "harmless", "harmful", "what"),
    [
        ("overrun", 16, 64, "a buffer on its stack"),
        ("overrun", 16, 1 << 20, "its stack"),
        ("recurse", 100, 1 << 20, "its stack"),
    ],
)
def test_a_stack_overflow_takes_only_its_task(driver, how, harmless, harmful, what):
    """Unconfined, these end in a panic: see the last tests."""
    violation = killed_for(driver.attempt(f"strict:{how}", harmful))
    assert (violation.kind, violation.compartment, violation.target) == ("overflow", "strict", what)
    assert violation.by == how or "memset" in violation.by
    allowed(driver.attempt(f"strict:{how}", harmless))
    assert_works(driver)


def test_the_action_log_lets_the_store_happen(driver):
    target, rule = prepared(driver, CORE_DATA), f"write data:{CORE_DATA} 0 8"
    before = driver.counter("logging", "violations")
    outcome = driver.attempt("logging:store", target, VALUE)
    assert outcome == Outcome(0, 0, [Violation("store", target, 8, "store", "logging", rule)])
    assert driver.peek(target) == VALUE
    assert driver.counter("logging", "violations") == before + 1


def disturbed(driver: Driver, module: str, event: Event, target: int) -> Outcome:
    word = prepared(driver, f"{module}:own_word")
    outcome = driver.attempt(
        "core:disturbed", event, word, f"{module}:wait_then_store", target, VALUE
    )
    assert driver.peek(word) == VALUE
    return outcome


@pytest.mark.parametrize("event", Event, ids=lambda event: event.name.lower())
def test_rights_are_the_same_after(driver, event):
    target, stores = prepared(driver, "victim:own_word"), driver.counter("strict", "stores")
    violation = killed_for(disturbed(driver, "strict", event, target))
    assert violation == refused_store(target, "wait_then_store", "data:victim:own_word 0 8")
    assert driver.peek(target) == INITIAL
    # Only the foreign store trapped.
    assert driver.counter("strict", "stores") == stores + 1
    assert driver.call("core:handler_rights") == driver.call("core:core_rights") != 0

    allowed(disturbed(driver, "granted", event, target))
    assert driver.peek(target) == VALUE


@pytest.mark.parametrize("module", ["strict", "logging"])
def test_a_sleeper_does_not_wake_with_the_key_that_it_has_lost(driver, module):
    word, choice = (
        prepared(driver, name) for name in (f"{module}:own_word", "trial_driver:trial_private")
    )
    words = request(f"{module}:block_then_store", choice, VALUE)
    driver.check(f"(echo {words} >{trials.DIRECTORY}/run) & echo $! >/tmp/sleeper")
    while driver.peek(word) != WAITING:
        pass
    key = compartments.read(driver.guest)[module].key

    driver.load(*BYSTANDERS)
    keys = {name: each.key for name, each in compartments.read(driver.guest).items()}
    assert keys[module] is None
    (heir,) = (name for name in BYSTANDERS if keys[name] == key)
    target = driver.address(f"{heir}:table") | PAGE - 8  # beyond its variables
    before = driver.peek(target)
    driver.call("core:poke", choice, target)

    driver.check(
        f"echo core:unblock >{trials.DIRECTORY}/run\n"
        "while [ -e /proc/$(cat /tmp/sleeper)/cwd ]; do usleep 10000; done"
    )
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


def assert_arguments_cross(driver: Driver, module: str) -> None:
    assert driver.call(f"{module}:ten_arguments", *range(1, 11)) == 0xA987654321
    assert driver.call(f"{module}:variadic", *range(1, 13)) == 0x123456789ABC


def test_stack_arguments_and_varargs_cross_both_ways(driver):
    entries, exits = (driver.counter("strict", name) for name in ("entries", "exits"))
    assert_arguments_cross(driver, "strict")
    assert driver.counter("strict", "entries") == entries + 2
    assert driver.counter("strict", "exits") == exits + 3


def panics(driver: Driver, *words: str | int) -> str:
    with pytest.raises(LostGuest, match="stopped"):
        driver.attempt(*words)
    return driver.guest.console()


def test_the_action_halt_stops_the_machine(built):
    with trials.boot(built) as driver:
        driver.load("halting")
        assert_works(driver, "halting")
        target = prepared(driver, CORE_DATA)
        console = panics(driver, "halting:store", target, VALUE)
    assert "Kernel panic - not syncing: bulkhead: violation in halting" in console
    assert re.search(
        rf"store cpu=\d address={target:#x} value=0x8 by=store\+\S+ \[halting\] "
        rf"compartment=halting target=write data:{CORE_DATA} 0 8",
        console,
    )


def test_a_module_whose_hash_differs_is_refused_and_an_unconfined_overrun_panics(built, tmp_path):
    """Two things share a boot, which the second ends."""
    signed, altered = built.modules["strict"].read_bytes(), tmp_path / "altered.ko"
    trailer = len(SIGNATURE_MARKER) + 12
    size = len(signed) - trailer - int.from_bytes(signed[-trailer + 8 : -trailer + 12], "big")
    altered.write_bytes(signed[:size].replace(b"%llx%llx\0", b"%llx%llu\0"))
    assert altered.read_bytes() != signed[:size]
    companion.sign(altered)

    with trials.boot(built, files={"/altered.ko": altered}) as driver:
        driver.load("receiver", "unconfined")
        assert driver.guest.run("insmod /altered.ko").status != 0
        refusal = "strict: refused: it is not the module that its policy was made for"
        assert refusal in driver.check("dmesg")
        driver.load("strict")
        assert_works(driver)

        assert "Kernel stack is corrupted in: overrun" in panics(driver, "unconfined:overrun", 64)


def test_without_pks_a_confined_module_works_and_nothing_is_stopped(built):
    with trials.boot(built, cpu="max,-pks") as driver:
        driver.load("strict", "sealed", "victim")
        assert companion.status(driver.guest)["state"].startswith("unprotected")
        for module in "strict", "sealed":
            assert_works(driver, module)
            assert_arguments_cross(driver, module)
        assert allowed(driver.attempt("victim:lend_frame", "strict:store", VALUE)) == VALUE
        target = prepared(driver, "trial_driver:trial_private")
        allowed(driver.attempt("strict:call", target, VALUE, driver.address(CORE_FUNCTION)))
        assert driver.peek(target) == VALUE

        # With no private stack, runaway recursion is the machine's end.
        console = panics(driver, "strict:recurse", 1 << 20)
    assert "stack guard page was hit" in console
    assert "Kernel panic" in console
