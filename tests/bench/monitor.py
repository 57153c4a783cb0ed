"""What the companion kernel's monitor costs, in counts. Nothing here is a timing."""

import shlex
from collections import defaultdict
from collections.abc import Collection
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from bench.guest import COUNTING, MACHINE
from bench.table import Target, render
from support.kernels import companion
from support.process import run

ROUNDS = 5
# QEMU counts each step of a `rep`. With ERMS, clearing a page alone would be 4,096 instructions.
CPU = f"{companion.CPU},-erms,-fsrm"
PKRS_WRITES_PER_ENTRY = 2
CYCLES_PER_PKRS_WRITE = 185  # as the BULKHEAD paper measures it

# By their names in crossings.c.
OPERATIONS = {
    "system call": "Null system call",
    "page fault": "Anonymous page fault",
    "table fault": "The same, needing a new page table",
    "far fault": "The same, needing a table of each level",
    "zero fault": "A read fault, needing a new page table",
    "write fault": "First write to a page after a fork",
    "copy fault": "Copy on write",
    "big fork": "Fork and exit, 64 MB touched",
    "fork": "Fork and exit, small process",
    "exec": "Fork, exec and exit",
    "mapping": "mmap, touch and munmap a page",
    "switch": "Context switch through a pipe",
}
FAULTS = ("page fault", "table fault", "far fault", "zero fault", "write fault")
# A fault enters once for its page, and once for each table that it links.
MOST_ENTRIES = {
    "system call": 0,
    **dict.fromkeys(FAULTS, 1),
    **{"table fault": 2, "zero fault": 2, "far fault": 4},
    "big fork": 256,
}
# Projected cycles, against the same configuration without the monitor.
MOST_TIMES = {
    "system call": 1.0,
    **dict.fromkeys(("page fault", "table fault", "far fault", "zero fault"), 1.3),
    "big fork": 1.2,
    "fork": 1.27,
}
# The paper's Table IV: LMbench latency with its monitor alone.
PAPER = {"system call": "0%", "page fault": "+40%", "fork": "+27%", "exec": "+16%"}

# As in guest.py, it runs before the host says anything. A first round takes the cold misses.
MEASURE = f"""#!/bin/busybox sh
/bin/busybox mkdir -p /sys
/bin/busybox mount -t sysfs sysfs /sys
/bin/busybox sleep 30
/bin/crossings {1 + ROUNDS} nothing {{names}} >/counts 2>&1
/bin/busybox umount /sys
exec /init
"""


class Cost(NamedTuple):
    instructions: Fraction
    entries: Fraction
    gate_calls: Fraction

    @property
    def cycles(self) -> Fraction:
        return self.instructions + self.entries * PKRS_WRITES_PER_ENTRY * CYCLES_PER_PKRS_WRITE


def build_program(scratch: Path) -> Path:
    program, source = scratch / "crossings", Path(__file__).with_name("crossings.c")
    run("gcc", "-O2", "-Wall", "-Werror", "-static", source, "-o", program)
    return program


def parse(output: str) -> tuple[dict[str, list[list[int]]], dict[str, int]]:
    """By operation: the totals of each round, and how often a round does it."""
    rounds, repeats = defaultdict(list), {}
    for line in output.splitlines():
        name, *numbers = line.split("\t")
        assert numbers, line
        repeats[name], *totals = map(int, numbers)
        rounds[name].append(totals)
    return rounds, repeats


def count(
    scratch: Path,
    option: str = "",
    state: str | None = "protected",
    *,
    names: Collection[str] = OPERATIONS,
    image: Path | None = None,
) -> dict[str, Cost]:
    """For one of each operation: the fewest instructions of any round, and the most crossings.

    `state` is None for a kernel without the monitor.
    """
    script = MEASURE.format(names=shlex.join(names))
    with companion.boot(
        f"{MACHINE.command_line} {option}",
        files={"/bin/crossings": build_program(scratch), "/measure": script.encode()},
        image=image,
        cpu=CPU,
        cpus=1,
        qemu_options=COUNTING,
    ) as guest:
        output = guest.check("cat /counts")
        if state:
            status = companion.status(guest)
            assert (status["state"], status["violations"]) == (state, "0"), status
    rounds, repeats = parse(output)

    # Reading the counters is the same work each time, so its cost can be taken off exactly.
    readings = rounds["nothing"][1:]
    assert all(totals[1:] == readings[0][1:] for totals in readings), readings
    reading = min(readings)

    def cost(name: str) -> Cost:
        ticks, entries, gate_calls = zip(*rounds[name][1:], strict=True)
        totals = zip((min(ticks), max(entries), max(gate_calls)), reading, strict=True)
        return Cost(*(Fraction(total - own, repeats[name]) for total, own in totals))

    return {name: cost(name) for name in names}


def entries_on_two_cpus(scratch: Path, names: Collection[str] = OPERATIONS) -> dict[str, Fraction]:
    """With KASLR too. QEMU cannot start a second CPU while it counts instructions."""
    # At some addresses the program's own stack takes one more fault.
    with companion.boot("norandmaps", files={"/bin/crossings": build_program(scratch)}) as guest:
        output = guest.check(f"crossings {ROUNDS} nothing {shlex.join(names)}", timeout=600)
        assert companion.status(guest)["violations"] == "0"
    rounds, repeats = parse(output)
    # The other CPU's own work can only add entries.
    fewest = {name: min(entries for _, entries, _ in each) for name, each in rounds.items()}
    return {name: Fraction(fewest[name] - fewest["nothing"], repeats[name]) for name in names}


def number(value: Fraction) -> str:
    return f"{float(value):,.3f}".rstrip("0").rstrip(".")


def crossings(scratch: Path) -> list[Target]:
    on = count(scratch)
    stock = count(scratch, state=None, image=companion.stock() / "bzImage")
    on_two = entries_on_two_cpus(scratch)
    with_pcid = count(scratch, "bulkhead.pcid", names=["switch"])
    times = {name: float(on[name].cycles / stock[name].cycles) for name in OPERATIONS}
    rows = [
        (
            label,
            number(on[name].entries),
            number(on_two[name]),
            number(on[name].gate_calls),
            f"{round(stock[name].instructions):,}",
            f"{round(on[name].instructions):,}",
            f"{times[name]:.3f}",
            PAPER.get(name, ""),
        )
        for name, label in OPERATIONS.items()
    ]
    heading = "For each", "Entries", "On 2 CPUs", "Gate calls", "Instructions, stock", "Ours"
    print(render((*heading, "Projected times", "Paper's latency"), rows))
    switches = {"Stock": stock, "Fixed roots": on, "bulkhead.pcid": with_pcid}
    rows_by_mode = [
        (
            mode,
            number(costs["switch"].entries),
            f"{round(costs['switch'].instructions):,}",
            f"{float(costs['switch'].cycles / stock['switch'].cycles):.3f}",
        )
        for mode, costs in switches.items()
    ]
    heading_by_mode = "A context switch, with", "Entries", "Instructions", "Projected times"
    print(f"\n{render(heading_by_mode, rows_by_mode)}")
    print(f"\nThe projection counts {CYCLES_PER_PKRS_WRITE} cycles for a PKRS write, and one for")
    print("an instruction. It is not a measurement of time.")
    return [
        *(
            Target(OPERATIONS[name], float(max(on[name].entries, on_two[name])), most, "entries")
            for name, most in MOST_ENTRIES.items()
        ),
        *(
            Target(OPERATIONS[name], times[name], most, "times")
            for name, most in MOST_TIMES.items()
        ),
    ]
