"""The instruction gates and the monitor's writes from gate-stubs/, recognised by their bytes."""

import tomllib
from functools import cache
from typing import Any, NamedTuple

from ..base.package import DATA
from ..load.draft import Draft
from ..load.monitor import CONVENTION, GATE_SYMBOLS, MARK, MONITOR_VERSIONS, WRITE_MARK
from ..results.findings import GateKind

__all__ = ["CONVENTION", "FAULT_SKIP", "MARK", "MONITOR", "STANDALONE"]

FAULT_SKIP = 2
STANDALONE: GateKind = "standalone"
MONITOR: GateKind = "monitor"


class Stub(NamedTuple):
    """The assembled code of one standalone instruction gate."""

    name: str
    code: bytes  # up to the return
    instruction: int  # offsets in the code
    fault: int


class MonitorWrite(NamedTuple):
    """One of the monitor's privileged instructions, from its mark to the end of its check."""

    code: bytes
    instruction: int


def _assembled(name: str, version: int) -> dict[str, Any]:
    content = tomllib.loads((DATA / "gate-stubs" / f"{name}.toml").read_text(encoding="ascii"))
    stored_version = content.pop("version")
    assert stored_version == version
    return content


@cache
def writes(version: int = MONITOR_VERSIONS[-1]) -> dict[str, MonitorWrite]:
    """Return the monitor's privileged instructions with their checks, by name."""
    file = MONITOR if version == MONITOR_VERSIONS[-1] else f"{MONITOR}-{version}"
    return {
        name: MonitorWrite(bytes.fromhex(write["code"]), write["instruction"])
        for name, write in _assembled(file, version).items()
    }


@cache
def stubs() -> dict[str, Stub]:
    """Return the standalone instruction gates, by the kind of instruction that each runs."""
    return {
        name: Stub(name, bytes.fromhex(stub["code"]), stub["instruction"], stub["fault"])
        for name, stub in _assembled(STANDALONE, CONVENTION).items()
    }


def monitor_writes(draft: Draft) -> dict[int, range]:
    """Find the writes that the monitor holds exactly once, and that nothing will alter.

    The result maps the address of each instruction to the range of its whole sequence.
    """
    monitor, found = draft.binary.monitor, {}
    if not monitor:
        return {}
    text = draft.binary.read(monitor.text.start, len(monitor.text))
    marked = [it for it in MONITOR_VERSIONS if WRITE_MARK + bytes([it]) in text]
    # One version counts, or a monitor could have each write twice.
    for write in writes(max(marked, default=MONITOR_VERSIONS[-1])).values():
        if text.count(write.code) != 1:
            continue
        start = monitor.text.start + text.index(write.code)
        address, end = start + write.instruction, start + len(write.code)
        if not draft.relocs_over(start, end) and all(
            entry.table.catches_faults and entry.site == address and entry.target in monitor.text
            for entry in draft.entries_over(start, end)
        ):
            found[address] = range(start, end)
    return found


def is_in_gate(draft: Draft, address: int) -> bool:
    """Tell whether an instruction is that of a whole standalone gate that nothing will alter."""
    region = draft.binary.region_at(address)
    for stub in stubs().values():
        if stub.name in GATE_SYMBOLS and draft.binary.binding.uses_monitor:
            continue  # it would be a way around the monitor
        start = address - stub.instruction
        end = start + len(stub.code)
        if (
            region.start <= start
            and end <= region.end
            and draft.read(start, end - start) == stub.code
        ):
            return not draft.relocs_over(start, end) and all(
                entry.table.catches_faults
                and (entry.site, entry.target) == (address, start + stub.fault)
                for entry in draft.entries_over(start, end)
            )
    return False
