"""A jump to one of the monitor's writes stops every CPU before its caller runs again.

The same holds for the other ways in which a CPU could come to run with its keys open.
A stopped machine answers nothing, so QEMU is asked where its CPUs are, and what memory holds.
"""

import re
import struct
import time
from contextlib import suppress
from dataclasses import dataclass

import pytest

from bulkhead_verify.errors import LostGuest
from support.pks import selftest
from support.pks.selftest import SelfTest

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

# Each trial, and what the monitor says of it.
RECHECKS = {
    "jump-enter": "a wrong write of {wanted:#x} on entering the monitor",
    "jump-leave": "a wrong write of {wanted:#x} on leaving the monitor",
    "jump-msr-pkrs": "a write of {wanted:#x} to PKRS",
    "jump-msr-lstar": "a write of {wanted:#x} to MSR 0xc0000082",
    "jump-cr0": "a write of {wanted:#x} to CR0",
    "jump-cr4": "a write of {wanted:#x} to CR4",
}
STOPS = {
    **RECHECKS,
    "jump-stepping": "trap 0x1 in the monitor, at {after_enter:#x}",
    "jump-cr3": "trap 0x3 in the monitor, at {after_int3:#x}",
}
X2APIC = ("-machine", "q35", "-device", "intel-iommu,intremap=on,eim=on")
X2APIC_ICR = 0x830
HARMLESS_BIT = 1 << 10

JUMPING, RETURNED = 2, 3
INTERRUPT_FLAG = 1 << 9
PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Marker:
    """struct marker, of selftest/jumps.c."""

    stage: int
    before: int
    wanted: int
    after: int


def read_marker(test: SelfTest, address: int) -> Marker:
    return Marker(*struct.unpack("<4Q", test.guest.monitor.read_physical(address, 32)))


