"""Build the original with its checks in, as it must have been before it got its gates."""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...base.elf import RELA, SHF_COMPRESSED, SHT_RELA, STB_GLOBAL, SYMBOL, Elf, Section
from .. import tables
from ..code.instruction import Kind
from ..load.relocs import RELATIVE
from ..tables.layouts import is_table, orc_sp_reg
from ..verdict import Unsound
from . import checks
from .draft import SHF_INFO_LINK, serialised
from .relayout import ENTRY_SIZES, Line, Relayout
from .stubs import Reloc

_ORC_ENTRY = struct.Struct("<hhH")


def with_checks(original: Elf, stack_pointer: int) -> Elf:
    """Return the file. `stack_pointer` is the number that its ORC entries have for rsp."""
    if not original.symtab:
        raise Unsound(".symtab", "a module cannot do without it")
    for name in original.symbol_names:
        if name.startswith((checks.PREFIX, checks.ANSWER)):
            raise Unsound(f"symbol {name}", "the original has the name of a check")
    return _Relinked(original, original.symtab, stack_pointer).finished()


class _Relinked:
    def __init__(self, elf: Elf, symtab: Section, stack_pointer: int) -> None:
        self._elf, self._symtab, self._layout = elf, symtab, Relayout(elf)
        self._stack_pointer = stack_pointer
        self._headers = {section.index: section for section in elf.sections}
        self._contents = {s.index: bytearray(elf.content(s)) for s in elf.sections}
        self._values = [self._layout.moved(place, "start") for place in self._layout.places]

    def finished(self) -> Elf:
        relocs = {section: list(self._relocs(section)) for section in self._elf.sections}
        for section in self._elf.sections:
            if section.index in self._layout.lines:
                self._contents[section.index] = bytearray(self._layout.content(section.index))
            elif section.name.startswith(".debug_"):
                self._contents[section.index] = bytearray()
                self._headers[section.index] = replace(
                    section, flags=section.flags & ~SHF_COMPRESSED
                )
        sites, states = map(self._elf.find, (tables.ORC_ADDRESSES, tables.ORC_STATES))
        if sites and states:
            relocs[sites] += self._describe_pushes(sites, states)

        names = {it.target for each in relocs.values() for it in each if isinstance(it.target, str)}
        numbers = self._store_symbols(sorted(names))
        for section, each in relocs.items():
            rows = [(at, kind, numbers.get(to, to), addend) for at, kind, to, addend in each]
            if (table := self._table_for(section, is_needed=bool(rows))) is not None:
                self._contents[table] = bytearray(np.array(rows, RELA).tobytes())
        return Elf(serialised(self._elf, self._headers, self._contents))

    def _relocs(self, section: Section) -> Iterator[Reloc]:
        if section.index in self._layout.lines:
            for line in self._layout.lines[section.index].values():
                yield from self._relocs_in(line)
        elif not section.name.startswith(".debug_"):
            size = ENTRY_SIZES.get(section.name)
            names_instructions = is_table(section.name) and section.name != tables.ORC_ADDRESSES
            for reloc in self._layout.relocs_of(section):
                is_target = size and reloc.offset % size == 4
                yield self._moved(
                    reloc, "body" if is_target else "at" if names_instructions else "start"
                )

    def _relocs_in(self, line: Line) -> Iterator[Reloc]:
        for start, inserted in (line.start, line.on_entry), (line.body, line.check):
            for reloc in inserted.relocs:
                yield self._moved(reloc, "start", 4)._replace(offset=start + reloc.offset)
        it = line.linked.instruction
        for reloc in line.linked.relocs.values():
            part = "body" if it.kind in (Kind.JUMP, Kind.BRANCH) else "start"
            moved = self._moved(reloc, part, len(it.raw) - reloc.offset)
            yield moved._replace(offset=line.at + reloc.offset)

    def _moved(self, reloc: Reloc, part: str, to_end: int = 0) -> Reloc:
        """A relative field of an instruction counts from that instruction's end."""
        if isinstance(reloc.target, str):
            return reloc
        bias = to_end if reloc.type in RELATIVE else 0
        offset = self._layout.moved(self._layout.target(reloc, bias), part)
        return reloc._replace(addend=offset - bias - self._values[reloc.target])

    def _describe_pushes(self, sites: Section, states: Section) -> list[Reloc]:
        old = list(_ORC_ENTRY.iter_unpack(self._elf.content(states)[: states.size // 6 * 6]))
        # The loader puts an entry that only ends a section before any other at its address.
        rows = sorted(
            (
                (self._layout.target(reloc), state, reloc)
                for reloc in self._layout.relocs_of(sites)
                for state in old[reloc.offset // 4 :][:1]
            ),
            key=lambda row: (row[0], any(row[1])),
        )
        places, added = [place for place, *_ in rows], []
        for index, lines in self._layout.lines.items():
            for offset, line in lines.items():
                if not line.check.pushed or not (found := bisect_right(places, (index, offset))):
                    continue
                (section, _), (sp_offset, bp_offset, bits), reloc = rows[found - 1]
                if section != index or orc_sp_reg(bits) != self._stack_pointer:
                    continue
                for within, pushed in line.check.pushed.items():
                    addend = line.body + within - self._values[int(reloc.target)]
                    at = len(self._contents[sites.index])
                    added.append(reloc._replace(offset=at, addend=addend))
                    self._contents[sites.index] += bytes(4)
                    self._contents[states.index] += _ORC_ENTRY.pack(
                        sp_offset + pushed, bp_offset, bits
                    )
        return added

    def _store_symbols(self, imports: list[str]) -> dict[int | str, int]:
        """Move the symbols, and return the numbers of the imports that follow them."""
        symbols = self._elf.symbols.copy()
        for number, (index, start) in enumerate(self._layout.places):
            if index in self._layout.lines and (size := int(symbols["size"][number])):
                end = self._layout.end_of((index, start + size))
                symbols["size"][number] = end - self._values[number]
        symbols["value"] = self._values
        added = [(self._string(self._symtab.link, n), STB_GLOBAL << 4, 0, 0, 0, 0) for n in imports]
        self._contents[self._symtab.index] = bytearray(
            symbols.tobytes() + np.array(added, SYMBOL).tobytes()
        )
        return {name: number for number, name in enumerate(imports, len(symbols))}

    def _table_for(self, section: Section, is_needed: bool) -> int | None:
        for table in self._elf.sections:
            if table.type == SHT_RELA and table.info == section.index:
                return table.index
        if not is_needed:
            return None
        index, name = len(self._headers), f".rela{section.name}"
        self._string(self._elf.header.e_shstrndx, name)
        links = self._symtab.index, section.index
        self._headers[index] = Section(
            index, name, SHT_RELA, SHF_INFO_LINK, 0, 0, 0, *links, 8, RELA.itemsize
        )
        return index

    def _string(self, table: int, text: str) -> int:
        self._contents[table] += text.encode() + b"\0"
        return len(self._contents[table]) - len(text.encode()) - 1
