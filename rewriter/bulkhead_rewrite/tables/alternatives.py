""".altinstructions: code that the kernel swaps in, by processor feature (apply_alternatives).

With 12-byte entries (as in 6.1) the kernel adjusts a replacement only if it is one call or jump.
With 14-byte entries (as in 6.12) it adjusts every displacement that leaves the replacement.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from iced_x86 import Decoder, Mnemonic

from ..cells import Addresses, Cell, Cells, fits, little_endian, sliding
from ..program.fixups import NOWHERE
from ..x86 import CALL, JMP, JMP_SHORT, NOP, NOPS, nops, traps
from .branch_forms import BranchTable
from .paravirt import native_target
from .table import Entry, Form, Pointer, Table

if TYPE_CHECKING:
    from ..draft import Draft

REPLACEMENTS = ".altinstr_replacement"
_DIRECT_CALL = 2  # ALT_FLAG_DIRECT_CALL


class Alternatives(Table):
    name = ".altinstructions"
    strides = (12, 14)
    target_pointer = Pointer(4)
    has_spans = may_fall_through = True

    def is_valid(self) -> bool:
        site_sizes, sizes = self.rows[:, -2].astype(int), self.rows[:, -1].astype(int)
        self.longest_site = int(site_sizes.max(initial=1))
        in_code = self.program.in_code
        return (
            len(self.live) == len(self.rows)
            and bool(in_code(self.sites + site_sizes, inclusive=True).all())
            and bool(in_code((self.targets + sizes - 1)[sizes > 0]).all())
            and bool((sizes <= site_sizes).all())
        )

    @property
    def adjusts_everything(self) -> bool:
        return self.stride == 14

    def site_size(self, entry: Entry, draft: Draft) -> int:
        return entry.raw[-2]

    def is_direct_call(self, entry: Entry) -> bool:
        """Whether the kernel ignores the replacement and calls what the site's pointer holds."""
        return self.adjusts_everything and bool(entry.raw[10] & _DIRECT_CALL)

    def users_of(self, start: int, end: int, draft: Draft) -> list[Entry]:
        """The entries whose replacements overlap a range."""
        overlay = draft.entries[self]
        rows = np.flatnonzero((self.targets < end) & (self.targets + self.rows[:, -1] > start))
        entries = [e for e in map(self.entry, rows.tolist()) if e not in overlay.removed]
        entries += [e for e in overlay.added if e.target < end and replacement_end(e) > start]
        return [entry for entry in entries if replacement_size(entry)]

    def forms(self, entry: Entry, draft: Draft) -> Iterator[Form]:
        size = self.site_size(entry, draft)
        if self.adjusts_everything:
            siblings = draft.entries[self].between(entry.site, entry.site + 1)
            size = max(self.site_size(sibling, draft) for sibling in [entry, *siblings])
        for offset, code in _merged_nops(draft.read(entry.site, size), self.adjusts_everything):
            yield Form(entry.site + offset, code, "merged no-ops", entry=entry)
        for code, cells in self._replacements(entry, draft):
            padded = [*cells, *[NOP] * (size - len(cells))]
            for offset, merged in _merged_nops(code.ljust(size, b"\x90"), self.adjusts_everything):
                padded[offset : offset + len(merged)] = merged
            yield Form(entry.site, padded, "alternative", entry=entry, source=entry.target)

    def callee(self, entry: Entry, draft: Draft) -> int:
        """The function that the replacement starts by calling, if any."""
        if self.is_direct_call(entry):
            return native_target(entry.site, draft)
        if replacement_size(entry) >= 5 and draft.read(entry.target, 1)[0] == CALL:
            return draft.rel32_target(entry.target + 1)
        return NOWHERE

    def callees(self, draft: Draft) -> Addresses:
        return np.array(
            [self.callee(self.entry(row), draft) for row in self.live.tolist()], np.int64
        )

    def _replacements(self, entry: Entry, draft: Draft) -> Iterator[tuple[bytes, Cells]]:
        """Each way the replacement may look at the site, with bytes of the same shape."""
        distance = self.program.placement.distance
        if self.is_direct_call(entry):
            yield b"", b""
            code = bytes([CALL, 0, 0, 0, 0])
            cells: list[Cell] = [CALL, *distance(entry.site + 5, self.callee(entry, draft))]
        else:
            code = draft.read(entry.target, replacement_size(entry))
            cells = self._adjusted(entry, code, draft)
        yield code, cells
        call_sites, callee = draft.tables.call_sites, self.callee(entry, draft)
        if call_sites and callee != NOWHERE and callee not in call_sites.uncounted:
            counted = distance(entry.site + 5, callee - call_sites.padding_size)
            yield code, [CALL, *counted, *cells[5:]]
        if not self.is_direct_call(entry):
            yield from ((code, variant) for variant in self._patched_first(entry, cells, draft))

    def _adjusted(self, entry: Entry, code: bytes, draft: Draft) -> list[Cell]:
        start, end = entry.target, replacement_end(entry)
        cells = draft.loaded_cells(start, end)
        is_one_branch = len(code) == 5 and code[0] in (CALL, JMP)
        if not is_one_branch and not self.adjusts_everything:
            return cells
        for first, field, last in [(0, 1, 5)] if is_one_branch else _displacements(code):
            target = draft.rel32_target(start + field)
            target += (last - field - 4) * (target != NOWHERE)
            if start <= target <= end and self.adjusts_everything:
                continue
            moved = self.program.placement.distance(entry.site + last, target)
            for fixup in draft.fixups.between(start + field, start + field + 1):
                moved = sliding(bytes(moved), fixup.slide) if fixup.slide else moved  # type: ignore[arg-type]
            cells[field : field + 4] = moved
            if code[first] == JMP and self.program.placement.is_fixed(entry.site, target):
                short = target - (entry.site + first + 2)
                if fits(short, 1) and (self.adjusts_everything or target >= entry.site):
                    filler = traps(3) if self.adjusts_everything else NOPS[3]
                    cells[first:last] = [JMP_SHORT, *little_endian(short, 1), *filler]
        return cells

    def _patched_first(self, entry: Entry, cells: Cells, draft: Draft) -> Iterator[Cells]:
        """Returns and retpolines in a replacement are patched before it is copied."""
        size = replacement_size(entry)
        for inner in draft.entries_over(entry.target, entry.target + size) if size >= 5 else ():
            if not isinstance(inner.table, BranchTable):
                continue
            first = inner.site - entry.target
            last = first + inner.table.site_size(inner, draft)
            for code in inner.table.replacements:
                yield [*cells[:first], *code, *cells[first + len(code) :]]
            now = np.array([draft.rel32_target(entry.target + last - 4)])
            for _, targets in inner.table.destinations(now, draft):
                moved = self.program.placement.distance(entry.site + last, int(targets[0]))
                yield [*cells[: last - 4], *moved, *cells[last:]]


