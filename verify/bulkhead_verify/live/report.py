"""Print a boot test's result as text or as JSON."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from .results import (
    Area,
    Boot,
    BootTest,
    Breach,
    Finding,
    LiveAudit,
    MonitorStatus,
    Protection,
    Step,
)

Row = Sequence[str | int]

SCHEMA = 1
AREAS: tuple[Area, ...] = ("image", "module", "real-mode", "other")

# Kernel addresses exceed what JSON readers hold exactly in a number.
_IN_HEX = ("address", "physical", "slide")


def as_json(test: BootTest) -> str:
    """Return the result as a JSON document whose fields are those of results.py."""

    def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {
            name: f"{value:#x}" if name in _IN_HEX and value is not None else value
            for name, value in pairs
        }

    document = {"schema": SCHEMA, "clean": test.is_clean, **asdict(test, dict_factory=fields)}
    return json.dumps(document, indent=1) + "\n"


def as_text(test: BootTest) -> str:
    """Return the result for a terminal, with the verdict on the first line."""
    lines = [
        f"{'CLEAN' if test.is_clean else 'FAILED'}: {test.kernel} on an emulated {test.cpu}",
        f"Profile: {', '.join(test.profiles)}. "
        f"The built-in allow-list is {'on' if test.builtin_allow else 'off'}.",
        *(f"The static audit has a gap: {gap}" for gap in test.gaps),
    ]
    for number, boot in enumerate(test.boots, 1):
        lines += ["", f"Boot {number} of {len(test.boots)}", *_boot(boot)]
    if any(finding.gate == "standalone" for boot in test.boots for finding in boot.findings):
        lines += ["", "Standalone gates refuse only PKRS and a CR0 without WP. All else passes."]
    return "".join(f"{_printable(line)}\n" for line in lines)


def _boot(boot: Boot) -> Iterator[str]:
    loaded = sum(step.outcome == "passed" for step in boot.modules)
    passed = [step.name for step in boot.workload if step.outcome == "passed"]
    if boot.monitor:
        yield from _monitor(boot.monitor)
    yield f"Modules loaded: {loaded:,} of {len(boot.modules):,}"
    yield from _steps_not_passed(boot.modules)
    yield f"Workload passed: {', '.join(passed) or 'none'}" if boot.workload else "No workload ran"
    yield from _steps_not_passed(boot.workload)
    yield from (f"The kernel warned: {warning}" for warning in boot.warnings)
    if boot.failure:
        yield from f"FAILED: {boot.failure}".splitlines()
    if boot.memory:
        yield from _memory(boot.memory)


def _monitor(status: MonitorStatus) -> Iterator[str]:
    if not status.is_on:
        yield f"FAILED: the kernel is {status.state}. The monitor is off and enforces nothing."
    elif status.state != "protected":
        yield f"FAILED: the monitor is {status.state}"
    else:
        yield "The monitor says that the kernel is protected"
    if status.violations or status.log:
        yield f"FAILED: violations that the kernel logged: {status.violations:,}"
        yield from (f"  {line}" for line in status.log)


def _protection(found: Protection) -> Iterator[str]:
    yield (
        f"Found from outside: {found.table_pages:,} pages of page tables under {found.roots:,} "
        f"roots, {found.descriptor_pages:,} of descriptor tables, {found.data_pages:,} of "
        f"monitor data and {found.text_pages:,} of text"
    )
    yield from map(_breach, found.breaches)
    if not found.breaches:
        yield "Every mapping of them has the right key, and every CPU has PKS, SMEP, SMAP and WP on"


def _breach(breach: Breach) -> str:
    where = (
        "" if breach.address is None else f" (pages: {breach.pages:,}, from {breach.address:#x})"
    )
    return f"FAILED: {breach.subject} {breach.problem}{where}"


def _steps_not_passed(steps: Sequence[Step]) -> list[str]:
    return _table([(s.outcome, s.name, s.detail or "") for s in steps if s.outcome != "passed"])


def _memory(audit: LiveAudit) -> Iterator[str]:
    yield (
        f"Executable in supervisor mode: {audit.executable_bytes >> 10:,} KiB, under "
        f"{audit.paging_levels}-level page tables, with a KASLR slide of {audit.slide:#x}"
    )
    if not audit.smep:
        yield "SMEP is off, so the kernel can also execute user pages. Those were not audited."
    if audit.protection:
        yield from _protection(audit.protection)
        inside = audit.protection.monitor_sequences
        yield f"Sequences: {inside:,} inside the monitor, {len(audit.findings) - inside:,} outside"
    columns = ("sequences", "gate", "allowed", "open", "unintended", "unpredicted")
    counts = Counter((f.area, column) for f in audit.findings for column in _columns(f))
    rows: list[Row] = [(area, *(counts[area, column] for column in columns)) for area in AREAS]
    total: Row = ("total", *(sum(counts[area, column] for area in AREAS) for column in columns))
    yield ""
    yield from _table([("", *columns), *rows, total])
    predicted = sum(finding.predicted for finding in audit.findings)
    yield f"The files hold {audit.in_files:,} sequences, and {predicted:,} of those are in memory."
    if predicted < audit.in_files:
        yield "The others were freed or patched away, or need another slide or CPU."
    yield ""
    yield from _table([_row(f) for f in sorted(audit.findings, key=lambda f: f.status != "open")])


def _columns(finding: Finding) -> list[str]:
    """Name the columns of the summary table in which a finding counts."""
    return ["sequences", finding.status, finding.kind, "" if finding.predicted else "unpredicted"]


def _row(finding: Finding) -> tuple[str, ...]:
    owner = f" [{finding.owner}]" if finding.owner else ""
    return (
        finding.status,
        finding.pattern,
        finding.kind,
        "predicted" if finding.predicted else "unpredicted",
        f"{finding.address:#x}",
        finding.area,
        f"{finding.symbol or '?'}{owner}",
    )


def _table(rows: Sequence[Row]) -> list[str]:
    """Lay rows out in indented columns. A column is right-aligned if it ends in a number."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return [
        "".join(
            f"  {cell:{'>' if isinstance(last, int) else '<'}{width}}"
            for cell, last, width in zip(row, rows[-1], widths, strict=True)
        ).rstrip()
        for row in rows
    ]


def _printable(line: str) -> str:
    """Escape control characters, since names from the guest must not steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
