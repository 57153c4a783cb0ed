"""A module with its checks in, as if it had been linked so. Its gates come afterwards."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...formats import elf
from ...formats.elf import Place, Rela, Section
from ...formats.elf_editor import ElfEditor
from ...load.tables import kind_named, orc_formats
from ...load.tables.orc import Orc
from .. import site_tables
from ..crossings import REL32_SIZE
from ..module import LinkedModule
from . import calls
from .code import ENTRY_SIZES, Code, Uncheckable
from .layout import Layout, Spot, branch_part
from .needs import Needs

_RELATIVE = (elf.R_X86_64_PC32, elf.R_X86_64_PLT32)
_DWARF = ".debug_"


class Checked(NamedTuple):
    """The new ELF file, and how many stores have a check."""

    data: bytes
    stores: int


def why_uncheckable(module: LinkedModule) -> str | None:
    """Return what keeps a module that can be confined from being held by checks, if anything."""
    try:
        code = Code(module)
        Layout(code, Needs(code))
    except Uncheckable as error:
        return error.why
    return None


def insert_checks(module: LinkedModule) -> Checked:
    """Insert the checks, and move all that refers to the code along with it."""
    for symbol in module.symbols:
        if symbol.name.startswith((calls.PREFIX, calls.ANSWER)):
            raise Uncheckable(f"it has a symbol {symbol.name} of its own")
    code = Code(module)
    needs = Needs(code)
    data = _Inserter(module, Layout(code, needs)).finish()
    stores = sum(check.name not in ("return", "stack") for check in needs.checks.values())
    return Checked(data, stores)


class _Inserter:
    def __init__(self, module: LinkedModule, layout: Layout) -> None:
        self._module, self._layout, self._editor = module, layout, ElfEditor(module.file)
        self._values = [layout.moved(symbol.place, "start") for symbol in module.symbols]
        inserted = (call for spot in self._spots() for call in (spot.on_entry, spot.check) if call)
        names = {it.symbol for call in inserted for it in call.fields if isinstance(it.symbol, str)}
        self._checks = {name: self._editor.add_import(name) for name in sorted(names)}

    def finish(self) -> bytes:
        editor, file = self._editor, self._module.file
        self._move_symbols()
        for section in file.sections:
            if section.index in self._layout.spots:
                editor.content(section)[:] = self._layout.content(section.index)
                editor.set_relocations(section, list(self._code_relocations(section)))
            elif section.name.startswith(_DWARF):
                # It would put every line and variable at the wrong address.
                editor.content(section).clear()
                editor.sections[section.index] = section._replace(
                    flags=section.flags & ~elf.SHF_COMPRESSED
                )
                editor.set_relocations(section, [])
            elif section.index in file.relocation_sections:
                relas = self._module.relocations(section)
                editor.set_relocations(
                    section, [self._moved(it, _part_for(section, it)) for it in relas]
                )
        self._describe_pushes()
        editor.store_relocations()
        return editor.finish()

    def _spots(self) -> Iterator[Spot]:
        return (spot for spots in self._layout.spots.values() for spot in spots)

    def _move_symbols(self) -> None:
        sizes = []
        for symbol, value in zip(self._module.symbols, self._values, strict=True):
            section, start = symbol.place
            is_moved = symbol.size and section in self._layout.spots
            end = self._layout.end_of(Place(section, start + symbol.size)) if is_moved else 0
            sizes.append(end - value if is_moved else symbol.size)
        self._editor.set_symbol_values(np.array(self._values, np.int64))
        self._editor.set_symbol_sizes(np.array(sizes, np.int64))

    def _moved(self, rela: Rela, part: str, bias: int = 0) -> Rela:
        target = self._module.target(rela, bias)
        if target.section not in self._layout.spots:
            return rela
        offset = self._layout.moved(target, part)
        return rela._replace(addend=offset - bias - self._values[rela.symbol])

    def _code_relocations(self, section: Section) -> Iterator[Rela]:
        for spot in self._layout.spots[section.index]:
            for start, call in ((spot.start, spot.on_entry), (spot.body, spot.check)):
                for offset, kind, symbol, addend in call.fields if call else ():
                    number = self._checks[symbol] if isinstance(symbol, str) else symbol
                    bias = REL32_SIZE if kind in _RELATIVE else 0
                    rela = Rela(start + offset, kind, number, addend)
                    yield rela if isinstance(symbol, str) else self._moved(rela, "start", bias)
            step = spot.step
            for within, rela in step.relas.items():
                bias = len(step.code) - within if rela.type in _RELATIVE else 0
                part = branch_part(step) if step.is_branch else "start"
                yield self._moved(rela, part, bias)._replace(offset=spot.at + within)

    def _describe_pushes(self) -> None:
        """Add an ORC entry after each push and each pop of a check."""
        found = site_tables.orc_tables(self._module.file)
        if not found:
            return
        sites, states, layout = found
        old = orc_formats.read_states(self._module.file.content(states)).tolist()
        # An entry that only ends one object's code gives way to another at the same place.
        entries = sorted(
            (self._module.target(rela), state != orc_formats.UNDEFINED, state, rela.symbol)
            for rela in self._module.relocations(sites)
            for state in old[rela.offset // REL32_SIZE :][:1]
        )
        places = [place for place, *_ in entries]
        for spot in self._spots():
            number = bisect_right(places, spot.step.place)
            if (
                not spot.check
                or not number
                or places[number - 1].section != spot.step.place.section
            ):
                continue
            *_, state, symbol = entries[number - 1]
            for offset, depth in spot.check.depths.items():
                pushed = layout.after_pushing(state, depth)
                if layout.after_pushing(state, 1) != state:
                    self._editor.append(states, pushed.to_bytes(layout.size, "little"))
                    addend = spot.body + offset - self._values[symbol]
                    site_tables.append_site(self._editor, sites, Orc, symbol, addend)


def _part_for(section: Section, rela: Rela) -> str:
    """Return the member of Spot that a pointer in a section of data is to name."""
    if size := ENTRY_SIZES.get(section.name):
        return "body" if rela.offset % size == REL32_SIZE else "at"
    return "at" if kind_named(section.name) else "start"
