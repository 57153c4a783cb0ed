"""Trials that end the machine, and so have a guest each."""

import re

import pytest

from bulkhead_verify.errors import LostGuest
from support.kernels import companion
from support.pks import trials
from support.pks.subjects import (
    CORE_DATA,
    CORE_FUNCTION,
    VALUE,
    allowed,
    assert_arguments_cross,
    assert_works,
    prepared,
)
from support.pks.trials import Driver

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

SIGNATURE_MARKER = b"~Module signature appended~\n"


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
    # Stopping the other CPU is no violation of its own.
    assert "bulkhead: violation 1 " in console and "bulkhead: violation 2 " not in console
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
    with trials.boot(built, cpu=companion.CPU_WITHOUT_PKS) as driver:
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
