"""No allocation of the monitor's or of a compartment's takes the machine down when it fails."""

import re
from pathlib import Path

import pytest

from support.kernels import companion
from support.pks import health

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

PREPARE = """mount -t debugfs debugfs /sys/kernel/debug; cd /sys/kernel/debug
echo 0 >failslab/verbose; echo 0 >fail_page_alloc/verbose; echo 0 >fail_page_alloc/min-order
"""
FAILURES = "/sys/kernel/debug/fail_page_alloc"
WORK = "load cpuid; for i in 1 2 3; do head -c 16 /dev/cpu/0/cpuid | tail -c 12; done\n"


def test_each_allocation_on_the_way_to_new_credentials_may_fail(tmp_path):
    program = health.compiled(Path(__file__).with_name("failing.c"), tmp_path)
    with companion.boot(files={"/bin/failing": program}, memory_mib=256) as guest:
        guest.check(f"{PREPARE}echo N | tee fail*/ignore-gfp-wait")
        failed = dict(map(str.split, guest.check("failing").splitlines()))
        assert failed.keys() == {"access", "setresgid", "fork", "thread"}
        assert min(map(int, failed.values())) >= 1
        health.assert_sound(guest)


@pytest.mark.parametrize("percent", [100, 0])
def test_a_compartment_borrows_a_stack_if_there_is_no_page_for_one(percent):
    with companion.boot(modules=["cpuid"], memory_mib=256, **companion.keyed()) as guest:
        # By default this fails the allocations that cannot wait.
        guest.check(f"{PREPARE}cd fail_page_alloc; echo -1 >times; echo {percent} >probability")
        said = guest.check(f"{WORK}echo 0 >{FAILURES}/probability")
        line = guest.check("grep '^cpuid ' /sys/kernel/bulkhead/compartments")
        counts = {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", line)}
        assert said == "GenuntelineI" * 3  # as the registers hold it
        assert (counts["stacks"] == 0) == (percent == 100) and counts["entries"] > 3
        guest.check("rmmod cpuid")
        health.assert_sound(guest)


def test_calls_under_checks_draw_on_a_reserve_if_there_is_no_page_for_a_stack():
    """Each reader of an idle input device sleeps inside the module, on a stack of its own."""
    with companion.boot(modules=["evdev", "button"], memory_mib=256) as guest:
        guest.check("load evdev button")

        def stacks_added(sleepers: int, percent: int) -> int:
            guest.check(f"cd {FAILURES}; echo -1 >times; echo {percent} >probability")
            before = int(companion.status(guest)["pooled-stacks"])
            guest.check(f"for i in $(seq {sleepers}); do cat /dev/input/event0 >/dev/null & done")
            asleep = "$(cat /proc/[0-9]*/wchan | grep -o evdev_read | wc -l)"
            companion.wait_until(guest, f"[ {asleep} = {sleepers} ]")
            # Once there are pages again, any call may refill the reserve.
            added = int(companion.status(guest)["pooled-stacks"]) - before
            guest.check(f"echo 0 >{FAILURES}/probability; killall cat")
            companion.wait_until(guest, f"[ {asleep} = 0 ]")
            return added

        guest.check(PREPARE)
        assert stacks_added(10, percent=100) == 0
        assert stacks_added(60, percent=0) > 0
        health.assert_sound(guest)
