"""Decoding the journal's records into entries. A long text runs over several records."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from .records import CONTINUES, Record

VIOLATION, AUDIT = 1, 2
SOURCES = {VIOLATION: "violation", AUDIT: "audit"}

# In the order of enum bulkhead_violation.
VIOLATIONS = (
    *("store", "read", "msr", "cr0", "cr4", "root", "descriptors", "table", "executable"),
    *("alias", "pinned", "entry", "sequence", "site", "stale-tlb", "call", "free", "return"),
    *("argument", "gate", "transfer", "overflow", "request", "credentials"),
    *("unsigned", "dma", "secret"),
)

_FIELDS = ("ip", "address", "value")
_VIOLATION = struct.Struct("<QQQ")


@dataclass(frozen=True)
class JournalEntry:
    """One violation or audit message, put together from the records that carry it."""

    records: tuple[int, ...]
    source: str
    type: int
    name: str | None  # of a violation
    cpu: int
    fields: dict[str, int]
    text: str  # untrusted: an attacker may have chosen it
    hash: bytes  # of its last record
    unfinished: bool
    verified: bool


def entries(records: Sequence[Record], verified: int) -> list[JournalEntry]:
    """Join records into entries. The chain vouches for the first `verified` records."""
    groups: list[list[int]] = []
    waiting: dict[tuple[int, int, int], list[int]] = {}
    for index, record in enumerate(records):
        # A violation can interrupt an audit record on its own CPU.
        key = record.cpu, record.source, record.type
        if not (group := waiting.pop(key, [])):
            groups.append(group)
        group.append(index)
        if record.flags & CONTINUES:
            waiting[key] = group
    return [_entry([records[i] for i in group], group[-1] < verified) for group in groups]


def _entry(parts: Sequence[Record], verified: bool) -> JournalEntry:
    first, last = parts[0], parts[-1]
    name, fields, skip = None, {}, 0
    if first.source == VIOLATION:
        name = VIOLATIONS[first.type] if first.type < len(VIOLATIONS) else None
        if len(first.payload) >= _VIOLATION.size:
            fields = dict(zip(_FIELDS, _VIOLATION.unpack_from(first.payload), strict=True))
            skip = _VIOLATION.size
    return JournalEntry(
        records=tuple(part.number for part in parts),
        source=SOURCES.get(first.source, f"source-{first.source}"),
        type=first.type,
        name=name,
        cpu=first.cpu,
        fields=fields,
        text=b"".join(part.payload[skip:] for part in parts).decode("utf-8", "backslashreplace"),
        hash=last.hash,
        unfinished=bool(last.flags & CONTINUES),
        verified=verified,
    )
