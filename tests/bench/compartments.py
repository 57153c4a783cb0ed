"""What compartments cost, with few and with many, in counts. Nothing here is a timing."""

import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from bench import requests
from bench.guest import COUNTING, MACHINE
from bench.monitor import CPU, ROUNDS
from bench.requests import Cost
from bench.table import Target, render
from bulkhead_verify.vm.modules import ModuleTree
from support.kernels import companion
from support.pks import compartments, trials

SIZES = (2, 20, 160)
MOST_GROWTH_PERCENT = 2
GUEST_MIB, MOST_MEMORY_PERCENT = 1024, 2
PAGE, KIB = 4096, 1024

CALL_OUT, MOST_INSTRUCTIONS, MOST_PKRS_WRITES = "Call out of one, and return", 100, 2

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

# The files are not the modules' memory.
LOAD = """load {names}
for name in {names}; do rm /modules/$name.ko; done
ip address add 10.9.0.1/24 dev dummy0
ip link set dummy0 up
sleep 30"""
TAKE_STOCK = "sleep 30; cat /proc/zoneinfo >/zones; cat /sys/kernel/bulkhead/status >/status"


@dataclass(frozen=True)
class Measured:
    rounds: dict[str, Cost]  # by name, the one with the fewest instructions
    free_bytes: int
    status: dict[str, str]

    def added(self, name: str, *baselines: tuple[int, str]) -> Cost:
        """For one call of crossing_steps(), with those of `baselines` added by their signs."""
        terms = [
            [sign * n for n in self.rounds[of].less(self.rounds[f"{of}-none"]).per(CALLS)]
            for sign, of in ((1, name), *baselines)
        ]
        return Cost(*map(sum, zip(*terms, strict=True)))


def choose(size: int) -> list[str]:
    """Exactly so many modules, with all that they need."""
    tree, chosen = ModuleTree(companion.modules()), {}
    for name in (*FEW, *HASHES.values(), *compartments.FIRST, *compartments.in_tree_names()):
        more = chosen | dict.fromkeys(module.name for module in tree.with_dependencies([name]))
        chosen = more if len(more) <= size else chosen
        if len(chosen) == size:
            return list(chosen)
    raise RuntimeError(f"the companion kernel confines only {len(chosen)} modules")


def crossing_steps(enforce: str) -> list[str]:
    def calls(name: str, modules: list[str], operation: str = "nothing") -> list[str]:
        functions = " ".join(f"{module}:{operation}" for module in modules)
        # What it takes to ask is measured with no calls, and subtracted.
        return [
            f"requests {1 + ROUNDS} {name}{suffix} 1 driver 'core:repeat {count:#05x} {functions}'"
            for suffix, count in (("", CALLS), ("-none", 0))
        ]

    steps = [f"load {PLAIN} {IDLE[0]}"]
    for operation in "nothing", "call_out", "store":
        steps += calls(operation, IDLE[:1], operation)
        steps += calls(f"plain-{operation}", [PLAIN], operation)
    if enforce != "keys":
        return steps
    steps += [f"load {' '.join(IDLE)}", *calls("resident", IDLE[:-1]), *calls("rebind", IDLE)]
    steps += (f"echo {name}:grow {GROWN_PAGES} >{trials.DIRECTORY}/run" for name in IDLE)
    return [*steps, *calls("rebind-grown", IDLE)]


def measure(scratch: Path, built: trials.Built, size: int, enforce: str | None) -> Measured:
    """`enforce` is None for the same modules unconfined."""
    names = choose(size)
    hashes = {2: "", 20: " ".join(map(shlex.quote, HASHES))}
    steps = [
        LOAD.format(names=" ".join(names)),
        *(f"requests {1 + ROUNDS} {n} {REPEATS} mixed {hashes[n]}" for n in REQUESTS if n <= size),
        TAKE_STOCK,
        *(crossing_steps(enforce) if enforce else []),
    ]
    with companion.boot(
        MACHINE.command_line,
        modules=[*names, *built.modules.values()],
        files=requests.files(scratch, steps),
        policy=companion.policy_for([*names, *IDLE], built.policy) if enforce else None,
        tree=companion.held_by(enforce)["tree"] if enforce else companion.unconfined_modules(),
        cpu=CPU,
        cpus=1,
        memory_mib=GUEST_MIB,
        qemu_options=COUNTING,
        timeout=900,
    ) as guest:
        rounds = requests.rounds(guest)
        zones, status = guest.check("cat /zones"), guest.check("cat /status")
        assert compartments.violations(guest) == []

    fields = dict(line.split(": ") for line in status.splitlines())
    assert (fields["state"], int(fields["compartments"])) == ("protected", size * bool(enforce))
    # MemFree leaves out the free pages that a CPU keeps at hand.
    free = sum(map(int, re.findall(r"(?:pages free|count:) +(\d+)", zones))) * PAGE
    return Measured({name: min(each) for name, each in rounds.items()}, free, fields)


