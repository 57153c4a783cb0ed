"""The shape that every kernel table naming text shares."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np

from ..cells import Addresses, CellMatrix, Cells
from ..errors import InputError
from ..program.fixups import NOWHERE, Fixups
from ..program.program import Program, Region

if TYPE_CHECKING:
    from ..draft import Draft
    from ..sieve import Sieve


class Pointer(NamedTuple):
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


class Form(NamedTuple):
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
    constant_forms: ClassVar[tuple[bytes, ...]] = ()  # all that `forms` writes beside fields
    may_fall_through: ClassVar[bool] = False  # a jump at a site may become a no-op
    pins: ClassVar[str | None] = None  # why a site cannot move, if it cannot

    def __init__(
        self, program: Program, region: Region, start: int, end: int, stride: int, pointers: Fixups
    ) -> None:
        self.program, self.region = program, region
        self.start, self.end, self.stride = start, end, stride
        first = region.section.offset + start - region.start
        self.rows = program.file_bytes[first : first + end - start].reshape(-1, stride)
        self.sites = self._column(self.site_pointer, pointers)
        if self.target_pointer:
            self.targets = self._column(self.target_pointer, pointers)
        else:
            self.targets = np.zeros(len(self.sites), np.int64)
        self.live: Addresses = program.in_code(self.sites).nonzero()[0]
        if self.has_spans and self._relocates_lengths(pointers):
            self.live = self.live[:0]  # so that this layout is not valid

    def _relocates_lengths(self, pointers: Fixups) -> bool:
        """Whether the loader writes past an entry's addresses, which take eight bytes."""
        inside = slice(*pointers.address.searchsorted((self.start, self.end)))
        ends = (pointers.address[inside] - self.start) % self.stride + pointers.size[inside]
        return bool(np.count_nonzero(ends > 8))

    @classmethod
    def find(cls, program: Program, regions: Sequence[Region], pointers: Fixups) -> Iterator[Self]:
        """The tables in `regions`, which bear the name. In an object `pointers` fill them in."""
        for region, start, end in cls._locations(program, regions):
            for stride in cls.strides:
                if (end - start) % stride == 0:
                    table = cls(program, region, start, end, stride, pointers)
                    if table.is_valid():
                        yield table
                        break
            else:
                raise InputError(
                    f"the entries of {region.section.name if not cls.bounds else cls.name} fit no "
                    "known layout; the file is damaged, or its kernel is not supported"
                )

    @classmethod
    def _locations(
        cls, program: Program, regions: Sequence[Region]
    ) -> Iterator[tuple[Region, int, int]]:
        for region in regions:
            yield region, region.start, region.end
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

    def _column(self, pointer: Pointer, pointers: Fixups) -> Addresses:
        fields = np.arange(self.start + pointer.offset, self.end, self.stride)
        if self.program.is_image:
            stored = self.rows[:, pointer.offset : pointer.offset + pointer.size]
            values = stored.view(f"<i{pointer.size}")[:, 0].astype(np.int64)
            return np.where(values == 0, NOWHERE, fields + values) if pointer.relative else values
        if not pointers:
            return np.full_like(fields, NOWHERE)
        rows, is_filled = pointers.find(fields)
        is_filled &= pointers.relative.take(rows) == pointer.relative
        return pointers.target.take(rows) * is_filled

    def entry(self, row: int) -> Entry:
        site, target = self.sites.item(row), self.targets.item(row)
        return Entry(self, row, site, target, self.rows[row].tobytes())

    @property
    def is_patched(self) -> bool:
        return type(self).forms is not Table.forms

    def is_valid(self) -> bool:
        """Whether the entries make sense at this stride. The kernel skips those that are zero."""
        return len(self.live) == np.count_nonzero(self.sites)

    def site_size(self, entry: Entry, draft: Draft) -> int:
        return self.longest_site

    def forms(self, entry: Entry, draft: Draft) -> Iterator[Form]:
        """Everything that the kernel may write because of this entry."""
        yield from ()

    @classmethod
    def has_inert_constants(cls, sieve: Sieve) -> bool:
        return all(map(sieve.is_inert, cls.constant_forms))

    def suspects(self, draft: Draft, sieve: Sieve) -> list[int]:
        """The rows whose forms may hold a sequence, unless it starts with an opening."""
        if self.has_inert_constants(sieve):
            return self._suspect_fields(draft, sieve)
        return self._suspect_forms(draft, sieve, self.live.tolist())

    def _suspect_fields(self, draft: Draft, sieve: Sieve) -> list[int]:
        """The same in bulk, given that the constant forms are harmless."""
        return []

    def _suspect_forms(self, draft: Draft, sieve: Sieve, rows: Iterable[int]) -> list[int]:
        def is_suspect(form: Form) -> bool:
            cells = (*draft.read(form.address - 1, 1), *form.cells)
            return bytes in map(type, cells) or sieve.may_start_in(cells)

        return [row for row in rows if any(map(is_suspect, self.forms(self.entry(row), draft)))]

    def _suspect_branches(
        self, sieve: Sieve, rows: Addresses, ends: Addresses, targets: Addresses
    ) -> list[int]:
        """Those of `rows` in which a sequence may start in the displacement from end to target."""
        known = self.program.placement.foreseeable(ends, targets)
        if not len(known):
            return []
        cells = self.program.placement.distances(ends.take(known), targets.take(known))
        found: list[int] = rows.take(known.take(sieve.suspect_rows(cells))).tolist()
        return found


def row_of(*cells: int) -> CellMatrix:
    """The same cells for every row."""
    return np.array([cells], np.uint16)
