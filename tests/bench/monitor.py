"""What the companion kernel's monitor costs, in counts. Nothing here is a timing."""

import shlex
from collections import defaultdict
from collections.abc import Collection
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from bench.guest import COUNTING, MACHINE
from bench.table import Target, render
from support import companion
from support.process import run

ROUNDS = 5
# QEMU counts each step of a `rep`. With ERMS, clearing a page alone would be 4,096 instructions.
CPU = "max,-erms"
PKRS_WRITES_PER_ENTRY = 2
CYCLES_PER_PKRS_WRITE = 185  # as the BULKHEAD paper measures it

# By their names in crossings.c.
OPERATIONS = {
    "system call": "Null system call",
    "page fault": "Anonymous page fault",
    "table fault": "The same, needing a new page table",
    "write fault": "First write to a page after a fork",
    "big fork": "Fork and exit, 64 MB touched",
    "fork": "Fork and exit, small process",
    "exec": "Fork, exec and exit",
    "mapping": "mmap, touch and munmap a page",
    "switch": "Context switch through a pipe",
}
MOST_ENTRIES = {"system call": 0, "page fault": 1, "big fork": (64 << 20) // 4096 // 16}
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


def count(
    scratch: Path,
    option: str = "",
    state: str = "protected",
    *,
    names: Collection[str] = OPERATIONS,
    image: Path | None = None,
) -> dict[str, Cost]:
    """For one of each operation: the fewest instructions of any round, and the most crossings."""
    program, source = scratch / "crossings", Path(__file__).with_name("crossings.c")
    run("gcc", "-O2", "-Wall", "-Werror", "-static", source, "-o", program)
    script = MEASURE.format(names=shlex.join(names))
    with companion.boot(
        f"{MACHINE.command_line} {option}",
        files={"/bin/crossings": program, "/measure": script.encode()},
        image=image,
        cpu=CPU,
        cpus=1,
        qemu_options=COUNTING,
    ) as guest:
        status, output = companion.status(guest), guest.check("cat /counts")
    assert (status["state"], status["violations"]) == (state, "0"), status

    rounds, repeats = defaultdict(list), {}
    for line in output.splitlines():
        name, *numbers = line.split("\t")
        assert numbers, line
        repeats[name], *totals = map(int, numbers)
        rounds[name].append(totals)

    # Reading the counters is the same work each time, so its cost can be taken off exactly.
    readings = rounds["nothing"][1:]
    assert all(totals[1:] == readings[0][1:] for totals in readings), readings
    reading = min(readings)

    def cost(name: str) -> Cost:
        ticks, entries, gate_calls = zip(*rounds[name][1:], strict=True)
        totals = zip((min(ticks), max(entries), max(gate_calls)), reading, strict=True)
        return Cost(*(Fraction(total - own, repeats[name]) for total, own in totals))

    return {name: cost(name) for name in names}


def number(value: Fraction) -> str:
    return f"{float(value):,.3f}".rstrip("0").rstrip(".")


def crossings(scratch: Path) -> list[Target]:
    on = count(scratch)
    off = count(scratch, "bulkhead=off", "unprotected (bulkhead=off)")
    counted, projected = [], []
    for name, label in OPERATIONS.items():
        cost, baseline = on[name], off[name].instructions
        added = cost.instructions - baseline
        counted.append(
            (
                label,
                number(cost.entries),
                number(cost.gate_calls),
                f"{round(baseline):,}",
                f"{round(added):+,}",
                f"{float(added / baseline):+.1%}",
            )
        )
        writes = cost.entries * PKRS_WRITES_PER_ENTRY
        cycles = round(writes * CYCLES_PER_PKRS_WRITE)
        projected.append((label, number(writes), f"{cycles:,}", PAPER.get(name, "")))

    print(render(("For each", "Entries", "Gate calls", "Instructions, off", "Added", ""), counted))
    print("\nWith bulkhead=off the kernel still pays for gates and out-of-line table accessors.")
    print(f"\nA projection at {CYCLES_PER_PKRS_WRITE} cycles a PKRS write, not a measurement:\n")
    print(render(("For each", "PKRS writes", "Projected cycles", "Paper's latency"), projected))
    return [
        Target(OPERATIONS[name], float(on[name].entries), limit, "entries")
        for name, limit in MOST_ENTRIES.items()
    ]