def replacement_size(entry: Entry) -> int:
    return entry.raw[-1]


def replacement_end(entry: Entry) -> int:
    return entry.target + replacement_size(entry)


def with_sizes(entry: Entry, site: int, replacement: int) -> bytes:
    return entry.raw[:-2] + bytes([site, replacement])


@lru_cache(maxsize=1024)
def _displacements(code: bytes) -> list[tuple[int, int, int]]:
    """The start, field and end of each instruction with a 32-bit relative field."""
    decoder, found = Decoder(64, code), []
    for instruction in decoder:
        offsets = decoder.get_constant_offsets(instruction)
        if instruction.is_ip_rel_memory_operand:
            found.append(
                (instruction.ip, instruction.ip + offsets.displacement_offset, instruction.next_ip)
            )
        elif instruction.is_jmp_near or instruction.is_jcc_near or instruction.is_call_near:
            found.append((instruction.ip, instruction.next_ip - 4, instruction.next_ip))
    return found


@lru_cache(maxsize=1024)
def _merged_nops(code: bytes, any_nop: bool) -> list[tuple[int, bytes]]:
    """Where the kernel merges runs of no-ops, and into what (optimize_nops)."""
    runs: list[list[int]] = []
    for instruction in Decoder(64, code):
        if instruction.mnemonic == Mnemonic.NOP and (any_nop or instruction.len == 1):
            if runs and runs[-1][1] == instruction.ip:
                runs[-1][1] = instruction.next_ip
            else:
                runs.append([instruction.ip, instruction.next_ip])
    merged = ((start, _long_nop(end - start, any_nop)) for start, end in runs)
    return [(start, nop) for start, nop in merged if not code.startswith(nop, start)]


def _long_nop(size: int, may_jump: bool) -> bytes:
    if not may_jump:
        return nops(size)
    if size < len(NOPS):
        return NOPS[size]
    jump = bytes([JMP_SHORT, size - 2]) if size < 128 else bytes([JMP]) + little_endian(size - 5, 4)
    return jump + traps(size - len(jump))
