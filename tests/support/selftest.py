"""Run the trials of the companion kernel's self-test module, and read what they report."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bulkhead_verify.guest import Guest
from support import companion
from support.monitor_records import Records

MODULE = "bulkhead_selftest"
DIRECTORY = f"/sys/kernel/debug/{MODULE}"

_RECORD = re.compile(r"(\d+) (\S+) cpu=(\d+) address=(\w+) value=(\w+) by=(.+)")


@dataclass(frozen=True)
class Violation:
    """A line of /sys/kernel/bulkhead/log."""

    kind: str
    cpu: int
    address: int
    value: int
    by: str


@dataclass(frozen=True)
class Trial:
    fields: dict[str, str]
    violations: list[Violation]

    def __getitem__(self, name: str) -> int:
        return int(self.fields[name], 0)

    @property
    def outcome(self) -> str:
        return self.fields["outcome"]

    @property
    def vector(self) -> int | None:
        return self["vector"] if "vector" in self.fields else None


class SelfTest:
    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self.address = Records(guest).address
        names = guest.check(
            f"mount -t debugfs debugfs /sys/kernel/debug; load {MODULE}; ls {DIRECTORY}/symbols"
        )
        self.in_directory(
            *(f"echo {self.address(name):#x} >symbols/{name}" for name in names.split())
        )

    def in_directory(self, *commands: str) -> str:
        return self.guest.check("\n".join([f"cd {DIRECTORY}", *commands]))

    def run(self, *requests: str) -> list[Trial]:
        """Together they must cause fewer violations than the log holds."""
        # A built-in prints the results: a process for each would take longer than the trials.
        show = 'while read -r line; do echo "$line"; done <result; echo'
        steps = (f"echo {shlex.quote(request)} >run; {show}" for request in requests)
        *results, log = self.in_directory(*steps, "cat /sys/kernel/bulkhead/log").split("\n\n")
        records = {
            int(number): Violation(kind, int(cpu), int(address, 16), int(value, 16), by)
            for number, kind, cpu, address, value, by in _RECORD.findall(log)
        }
        return [_trial(result, records) for result in results]


@contextmanager
def boot(command_line: str = "", *, cpu: str = "max", cpus: int = 2) -> Iterator[SelfTest]:
    # The monitor's start and its checker take time for each page of memory.
    with companion.boot(
        command_line, modules=[MODULE], cpu=cpu, cpus=cpus, memory_mib=128
    ) as guest:
        yield SelfTest(guest)


def _trial(result: str, records: dict[int, Violation]) -> Trial:
    fields = dict(line.split(": ", 1) for line in result.splitlines())
    before, after = (int(fields.get(f"violations-{when}", 0)) for when in ("before", "after"))
    return Trial(fields, [records[number] for number in range(before + 1, after + 1)])
