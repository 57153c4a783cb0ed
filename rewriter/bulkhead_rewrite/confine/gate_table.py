"""The section that lists a module's gates. docs/companion/confining.md gives the format."""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from ..errors import InputError
from ..formats.elf import Elf, string_at

SECTION = ".bulkhead.gates"
MAGIC = b"BKHGATES"
KEYED, CHECKED = 1, 2  # the versions, which differ only in how the module is held
ALIGNMENT = 8
TARGET_FIELD, STUB_FIELD = 8, 16  # offsets in a row

_HEADER = struct.Struct("<8sII")  # magic, version, count
_ROW = struct.Struct("<QQQII")  # gate, target, stub, kind, name
_DAMAGED = f"{SECTION} is damaged; confine the original again"


class GateKind(IntEnum):
    """Whether a gate leads into the module or out of it, as the table's `kind` field says it."""

    ENTRY = 1
    EXIT = 2


class SwitchGate(NamedTuple):
    """One row of the table: the crossing to a function of the module, or to an import."""

    kind: GateKind
    name: str


def row_offset(row: int) -> int:
    """Return where a row starts in the section. The names start where one more row would."""
    return _HEADER.size + row * _ROW.size


def pack(gates: Sequence[SwitchGate], version: int = KEYED) -> bytes:
    """Return the section's content, with the addresses left for relocations to fill in."""
    rows, names = bytearray(), bytearray()
    for kind, name in gates:
        rows += _ROW.pack(0, 0, 0, kind, row_offset(len(gates)) + len(names))
        names += name.encode() + b"\0"
    return _HEADER.pack(MAGIC, version, len(gates)) + rows + names


def is_checked(file: Elf) -> bool:
    """Tell whether a module whose table `read_gates` accepts is held by checks."""
    section = file.find(SECTION)
    return bool(section and _HEADER.unpack_from(file.content(section))[1] == CHECKED)


def read_gates(data: bytes) -> tuple[SwitchGate, ...] | None:
    """Return the rows of an ELF file's gate table in order, or None if it is not confined."""
    file = Elf(data)
    section = file.find(SECTION)
    if not section:
        return None
    content = file.content(section)
    if len(content) < _HEADER.size or not content.startswith(MAGIC):
        raise InputError(_DAMAGED)
    _, version, count = _HEADER.unpack_from(content)
    if version not in (KEYED, CHECKED):
        raise InputError(f"{SECTION} is of version {version}; upgrade bulkhead-rewrite")
    names = row_offset(count)
    if names > len(content):
        raise InputError(_DAMAGED)
    gates = []
    for *_, kind, name in _ROW.iter_unpack(content[_HEADER.size : names]):
        if kind not in tuple(GateKind) or name < names or content.find(b"\0", name) <= name:
            raise InputError(_DAMAGED)
        gates.append(SwitchGate(GateKind(kind), string_at(content, name)))
    return tuple(gates)
