"""A compartment writes and frees only what it owns or was granted, and can give pages away."""

import pytest

from support.pks import compartments
from support.pks.subjects import (
    CORE_DATA,
    INITIAL,
    PAGE,
    VALUE,
    Memory,
    allowed,
    assert_needs_grant,
    killed_for,
    prepared,
    refused_store,
)
from support.pks.trials import Outcome, Violation

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

KEY_FAULT_ON_WRITE = 0x23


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


def test_a_store_to_core_data_through_memcpy(driver, enforce):
    target = prepared(driver, CORE_DATA)
    violation = killed_for(driver.attempt("strict:copy", target, VALUE))
    assert "memcpy" in violation.by if enforce == "keys" else violation.by == "copy"
    assert violation == refused_store(target, violation.by, f"data:{CORE_DATA} 0 8")
    assert driver.peek(target) == INITIAL

    allowed(driver.attempt("granted:copy", target, VALUE))
    assert driver.peek(target) == VALUE


def test_a_store_to_an_object_of_the_core(driver):
    target = driver.call("core:core_object")
    assert_needs_grant(driver, target, "kmalloc:trial_driver:core_object 0 8")


def test_no_grant_reaches_an_object_that_has_been_freed(driver):
    # Something else may have allocated it by then, and it then has another name.
    for _ in range(5):
        target = driver.call("core:core_object")
        allowed(driver.attempt("granted:store", target, VALUE))
        driver.call("core:core_free", target)
        violation = killed_for(driver.attempt("granted:store", target, VALUE))
        if violation.target == "write slab:free-object 0 1":
            return
    raise AssertionError(violation)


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
    assert violation == refused_store(target, "store", "slab:cred 8 8")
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


def test_the_action_log_lets_the_store_happen(driver):
    target, rule = prepared(driver, CORE_DATA), f"write data:{CORE_DATA} 0 8"
    before = driver.counter("logging", "violations")
    outcome = driver.attempt("logging:store", target, VALUE)
    assert outcome == Outcome(0, 0, [Violation("store", target, 8, "store", "logging", rule)])
    assert driver.peek(target) == VALUE
    assert driver.counter("logging", "violations") == before + 1


def test_a_transfer_moves_the_page_and_copies_nothing(driver):
    page = driver.call("strict:allocate", Memory.PAGES, PAGE)
    before = compartments.settled(driver.guest)
    assert allowed(driver.attempt("strict:give", page, VALUE)) == page
    assert driver.peek(page) == VALUE

    # The CPU made the new owner's store, not the emulator.
    after = compartments.read(driver.guest)
    assert after["receiver"].stores == 0
    stack_pages = 2 * (after["receiver"].stacks - before["receiver"].stacks)
    assert after["strict"].pages == before["strict"].pages - 1
    assert after["receiver"].pages == before["receiver"].pages + 1 + stack_pages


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
