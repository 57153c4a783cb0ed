"""Keeping the kernel's tables of sites true of a module that has stubs.

Names, strides and fields come from the layout records in load/tables.
"""

from collections.abc import Collection

from ..emit.relocations import relocation_type
from ..errors import InputError
from ..formats import elf
from ..formats.elf import Elf, Place, Section
from ..formats.elf_editor import ElfEditor
from ..load.tables import orc_formats
from ..load.tables.layout import Layout
from ..load.tables.orc import Orc
from ..load.tables.orc_formats import OrcLayout
from ..load.tables.retpolines import Retpolines
from ..load.tables.returns import Returns
from ..load.tables.static_calls import StaticCalls
from ..load.tables.table import Table
from .module import LinkedModule
from .stubs import Stubs


def forget_branches(
    module: LinkedModule, editor: ElfEditor, gated: Collection[Place], inline: Collection[Place]
) -> None:
    """Remove the entries for gated branches, which the kernel would patch to pass no gate.

    Every other entry must be for a branch to an import that the policy calls `inline`.
    """
    for kind in (Retpolines, StaticCalls):
        table, layout = module.file.find(kind.name), _layout(kind)
        if not table:
            continue
        targets = {rela.offset: module.target(rela) for rela in module.relocations(table)}
        removed = set()
        for entry, offset in enumerate(range(0, table.size, layout.size)):
            site = targets.get(offset + layout.pointers["site"].offset)
            if site in gated:
                removed.add(entry)
            elif site not in inline:
                place = Place(table.index, offset)
                raise module.refusal(place, "lists a site that is no branch to an import")
        editor.remove_entries(table, layout.size, removed)


def list_returns(editor: ElfEditor, stubs: Stubs, stubs_symbol: int) -> None:
    """List the stubs' jumps to the return thunk, so that the kernel patches them like any other."""
    if not stubs.returns:
        return
    table = editor.source.find(Returns.name) or editor.add_section(
        Returns.name, elf.SHT_PROGBITS, alignment=1, flags=elf.SHF_ALLOC
    )
    for offset in stubs.returns:
        append_site(editor, table, Returns, stubs_symbol, offset)


def orc_tables(file: Elf) -> tuple[Section, Section, OrcLayout] | None:
    """Return a module's ORC sites, its states and their layout, or None if it has no ORC."""
    sites, states = file.find(Orc.name), file.find(orc_formats.STATES)
    if not sites or not states:
        return None
    if not (layout := orc_formats.layout_of(file)):
        raise InputError(
            f"{orc_formats.HEADER} names an unknown ORC format; upgrade bulkhead-rewrite"
        )
    return sites, states, layout


def describe_frames(editor: ElfEditor, stubs: Stubs, stubs_symbol: int) -> None:
    """Add ORC entries for the stubs, if the module has ORC tables. The module loader sorts them."""
    if not (found := orc_tables(editor.source)):
        return
    sites, states, layout = found
    entries = [
        (offset, layout.after_pushing(layout.just_called, depth)) for offset, depth in stubs.depths
    ]
    previous = None
    for offset, state in (*entries, (len(stubs.code), orc_formats.UNDEFINED)):
        if state != previous:
            editor.append(states, state.to_bytes(layout.size, "little"))
            append_site(editor, sites, Orc, stubs_symbol, offset)
        previous = state


def append_site(
    editor: ElfEditor, table: Section, kind: type[Table], symbol: int, addend: int
) -> None:
    """Add an entry to a table that lists sites and nothing else."""
    layout = _layout(kind)
    entry, site = editor.append(table, bytes(layout.size)), layout.pointers["site"]
    field = Place(table.index, entry.offset + site.offset)
    editor.relocate(field, relocation_type(site), symbol, addend)


def _layout(kind: type[Table]) -> Layout:
    """Return the layout of a table that has only ever had one, and so needs no probing."""
    (layout,) = kind.layouts
    return layout
