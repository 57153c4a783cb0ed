"""Fields in code that the linker, the module loader or the KASLR boot code fills in."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cells import Addresses
from ..errors import InputError
from ..formats import elf
from ..formats.elf import Elf, Section

NOWHERE = 0  # the address of whatever this file does not define

# The fields of Fixup, in its order.
FIXUP = np.dtype(
    [
        ("address", "<i8"),
        ("size", "<i8"),
        ("relative", "?"),
        ("slide", "<i8"),
        ("target", "<i8"),
        ("section", "<i8"),
        ("row", "<i8"),
        ("type", "<i8"),
        ("symbol", "<i8"),
        ("addend", "<i8"),
    ]
)

# Size and whether it is PC-relative, for each relocation type that kernel code uses.
_SHAPES = {
    elf.R_X86_64_64: (8, False),
    elf.R_X86_64_PC32: (4, True),
    elf.R_X86_64_PLT32: (4, True),
    elf.R_X86_64_32: (4, False),
    elf.R_X86_64_32S: (4, False),
    elf.R_X86_64_PC64: (8, True),
}
_SIZES = np.ones(64, np.int64)  # a foreign type pins its instruction, so its size is moot
_SIZES[list(_SHAPES)] = [size for size, _ in _SHAPES.values()]
_RELATIVE = np.zeros(64, bool)
_RELATIVE[list(_SHAPES)] = [relative for _, relative in _SHAPES.values()]


@dataclass(frozen=True)
class Fixup:
    address: int
    size: int
    relative: bool
    slide: int = 0  # +1 or -1 where KASLR adds or subtracts the slide
    target: int = NOWHERE  # symbol plus addend
    section: int = 0  # the RELA section that lists it; 0 for the KASLR list or a new fixup
    row: int = -1  # where it is listed; -1 for a new fixup
    type: int = 0
    symbol: int = 0
    addend: int = 0

    @property
    def is_understood(self) -> bool:
        return not self.type or self.type in _SHAPES

    def is_livepatch(self, file: Elf) -> bool:
        return bool(file.sections[self.section].flags & elf.SHF_RELA_LIVEPATCH)


def read_fixups(file: Elf, section: Section, origin: int, symbols: Addresses) -> NDArray[Any]:
    """The relocations that apply to `section`, whose offsets count from `origin`."""
    parts = [np.zeros(0, FIXUP)]
    for listing in file.relocation_sections.get(section.index, ()):
        records = file.relocations(listing)
        rows = np.flatnonzero(records["type"] != elf.R_X86_64_NONE)
        records = records[rows]
        part = np.zeros(len(rows), FIXUP)
        known_type = np.minimum(records["type"], len(_SIZES) - 1)
        part["size"], part["relative"] = _SIZES[known_type], _RELATIVE[known_type]
        offsets = records["offset"] - (section.address if file.type == elf.ET_EXEC else 0)
        if ((offsets < 0) | (offsets > section.size - part["size"])).any():
            raise InputError(f"{listing.name} points outside {section.name}; get a fresh copy")
        part["address"], part["section"], part["row"] = origin + offsets, listing.index, rows
        for column in ("type", "symbol", "addend"):
            part[column] = records[column]
        values = symbols[records["symbol"]]
        part["target"] = np.where(values == NOWHERE, NOWHERE, values + records["addend"])
        parts.append(part)
    return np.concatenate(parts) if len(parts) != 2 else parts[1]
