"""A sample of the `workloads` benchmark, and its counter of PKRS writes seen from outside."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench import requests, workloads
from bench.requests import Cost
from support.faults.debugger import BREAKPOINT, Debugger
from support.kernels import companion
from support.pks import trials
from support.process import run

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

PKRS = 0x6E1
WRITES = ("bulkhead_insn_enter", "bulkhead_insn_leave", "bulkhead_insn_msr")
READING = "bulkhead_describe_state"  # a read of `status` calls it, and then adds up the counts
CALLS = 50


def test_real_work_makes_no_faulting_store_and_switches_no_key_at_a_crossing(tmp_path):
    for name, cost in workloads.measure(tmp_path, ("fetch", "ext4", "sha1"), rounds=1).items():
        assert cost.calls > 50 and cost.stores == 0, name
        # The monitor is still entered for the pages that a module gains and loses.
        assert cost.pkrs_writes < cost.calls / 50, name


def test_status_counts_each_pkrs_write_that_a_debugger_sees(tmp_path):
    rules = (trials.SOURCES / "policies/idle.rules").read_text()
    built = trials.build(tmp_path, {"idle": "idle.c"}, {"idle": rules})
    listing = map(str.split, run("nm", companion.vmlinux()).splitlines())
    places = {int(at, 16): name for at, _, name in listing if name in (*WRITES, READING)}
    options = {"files": requests.files(tmp_path, []), "cpus": 1}
    socket = "-gdb", f"unix:{tmp_path}/gdb,server,nowait"
    with trials.boot(built, "nokaslr", qemu_options=socket, **options) as driver:
        driver.load("idle")
        debugger = Debugger(tmp_path / "gdb")
        for address in places:
            debugger.mark(BREAKPOINT, address)
        work = f"requests 1 stores {CALLS} driver 'core:repeat 1 idle:store'"
        readings, seen, deadline = 0, Counter(), time.monotonic() + 300
        debugger.resume()
        with ThreadPoolExecutor(1) as pool:
            said = pool.submit(driver.guest.check, work, 300)
            while not said.done() and time.monotonic() < deadline:
                if debugger.has_more(0.05):
                    debugger.reply()
                    registers = debugger.registers()
                    if places[registers["rip"]] == READING:
                        readings += 1
                    elif registers["rcx"] & 0xFFFFFFFF == PKRS:
                        seen[readings] += 1
                    debugger.step_over(registers["rip"])
        counted = Cost(*map(int, said.result().split()[1:]))

    # A key holds this module, so each request enters, faults, resumes and leaves.
    assert counted.stores == CALLS and counted.pkrs_writes >= 8 * CALLS
    assert sum(seen[number] for number in range(1, readings)) == counted.pkrs_writes