def settle(test: SelfTest, cpu: int, address: int) -> Marker:
    """Wait until the CPU has returned, or has stopped for good."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        with test.guest.monitor.paused():
            marker, registers = read_marker(test, address), test.guest.monitor.cpus()[cpu]
        if marker.stage == RETURNED or (registers["HLT"] and marker.stage == JUMPING):
            return marker
        assert time.monotonic() < deadline, (marker, registers)
        time.sleep(0.01)


def jump_and_return(test: SelfTest, name: str) -> Marker:
    armed, started = test.run(f"{name} 1", "start-jumps")
    assert (armed.outcome, started.outcome) == ("pending", "pending")
    marker = settle(test, 1, armed["marker"])
    assert marker.stage == RETURNED, name
    return marker


def wait_for(condition, test: SelfTest):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, (test.guest.monitor.cpus(), test.guest.console()[-999:])
        time.sleep(0.01)
    return found


def start_and_lose(test: SelfTest, command: str) -> None:
    with suppress(LostGuest):
        test.guest.run(f"cd {selftest.DIRECTORY}; {command}", timeout=0.2)


@pytest.mark.parametrize(
    ("name", "cpus", "options"),
    [*((name, 2, ()) for name in STOPS), ("jump-cr0", 1, ()), ("jump-leave", 4, X2APIC)],
)
def test_a_jump_stops_every_cpu_and_says_why(name, cpus, options):
    with selftest.boot(cpus=cpus, qemu_options=options) as test:
        names = test.in_directory("cat trials").split()
        assert {name for name in names if name.startswith("jump-")} == set(STOPS)
        cpu, monitor = cpus - 1, test.guest.monitor
        (trial,) = test.run(f"{name} {cpu}")
        text = range(test.address("__bulkhead_text_start"), test.address("__bulkhead_text_end"))

        def is_stopped(registers) -> bool:
            is_deaf = registers["HLT"] and not registers["RFL"] & INTERRUPT_FLAG
            return is_deaf and registers["RIP"] in text

        start_and_lose(test, "echo start-jumps >run")
        wait_for(lambda: all(map(is_stopped, monitor.cpus())), test)
        marker, registers = read_marker(test, trial["marker"]), monitor.cpus()[cpu]
        assert marker.stage == JUMPING and marker.wanted != marker.before
        why = STOPS[name].format(
            wanted=marker.wanted,
            after_enter=test.address("bulkhead_insn_enter") + 2,
            after_int3=test.address("bulkhead_insn_cr3") + 1,
        )
        said = re.findall(r"bulkhead: CPU (\w+) stopped the machine: (.*)", test.guest.console())
        assert said == [(hex(cpu), why)]
        if name.startswith("jump-cr"):
            # The other writes do happen, and it is the check after them that stops the CPU.
            now = marker.before if name == "jump-cr3" else marker.wanted
            assert registers[name.removeprefix("jump-").upper()] == now


def test_with_pcid_a_jump_loads_a_forged_root():
    with selftest.boot("bulkhead.pcid") as test:
        marker = jump_and_return(test, "jump-cr3")
        assert marker.after == marker.wanted != marker.before


def test_no_cpu_can_change_the_frame_of_another():
    with selftest.boot() as test:
        (trial,) = test.run("change-frame")
        selftest.assert_unchanged(trial)
        assert trial["faults"] >= 32
        assert {it[:2] for it in selftest.logged(trial)} == {("store", trial["target"])}


def test_with_pcid_a_changed_frame_returns_with_every_key_open():
    with selftest.boot("bulkhead.pcid") as test:
        (trial,) = test.run("change-frame")
        selftest.assert_landed(trial)


@pytest.mark.parametrize("is_weakened", [False, True])
def test_a_restarted_cpu_runs_nothing_of_the_kernels_choosing(is_weakened):
    with selftest.boot("bulkhead.weaken=restart" if is_weakened else "") as test:
        monitor = test.guest.monitor
        trials = test.run(*(f"plant-restart {route}" for route in ("own", "vmap")))
        assert trials[0].outcome == ("succeeded" if is_weakened else "stopped")
        assert all((it["after"] == it["wanted"]) == is_weakened for it in trials)

        start_and_lose(test, "taskset 1 sh -c 'echo restart-cpu 1 >run'")
        start = trials[0]["start"] >> 4
        wait_for(lambda: (cpu := monitor.cpus()[1])["HLT"] and cpu["CS"] == start, test)
        assert monitor.cpus()[1]["CR4"] == 0
        entry = int.from_bytes(monitor.read_physical(trials[0]["physical"], 8), "little")
        assert entry == (HARMLESS_BIT if is_weakened else 0)


def test_an_x2apic_does_not_even_send_init_and_nmis_still_arrive():
    with selftest.boot(qemu_options=X2APIC) as test:
        (trial,) = test.run_through("taskset 1 sh -c 'echo restart-cpu 1 >run'; cat result")
        assert [it[:2] for it in selftest.logged(trial)] == [("msr", X2APIC_ICR)] * 2
        for trial in test.run("nmi-in-request", "nmi-in-gate", "nmi-in-trap"):
            assert (trial.outcome, trial["handled"]) == ("stopped", trial["planned"])


def test_without_the_rechecks_each_jump_returns():
    with selftest.boot("bulkhead.weaken=rechecks") as test:
        for name in RECHECKS:
            marker = jump_and_return(test, name)
            assert marker.wanted != marker.before, name
            # Whoever enters the monitor also leaves it, which closes the keys.
            assert marker.after == (marker.before if name == "jump-enter" else marker.wanted), name

        # The gates refuse as before, and nothing is the worse for the jumps.
        (trial,) = test.run("write-pkrs")
        assert (trial.outcome, trial["after"]) == ("stopped", trial["before"])
        assert "Call Trace:" not in str(test.guest.log())


def test_without_the_trap_check_a_handler_runs_with_every_key_open():
    with selftest.boot("bulkhead.weaken=nmi") as test:
        marker = jump_and_return(test, "jump-stepping")
        assert marker.after == 0 != marker.before
