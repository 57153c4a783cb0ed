"""Build the modules of companion/trial_modules/, and call their operations in a guest."""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bulkhead_verify.vm.guest import Guest
from support.cache import CHECKOUT
from support.installed import COMMAND
from support.kernels import companion
from support.process import run

SOURCES = CHECKOUT / "tests/companion/trial_modules"
DRIVER = "trial_driver"
DIRECTORY = "/sys/kernel/debug/trial"
ENFORCEMENTS = ("checks", "keys")
KILLED = 128 + 9
TIMEOUT_SECONDS = 120

_RECORD = re.compile(
    r"\d+ (\S+) cpu=\d+ address=(\w+) value=(\w+) by=([^+. ]+).*?"
    r"(?: compartment=(\S+) target=(.*))?"
)


@dataclass(frozen=True)
class Built:
    modules: dict[str, Path]
    policy: Path


def build(
    directory: Path,
    sources: Mapping[str, str],
    rules: Mapping[str, str],
    generated: Mapping[str, str] | None = None,
    derived: Sequence[str] = (),
    enforce: str = "keys",
    beside_keyed: bool = False,
) -> Built:
    """The driver, and a module of each name in `sources`. Those with `rules` are confined."""
    tree = directory / "source"
    shutil.copytree(SOURCES, tree)
    for name, text in (generated or {}).items():
        (tree / name).write_text(text)
    with (tree / "Kbuild").open("a") as kbuild:
        for name, source in sources.items():
            if source != f"{name}.c":
                shutil.copy(tree / source, tree / f"{name}.c")
            kbuild.write(f"obj-m += {name}.o\n")
    companion.make_external(tree, "CFLAGS_MODULE=-g", "modules")

    modules, policy = {}, companion.policy()
    if rules:
        linked = [tree / f"{name}.ko" for name in rules]
        confined = companion.confine(
            linked, directory / "confined", rules, derived, enforce, beside_keyed
        )
        modules, policy = {path.stem: path for path in confined.modules}, confined.policy
    plain = directory / "unconfined"
    plain.mkdir()
    for name in {DRIVER, *sources} - set(rules):
        modules[name] = plain / f"{name}.ko"
        run("strip", "--strip-debug", "-o", modules[name], tree / f"{name}.ko")
    run(COMMAND, "rewrite", plain, "--in-place", "--unsigned", "--kernel", companion.vmlinux())
    for module in plain.glob("*.ko"):
        companion.sign(module)
    return Built(modules, policy)


@dataclass(frozen=True)
class Violation:
    """A line of /sys/kernel/bulkhead/log. `by` is a bare function name."""

    kind: str
    address: int
    value: int
    by: str
    compartment: str | None
    target: str | None


@dataclass(frozen=True)
class Outcome:
    status: int
    result: int | None  # None if the operation never returned
    violations: list[Violation]

    @property
    def was_killed(self) -> bool:
        return self.status == KILLED and self.result is None


def request(*words: str | int) -> str:
    return " ".join(word if isinstance(word, str) else hex(word % 2**64) for word in words)


class Driver:
    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self._logged = 0
        self._symbols: dict[str, int] = {}
        self.check(f"mount -t debugfs debugfs /sys/kernel/debug; load {DRIVER}")

    def check(self, script: str) -> str:
        return self.guest.check(script, TIMEOUT_SECONDS)

    def load(self, *names: str) -> None:
        """Also reads the addresses of their symbols."""
        listing = self.check(f"load {' '.join(names)}; grep '\\[' /proc/kallsyms")
        for address, _, name, module in map(str.split, listing.splitlines()):
            self._symbols[f"{module.strip('[]')}:{name}"] = int(address, 16)

    def address(self, name: str) -> int:
        """Of SYMBOL or MODULE:SYMBOL."""
        if not self._symbols.get(name):
            listing = run("nm", companion.vmlinux()).splitlines()
            linked = {symbol: int(at, 16) for at, _, symbol in map(str.split, listing)}
            text = int(self.check("grep -m 1 ' _text$' /proc/kallsyms").split()[0], 16)
            self._symbols |= {symbol: at - linked["_text"] + text for symbol, at in linked.items()}
        return self._symbols[name]

    def call_all(self, requests: list[str]) -> list[int]:
        """For operations that must return."""
        steps = (f"echo {words} >run; read -r line <result; echo $line" for words in requests)
        output = self.check("\n".join([f"cd {DIRECTORY}", *steps]))
        return [int(line, 16) for line in output.split()]

    def call(self, *words: str | int) -> int:
        (result,) = self.call_all([request(*words)])
        return result

    def peek(self, address: int) -> int:
        return self.call("core:peek", address)

    def attempt(self, *words: str | int) -> Outcome:
        """In a process of its own. The violations are all since the last attempt."""
        output = self.check(
            f"cd {DIRECTORY}; status=0\n"
            f"{{ (echo {request(*words)} >run) || status=$?; }} 2>/dev/null\n"
            f"read -r line <result; echo $status $line; {self._read_log()}"
        )
        ending, *log = output.splitlines()
        status, result = ending.split()
        returned = None if result == "unfinished" else int(result, 16)
        return Outcome(int(status), returned, self._violations(log))

    def new_violations(self) -> list[Violation]:
        return self._violations(self.check(self._read_log()).splitlines())

    def _read_log(self) -> str:
        return f"awk '$1 > {self._logged}' /sys/kernel/bulkhead/log"

    def _violations(self, lines: list[str]) -> list[Violation]:
        self._logged += len(lines)
        records = (_RECORD.fullmatch(line).groups() for line in lines)
        return [
            Violation(kind, int(address, 16), int(value, 16), *rest)
            for kind, address, value, *rest in records
        ]

    def counter(self, compartment: str, name: str) -> int:
        line = self.check(f"grep '^{compartment} ' /sys/kernel/bulkhead/compartments")
        return int(re.search(rf" {name}=(\d+)", line)[1])


@contextmanager
def boot(built: Built, command_line: str = "", **options) -> Iterator[Driver]:
    """With the driver loaded. Backtraces stay off the console, which is slow."""
    options = {"policy": built.policy, "memory_mib": 256} | options
    modules = [*built.modules.values(), *options.pop("modules", ())]
    with companion.boot(f"loglevel=4 {command_line}", modules=modules, **options) as guest:
        yield Driver(guest)
