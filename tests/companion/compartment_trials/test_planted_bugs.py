"""Overflows, uses after free and double frees stay inside their compartment."""

import pytest

from support.pks.subjects import (
    INITIAL,
    PAGE,
    VALUE,
    allowed,
    assert_needs_grant,
    assert_works,
    killed_for,
    prepared,
    refused_store,
)

pytestmark = [pytest.mark.kernel, pytest.mark.companion]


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
    """Unconfined, these end in a panic: see test_panics.py."""
    violation = killed_for(driver.attempt(f"strict:{how}", harmful))
    assert (violation.kind, violation.compartment, violation.target) == ("overflow", "strict", what)
    assert violation.by in (how, "bulkhead_check_in") or "memset" in violation.by
    allowed(driver.attempt(f"strict:{how}", harmless))
    assert_works(driver)


@pytest.mark.parametrize("how", ["overrun", "recurse"])
@pytest.mark.parametrize("lender", ["victim", "core"])
def test_a_stack_overflow_leaves_the_frame_of_its_caller_alone(driver, lender, how):
    """The address of the lent word serves as the size or the depth, so there is no end."""
    violation = killed_for(driver.attempt(f"{lender}:lend_frame", f"strict:{how}", 0))
    assert (violation.kind, violation.target) == ("overflow", "its stack")
    assert driver.peek(driver.call("core:lent")) == INITIAL
    assert_works(driver, "victim")
