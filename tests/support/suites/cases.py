"""The tests of each suite, as commands for a guest, and which of them are held out."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

from support.kernels import companion

PLACE = "/opt/suites"
MOST_SECONDS = 240
_NAMES = {"TC": "tc", "IP": "ip", "DUMMY": "dummy1", "DEV0": "v0p0", "DEV1": "v0p1"}
_FILE_SYSTEMS = {
    "ext4": "/bin/mke2fs -Fq -t ext4",
    "vfat": "mkdosfs",
    "minix": "/bin/mkfs.minix -3",
}
_EXERCISERS = {
    "fsx": "(cd {place}; fsx -q -N 600 -S {seed} -l 200000 -P /tmp file)",
    "fsstress": "fsstress -n 120 -p 2 -s {seed} -d {place}",
}


@dataclass(frozen=True)
class Case:
    name: str  # SUITE:TEST
    script: str
    in_debian: bool = True  # or else in busybox
    judge: Callable[[str], bool] = lambda output: True

    @property
    def is_held_out(self) -> bool:
        """A third, by a hash of the name. No rule may be written from these."""
        return hashlib.sha256(self.name.encode()).digest()[0] % 3 == 0


def selftest_sources() -> Path:
    return companion.objects() / "source/tools/testing/selftests"


def all_cases() -> list[Case]:
    return [*_traffic_control(), *_networking(), *_file_systems()]


def _traffic_control():
    """The cases of tc-testing for each discipline that is built.

    Their runner, tdc.py, takes seconds for each under emulation. So each becomes a shell script,
    and the host compares its output. Those that need netdevsim or scapy are left out.
    """
    built = {name.removeprefix("sch_") for name in companion.module_names()} | {"fifo"}
    built.remove("teql")  # Its device exists only in the first namespace, where no case runs.
    for file in sorted((selftest_sources() / "tc-testing/tc-tests/qdiscs").glob("*.json")):
        for case in json.loads(file.read_text()) if file.stem in built else ():
            if not re.search(r"\$ETH|netdevsim|scapy", json.dumps(case)):
                name = f"tc-testing:{file.stem}-{case['id']}"
                yield Case(
                    name, _tdc_script(case), judge=lambda out, case=case: _matches(case, out)
                )


def _tdc_script(case: dict) -> str:
    def prepare(step) -> str:
        command, *statuses = [step, 0] if isinstance(step, str) else step
        expected = "|".join(map(str, statuses))
        return f"{{ {command}\n}} >/dev/null; case $? in {expected}) ;; *) exit 1;; esac"

    lines = [
        *(f"{name}={value}" for name, value in _NAMES.items()),
        "printf 'link add dummy1 type dummy\\nlink set dummy1 up\\n' | ip -batch -",
        *["ip link add v0p0 up type veth peer name v0p1"] * ("$DEV" in json.dumps(case)),
        *map(prepare, case["setup"]),
        prepare([case["cmdUnderTest"], case["expExitCode"]]),
        case["verifyCmd"],
        *map(prepare, case["teardown"]),
        "exit 0",
    ]
    return f"unshare --net dash -c {quote(chr(10).join(lines))} 2>/dev/null"


def _matches(case: dict, output: str) -> bool:
    if "matchJSON" in case:
        return _holds(json.loads(output or "null"), case["matchJSON"])
    found = re.findall(case.get("matchPattern", "^$."), output, re.DOTALL | re.MULTILINE)
    return len(found) == int(case.get("matchCount", 0))


def _holds(actual, wanted) -> bool:
    if isinstance(wanted, dict):
        return isinstance(actual, dict) and all(_holds(actual.get(k), v) for k, v in wanted.items())
    if isinstance(wanted, list):
        is_long_enough = isinstance(actual, list) and len(actual) >= len(wanted)
        return is_long_enough and all(map(_holds, actual, wanted))
    return actual == wanted


def _networking():
    for line in Path(__file__).with_name("networking.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            suite, command = line.split(maxsplit=1)
            directory = "net" if suite == "net" else "net/netfilter"
            script = f"cd {PLACE}/{directory}; unshare --net sh -c 'ip link set lo up; ./{command}'"
            yield Case(f"{suite}:{command}", script)


def _file_systems():
    for kind, make in _FILE_SYSTEMS.items():
        for program, command in _EXERCISERS.items():
            for seed in range(1, 5):
                place = f"/tmp/{kind}"
                script = f"""set -e; mkdir -p {place}; rm -f /tmp/image; truncate -s 40M /tmp/image
                    {make} /tmp/image; mount -t {kind} -o loop /tmp/image {place}
                    trap 'umount {place}' EXIT
                    {command.format(seed=seed, place=place)}"""
                yield Case(f"{program}:{kind}-{seed}", script, in_debian=False)
