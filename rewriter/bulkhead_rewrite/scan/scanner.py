"""Searching a draft: anywhere, for the audit, or around one edit, for the planner."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ..cells import ANY, OPAQUE, Addresses, CellMatrix
from ..draft import Draft
from ..patterns import PatternSet
from ..program.program import Region
from ..tables.alternatives import Alternatives
from ..tables.static_calls import StaticCalls
from ..tables.table import Form
from .matcher import Hit, match

SECTION_END = "whatever the loader places after the section"


class Scanner:
    def __init__(self, draft: Draft, patterns: PatternSet) -> None:
        self.draft = draft
        self.program = draft.program
        self.patterns = patterns

    def hits_over(self, start: int, end: int) -> list[Hit]:
        """Every hit that overlaps a range, in every way that it can appear."""
        region, reach = self.program.region_at(start), self.patterns.reach
        low, high = start - reach, end + reach
        stored = self.draft.stored_cells(region, low, high)
        hits = match(self.patterns, low, stored, list(self._forms_over(region, low, high)))
        return [hit for hit in hits if hit.start < end and hit.end > start]

    def all_hits(self) -> list[Hit]:
        """Every hit of an unchanged draft. Bulk searches pick the windows to match exactly."""
        hits = list(self._stored_hits())
        for start, end in sorted(set(self._suspect_windows())):
            hits += [hit for hit in self.hits_over(start, end) if hit.origin != "file"]
        in_code = self.program.in_code(np.array([hit.start for hit in hits], np.int64))
        hits = [hit for hit, inside in zip(hits, in_code.tolist(), strict=True) if inside]
        return sorted(hits, key=lambda hit: (hit.start, hit.rank))

    def unresolved_fields(self) -> int:
        """How many relocated fields depend on where the code is loaded."""
        return 0 if self.program.is_image else int((self._relocated_cells > 255).any(axis=1).sum())

    def is_counted(self, function: int) -> bool:
        """Whether call-depth tracking would fill the padding before a function."""
        return self.draft.counted.get(function, function in self._callee_set)

    @cached_property
    def indirect_callees(self) -> Addresses:
        """Functions that only become call targets as the kernel patches itself."""
        tables: list[Alternatives | StaticCalls] = [*self.draft.tables.of(Alternatives)]
        tables += self.draft.tables.of(StaticCalls)
        return np.concatenate([np.empty(0, np.int64), *(t.callees(self.draft) for t in tables)])

    @cached_property
    def _callees(self) -> Addresses:
        call_sites = self.draft.tables.call_sites
        if not call_sites or not self.program.is_image:
            return np.empty(0, np.int64)
        callees = np.unique(np.concatenate([call_sites.callees, self.indirect_callees]))
        return callees[self.program.in_code(callees)]

    @cached_property
    def _callee_set(self) -> frozenset[int]:
        return frozenset(self._callees.tolist())

    def _forms_over(self, region: Region, start: int, end: int) -> Iterator[Form]:
        draft = self.draft
        for entry in draft.entries_over(start, end):
            yield from entry.table.forms(entry, draft)
        if not self.program.is_image:
            for fixup in draft.fixups_over(start, end):
                cells = draft.field_cells(fixup)
                if cells[0] != OPAQUE:
                    yield Form(fixup.address, cells, "relocation", "relocated")
            if start < draft.ends[region] < end:
                for cells in self._successors:
                    yield Form(draft.ends[region], cells, SECTION_END, "relocated")
        elif call_sites := draft.tables.call_sites:
            for function in range(start + 1, end + call_sites.padding_size):
                if self.is_counted(function) and (form := call_sites.padding_form(function, draft)):
                    yield form

    @cached_property
    def _successors(self) -> list[bytes]:
        """What may follow a section of an object: alignment, which is zero, or other code."""
        starts = {
            self.program.read(region.start, self.patterns.reach) for region in self.program.code
        }
        return [bytes(self.patterns.reach), *sorted(starts)]

    def _stored_hits(self) -> Iterator[Hit]:
        for region in self.program.code:
            # In an image the next section follows at once, so a sequence can run on into it.
            size = region.section.size + self.patterns.reach * self.program.is_image
            stored = self.program.file_bytes[region.section.offset :][:size]
            for encoding, offsets in self.patterns.search(stored):
                for offset in offsets[offsets < region.section.size].tolist():
                    cells = tuple(stored[offset : offset + len(encoding.accepts)].tolist())
                    yield Hit(region.start + offset, encoding.pattern, cells)

    def _suspect_windows(self) -> Iterator[tuple[int, int]]:
        draft, patterns = self.draft, self.patterns
        for table in draft.tables.all:
            for row in np.unique(table.suspects(draft, patterns)).tolist():
                entry = table.entry(row)
                yield entry.site, entry.site + max(table.site_size(entry, draft), 1)
        if call_sites := draft.tables.call_sites:
            for function in call_sites.suspect_paddings(self._callees, patterns).tolist():
                yield function - call_sites.padding_size, function
        fields = self._suspect_sliding() if self.program.is_image else self._suspect_relocated()
        yield from ((address, address + 4) for address in fields.tolist())
        if not self.program.is_image:
            for region in self.program.code:
                tail = self.program.read(
                    max(region.end - patterns.reach, region.start), patterns.reach
                )
                if any(byte in patterns.first_bytes for byte in tail):
                    yield region.end - 1, region.end

    def _suspect_sliding(self) -> Addresses:
        found = []
        for direction in (+1, -1):
            fields = self.program.fixup_addresses[self.program.fixups["slide"] == direction]
            values = self.program.rel32_targets(fields) - fields - 4
            before = self.program.gather(fields, -self.patterns.reach, 0)
            rows = self.patterns.suspect_slides(before, values, direction, self._after(fields + 4))
            found.append(fields[rows])
        return np.concatenate(found)

    @cached_property
    def _relocated_cells(self) -> CellMatrix:
        fixups, placement = self.program.fixups, self.program.placement
        return np.where(
            fixups["relative"][:, None],
            placement.distances(self.program.fixup_addresses, fixups["target"]),
            placement.absolutes(fixups["target"]),
        )

    def _suspect_relocated(self) -> Addresses:
        foreseen = self._relocated_cells[:, 0] != OPAQUE
        fields, cells = self.program.fixup_addresses[foreseen], self._relocated_cells[foreseen]
        # The bytes before a field may be the end of another, which that one's row covers.
        before = self.program.gather(fields, -self.patterns.reach, 0)
        return np.take(fields, self.patterns.suspect_rows(before, cells))

    def _after(self, addresses: Addresses) -> CellMatrix:
        """The stored bytes from each address on, until a site or a slide makes them uncertain."""
        cells = self.program.gather(addresses, 0, self.patterns.reach)
        positions = addresses[:, None] + np.arange(self.patterns.reach)
        next_sliding_bytes = self.program.fixup_addresses + 2
        for starts in (next_sliding_bytes, *(t.sites[t.live] for t in self.draft.tables.all)):
            sites = np.append(np.sort(starts), 0)
            cells[positions >= sites[np.searchsorted(sites[:-1], addresses)][:, None]] = ANY
        return cells
