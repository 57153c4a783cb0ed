"""The stubs that lead from a module's crossings to the kernel's entry gate and exit gate."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..base.x86 import JMP, traps
from ..formats import elf
from . import gate_table
from .crossings import REGISTERS, REL32_SIZE, RETURN_THUNK
from .gate_table import GateKind, SwitchGate

SECTION = ".bulkhead.text"
ENTRY_GATE, EXIT_GATE = "bulkhead_entry_gate", "bulkhead_exit_gate"
# Where an entry, an exit and a call through a pointer lead, by the version of the gate table.
_GATES = {
    gate_table.KEYED: (ENTRY_GATE, EXIT_GATE, EXIT_GATE),
    gate_table.CHECKED: tuple(f"bulkhead_checked_{way}" for way in ("entry", "exit", "pointer")),
}
ENTRY_SIZE = 16
# The offsets of an entry stub's two jumps: to the entry gate, and straight to the function.
GATE_JUMP, DIRECT_JUMP = 6, 11

_PUSH_RIP_RELATIVE = b"\xff\x35"
_COMPARE_TOP = b"\x48\x81\x3c\x24"  # cmpq $imm32, (%rsp)
_TEST_ALIGNMENT = b"\xf6\x04\x24" + bytes([ENTRY_SIZE - 1])  # testb $15, (%rsp)
_SKIP_GATE = b"\x48\x83\x04\x24" + bytes([DIRECT_JUMP])  # addq $11, (%rsp)
_PUSH_REGISTER, _REX_B = 0x50, 0x41
_JB, _JAE, _JNZ = 0x72, 0x73, 0x75


class StubReloc(NamedTuple):
    """A relocation in the stubs, whose symbol may have yet to be added to the module."""

    offset: int
    type: int
    target: str | int  # a symbol's index, an import's name, or SECTION or gate_table.SECTION
    addend: int


class StubSymbol(NamedTuple):
    """The function symbol that names one stub."""

    name: str
    offset: int
    size: int


@dataclass
class Stubs:
    """The assembled stubs and what the ELF file must say about them. Offsets count from `code`."""

    code: bytearray = field(default_factory=bytearray)
    relocs: list[StubReloc] = field(default_factory=list)
    symbols: list[StubSymbol] = field(default_factory=list)
    depths: list[tuple[int, int]] = field(default_factory=list)  # offset, and bytes pushed there
    returns: list[int] = field(default_factory=list)  # the jumps to the return thunk
    of_gate: dict[SwitchGate, int] = field(default_factory=dict)
    of_register: dict[int, int] = field(default_factory=dict)


def assemble(
    gates: Mapping[SwitchGate, int],
    registers: Sequence[int],
    padding: int = 0,
    version: int = gate_table.KEYED,
) -> Stubs:
    """Assemble a stub for each gate, and for each register that the module branches through.

    `gates` are the rows of the gate table, entries first, each with the index of its target's
    symbol. `padding` bytes of int3 come before the first stub.
    """
    assembler = _Assembler(version)
    stubs = assembler.stubs
    stubs.code += traps(padding)
    for row, (gate, target) in enumerate(gates.items()):
        assembler.gate(row, gate, target)
    if registers:
        entries = sum(gate.kind == GateKind.ENTRY for gate in gates)
        common = assembler.common(padding, padding + entries * ENTRY_SIZE)
        for register in registers:
            assembler.indirect(register, common)
    return stubs


def keeps_shape(stub: bytes) -> bool:
    """Tell whether an entry stub is still a push and two jumps after the rewrite."""
    return stub.startswith(_PUSH_RIP_RELATIVE) and stub[GATE_JUMP] == stub[DIRECT_JUMP] == JMP


class _Assembler:
    def __init__(self, version: int) -> None:
        self._entry_gate, self._exit_gate, self._pointer_gate = _GATES[version]
        self.stubs = Stubs()
        self._code = self.stubs.code

    def gate(self, row: int, gate: SwitchGate, target: int) -> None:
        """Add the stub that pushes a gate's number and jumps to the entry gate or the exit gate."""
        start = self.stubs.of_gate[gate] = self._mark_depth(0)
        addend = gate_table.row_offset(row) - REL32_SIZE  # a row starts with the gate's number
        self._field(_PUSH_RIP_RELATIVE, elf.R_X86_64_PC32, gate_table.SECTION, addend)
        self._mark_depth(8)
        if gate.kind == GateKind.ENTRY:
            self._jump(self._entry_gate)
            self._mark_depth(0)
            self._jump(target)
        else:
            self._jump(self._exit_gate)
        self._name(f"__bulkhead_{gate.kind.name.lower()}_{gate.name}", start)

    def common(self, first_entry: int, end_of_entries: int) -> int:
        """Add the code that all indirect branches share, and return its offset.

        The branch's target is on the stack. One of the module's own entry stubs crosses no
        boundary, so the code returns to that stub's direct jump. Any other goes to the exit gate.
        """
        start, leaving = self._mark_depth(8), []
        for bound, condition in ((first_entry, _JB), (end_of_entries, _JAE)):
            self._field(_COMPARE_TOP, elf.R_X86_64_32S, SECTION, bound)
            leaving.append(self._forward(condition))
        self._code += _TEST_ALIGNMENT
        leaving.append(self._forward(_JNZ))
        self._code += _SKIP_GATE
        self.stubs.returns.append(len(self._code))
        self._jump(RETURN_THUNK)
        for end in leaving:
            self._code[end - 1] = len(self._code) - end
        self._jump(self._pointer_gate)
        self._name("__bulkhead_indirect", start)
        return start

    def indirect(self, register: int, common: int) -> None:
        """Add the stub that stands in for one register's retpoline thunk."""
        start = self.stubs.of_register[register] = self._mark_depth(0)
        if register >= 8:
            self._code.append(_REX_B)
        self._code.append(_PUSH_REGISTER | register & 7)
        end_of_jump = self._mark_depth(8) + 1 + REL32_SIZE
        self._code += struct.pack("<Bi", JMP, common - end_of_jump)
        self._name(f"__bulkhead_indirect_{REGISTERS[register]}", start)

    def _mark_depth(self, depth: int) -> int:
        """Note for ORC that `depth` bytes are pushed from here on, and return the offset."""
        self.stubs.depths.append((len(self._code), depth))
        return len(self._code)

    def _field(self, opcode: bytes, kind: int, target: str | int, addend: int) -> None:
        self._code += opcode
        self.stubs.relocs.append(StubReloc(len(self._code), kind, target, addend))
        self._code += bytes(REL32_SIZE)

    def _jump(self, target: str | int) -> None:
        self._field(bytes([JMP]), elf.R_X86_64_PLT32, target, -REL32_SIZE)

    def _forward(self, condition: int) -> int:
        """Add a short conditional jump whose displacement is left open, and return its end."""
        self._code += bytes([condition, 0])
        return len(self._code)

    def _name(self, name: str, start: int) -> None:
        self.stubs.symbols.append(StubSymbol(name, start, len(self._code) - start))
