"""Running cases in a guest, and in a new one whenever a case has spoilt that."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

from bulkhead_verify.errors import LostGuest
from bulkhead_verify.vm import host
from support.kernels import companion
from support.pks import compartments
from support.suites import programs
from support.suites.cases import MOST_SECONDS, Case
from support.system import server

MODES = ("unconfined", "kill", "log")
_SLOWDOWN = 5  # how much longer a case may take confined
_PREFIXES = ("sch_", "nf_", "nft_")
_OTHERS = ("ipv6", "dummy", "minix", "vfat", "nls_cp437", "nls_ascii", "nls_iso8859_1", "tcp_diag")


@dataclass(frozen=True)
class Outcome:
    name: str
    has_passed: bool
    violations: list[str]
    seconds: float
    output: str


def run_all(
    cases: Sequence[Case], mode: str, directory: Path, trees: Mapping[str, Path]
) -> Iterator[Outcome]:
    """With `log` the policies are the same, and a case shows all the rules that it lacks."""
    modules = [*_OTHERS, *(it for it in companion.module_names() if it.startswith(_PREFIXES))]
    kernel = (
        {"tree": companion.unconfined_modules(), "policy": None}
        if mode == MODES[0]
        else {"policy": companion.policy().read_text().replace(" kill ", f" {mode} ").encode()}
    )
    tools = [*programs.exercisers(), *map(host.program, ("mke2fs", "mkfs.minix"))]
    waiting, seconds = list(cases), MOST_SECONDS * (1 if mode == MODES[0] else _SLOWDOWN)
    while waiting:
        with server.workbench(
            directory, trees, modules=modules, programs=tools, command_line="loglevel=3", **kernel
        ) as bench:
            bench.guest.check(f"load {' '.join(modules)}; mount -t tmpfs tmpfs /mnt/run")
            assert bool(compartments.read(bench.guest)) == (mode != MODES[0])
            while waiting:
                yield (outcome := _run(bench, waiting.pop(0), seconds))
                if outcome.violations:
                    break


def _run(bench: server.Workbench, case: Case, seconds: int) -> Outcome:
    start, script = time.monotonic(), f"timeout -s KILL {seconds} sh -c {quote(case.script)}"
    try:
        result = (bench if case.in_debian else bench.guest).run(script, seconds + 60)
        has_passed, output = result.status == 0 and case.judge(result.output), result.output
        violations = compartments.violations(bench.guest)
    except LostGuest as error:
        has_passed, output, violations = False, "", [str(error)]
    return Outcome(case.name, has_passed, violations, time.monotonic() - start, output[-2000:])
