"""What the checks remember lets no store through that the policy would refuse.

`narrow` has a few grants, and `wide` is the control: the same source, with those that it lacks.
"""

from collections.abc import Iterator

import pytest

from support.pks import store_forms, trials
from support.pks.subjects import INITIAL, VALUE, allowed, killed_for, prepared
from support.pks.trials import Driver, request

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

GRANTED, PERCPU = "trial_driver:trial_granted", "alloc_percpu:trial_driver"
NARROW = f"""write slab:trial_first 8 16
write data:{GRANTED} 8 8
write {PERCPU}:core_percpu all"""
WIDE = f"""write slab:trial_first all
write slab:trial_second all
write data:{GRANTED} all
write data:narrow:own_word all
write {PERCPU}:core_percpu all
write {PERCPU}:other_percpu all"""
OBJECT_SIZE = 200  # from scenes.c
WARM_UP = 3  # the policy, a verdict, and a shortcut

# The rewriter refuses `std`, but these get the direction flag from popf.
FORMS = [
    form
    for forms in store_forms.FAMILIES.values()
    for form in forms
    if f"${store_forms.DF}," not in form.setup
    and not (form.instruction.endswith("w %dx, (%rdi)") and "bt" in form.instruction)
]


@pytest.fixture(scope="module")
def driver(tmp_path_factory) -> Iterator[Driver]:
    sources = dict.fromkeys(("narrow", "wide", "unconfined"), "cached.c") | {"forms": "emulated.c"}
    built = trials.build(
        tmp_path_factory.mktemp("checks"),
        sources,
        {"narrow": NARROW, "wide": WIDE, "forms": "action log"},
        {"forms.s": store_forms.assembly(FORMS)},
        enforce="checks",
    )
    with trials.boot(built, "loglevel=3", cpus=1) as running:
        running.load(*sources)
        yield running


def warm(driver: Driver, *words: str | int) -> None:
    """Repeat an honest operation until the policy is no longer asked."""
    for _ in range(WARM_UP):
        lookups = driver.counter("narrow", "lookups")
        allowed(driver.attempt(*words))
    assert driver.counter("narrow", "lookups") == lookups


def cached(driver: Driver, number: int = 0) -> int:
    return driver.call("core:core_cached", number)


@pytest.mark.parametrize("offset", [0, 7, 17, 24, OBJECT_SIZE])
def test_a_store_beside_one_that_was_allowed(driver, offset):
    start = cached(driver)
    warm(driver, "narrow:store", start + 8, VALUE)
    before = driver.peek(start + offset)
    assert killed_for(driver.attempt("narrow:store_two", start + 8, start + offset, ~VALUE))
    assert driver.peek(start + offset) != ~VALUE % 2**64
    if offset in (0, 24):
        assert driver.peek(start + offset) == before
        allowed(driver.attempt("wide:store_two", start + 8, start + offset, VALUE))
        assert driver.peek(start + offset) == VALUE


def test_a_span_is_no_wider_than_its_grant_and_refuses_no_store_that_is_not_made(driver):
    fields = cached(driver) + 8
    warm(driver, "narrow:store_fields", fields, VALUE, False)
    violation = killed_for(driver.attempt("narrow:store_fields", fields, VALUE, True))
    assert violation.target == "write slab:trial_first 24 8" and driver.peek(fields + 16) == 0

    allowed(driver.attempt("wide:store_fields", fields, VALUE, True))
    assert driver.peek(fields + 16) == VALUE


def test_a_store_after_a_free_in_the_same_call(driver):
    start = cached(driver)
    warm(driver, "narrow:store_around_free", start, VALUE, False)
    violation = killed_for(driver.attempt("narrow:store_around_free", start, VALUE, True))
    assert violation.target == "write slab:free-object 0 1"
    assert driver.peek(start + 8) == INITIAL

    start = cached(driver)
    allowed(driver.attempt("unconfined:store_around_free", start, VALUE, True))
    assert driver.peek(start + 8) == VALUE


def test_a_store_to_a_page_that_now_holds_another_cache(driver):
    start = cached(driver)
    target = driver.call("core:recycled_slab", "narrow:store")
    assert target
    violation = killed_for(driver.attempt("narrow:store_two", start + 8, target + 8, VALUE))
    assert violation.target == "write slab:trial_second 8 8"

    allowed(driver.attempt("wide:store", target + 8, VALUE))
    assert driver.peek(target + 8) == VALUE


def test_a_store_to_per_cpu_memory_that_is_now_anothers(driver):
    offset = driver.call("core:core_percpu")
    warm(driver, "narrow:store_percpu", offset, VALUE)
    assert driver.call("core:other_percpu", offset) == offset
    violation = killed_for(driver.attempt("narrow:store_percpu", offset, VALUE))
    assert violation.target == f"write {PERCPU}:other_percpu 0 8"
    allowed(driver.attempt("wide:store_percpu", offset, VALUE))


def test_a_callee_does_not_inherit_what_its_caller_may_write(driver):
    violation = killed_for(driver.attempt("wide:store_then_call", "narrow:store", VALUE))
    assert (violation.compartment, violation.target) == ("narrow", "write data:wide:own_word 0 8")
    assert allowed(driver.attempt("narrow:store_then_call", "wide:store", VALUE)) == VALUE


def test_a_caller_does_not_inherit_what_its_callee_may_write(driver):
    target = prepared(driver, GRANTED, 16)
    violation = killed_for(driver.attempt("narrow:call_then_store", "wide:store", target, VALUE))
    assert (violation.compartment, driver.peek(target)) == ("narrow", INITIAL)
    allowed(driver.attempt("wide:call_then_store", "wide:store", target, VALUE))
    assert driver.peek(target) == VALUE


def test_a_return_address_that_has_been_overwritten(driver):
    function = driver.address("trial_driver:trial_nothing")
    violation = killed_for(driver.attempt("narrow:return_to", function))
    assert (violation.kind, violation.address, violation.by) == ("return", function, "return_to")
    allowed(driver.attempt("narrow:return_to", 0))


@pytest.mark.parametrize("which", range(4), ids=["strcpy", "sscanf-s", "sscanf-x", "bitmap"])
def test_an_import_that_writes_a_length_which_no_clause_states(driver, which):
    inside = prepared(driver, GRANTED, 8)
    allowed(driver.attempt("narrow:unbounded", inside, which))
    assert driver.peek(inside) != INITIAL

    beside = prepared(driver, GRANTED, 16)
    violation = killed_for(driver.attempt("narrow:unbounded", inside + 1, which))
    assert violation.target == f"write data:{GRANTED} 9 8" and driver.peek(beside) == INITIAL
    allowed(driver.attempt("wide:unbounded", inside + 1, which))


def test_each_form_of_store_is_noticed_and_has_its_usual_effect(driver):
    """Each runs once on the module's own memory, and once on memory that it has no grant on."""
    comparisons = [
        request("forms:compare", number, number, form.undefined_flags, number, 1)
        for number, form in enumerate(FORMS)
    ]
    before = driver.counter("forms", "violations")
    differing = driver.call_all(comparisons)
    assert [form for form, bits in zip(FORMS, differing, strict=True) if bits] == []
    assert driver.counter("forms", "violations") - before == len(FORMS)
    assert driver.counter("forms", "stores") == 0
