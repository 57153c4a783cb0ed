"""What compartments cost, with few and with many, in counts. Nothing here is a timing."""

import re
import shlex
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bench.guest import COUNTING, MACHINE
from bench.monitor import CPU, PKRS_WRITES_PER_ENTRY, ROUNDS
from bench.table import Target, render
from bulkhead_verify.vm.modules import ModuleTree
from support.kernels import companion
from support.pks import compartments, trials
from support.process import run

SIZES = (2, 20, 160)
MOST_GROWTH_PERCENT = 2
GUEST_MIB, MOST_MEMORY_PERCENT = 1024, 2
PAGE, KIB = 4096, 1024

# A call and its return.
CROSSINGS_PER_CALL = 2

FEW = ("dummy", "brd")
# With the two libraries that these need, and FEW, there are 20 modules.
HASHES = {
    "blake2b-256": "blake2b_generic",
    "crc32": "crc32_generic",
    "crc32c": "crc32c_generic",
    "crct10dif": "crct10dif_generic",
    "hmac(md4)": "hmac",
    "md4": "md4",
    "md5": "md5",
    "michael_mic": "michael_mic",
    "rmd160": "rmd160",
    "sha1": "sha1_generic",
    "sha3-256": "sha3_generic",
    "sha512": "sha512_generic",
    "sm3": "sm3_generic",
    "streebog256": "streebog_generic",
    "wp512": "wp512",
    "xxhash64": "xxhash_generic",
}
# By the number of modules that each enters.
REQUESTS = {2: "A packet and a disk read", 20: "The same and 16 digests"}
REPEATS = 10

# One more than there are keys to share, and each in a group of its own.
IDLE = [f"idle{number}" for number in range(10)]
PLAIN = "plain"  # the same module, unconfined
CALLS, GROWN_PAGES = 90, 100  # few enough for a round to fit between two timer ticks

# As in guest.py, it runs before the host says anything. The files are not the modules' memory.
MEASURE = """#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin
mkdir -p /dev /proc /sys
mount -t devtmpfs devtmpfs /dev
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t debugfs debugfs /sys/kernel/debug
(
set -e
load {names}
for name in {names}; do rm /modules/$name.ko; done
ip address add 10.9.0.1/24 dev dummy0
ip link set dummy0 up
sleep 30
{requests}
sleep 30
cat /proc/zoneinfo >/zones
cat /sys/kernel/bulkhead/status >/status
{crossings}
) >/counts 2>&1
exec /init
"""


class Cost(NamedTuple):
    """In the order of requests.c's columns."""

    instructions: float
    monitor_entries: float
    calls: float
    stores: float
    rebinds: float


@dataclass(frozen=True)
class Measured:
    rounds: dict[str, list[int]]  # by name, the one with the fewest instructions
    free_bytes: int
    status: dict[str, str]

    def cost(self, name: str, count: int, less: str | None = None) -> Cost:
        baseline = self.rounds[less] if less else [0] * len(self.rounds[name])
        *totals, _ = (a - b for a, b in zip(self.rounds[name], baseline, strict=True))
        return Cost(*(total / count for total in totals))


def choose(size: int) -> list[str]:
    """Exactly so many modules, with all that they need."""
    tree, chosen = ModuleTree(companion.modules()), {}
    for name in (*FEW, *HASHES.values(), *compartments.FIRST, *compartments.in_tree_names()):
        more = chosen | dict.fromkeys(module.name for module in tree.with_dependencies([name]))
        chosen = more if len(more) <= size else chosen
        if len(chosen) == size:
            return list(chosen)
    raise RuntimeError(f"the companion kernel confines only {len(chosen)} modules")


def crossing_steps() -> list[str]:
    def calls(name: str, modules: list[str], operation: str = "nothing") -> list[str]:
        functions = " ".join(f"{module}:{operation}" for module in modules)
        # What it takes to ask is measured with no calls, and subtracted.
        return [
            f"requests {1 + ROUNDS} {name}{suffix} 1 'core:repeat {count:#05x} {functions}'"
            for suffix, count in (("", CALLS), ("-none", 0))
        ]

    steps = [f"load {PLAIN} {IDLE[0]}"]
    for operation in "nothing", "call_out", "store":
        steps += calls(operation, IDLE[:1], operation)
        steps += calls(f"plain-{operation}", [PLAIN], operation)
    steps += [f"load {' '.join(IDLE)}", *calls("resident", IDLE[:-1]), *calls("rebind", IDLE)]
    steps += (f"echo {name}:grow {GROWN_PAGES} >{trials.DIRECTORY}/run" for name in IDLE)
    return [*steps, *calls("rebind-grown", IDLE)]


