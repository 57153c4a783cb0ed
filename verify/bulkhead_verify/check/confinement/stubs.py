"""Write the stubs and the gate table that a confined module must have."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ...base.elf import R_X86_64_32S, R_X86_64_64, R_X86_64_PC32, R_X86_64_PLT32, Elf
from ...base.gate_convention import RETURN_THUNK, SWITCH_GATE_TABLE
from ...base.x86 import INT3, JMP_REL32
from ..code.registers import REGISTERS
from ..load.binary import Binary
from ..verdict import Difference
from .boundary import RETPOLINE, Crossing

SECTION = ".bulkhead.text"
ENTRY_GATE, EXIT_GATE = "bulkhead_entry_gate", "bulkhead_exit_gate"
KEYED, CHECKED = 1, 2
"""The versions of the gate table."""
ENTRY_SIZE = 16

_ENTRY, _EXIT, _INDIRECT = "__bulkhead_entry_", "__bulkhead_exit_", "__bulkhead_indirect"
_HEADER, _ROW = struct.Struct("<8sII"), struct.Struct("<QQQII")
_TARGET_FIELD, _STUB_FIELD = 8, 16
_PUSH_GATE, _JUMP = b"\xff\x35", bytes([JMP_REL32])
_GATE_JUMP, _DIRECT_JUMP = 6, 11  # the offsets in an entry stub


class Reloc(NamedTuple):
    """A relocation against a symbol of the original, or by name an import or a new section."""

    offset: int
    type: int
    target: int | str
    addend: int


def stub_name(crossing: Crossing) -> str:
    """Return the symbol of the stub that a crossing must lead to."""
    if crossing.branch is None:
        return _ENTRY + crossing.name
    register = crossing.name.removeprefix(RETPOLINE)
    is_retpoline = register != crossing.name and register in REGISTERS
    return f"{_INDIRECT}_{register}" if is_retpoline else _EXIT + crossing.name


def version_of(confined: Elf) -> int:
    """Return the version that a confined module claims. The model of any other would differ."""
    table = confined.find(SWITCH_GATE_TABLE)
    claimed = confined.content(table)[8:12] if table else b""
    return CHECKED if int.from_bytes(claimed, "little") == CHECKED else KEYED


def is_exit(crossing: Crossing) -> bool:
    """Return whether a crossing is a direct branch to an import."""
    return stub_name(crossing).startswith(_EXIT)


class Stubs:
    """The contents of the two new sections, for one crossing of each stub."""

    def __init__(self, crossings: list[Crossing], padding: int, version: int) -> None:
        """Keep the order of the crossings, within each kind of stub."""
        self._version = version
        self._entry_gate, self._exit_gate, self._pointer_gate = (
            (f"bulkhead_checked_{way}" for way in ("entry", "exit", "pointer"))
            if version == CHECKED
            else (ENTRY_GATE, EXIT_GATE, EXIT_GATE)
        )
        self.code = bytearray([INT3] * padding)
        self.relocs: list[Reloc] = []
        self.extents: dict[str, range] = {}
        self.pushed: dict[int, int] = {}
        """How many bytes lie on top of the return address, from each offset on."""
        self.returns: list[int] = []
        entries = [crossing for crossing in crossings if crossing.branch is None]
        gates = entries + list(filter(is_exit, crossings))
        for row, crossing in enumerate(gates):
            self._gate(_HEADER.size + row * _ROW.size, crossing)
        if retpolines := [crossing for crossing in crossings if crossing not in gates]:
            self._dispatcher(range(padding, padding + ENTRY_SIZE * len(entries)))
        for crossing in retpolines:
            self._retpoline(crossing)
        self.table, self.table_relocs = self._table(gates)

    def _gate(self, row: int, crossing: Crossing) -> None:
        start = self._depth(0)
        self._field(_PUSH_GATE, R_X86_64_PC32, SWITCH_GATE_TABLE, row - 4)
        self._depth(8)
        self._jump(self._exit_gate if is_exit(crossing) else self._entry_gate)
        if not is_exit(crossing):
            self._depth(0)
            self._jump(crossing.symbol)
        self.extents[stub_name(crossing)] = range(start, len(self.code))

    def _dispatcher(self, entries: range) -> None:
        """Return into the direct jump of an entry stub, or else leave by the exit gate."""
        start, compare_top = self._depth(8), bytes.fromhex("48 81 3c 24")
        self._field(compare_top, R_X86_64_32S, SECTION, entries.start)
        self.code += bytes.fromhex("72 1a")  # jb 1f
        self._field(compare_top, R_X86_64_32S, SECTION, entries.stop)
        self.code += bytes.fromhex("73 10")  # jae 1f
        self.code += bytes.fromhex("f6 04 24 0f  75 0a")  # testb $15, (%rsp); jnz 1f
        self.code += bytes.fromhex("48 83 04 24 0b")  # addq $11, (%rsp)
        self.returns.append(len(self.code))
        self._jump(RETURN_THUNK)
        self._jump(self._pointer_gate)  # 1:
        self.extents[_INDIRECT] = range(start, len(self.code))

    def _retpoline(self, crossing: Crossing) -> None:
        start, number = self._depth(0), REGISTERS.index(crossing.name.removeprefix(RETPOLINE))
        self.code += b"\x41" * (number >= 8) + bytes([0x50 + number % 8])  # push
        distance = self.extents[_INDIRECT].start - (self._depth(8) + 5)
        self.code += _JUMP + distance.to_bytes(4, "little", signed=True)
        self.extents[stub_name(crossing)] = range(start, len(self.code))

    def _table(self, gates: list[Crossing]) -> tuple[bytes, list[Reloc]]:
        table, names, relocs = _HEADER.pack(b"BKHGATES", self._version, len(gates)), b"", []
        for crossing in gates:
            stub = self.extents[stub_name(crossing)].start
            relocs.append(Reloc(len(table) + _TARGET_FIELD, R_X86_64_64, crossing.symbol, 0))
            relocs.append(Reloc(len(table) + _STUB_FIELD, R_X86_64_64, SECTION, stub))
            name = _HEADER.size + len(gates) * _ROW.size + len(names)
            table += _ROW.pack(0, 0, 0, 2 if is_exit(crossing) else 1, name)
            names += crossing.name.encode("latin-1") + b"\0"
        return table + names, relocs

    def _depth(self, pushed: int) -> int:
        self.pushed[len(self.code)] = pushed
        return len(self.code)

    def _field(self, opcode: bytes, kind: int, target: int | str, addend: int) -> None:
        self.relocs.append(Reloc(len(self.code) + len(opcode), kind, target, addend))
        self.code += opcode + bytes(4)

    def _jump(self, target: int | str) -> None:
        self._field(_JUMP, R_X86_64_PLT32, target, -4)


def check_shapes(old: Binary, new: Binary) -> Iterator[Difference]:
    """Report each entry stub that is no longer a push and two jumps, which the kernel relies on."""
    section = old.named(SECTION)
    for address in set(old.symbols.within(section.start, section.end)) if section else ():
        if any(name.startswith(_ENTRY) for name in old.symbols.names_at(address)):
            shapes = {_shape(binary.read(address, ENTRY_SIZE)) for binary in (old, new)}
            if len(shapes) > 1:
                yield Difference(old.place(address), "the entry stub is not a push and two jumps")


def _shape(stub: bytes) -> bytes:
    return stub[: len(_PUSH_GATE)] + stub[_GATE_JUMP :: _DIRECT_JUMP - _GATE_JUMP]
