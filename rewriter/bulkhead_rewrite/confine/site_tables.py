"""Keeping the kernel's tables of sites true of a module that has stubs."""

from collections import Counter
from collections.abc import Collection

from ..formats import elf
from ..tables.orc import STATE_SIZE, UNDEFINED, after_pushing
from .linker import Linker
from .module import Module, Place
from .stubs import Stubs

_PATCHED_BRANCHES = {".retpoline_sites": 4, ".static_call_sites": 8}  # with the size of a row
_JUST_CALLED = 5 << 32 | 8  # the return address is at the stack pointer
_ALL_BUT_TYPE = 0xFF_FFFF_FFFF


def forget_branches(
    module: Module, linker: Linker, gated: Collection[Place], inline: Collection[Place]
) -> None:
    """The kernel would patch these sites into branches that pass no gate."""
    for name, stride in _PATCHED_BRANCHES.items():
        table = module.file.find(name)
        if not table:
            continue
        sites = {r.offset: module.target(r) for r in module.relocations(table)}
        rows = set()
        for row, offset in enumerate(range(0, table.size, stride)):
            if sites.get(offset) in gated:
                rows.add(row)
            elif sites.get(offset) not in inline:
                place = Place(table.index, offset)
                raise module.refusal(place, "lists a site that is no branch to an import")
        linker.drop_rows(table, stride, rows)


def list_returns(linker: Linker, stubs: Stubs, text: int) -> None:
    for offset in stubs.returns:
        row = linker.append(linker.section(".return_sites", 1), bytes(4))
        linker.point(row, elf.R_X86_64_PC32, Place(text, offset))


def describe_frames(module: Module, linker: Linker, stubs: Stubs, text: int) -> None:
    """Add ORC entries, unless the module's kernel unwinds without. The loader sorts them."""
    sites, states = module.file.find(".orc_unwind_ip"), module.file.find(".orc_unwind")
    if not sites or not states:
        return
    called = _state_after_call(module.file.content(states))
    entries = [(offset, after_pushing(called, size)) for offset, size in stubs.pushed]
    previous = None
    for offset, state in (*entries, (len(stubs.code), UNDEFINED)):
        if state != previous:
            linker.append(states, state.to_bytes(STATE_SIZE, "little"))
            linker.point(linker.append(sites, bytes(4)), elf.R_X86_64_PC32, Place(text, offset))
        previous = state


def _state_after_call(table: bytes) -> int:
    """Taken from the module's own entries, since the type is numbered differently from 6.4 on."""
    rows = (table[start : start + STATE_SIZE] for start in range(0, len(table), STATE_SIZE))
    states = (int.from_bytes(row, "little") for row in rows)
    counts = Counter(state for state in states if state & _ALL_BUT_TYPE == _JUST_CALLED)
    return max(counts, key=counts.__getitem__, default=_JUST_CALLED)
