"""Whether a companion guest has come through its work unharmed."""

import re
from pathlib import Path

from bulkhead_verify.live.audit.findings import StaticAudit, audit_snapshot
from bulkhead_verify.live.memory.snapshot import capture
from bulkhead_verify.live.results import LiveAudit
from bulkhead_verify.live.subject import Subject
from bulkhead_verify.vm.guest import Guest
from support.kernels import companion
from support.process import run

_ALARM = re.compile(
    r"WARNING: |BUG: |Oops|unchecked MSR|detected stall|self-detected|LOCKUP|lockup"
    r"|blocked for more than|^bulkhead: "
)


def alarms(guest: Guest) -> list[str]:
    """The log's warnings, oopses, stalls and complaints of the monitor, from the boot on."""
    return list(filter(_ALARM.search, guest.log().warnings()))


def assert_sound(guest: Guest, *expected: str) -> None:
    """`expected` are regular expressions for the alarms that this test causes."""
    status = companion.status(guest)
    log = guest.check("cat /sys/kernel/bulkhead/log")
    assert (status["state"], status["violations"]) == ("protected", "0"), (log, alarms(guest))
    assert "\nproblems: 0\n" in guest.check("cat /sys/kernel/bulkhead/check")
    assert [it for it in alarms(guest) if not any(re.search(e, it) for e in expected)] == []


def walk(guest: Guest, image: Path) -> LiveAudit:
    """What `boot-test` does once its workload has run, with no sequence predicted."""
    static = StaticAudit(("default",), True, {image: []}, (), ())
    snapshot = capture(guest.monitor, address_spaces=True)
    return audit_snapshot(guest, Subject.read(image), snapshot, static)


def assert_no_sequence_outside_monitor(guest: Guest, image: Path) -> None:
    found = walk(guest, image)
    assert {finding.in_monitor for finding in found.findings} == {True}
    assert found.protection.breaches == ()


def compiled(source: Path, directory: Path, *options: str) -> Path:
    program = directory / source.stem
    run("gcc", "-O2", "-Wall", "-Werror", "-static", "-pthread", *options, source, "-o", program)
    return program
