"""The subjects of the compartment trials, and how their outcomes are judged.

One source, trial_modules/subject.c, is loaded under several names. `strict` lacks the rule that a
trial needs and `granted` has it; `logging` lacks it too, but its action is `log`.
"""

from enum import IntEnum

import pytest

from support.pks import trials
from support.pks.trials import Driver, Outcome, Violation

# From trial.h.
INITIAL, WAITING = 0x1111, 0x7777
Memory = IntEnum("Memory", "KMALLOC KMALLOC_LARGE CACHE PAGES VMALLOC", start=0)

# For the trials of what only one way of enforcing has.
with_keys = pytest.mark.parametrize("enforce", ["keys"], indirect=True)
with_checks = pytest.mark.parametrize("enforce", ["checks"], indirect=True)

VALUE = 0x4242
PAGE = 4096
CORE_FUNCTION = "set_normalized_timespec64"  # it stores its second argument at its first
CORE_DATA = "sysctl_admin_reserve_kbytes"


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
LOST_GATE = "exit vmalloc_noprof"
SPARE_GATES = (f"exit {CORE_FUNCTION}", "entry spare 0")


def start_of(policy: list[str], module: str) -> int:
    return next(n for n, line in enumerate(policy) if line.startswith(f"module {module} "))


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


def assert_arguments_cross(driver: Driver, module: str) -> None:
    assert driver.call(f"{module}:ten_arguments", *range(1, 11)) == 0xA987654321
    assert driver.call(f"{module}:variadic", *range(1, 13)) == 0x123456789ABC
