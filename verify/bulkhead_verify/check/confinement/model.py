"""Confine the original as the confined module should have been, before its rewrite."""

import struct
from collections import defaultdict
from typing import NamedTuple

from ...base.elf import (
    R_X86_64_PC32,
    SHF_ALLOC,
    SHF_EXECINSTR,
    SHN_UNDEF,
    SHT_NOTE,
    SHT_PROGBITS,
    Elf,
)
from ...base.gate_convention import RETURN_THUNK, SWITCH_GATE_TABLE
from .. import tables
from ..code.text import Text
from ..load import monitor, note
from ..tables.orc import Orc, Unwind
from ..verdict import Unsound
from . import checks, stubs
from .boundary import Boundary, Crossing
from .draft import Draft
from .stubs import Reloc, Stubs, is_exit, stub_name

_ORC_ENTRY = struct.Struct("<hhH")
_PATCHED_BACK = (tables.RETPOLINES, tables.STATIC_CALLS)
# With these, the kernel writes branches that pass no gate, or needs what a stub lacks.
_CANNOT_BE_CONFINED = (
    ".static_call.text",
    *(tables.PARAVIRT, tables.FTRACE, tables.ENDBR),
)


class Model(NamedTuple):
    """The original with its stubs, and the imports that it still calls directly."""

    elf: Elf
    inline: set[str]


def is_needed(original: Elf, rewritten: Elf) -> bool:
    """Return whether the rewrite has confined a module."""
    has_gates = rewritten.find(SWITCH_GATE_TABLE) and not original.find(SWITCH_GATE_TABLE)
    return bool(has_gates) and not original.is_image


def confine(original: Text, unwind: Unwind, confined: Elf) -> Model:
    """Return the model, or raise Unsound if `confined` cannot be a rewrite of it.

    Only the policy could tell which imports are inline, so the note is believed on that. The
    order of the stubs and the padding before them are free, and are those of `confined`.
    """
    elf = original.binary.elf
    _require_confinable(elf, confined)
    starts = dict(zip(confined.symbol_names, confined.symbols["value"].tolist(), strict=True))
    claimed, crossings = note.inline_imports(confined), Boundary(original.binary).crossings
    inline = {c.name for c in crossings if is_exit(c) and c.name in claimed}
    version = stubs.version_of(confined)
    of_checks = {c.name for c in crossings if version == stubs.CHECKED and _is_check(c)}
    gated = [c for c in crossings if not (is_exit(c) and c.name in inline | of_checks)]
    each = {stub_name(crossing): crossing for crossing in gated}
    for name in sorted(each.keys() - starts.keys())[:1]:
        field = original.binary.placement.addresses[each[name].section] + each[name].offset
        raise Unsound(original.binary.place(field), f"it passes no gate: there is no {name}")
    order = sorted(each, key=starts.__getitem__)
    padding, room = starts[order[0]] if order else 0, len(confined.data)
    if padding % stubs.ENTRY_SIZE or not 0 <= padding < room:
        raise Unsound(stubs.SECTION, "the first stub is not aligned, or lies outside the section")
    code = Stubs([each[name] for name in order], padding, version)

    draft = Draft(elf, confined)
    _add_stubs(draft, code)
    _redirect(draft, gated, code)
    _forget_sites(draft, original, {c.branch for c in gated})
    _add_sites(draft, elf, tables.RETURNS, code.returns)
    if elf.find(tables.ORC_STATES):
        _describe_frames(draft, elf, unwind, code)
    draft.add_section(note.SECTION, SHT_NOTE, 0, 4)
    model = draft.finished()
    _require_no_more_imports(model, confined)
    return Model(model, inline)


def _is_check(crossing: Crossing) -> bool:
    return crossing.name.startswith(checks.PREFIX)


def _require_confinable(original: Elf, confined: Elf) -> None:
    if not monitor.is_asked_for(original):
        raise Unsound(".modinfo", "the module is confined, but was not built for the monitor")
    for section in original.sections:
        if section.name in _CANNOT_BE_CONFINED and section.size:
            raise Unsound(section.name, "a module with this section cannot be confined")
    for lost in original.sections[len(confined.sections) :]:
        raise Unsound(lost.name, "the section is gone")


def _require_no_more_imports(model: Elf, confined: Elf) -> None:
    first = len(model.symbols)
    for symbol, name in zip(confined.symbols[first:], confined.symbol_names[first:], strict=True):
        if symbol["section"] == SHN_UNDEF and name != RETURN_THUNK:
            raise Unsound(f"symbol {name}", "it is a new import, which passes no gate")


def _add_stubs(draft: Draft, code: Stubs) -> None:
    text = draft.add_section(
        stubs.SECTION, SHT_PROGBITS, SHF_ALLOC | SHF_EXECINSTR, stubs.ENTRY_SIZE
    )
    table = draft.add_section(SWITCH_GATE_TABLE, SHT_PROGBITS, SHF_ALLOC, 8)
    draft.contents[text] += code.code
    draft.contents[table] += code.table
    draft.add_section_symbol(text)
    draft.add_section_symbol(table)
    for name, extent in code.extents.items():
        draft.add_function(name, text, extent)
    draft.relocate(text, code.relocs)
    draft.relocate(table, code.table_relocs)


def _redirect(draft: Draft, crossings: list[Crossing], code: Stubs) -> None:
    by_section = defaultdict(list)
    for crossing in crossings:
        addend, offset = code.extents[stub_name(crossing)].start - crossing.bias, crossing.offset
        by_section[crossing.section].append(Reloc(offset, crossing.type, stubs.SECTION, addend))
        draft.contents[crossing.section][offset : offset + 4] = bytes(4)
    for section, relocs in by_section.items():
        draft.relocate(section, relocs)


def _forget_sites(draft: Draft, original: Text, gated: set[int | None]) -> None:
    for name in _PATCHED_BACK:
        section, sites = original.binary.elf.find(name), original.tables.sites(name).tolist()
        if section and sites:
            kept = [number for number, site in enumerate(sites) if site not in gated]
            draft.keep_entries(section.index, section.size // len(sites), kept)


def _add_sites(draft: Draft, elf: Elf, name: str, offsets: list[int]) -> None:
    """Append offsets in the stubs to a table of sites."""
    if not offsets:
        return
    known = elf.find(name)
    index = known.index if known else draft.add_section(name, SHT_PROGBITS, SHF_ALLOC, 1)
    end = len(draft.contents[index])
    draft.contents[index] += bytes(4 * len(offsets))
    relocs = [Reloc(end + 4 * n, R_X86_64_PC32, stubs.SECTION, at) for n, at in enumerate(offsets)]
    draft.relocate(index, relocs)


def _describe_frames(draft: Draft, elf: Elf, unwind: Unwind, code: Stubs) -> None:
    section, called = elf.find(tables.ORC_STATES), unwind.function_entry
    if section is None or not code.pushed:
        return
    if called is None:
        raise Unsound(tables.ORC_STATES, "no entry shows how a function starts, as a stub must")
    states, previous = {}, None
    for offset, pushed in code.pushed.items():
        if pushed != previous:
            states[offset] = called._replace(sp_offset=called.sp_offset + pushed)
        previous = pushed
    states[len(code.code)] = Orc()
    draft.contents[section.index] += b"".join(_ORC_ENTRY.pack(*state) for state in states.values())
    _add_sites(draft, elf, tables.ORC_ADDRESSES, list(states))