def _number(value: float) -> str:
    return f"{value:,.1f}".removesuffix(".0")


def print_crossings(confined: dict[int, Measured], enforce: str) -> list[Target]:
    def inside(name: str) -> tuple:
        return name, (-1, f"plain-{name}"), (-1, "nothing"), (1, "plain-nothing")

    cases = {
        "Call into a compartment, and return": ("nothing", (-1, "plain-nothing")),
        CALL_OUT: inside("call_out"),
        "Granted store to the core's static data": inside("store"),
    }
    if enforce == "keys":
        cases["Rebind, more than a call; 2 pages each"] = "rebind", (-1, "resident")
        cases[f"The same, with {GROWN_PAGES} more pages each"] = "rebind-grown", (-1, "resident")
    rows = []
    for label, terms in cases.items():
        costs = [measured.added(*terms) for measured in confined.values()]
        ((pkrs_writes, rebinds),) = {(cost.pkrs_writes, cost.rebinds) for cost in costs}
        counts = (*(cost.instructions for cost in costs), pkrs_writes, rebinds)
        rows.append((label, *map(_number, counts)))
    print(render(("Added instructions, with", *SIZES, "PKRS writes", "Rebinds"), rows))
    print("\nA call and its return are two crossings.\n")
    cost = confined[SIZES[-1]].added(*cases[CALL_OUT])
    return [
        Target(CALL_OUT, cost.instructions, MOST_INSTRUCTIONS, "instructions"),
        Target(CALL_OUT, cost.pkrs_writes, MOST_PKRS_WRITES, "PKRS writes"),
    ] * (enforce == "checks")


def print_requests(confined: dict[int, Measured], plain: dict[int, Measured]) -> list[Target]:
    rows, targets = [], []
    for entered, label in REQUESTS.items():
        totals = {n: confined[n].rounds[str(entered)] for n in SIZES if n >= entered}
        for size, total in totals.items():
            assert total.entered == entered, "compartments entered"
            cost, baseline = total.per(REPEATS), plain[size].rounds[str(entered)].per(REPEATS)
            counts = (
                *(cost.calls * CROSSINGS_PER_CALL, cost.stores, cost.rebinds, cost.pkrs_writes),
                *(round(baseline.instructions), round(cost.instructions)),
            )
            rows.append((label, size, *map(_number, counts)))
        growth = 100 * (totals[160].instructions / totals[20].instructions - 1)
        targets.append(Target(f"{label}, 20 to 160", growth, MOST_GROWTH_PERCENT, "% more"))
    heading = ("Request", "Loaded", "Crossings", "Faulting stores", "Rebinds", "PKRS writes")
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
    rules = (trials.SOURCES / "policies/idle.rules").read_text()
    targets, plain = [], {}
    for enforce in trials.ENFORCEMENTS:
        print(f"With `enforce {enforce}`:\n", flush=True)
        # A derived policy would know this from the kernel's BTF.
        known = "exit trial_nothing\nstack-words 0" * (enforce == "checks")
        built = trials.build(
            scratch / enforce,
            dict.fromkeys([*IDLE, PLAIN], "idle.c"),
            dict.fromkeys(IDLE, rules + known),
            enforce=enforce,
            beside_keyed=enforce == "keys",
        )
        confined = {size: measure(scratch, built, size, enforce) for size in SIZES}
        plain = plain or {size: measure(scratch, built, size, None) for size in SIZES}
        found = [*print_crossings(confined, enforce), *print_requests(confined, plain)]
        found.append(print_memory(confined, plain))
        targets += (replace(target, name=f"{target.name}, with {enforce}") for target in found)
        print()
    return targets
