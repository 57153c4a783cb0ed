"""The kernel's tables that name code, as rows of absolute addresses and plain values."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bulkhead_verify.check.elf import Addresses
from bulkhead_verify.check.program import Program
from bulkhead_verify.check.verdict import Unsound
from bulkhead_verify.errors import BadInput

EXCEPTIONS, BUGS, STATIC_KEYS = "__ex_table", "__bug_table", "__jump_table"
STATIC_CALLS, RETPOLINES, RETURNS = ".static_call_sites", ".retpoline_sites", ".return_sites"
CALLS, LOCKS, FTRACE, ENDBR = ".call_sites", ".smp_locks", "__mcount_loc", ".ibt_endbr_seal"
ALTERNATIVES, PARAVIRT = ".altinstructions", ".parainstructions"
ORC_ADDRESSES, ORC_STATES = ".orc_unwind_ip", ".orc_unwind"
RUNTIME_CONSTANTS = ("runtime_ptr_", "runtime_shift_")

# A field is `r` (relative to itself), `i` or `u`, and a width. The first names the site.
_LAYOUTS = {
    EXCEPTIONS: ["r4 r4 i4"],  # instruction, fixup, handler data
    BUGS: ["r4 r4 u2 u2", "r4 u2 u2"],  # ud2, file, line, flags; without DEBUG_BUGVERBOSE
    STATIC_KEYS: ["r4 r4 r8"],  # site, target, key
    STATIC_CALLS: ["r4 r4"],  # site, key
    # Site, replacement, feature, [flags], and the lengths of site and replacement.
    ALTERNATIVES: ["r4 r4 u2 u2 u1 u1", "r4 r4 u2 u1 u1"],
    PARAVIRT: ["i8 u1 u1 u2 u4"],  # site, operation, length, padding
    FTRACE: ["i8"],
    **{name: ["r4"] for name in (RETPOLINES, RETURNS, CALLS, LOCKS, ENDBR, ".cfi_sites")},
    ORC_ADDRESSES: ["r4"],
    ORC_STATES: ["i2 i2 u2"],
}
# An image has no section headers for these: the bounds' suffix, and a function that reads each.
_BETWEEN_SYMBOLS = {
    STATIC_KEYS: ("__jump_table", "jump_label_update"),
    STATIC_CALLS: ("static_call_sites", "__static_call_init"),
    FTRACE: ("mcount_loc", "ftrace_process_locs"),
}
_NOT_MARKS = (ALTERNATIVES, PARAVIRT, ORC_ADDRESSES, ORC_STATES)

Row = tuple[int, ...]


class Mark(NamedTuple):
    """An entry that says something about one instruction."""

    table: str
    row: Row


@dataclass(frozen=True)
class Table:
    extent: range
    layout: str
    rows: Addresses


def is_table(name: str) -> bool:
    return name in _LAYOUTS or name.startswith(RUNTIME_CONSTANTS)


def resumes(mark: Mark) -> bool:
    """Is this a WARN, after which the kernel goes on behind the ud2?"""
    return mark.table == BUGS and bool(mark.row[3 if len(mark.row) == 4 else 1] & 1)


class Tables:
    def __init__(self, program: Program, like: "Tables | None" = None) -> None:
        """`like` are the original's tables, whose layouts a rewrite must keep."""
        self.by_name: dict[str, Table] = {}
        for name, extent in _extents(program):
            if name in self.by_name:
                raise Unsound(name, "there are two such sections, and the kernel reads only one")
            known = like and like.by_name.get(name)
            layouts = [known.layout] if known else _LAYOUTS.get(name, ["r4"])
            self.by_name[name] = _read(program, name, extent, layouts)

    def rows(self, name: str) -> Addresses:
        return self.by_name[name].rows if name in self.by_name else np.zeros((0, 6), np.int64)

    def marks(self, start: int, end: int) -> list[Mark]:
        names, sites, owners, indices = self._marks_by_site
        first, last = sites.searchsorted((start, end))
        return [
            Mark(names[owners[at]], tuple(self.rows(names[owners[at]])[indices[at]].tolist()))
            for at in range(first, last)
        ]

    def marks_beyond(self, other: "Tables") -> list[Mark]:
        """The entries that `other` lacks, in whatever order it holds the rest."""
        beyond = []
        for name in self.by_name.keys() - set(_NOT_MARKS):
            ours, theirs = self.rows(name), other.rows(name)
            shared = min(len(ours), len(theirs))
            differing = (ours[:shared] != theirs[:shared]).any(axis=1) if shared else False
            moved = np.flatnonzero(differing)
            mine, others = (
                Counter(map(tuple, [*rows[moved].tolist(), *rows[shared:].tolist()]))
                for rows in (ours, theirs)
            )
            beyond += [Mark(name, row) for row in (mine - others).elements()]
        return sorted(beyond)

    @cached_property
    def _marks_by_site(self) -> tuple[list[str], Addresses, Addresses, Addresses]:
        names = sorted(self.by_name.keys() - set(_NOT_MARKS))
        columns = [np.zeros(0, np.int64), *(self.rows(name)[:, 0] for name in names)]
        owners = np.repeat(np.arange(-1, len(names)), [len(column) for column in columns])
        indices = np.concatenate([np.arange(len(column)) for column in columns])
        sites = np.concatenate(columns)
        order = np.argsort(sites, kind="stable")
        return names, sites[order], owners[order], indices[order]


def _extents(program: Program) -> Iterator[tuple[str, range]]:
    for segment in program.segments:
        if is_table(segment.section.name) and segment.data:
            yield segment.section.name, range(segment.start, segment.end)
    symbols = program.symbols.by_name
    for name, (suffix, reader) in _BETWEEN_SYMBOLS.items():
        if not program.elf.is_image or program.named(name):
            continue
        if f"__start_{suffix}" in symbols and f"__stop_{suffix}" in symbols:
            yield name, range(symbols[f"__start_{suffix}"], symbols[f"__stop_{suffix}"])
        elif reader in symbols:
            raise BadInput(f"no symbol says where {name} is; use the vmlinux from the build tree")


def _read(program: Program, name: str, extent: range, layouts: list[str]) -> Table:
    data = program.read(extent.start, len(extent))
    if name == PARAVIRT:  # The last entry may lack its padding.
        data += bytes(-len(data) % 16)
    for layout in layouts:
        rows = _decode(data, extent.start, layout)
        if rows is not None and (len(layouts) == 1 or _all_in_code(program, rows[:, 0])):
            return Table(extent, layout, rows)
    raise Unsound(name, "the table fits no known layout")


def _decode(data: bytes, address: int, layout: str) -> Addresses | None:
    fields = layout.split()
    entry = np.dtype([(f"f{n}", "<" + field.replace("r", "i")) for n, field in enumerate(fields)])
    if len(data) % entry.itemsize:
        return None
    entries = np.frombuffer(data, entry)
    rows = np.empty((len(entries), len(fields)), np.int64)
    position = address + np.arange(len(entries)) * entry.itemsize
    for column, field in enumerate(fields):
        rows[:, column] = entries[f"f{column}"] + (position if field[0] == "r" else 0)
        position += int(field[1])
    return rows


def _all_in_code(program: Program, sites: Addresses) -> bool:
    found = np.zeros(len(sites), bool)
    for segment in program.code:
        found |= (sites >= segment.start) & (sites <= segment.end)
    return bool(found.all())
