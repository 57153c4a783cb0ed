"""The shape that every kernel table naming text shares."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from ..cells import Addresses, CellMatrix, Cells
from ..errors import InputError
from ..program.fixups import NOWHERE
from ..program.program import Program, Region

if TYPE_CHECKING:
    from ..draft import Draft
    from ..patterns import PatternSet


@dataclass(frozen=True)
class Pointer:
    """A field of an entry that holds an address."""

    offset: int
    relative: bool = True  # 32 bits counted from the field itself, or else 64 absolute bits

    @property
    def size(self) -> int:
        return 4 if self.relative else 8


@dataclass(frozen=True)
class Entry:
    table: Table
    row: int  # -1 for an entry that the rewriter adds
    site: int
    target: int  # the second code address, in tables that have one
    raw: bytes


@dataclass(frozen=True)
class Form:
    """Bytes that may stand at `address` in the running kernel, in place of the stored ones."""

    address: int
    cells: Cells
    cause: str
    origin: str = "patched"
    entry: Entry | None = None
    source: int | None = None  # where the bytes were copied from


class Table:
    """A subclass says where its table is, how to check a layout, and what the kernel writes."""

    name: ClassVar[str]  # of the section
    bounds: ClassVar[tuple[str, str] | None] = None  # symbols, where an image has no such section
    strides: ClassVar[tuple[int, ...]] = (4,)  # the entry sizes to try
    site_pointer: ClassVar[Pointer] = Pointer(0)
    target_pointer: ClassVar[Pointer | None] = None
    longest_site = 1
    branches_to_target: ClassVar[bool] = False
    has_spans: ClassVar[bool] = False  # a site is a range of instructions that is patched whole
    may_fall_through: ClassVar[bool] = False  # a jump at a site may become a no-op
    pins: ClassVar[str | None] = None  # why a site cannot move, if it cannot

    def __init__(self, program: Program, region: Region, start: int, end: int, stride: int) -> None:
        self.program = program
        self.region = region
        self.start = start
        self.stride = stride
        rows = program.bytes_of(region)[start - region.start : end - region.start]
        self.rows = rows.reshape(-1, stride)
        self.sites = self.column(self.site_pointer)
        self.targets = (
            self.column(self.target_pointer) if self.target_pointer else np.zeros_like(self.sites)
        )
        self.live = np.flatnonzero(program.in_code(self.sites))

    @classmethod
    def find(cls, program: Program) -> Iterator[Self]:
        for region, start, end in cls._locations(program):
            strides = (stride for stride in cls.strides if (end - start) % stride == 0)
            layouts = (cls(program, region, start, end, stride) for stride in strides)
            table = next((layout for layout in layouts if layout.is_valid()), None)
            if table is None:
                raise InputError(
                    f"the entries of {region.section.name if not cls.bounds else cls.name} fit no "
                    "known layout; the file is damaged, or its kernel is not supported"
                )
            yield table

    @classmethod
    def _locations(cls, program: Program) -> Iterator[tuple[Region, int, int]]:
        regions = [region for region in program.regions if cls.is_named(region.section.name)]
        yield from ((region, region.start, region.end) for region in regions)
        if cls.bounds and program.is_image and not regions:
            start, end = map(program.kernel_symbol, cls.bounds)
            if start is not None and end is not None and start < end:
                region = program.region_at(start)
                if not region.start <= start < end <= region.end:
                    raise InputError(f"{cls.bounds[0]} lies in no section; get a fresh copy")
                yield region, start, end

    @classmethod
    def is_named(cls, section_name: str) -> bool:
        return section_name == cls.name

    def column(self, pointer: Pointer) -> Addresses:
        fields = self.start + pointer.offset + self.stride * np.arange(len(self.rows))
        if self.program.is_image:
            stored = self.rows[:, pointer.offset : pointer.offset + pointer.size]
            values = np.ascontiguousarray(stored).view(f"<i{pointer.size}")[:, 0].astype(np.int64)
            return np.where(values == 0, NOWHERE, fields + values) if pointer.relative else values
        relocations = self.program.relocations_of(self.region)
        row, offset = np.divmod(relocations["address"] - self.start, self.stride)
        here = (offset == pointer.offset) & (relocations["relative"] == pointer.relative)
        values = np.full(len(self.rows), NOWHERE, np.int64)
        values[row[here]] = relocations["target"][here]
        return values

    def entry(self, row: int) -> Entry:
        site, target = int(self.sites[row]), int(self.targets[row])
        return Entry(self, row, site, target, self.rows[row].tobytes())

    def is_valid(self) -> bool:
        """Whether the entries make sense at this stride. The kernel skips those that are zero."""
        return len(self.live) == np.count_nonzero(self.sites)

    def site_size(self, entry: Entry, draft: Draft) -> int:
        return self.longest_site

    def forms(self, entry: Entry, draft: Draft) -> Iterator[Form]:
        """Everything that the kernel may write because of this entry."""
        yield from ()

    def suspects(self, draft: Draft, patterns: PatternSet) -> Addresses:
        """The rows whose forms may hold a sequence. Large tables override this to work in bulk."""
        by_width: dict[int, tuple[list[int], list[int], list[Cells]]] = {}
        found = []
        for row in self.live.tolist():
            for form in self.forms(self.entry(row), draft):
                if not isinstance(form.cells, bytes) and bytes in map(type, form.cells):
                    found.append(row)  # slides are for the exact matcher
                    continue
                rows, addresses, cells = by_width.setdefault(len(form.cells), ([], [], []))
                rows.append(row)
                addresses.append(form.address)
                cells.append(list(form.cells))
        for rows, addresses, cells in by_width.values():
            before = self.program.gather(np.array(addresses), -patterns.reach, 0)
            found += [rows[i] for i in patterns.suspect_rows(before, np.array(cells, np.uint16))]
        return np.array(found, np.int64)

    def _suspect(self, patterns: PatternSet, rows: Addresses, *form: CellMatrix) -> Addresses:
        """Those of `rows` in which a sequence may arise when `form` is written at the site."""
        if not len(rows):
            return rows
        before = self.program.gather(self.sites[rows], -patterns.reach, 0)
        return rows[patterns.suspect_rows(before, *form)]


def row_of(*cells: int) -> CellMatrix:
    """The same cells for every row."""
    return np.array([cells], np.uint16)
