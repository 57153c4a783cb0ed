"""Build an ELF file from the original, with the added sections and symbols of another."""

import struct
from collections.abc import Mapping
from dataclasses import astuple, replace

import numpy as np

from ...base.addresses import align_up
from ...base.elf import (
    HEADER_SIZE,
    RELA,
    SHN_UNDEF,
    SHT_NOBITS,
    SHT_RELA,
    STB_GLOBAL,
    STT_FUNC,
    SYMBOL,
    Elf,
    Section,
)
from ..verdict import Unsound
from .stubs import Reloc

_STT_SECTION, SHF_INFO_LINK = 3, 0x40
_SECTION_HEADER = struct.Struct("<IIQqQQIIQQ")
_E_SHOFF, _E_SHNUM = slice(0x28, 0x30), slice(0x3C, 0x3E)


class Draft:
    """The original while it is changed. Whatever is added gets the index that it has in `like`.

    Nothing else is taken from that file, except its tables of strings.
    """

    def __init__(self, original: Elf, like: Elf) -> None:
        if original.symtab is None or like.symtab is None:
            raise Unsound(".symtab", "a module cannot do without it")
        self._original, self._like, self._symtab = original, like, original.symtab
        self._headers = {section.index: section for section in original.sections}
        self.contents = {s.index: bytearray(original.content(s)) for s in original.sections}
        # Local symbols come first, so the new ones renumber all others.
        self._first_global = original.symtab.info
        self._new_locals = max(min(like.symtab.info, len(like.symbols)) - self._first_global, 0)
        self._symbols = {self._number(n): s for n, s in enumerate(original.symbols.tolist())}
        self._by_name: dict[str, int] = {}
        self._indexes_in_like = {name: index for index, name in enumerate(like.symbol_names)}
        self._relocs = {
            table.index: [
                (offset, kind, self._number(symbol), addend)
                for offset, kind, symbol, addend in original.relocs(table).tolist()
            ]
            for table in original.sections
            if table.type == SHT_RELA
        }

    def add_section(self, name: str, kind: int, flags: int, alignment: int) -> int:
        """Add an empty section, and return its index."""
        added = self._like.sections[len(self._original.sections) :]
        index = next((section.index for section in added if section.name == name), None)
        if index is None:
            raise Unsound(name, "confining adds this section, but it is missing")
        self._headers[index] = Section(index, name, kind, flags, 0, 0, 0, 0, 0, alignment, 0)
        self.contents[index] = bytearray()
        return index

    def add_section_symbol(self, index: int) -> None:
        """Let relocations name an added section."""
        symbols, name = self._like.symbols, self._headers[index].name
        found = np.flatnonzero((symbols["info"] == _STT_SECTION) & (symbols["section"] == index))
        number = int(found[0]) if len(found) else None
        self._by_name[name] = self._add_symbol(name, number, _STT_SECTION, index)

    def add_function(self, name: str, section: int, extent: range) -> None:
        """Add a local function symbol."""
        self._add_symbol(name, self._indexes_in_like.get(name), STT_FUNC, section, extent)

    def relocate(self, section: int, relocs: list[Reloc]) -> None:
        """Add relocations to a section, in place of any that it has at their offsets."""
        if relocs:
            table, offsets = self._table_for(section), {reloc.offset for reloc in relocs}
            self._relocs[table] = [row for row in self._relocs[table] if row[0] not in offsets]
            self._relocs[table] += [(at, t, self._symbol(to), add) for at, t, to, add in relocs]

    def keep_entries(self, section: int, size: int, kept: list[int]) -> None:
        """Remove all other entries of a table, with their relocations."""
        content, table = self.contents[section], self._table_for(section)
        self.contents[section] = bytearray().join(content[n * size :][:size] for n in kept)
        moves = {was: (now - was) * size for now, was in enumerate(kept)}
        self._relocs[table] = [
            (offset + moves[offset // size], kind, symbol, addend)
            for offset, kind, symbol, addend in self._relocs[table]
            if offset // size in moves
        ]

    def finished(self) -> Elf:
        """Return the file. Raise Unsound if `like` has added something else in between."""
        if (extra := _first_missing(self._headers)) is not None:
            raise Unsound(self._like.sections[extra].name, "confining does not add this section")
        extra = _first_missing(self._symbols)
        if extra is not None:
            name = self._like.symbol_names[extra]
            raise Unsound(f"symbol {name}", "confining does not add this symbol")
        symbols = [symbol for _, symbol in sorted(self._symbols.items())]
        self.contents[self._symtab.index] = bytearray(np.array(symbols, SYMBOL).tobytes())
        first_global = self._first_global + self._new_locals
        self._headers[self._symtab.index] = replace(self._symtab, info=first_global)
        for index, rows in self._relocs.items():
            # The order means nothing, but sections that are not loaded are compared as bytes.
            theirs = self._like.relocs(self._like.sections[index]).tolist()
            rows = theirs if sorted(theirs) == sorted(rows) else rows
            self.contents[index] = bytearray(np.array(rows, RELA).tobytes())
        for index in (self._symtab.link, self._original.header.e_shstrndx):
            strings = self._like.content(self._like.sections[index])
            if not strings.startswith(self.contents[index]):
                raise Unsound(self._headers[index].name, "the section's content differs")
            self.contents[index] = bytearray(strings)
        return Elf(serialised(self._original, self._headers, self.contents))

    def _number(self, symbol: int) -> int:
        return symbol + self._new_locals * (symbol >= self._first_global)

    def _symbol(self, target: int | str) -> int:
        """Return the index of a symbol of the original, of an added section or of an import."""
        if isinstance(target, int):
            return self._number(target)
        if target not in self._by_name:
            number = self._indexes_in_like.get(target)
            if number is None or target not in self._original.symbol_names:
                number = self._add_symbol(target, number, STB_GLOBAL << 4, SHN_UNDEF)
            self._by_name[target] = number
        return self._by_name[target]

    def _add_symbol(
        self, name: str, index: int | None, info: int, section: int, extent: range = range(0)
    ) -> int:
        if index is None or index in self._symbols:
            raise Unsound(f"symbol {name}", "confining adds this symbol, but it is missing")
        string = int(self._like.symbols["name"][index])
        self._symbols[index] = (string, info, 0, section, extent.start, len(extent))
        return index

    def _table_for(self, section: int) -> int:
        """Return the relocation section of a section, which is added if there is none."""
        for index in self._relocs:
            if self._headers[index].info == section:
                return index
        index = self.add_section(f".rela{self._headers[section].name}", SHT_RELA, SHF_INFO_LINK, 8)
        self._headers[index] = replace(
            self._headers[index], link=self._symtab.index, info=section, entry_size=RELA.itemsize
        )
        self._relocs[index] = []
        return index


def serialised(
    original: Elf, sections: Mapping[int, Section], contents: Mapping[int, bytearray]
) -> bytes:
    """Return a file with the original's header and these sections, by their indexes."""
    data, headers = bytearray(original.data[:HEADER_SIZE]), b""
    names = contents[original.header.e_shstrndx]
    for index, section in sorted(sections.items()):
        data += bytes(align_up(len(data), 8) - len(data))
        size = section.size if section.type == SHT_NOBITS else len(contents[index])
        _, _, *fields = astuple(replace(section, offset=len(data), size=size))
        name = names.find(section.name.encode() + b"\0")
        if name < 0:
            raise Unsound(section.name, "the section's name is not text")
        headers += _SECTION_HEADER.pack(name, *fields)
        data += contents[index]
    data[_E_SHOFF] = len(data).to_bytes(8, "little")
    data[_E_SHNUM] = len(sections).to_bytes(2, "little")
    return bytes(data + headers)


def _first_missing(numbered: Mapping[int, object]) -> int | None:
    return next((index for index in range(len(numbered)) if index not in numbered), None)
