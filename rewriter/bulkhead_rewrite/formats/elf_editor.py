"""Editing the sections, symbols and relocations of an ELF file, for rewriting and for confining.

Whatever is not edited keeps its bytes. Section indices never change, and nothing that a segment
loads moves. Symbol indices hold until `finish`, and change there only if a local symbol was added.
"""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from . import elf
from .elf import Elf, Place, Rela, Section

_MAX_FILE_ALIGNMENT = 4096
_TABLE_ALIGNMENT = 8  # of RELA sections, and of the section header table


class RelaRow(NamedTuple):
    """Where the source file lists a relocation."""

    rela_section: int
    row: int


class _Pieces:
    """A file under construction, as a list of buffers that are copied only when it is joined."""

    def __init__(self) -> None:
        self.pieces: list[bytes | bytearray | memoryview] = []
        self.size = 0

    def add(self, piece: bytes | bytearray | memoryview) -> None:
        self.pieces.append(piece)
        self.size += len(piece)

    def align(self, alignment: int) -> None:
        self.add(bytes(-self.size % max(alignment, 1)))


class ElfEditor:
    """An ELF file with pending edits, which `finish` turns into a new file.

    Edits to relocations are collected first, so that a row keeps its number while others come and
    go. `store_relocations` applies them all.
    """

    def __init__(self, source: Elf) -> None:
        self.source = source
        self.sections = list(source.sections)
        self._contents: dict[int, bytearray] = {}
        self._has_new_locals = False
        self._replaced: dict[int, dict[int, Rela | None]] = {}  # by RELA section, then by row
        self._added: dict[int, list[Rela]] = {}  # by the section that they apply to
        self._rows_by_offset: dict[int, dict[int, RelaRow]] = {}  # likewise

    # Sections

    def content(self, section: Section) -> bytearray:
        """Return a section's bytes, which the caller may change or extend in place."""
        if section.index not in self._contents:
            self._contents[section.index] = bytearray(self.source.view(section))
        return self._contents[section.index]

    def write(self, place: Place, data: bytes) -> None:
        """Overwrite bytes of a section. A write that runs past its end makes the section grow."""
        self.content(self.sections[place.section])[place.offset : place.offset + len(data)] = data

    def append(self, section: Section, data: bytes) -> Place:
        """Add bytes at the end of a section, and return where they start."""
        content = self.content(section)
        place = Place(section.index, len(content))
        content += data
        return place

    def add_section(
        self,
        name: str,
        type: int,
        alignment: int,
        flags: int = 0,
        link: int = 0,
        info: int = 0,
        entry_size: int = 0,
    ) -> Section:
        """Add an empty section after all others, so that no index changes."""
        if len(self.sections) + 1 >= elf.SHN_LORESERVE:
            raise InputError("too many sections to add another; link it with fewer")
        section = Section(
            index=len(self.sections),
            name=name,
            name_offset=self._add_string(self.source.header.e_shstrndx, name),
            type=type,
            flags=flags,
            address=0,
            offset=0,
            size=0,
            link=link,
            info=info,
            alignment=alignment,
            entry_size=entry_size,
        )
        self.sections.append(section)
        return section

    def remove_entries(self, table: Section, stride: int, removed: Collection[int]) -> None:
        """Take entries out of a table in an object file, and close the gaps.

        The relocations of the other entries move with them. The table must not have been edited.
        """
        content = self.content(table)
        kept = [entry for entry in range(len(content) // stride) if entry not in removed]
        content[:] = b"".join(content[entry * stride : (entry + 1) * stride] for entry in kept)
        new_start = {entry: position * stride for position, entry in enumerate(kept)}
        self._added.setdefault(table.index, [])
        for row, rela in self._listed(table.index):
            entry, within = divmod(rela.offset, stride)
            if entry in new_start:
                self.replace_relocation(row, rela._replace(offset=new_start[entry] + within))
            else:
                self.remove_relocation(row)

    # Symbols

    def add_symbol(self, name: str, binding: int, type: int, place: Place, size: int = 0) -> int:
        """Append a symbol and return its index. No other object gets to see one that is defined."""
        is_local, is_defined = binding == elf.STB_LOCAL, place.section != elf.SHN_UNDEF
        self._has_new_locals |= is_local
        st_name = self._add_string(self._symtab.link, name) if name else 0
        st_other = elf.STV_HIDDEN if is_defined and not is_local else elf.STV_DEFAULT
        record = (st_name, elf.st_info(binding, type), st_other, place.section, place.offset, size)
        added = self.append(self._symtab, np.array([record], elf.SYMBOL).tobytes())
        return added.offset // elf.SYMBOL.itemsize

    def add_import(self, name: str) -> int:
        """Append an undefined symbol for the module loader to resolve, and return its index."""
        return self.add_symbol(name, elf.STB_GLOBAL, elf.STT_NOTYPE, Place(elf.SHN_UNDEF, 0))

    def add_section_symbol(self, section: Section) -> int:
        """Append the symbol through which relocations name a section, and return its index."""
        return self.add_symbol("", elf.STB_LOCAL, elf.STT_SECTION, Place(section.index, 0))

    def set_symbol_values(self, values: NDArray[np.int64]) -> None:
        """Give each of the source file's symbols a new st_value."""
        symbols = self._records(self._symtab, elf.SYMBOL)
        symbols["value"][: len(values)] = values
        self._store_records(self._symtab, symbols)

    def set_symbol_sizes(self, sizes: NDArray[np.int64]) -> None:
        """Give each of the source file's symbols a new st_size."""
        symbols = self._records(self._symtab, elf.SYMBOL)
        symbols["size"][: len(sizes)] = sizes
        self._store_records(self._symtab, symbols)

    # Relocations

    def add_relocation(self, section: int, rela: Rela) -> None:
        """Add a relocation that applies to `section`, which gets a RELA section if it has none."""
        self._added.setdefault(section, []).append(rela)

    def set_relocations(self, section: Section, relas: list[Rela]) -> None:
        """Put these relocations in place of all that the source file has for a section."""
        for listing in self.source.relocation_sections.get(section.index, ()):
            self.content(listing).clear()
        if relas:
            self._added[section.index] = relas

    def replace_relocation(self, row: RelaRow, rela: Rela) -> None:
        """Put a relocation in the row of an old one, even of one that was removed."""
        self._replaced.setdefault(row.rela_section, {})[row.row] = rela

    def remove_relocation(self, row: RelaRow) -> None:
        """Drop a relocation of the source file. The rows after it keep their numbers for now."""
        self._replaced.setdefault(row.rela_section, {})[row.row] = None

    def relocate(self, field: Place, type: int, symbol: int, addend: int) -> None:
        """Give a field a relocation, in place of any that the source file has for it."""
        rela = Rela(field.offset, type, symbol, addend)
        if row := self._rows_of(field.section).get(field.offset):
            self.replace_relocation(row, rela)
        else:
            self.add_relocation(field.section, rela)

    def store_relocations(self, sort: bool = False) -> None:
        """Apply the edits to relocations. Call this once, after the last of them.

        New relocations follow the old ones. With `sort`, each edited RELA section is put in order
        of offset instead, and loses its R_X86_64_NONE rows.
        """
        added = {self._rela_section_for(index).index: new for index, new in self._added.items()}
        for index in self._replaced.keys() | added.keys():
            section, replaced = self.sections[index], self._replaced.get(index, {})
            records = self._records(section, elf.RELA)
            for row, rela in replaced.items():
                if rela:
                    records[row] = rela
            records = np.delete(records, [row for row, rela in replaced.items() if not rela])
            records = np.concatenate([records, np.array(added.get(index, []), elf.RELA)])
            if sort:
                records = records[records["type"] != elf.R_X86_64_NONE]
                records = records[records["offset"].argsort(kind="stable")]
            self._store_records(section, records)
        self._replaced, self._added = {}, {}

    def _listed(self, section: int) -> Iterable[tuple[RelaRow, Rela]]:
        """Return the source file's relocations for a section, which must be one to a field."""
        listed = [
            (RelaRow(rela_section.index, row), rela)
            for rela_section in self.source.relocation_sections.get(section, ())
            for row, rela in enumerate(self.source.relas([rela_section]))
            if rela.type != elf.R_X86_64_NONE
        ]
        if len({rela.offset for _, rela in listed}) != len(listed):
            name = self.sections[section].name
            raise InputError(f"a field of {name} has two relocations; get a fresh copy")
        return listed

    def _rows_of(self, section: int) -> dict[int, RelaRow]:
        if section not in self._rows_by_offset:
            self._rows_by_offset[section] = {r.offset: row for row, r in self._listed(section)}
        return self._rows_by_offset[section]

    def _rela_section_for(self, index: int) -> Section:
        for section in self.source.relocation_sections.get(index, ()):
            if not section.flags & elf.SHF_RELA_LIVEPATCH:  # those are applied late, or never
                return section
        return self.add_section(
            f".rela{self.sections[index].name}",
            elf.SHT_RELA,
            _TABLE_ALIGNMENT,
            flags=elf.SHF_INFO_LINK,
            link=self._symtab.index,
            info=index,
            entry_size=elf.RELA.itemsize,
        )

    # The file

    def finish(self, trailer: bytes = b"") -> bytes:
        """Lay the edited file out, with the section header table at its end and then `trailer`.

        The result is the only copy that is made of the sections that were not edited.
        """
        assert not self._replaced and not self._added, "store_relocations comes first"
        if self._has_new_locals:
            self._put_locals_first()
        source, output = self.source, _Pieces()
        output.add(bytes(elf.FILE_HEADER.size))
        old, new = self.sections[1 : len(source.sections)], self.sections[len(source.sections) :]
        old.sort(key=lambda section: section.offset)
        self._store_in_place([s for s in old if s.offset < source.segments_end], output)
        placed = list(self.sections)
        for section in [s for s in old if s.offset >= source.segments_end] + new:
            placed[section.index] = self._store_at_end(section, output)
        output.align(_TABLE_ALIGNMENT)
        header = source.header._replace(e_shoff=output.size, e_shnum=len(placed))
        output.pieces[0] = elf.FILE_HEADER.pack(*header)
        return b"".join([*output.pieces, *map(Section.pack_header, placed), trailer])

    def _put_locals_first(self) -> None:
        """Restore the order of symbols that ELF requires, and renumber them in every relocation."""
        symtab = self._symtab
        symbols = self._records(symtab, elf.SYMBOL)
        is_local = elf.st_bind(symbols["info"]) == elf.STB_LOCAL
        order = np.argsort(~is_local, kind="stable")
        self._store_records(symtab, symbols[order])
        self.sections[symtab.index] = symtab._replace(info=int(is_local.sum()))
        new_index = np.argsort(order)
        for section in self.sections:
            if section.type == elf.SHT_RELA:
                records = self._records(section, elf.RELA)
                records["symbol"] = new_index[records["symbol"]]
                self._store_records(section, records)

    def _store_in_place(self, sections: list[Section], output: _Pieces) -> None:
        """Add all that the segments cover. `sections` are those that start there, in order."""
        data = memoryview(self.source.data)
        for section in sections:
            content = self._contents.get(section.index)
            if content is not None and len(content) != section.size:
                raise InputError(
                    f"{section.name} must grow, but lies among the loaded segments; "
                    "use the file as the linker wrote it"
                )
            if section.stored_size:
                output.add(data[output.size : section.offset])
                output.add(self._current(section))
        output.add(data[output.size : self.source.segments_end])

    def _store_at_end(self, section: Section, output: _Pieces) -> Section:
        """Append a section's content to `output`, and return its header as it then stands."""
        output.align(min(section.alignment, _MAX_FILE_ALIGNMENT))
        content = self._current(section)
        size = len(content) if section.index in self._contents else section.size
        placed = section._replace(offset=output.size, size=size)
        output.add(content)
        return placed

    def _current(self, section: Section) -> bytearray | memoryview:
        """Return a section's bytes as they stand, without copying them."""
        content = self._contents.get(section.index)
        return self.source.view(section) if content is None else content

    def _store_records(self, section: Section, records: NDArray[Any]) -> None:
        self._contents[section.index] = bytearray(records.data)

    @property
    def _symtab(self) -> Section:
        assert self.source.symtab
        return self.source.symtab

    def _records(self, section: Section, record: np.dtype[Any]) -> NDArray[Any]:
        """Return a copy of a section as an array."""
        return np.frombuffer(self._current(section), record).copy()

    def _add_string(self, table: int, text: str) -> int:
        return self.append(self.sections[table], text.encode() + b"\0").offset
