"""Each kind of derived rule lets the honest deed through, and stops the stray one beside it.

`derived` has those rules. The same source is also loaded as `bare`, which has none, and unconfined.
"""

from collections.abc import Iterator

import pytest

from support.pks import trials
from support.pks.subjects import CORE_FUNCTION, INITIAL, VALUE, allowed, killed_for, prepared
from support.pks.trials import Driver

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

NAMES = ("derived", "bare", "unconfined")
MEMORY = "trial_driver:trial_memory"
HPET, LAST_COMPARATOR = 0xFED00000, 0x148


@pytest.fixture(scope="module", params=trials.ENFORCEMENTS)
def driver(tmp_path_factory, request) -> Iterator[Driver]:
    sources = dict.fromkeys(NAMES, "borrower.c")
    rules = {"derived": "write inode:any inode.i_generation", "bare": ""}
    directory = tmp_path_factory.mktemp("derived")
    built = trials.build(directory, sources, rules, derived=["derived"], enforce=request.param)
    with trials.boot(built) as booted:
        booted.load(*NAMES)
        yield booted


def lacks(outcome) -> str:
    return killed_for(outcome).target


def test_an_argument_is_lent_for_its_size_and_for_the_call(driver):
    result = prepared(driver, MEMORY)
    assert lacks(driver.attempt("bare:answer", result, 0, VALUE)) == f"write data:{MEMORY} 0 4"
    assert lacks(driver.attempt("derived:answer", result, 1, VALUE)) == f"write data:{MEMORY} 4 4"
    assert driver.peek(result) == INITIAL

    allowed(driver.attempt("derived:answer", result, 0, VALUE))
    assert lacks(driver.attempt("derived:answer_late", INITIAL)) == f"write data:{MEMORY} 0 4"
    assert driver.peek(result) == VALUE


def test_an_argument_on_the_stack_is_lent_too(driver):
    result = prepared(driver, MEMORY)
    stray = driver.attempt("derived:seventh", 1, VALUE, 0, 0, 0, 0, result)
    assert lacks(stray) == f"write data:{MEMORY} 4 4"
    allowed(driver.attempt("derived:seventh", 0, VALUE, 0, 0, 0, 0, result))
    assert driver.peek(result) == VALUE


def test_no_loan_reaches_credentials(driver):
    violation = killed_for(driver.attempt("core:lend_credential", "derived:answer", 0))
    assert violation.target.startswith("write slab:cred ")
    assert driver.peek(driver.call("core:lent")) == 0


def test_a_module_links_its_own_node_into_any_list_and_nothing_else(driver):
    head = driver.address(MEMORY) + 64
    for link in (head, head + 8):
        driver.call("core:poke", link, head)
    assert lacks(driver.attempt("bare:join", head)).startswith(f"write data:{MEMORY} ")

    node = allowed(driver.attempt("derived:join", head))
    assert (driver.peek(head), driver.peek(head + 8)) == (node, node)
    word = prepared(driver, MEMORY, 128)
    assert lacks(driver.attempt("derived:stray", word, node)) == f"write data:{MEMORY} 128 8"
    allowed(driver.attempt("derived:leave"))
    assert (driver.peek(head), driver.peek(head + 8)) == (head, head)
    assert lacks(driver.attempt("derived:stray", head, word)) == f"write data:{MEMORY} 64 8"


def test_a_grant_by_type_is_for_the_field_that_the_code_writes(driver):
    file, table = driver.call("core:core_file"), driver.address("def_blk_fops")
    assert lacks(driver.attempt("bare:set_operations", file, table)).startswith("write slab:filp ")
    assert allowed(driver.attempt("derived:set_operations", file, table)) == driver.address(
        "null_fops"
    )
    assert lacks(driver.attempt("derived:stray", file, VALUE)) == "write slab:filp 0 8"


@pytest.mark.parametrize(
    ("function", "refusal"),
    [
        ("noop_llseek", None),
        (CORE_FUNCTION, f"call {CORE_FUNCTION}"),
        ("jiffies", "no table of operations"),
    ],
)
def test_a_table_of_operations_holds_only_what_the_module_may_call(driver, function, refusal):
    file, null = driver.call("core:core_file"), driver.address("null_fops")
    table = driver.call("derived:forge", driver.address(function))
    outcome = driver.attempt("derived:set_operations", file, table)
    if refusal:
        assert lacks(outcome) == refusal
    assert driver.call("unconfined:set_operations", file, null) == (null if refusal else table)


def test_a_call_by_member_reaches_only_functions_of_its_prototype(driver):
    file = driver.call("core:core_file")
    assert lacks(driver.attempt("bare:seek", file)) == "call null_lseek"
    assert allowed(driver.attempt("derived:seek", file)) == 0

    for function in ("jiffies_to_msecs", "commit_creds"):
        table = driver.call("unconfined:forge", driver.address(function))
        driver.call("unconfined:set_operations", file, table)
        assert lacks(driver.attempt("derived:seek", file)) == f"call {function}"


def test_a_grant_on_any_inode_reaches_nothing_else(driver):
    inode = driver.call("unconfined:inode_of", driver.call("core:core_file"))
    assert lacks(driver.attempt("bare:set_generation", inode, VALUE)).startswith("write slab:")
    allowed(driver.attempt("derived:set_generation", inode, VALUE))
    for other in (inode + 8, driver.address(MEMORY)):
        assert lacks(driver.attempt("derived:set_generation", other, VALUE)).startswith("write ")


def test_the_registers_that_a_module_maps_are_its_own(driver):
    register = driver.call("bare:map", HPET) + LAST_COMPARATOR
    allowed(driver.attempt("bare:stray", register, VALUE))
    assert lacks(driver.attempt("derived:stray", register, INITIAL)) == "write heap:bare 0 1"
    assert driver.peek(register) == VALUE

    unowned = driver.call("unconfined:map", HPET) + LAST_COMPARATOR
    assert lacks(driver.attempt("bare:stray", unowned, INITIAL)) == "write device 0 1"


def test_what_an_import_allocates_for_a_module_is_its_own(driver):
    text = driver.call("bare:format")
    allowed(driver.attempt("bare:stray", text, VALUE))
    assert lacks(driver.attempt("derived:stray", text, INITIAL)) == "write kmalloc:kasprintf 0 8"
    assert driver.peek(text) == VALUE