def measure(program: Path, built: trials.Built, size: int, is_confined: bool) -> Measured:
    names = choose(size)
    hashes = {2: "", 20: " ".join(map(shlex.quote, HASHES))}
    requests = (f"requests {1 + ROUNDS} {n} {REPEATS} {hashes[n]}" for n in REQUESTS if n <= size)
    script = MEASURE.format(
        names=" ".join(names),
        requests="\n".join(requests),
        crossings="\n".join(crossing_steps() if is_confined else []),
    )
    with companion.boot(
        MACHINE.command_line,
        modules=[*names, *built.modules.values()],
        files={"/bin/requests": program, "/measure": script.encode()},
        policy=companion.policy_for([*names, *IDLE], built.policy) if is_confined else None,
        tree=None if is_confined else companion.unconfined_modules(),
        cpu=CPU,
        cpus=1,
        memory_mib=GUEST_MIB,
        qemu_options=COUNTING,
        timeout=900,
    ) as guest:
        rounds = defaultdict(list)
        for line in guest.check("cat /counts").splitlines():
            name, *numbers = line.split("\t")
            assert numbers, f"{line}\n{guest.console()[-3000:]}"
            rounds[name].append([*map(int, numbers)])
        zones, status = guest.check("cat /zones"), guest.check("cat /status")
        assert compartments.violations(guest) == []

    fields = dict(line.split(": ") for line in status.splitlines())
    assert (fields["state"], int(fields["compartments"])) == ("protected", size * is_confined)
    # MemFree leaves out the free pages that a CPU keeps at hand.
    free = sum(map(int, re.findall(r"(?:pages free|count:) +(\d+)", zones))) * PAGE
    return Measured({name: min(each[1:]) for name, each in rounds.items()}, free, fields)


def _number(value: float) -> str:
    return f"{value:,.1f}".removesuffix(".0")


def print_crossings(confined: dict[int, Measured]) -> None:
    def added(measured: Measured, name: str, *baselines: tuple[int, str]) -> Cost:
        terms = [(1, name), *baselines]
        costs = [[sign * n for n in measured.cost(of, CALLS, f"{of}-none")] for sign, of in terms]
        return Cost(*map(sum, zip(*costs, strict=True)))

    def inside(name: str) -> tuple:
        return name, (-1, f"plain-{name}"), (-1, "nothing"), (1, "plain-nothing")

    cases = {
        "Call into a compartment, and return": ("nothing", (-1, "plain-nothing")),
        "Call out of one, and return": inside("call_out"),
        "Granted store, emulated": inside("store"),
        "Rebind, more than a call; 2 pages each": ("rebind", (-1, "resident")),
        f"The same, with {GROWN_PAGES} more pages each": ("rebind-grown", (-1, "resident")),
    }
    rows = []
    for label, terms in cases.items():
        costs = [added(measured, *terms) for measured in confined.values()]
        ((entries, rebinds),) = {(cost.monitor_entries, cost.rebinds) for cost in costs}
        counts = (*(cost.instructions for cost in costs), entries * PKRS_WRITES_PER_ENTRY, rebinds)
        rows.append((label, *map(_number, counts)))
    print(render(("Added instructions, with", *SIZES, "PKRS writes", "Rebinds"), rows))
    print("\nA call and its return are two crossings.\n")


def print_requests(confined: dict[int, Measured], plain: dict[int, Measured]) -> list[Target]:
    rows, targets = [], []
    for entered, label in REQUESTS.items():
        costs = {n: confined[n].cost(str(entered), REPEATS) for n in SIZES if n >= entered}
        for size, cost in costs.items():
            assert confined[size].rounds[str(entered)][-1] == entered, "compartments entered"
            baseline = plain[size].cost(str(entered), REPEATS).instructions
            counts = (
                *(cost.calls * CROSSINGS_PER_CALL, cost.stores, cost.rebinds),
                *(cost.monitor_entries * PKRS_WRITES_PER_ENTRY, round(baseline)),
                round(cost.instructions),
            )
            rows.append((label, size, *map(_number, counts)))
        growth = 100 * (costs[160].instructions / costs[20].instructions - 1)
        targets.append(Target(f"{label}, 20 to 160", growth, MOST_GROWTH_PERCENT, "% more"))
    heading = ("Request", "Loaded", "Crossings", "Stores", "Rebinds", "PKRS writes")
    print(render((*heading, "Unconfined", "Instructions"), rows), end="\n\n")
    return targets


def print_memory(confined: dict[int, Measured], plain: dict[int, Measured]) -> Target:
    def row(label: str, values) -> tuple[str, ...]:
        return label, *(f"{round(value / KIB):,}" for value in values)

    def status(name: str, unit: int = 1) -> list[int]:
        return [int(measured.status[name]) * unit for measured in confined.values()]

    lost = {size: plain[size].free_bytes - confined[size].free_bytes for size in SIZES}
    rows = [
        row("Less free memory than unconfined", lost.values()),
        row("compartment-overhead-bytes", status("compartment-overhead-bytes")),
        row("Pages with a compartment's key", status("compartment-pages", PAGE)),
        row("Page-table pool, which both kernels have", status("pool-tables", PAGE)),
    ]
    print(render(("KiB, with", *SIZES), rows))
    most = max(lost[160], status("compartment-overhead-bytes")[-1])
    percent = 100 * most / (GUEST_MIB << 20)
    return Target("Memory for 160 compartments", percent, MOST_MEMORY_PERCENT, "% of 1 GiB")


def costs(scratch: Path) -> list[Target]:
    program, source = scratch / "requests", Path(__file__).with_name("requests.c")
    run("gcc", "-O2", "-Wall", "-Werror", "-static", source, "-o", program)
    rules = (trials.SOURCES / "policies/idle.rules").read_text()
    built = trials.build(
        scratch / "idle", dict.fromkeys([*IDLE, PLAIN], "idle.c"), dict.fromkeys(IDLE, rules)
    )
    confined = {size: measure(program, built, size, is_confined=True) for size in SIZES}
    plain = {size: measure(program, built, size, is_confined=False) for size in SIZES}
    print_crossings(confined)
    return [*print_requests(confined, plain), print_memory(confined, plain)]
