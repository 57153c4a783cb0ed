"""What a module exports and imports, as far as the loader's layout foretells the addresses."""

from typing import NamedTuple

from ..formats import elf
from ..formats.elf import Elf
from .host import EXPORT_SIZE, EXPORT_TABLES, UNKNOWN_OFFSET, Host, LoadedPlacement, imports_of
from .load import load
from .program import Program

_LONGEST_NAME = 512


class Linkage(NamedTuple):
    exports: dict[str, int]  # the offset of each in its page, or UNKNOWN_OFFSET
    imports: frozenset[str]  # less the kernel's own exports


def read_linkage(data: bytes, host: Host) -> Linkage | None:
    """None for anything but a module."""
    file = Elf(data)
    if file.type != elf.ET_REL or not file.find(".modinfo"):
        return None
    host.check_release(file)
    exports = _exports(load(data, host)) if any(map(file.find, EXPORT_TABLES)) else {}
    return Linkage(exports, frozenset(imports_of(file).values()).difference(host.exports))


def _exports(program: Program) -> dict[str, int]:
    placement, found = program.placement, {}
    assert isinstance(placement, LoadedPlacement)
    for table in filter(None, map(program.region_named, EXPORT_TABLES)):
        fields = program.relocations_of(table)
        targets = dict(zip(fields.address.tolist(), fields.target.tolist(), strict=True))
        for row in range(table.start, table.end - EXPORT_SIZE + 1, EXPORT_SIZE):
            value, name = targets.get(row), targets.get(row + 4)
            if name:
                offset = placement.page_offset(value) if value else UNKNOWN_OFFSET
                found[elf.string_at(program.read(name, _LONGEST_NAME), 0)] = offset
    return found
