""".altinstructions: code that the kernel swaps in, by processor feature (apply_alternatives).

With 12-byte entries (as in 6.1) the kernel adjusts a replacement only if it is one call or jump.
With 14-byte entries (as in 6.12) it adjusts every displacement that leaves the replacement.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import dropwhile
from typing import TYPE_CHECKING

import numpy as np
from iced_x86 import Decoder, Mnemonic
from numpy.typing import NDArray

from ..cells import ANY, Addresses, Cell, Cells, fits, little_endian, sliding
from ..program.fixups import NOWHERE
from ..x86 import CALL, INT3, JMP, JMP_SHORT, NOP, NOPS, nops, traps
from .branch_forms import BranchTable
from .paravirt import native_target, native_targets
from .table import Entry, Form, Pointer, Table

if TYPE_CHECKING:
    from ..draft import Draft
    from ..sieve import Sieve

REPLACEMENTS = ".altinstr_replacement"
_DIRECT_CALL = 2  # ALT_FLAG_DIRECT_CALL


class Alternatives(Table):
    name = ".altinstructions"
    strides = (12, 14)
    target_pointer = Pointer(4)
    has_spans = may_fall_through = True
    constant_forms = tuple(bytes([opcode]) for opcode in (CALL, JMP, JMP_SHORT, INT3))

    def is_valid(self) -> bool:
        site_sizes, sizes = self.rows[:, -2], self.rows[:, -1]
        self.longest_site = max(max(site_sizes.tobytes()), 1)
        is_sound = self.program.in_code(self.sites + site_sizes, inclusive=True)
        is_sound &= self.program.in_code(self.targets + sizes - 1) | (sizes == 0)
        is_sound &= sizes <= site_sizes
        return len(self.live) == len(self.rows) == np.count_nonzero(is_sound)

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
        """The same for every row of an unchanged draft."""
        is_call = (self.rows[:, -1] >= 5) & (self.program.bytes_at(self.targets) == CALL)
        return np.where(is_call | self._direct_calls(), self._branch_targets(), NOWHERE)

    def _direct_calls(self) -> NDArray[np.bool_]:
        return (self.rows[:, 10] & _DIRECT_CALL * self.adjusts_everything).astype(bool)

    def _branch_targets(self) -> Addresses:
        """For each row, where its replacement leads if it starts with a call or jump."""
        stored = self.program.rel32_targets(self.targets + 1)
        return np.where(self._direct_calls(), native_targets(self.sites, self.program), stored)

    def _suspect_fields(self, draft: Draft, sieve: Sieve) -> list[int]:
        """Nearly every replacement is one branch, or code that is the same wherever it runs."""
        if not _padding_is_inert(sieve, self.longest_site):
            return self._suspect_forms(draft, sieve, self.live.tolist())
        branches: list[int] = []
        irregular: list[int] = []
        disturbed = self._disturbed_bytes(draft)
        starts, sizes = self.targets.tolist(), self.rows[:, -1].tolist()
        for row, is_direct in enumerate(self._direct_calls().tolist()):
            start, size = starts[row], sizes[row]
            code = self.program.read(start, size)
            if is_direct:
                branches.append(row)
            elif size == 5 and code[0] in (CALL, JMP):
                # The loader's value for the displacement is replaced, but a slide is not.
                checked = range(start, start + (size if self.program.is_image else 1))
                (branches if disturbed.isdisjoint(checked) else irregular).append(row)
            elif not disturbed.isdisjoint(range(start, start + size)) or not _is_plain(code, sieve):
                irregular.append(row)

        found = []
        if branches:
            rows, call_sites = np.array(branches), draft.tables.call_sites
            ends, targets = self.sites.take(rows) + 5, self._branch_targets().take(rows)
            found += self._suspect_branches(sieve, rows, ends, targets)
            if call_sites:
                found += self._suspect_branches(sieve, rows, ends, call_sites.counted(targets))
            # One that leads back into its replacement keeps its stored displacement.
            found += rows[abs(targets - self.targets.take(rows)) <= 5].tolist()
        return found + self._suspect_forms(draft, sieve, irregular)

    def _disturbed_bytes(self, draft: Draft) -> set[int]:
        """The bytes of replacements that a relocation or another table changes first."""
        used = self.targets[self.rows[:, -1] > 0].tolist()
        if not used:
            return set()
        low, high, fixups = min(used) - 8, max(used) + self.longest_site, self.program.fixups
        near = slice(*fixups.address.searchsorted((low, high)))
        # In an image, a relocation that does not slide has been applied for good.
        changing = (fixups.slide[near] != 0) | (not self.program.is_image)
        starts, sizes = fixups.address[near][changing], fixups.size[near][changing]
        spans = list(zip(starts.tolist(), sizes.tolist(), strict=True))
        for table in draft.tables.of(BranchTable):
            sites = table.sites[(table.sites >= low) & (table.sites < high)]
            spans += [(site, table.longest_site) for site in sites.tolist()]
        return {address for start, size in spans for address in range(start, start + size)}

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
            for code in inner.table.constant_forms:
                yield [*cells[:first], *code, *cells[first + len(code) :]]
            now = draft.rel32_target(entry.target + last - 4)
            for _, target in inner.table.destinations_of(now, draft):
                moved = self.program.placement.distance(entry.site + last, target)
                yield [*cells[: last - 4], *moved, *cells[last:]]


def replacement_size(entry: Entry) -> int:
    return entry.raw[-1]


def replacement_end(entry: Entry) -> int:
    return entry.target + replacement_size(entry)


def with_sizes(entry: Entry, site: int, replacement: int) -> bytes:
    return entry.raw[:-2] + bytes([site, replacement])


@lru_cache(maxsize=1024)
def _is_plain(code: bytes, sieve: Sieve) -> bool:
    """Whether a replacement needs no adjusting, and is inert however its no-ops are merged."""
    cells = list(code)
    for instruction in Decoder(64, code):
        if instruction.mnemonic == Mnemonic.NOP:
            cells[instruction.ip : instruction.next_ip] = [ANY] * instruction.len
    rest = tuple(dropwhile(ANY.__eq__, cells))  # leading no-ops are inert like all padding
    is_call = code[:1] == bytes([CALL])
    return not (is_call or _displacements(code)) and sieve.is_inert(rest) and sieve.is_inert(code)


@cache
def _padding_is_inert(sieve: Sieve, longest: int) -> bool:
    sizes = range(max(longest + 1, len(NOPS)))
    return all(sieve.is_inert(_long_nop(size, jumps)) for size in sizes for jumps in (False, True))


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
