"""Running requests.c in a guest that counts instructions, and reading what it prints."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from bench.monitor import CYCLES_PER_PKRS_WRITE
from support.process import run

CYCLES_PER_FAULT = 1000  # an assumption

# As in guest.py, it runs before the host says anything.
_SCRIPT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin
mkdir -p /dev /proc /sys
mount -t devtmpfs devtmpfs /dev
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t debugfs debugfs /sys/kernel/debug
(
set -e
{}
echo done
) >/counts 2>&1
exec /init
"""


class Cost(NamedTuple):
    """In the order of requests.c's columns."""

    instructions: float
    pkrs_writes: float
    calls: float
    stores: float
    rebinds: float
    entered: float

    @property
    def cycles(self) -> float:
        switching = self.pkrs_writes * CYCLES_PER_PKRS_WRITE
        return self.instructions + switching + self.stores * CYCLES_PER_FAULT

    def less(self, other: "Cost") -> "Cost":
        return Cost(*(a - b for a, b in zip(self, other, strict=True)))

    def per(self, count: int) -> "Cost":
        return Cost(*(total / count for total in self))


def files(scratch: Path, steps: list[str]) -> dict[str, bytes | Path]:
    """What a guest needs in order to take these steps of shell as it boots."""
    program, source = scratch / "requests", Path(__file__).with_name("requests.c")
    run("gcc", "-O2", "-Wall", "-Werror", "-static", source, "-o", program)
    return {"/bin/requests": program, "/measure": _SCRIPT.format("\n".join(steps)).encode()}


def rounds(guest) -> dict[str, list[Cost]]:
    """By name. The first round took the cold misses, and is left out."""
    *lines, last = guest.check("cat /counts").splitlines()
    found = defaultdict(list)
    for line in lines:
        name, *numbers = line.split("\t")
        assert numbers, f"{line}\n{guest.console()[-3000:]}"
        found[name].append(Cost(*map(int, numbers)))
    assert last == "done", f"{last}\n{guest.console()[-3000:]}"
    return {name: each[1:] for name, each in found.items()}
