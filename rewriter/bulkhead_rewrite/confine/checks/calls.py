"""The bytes that call a check, and leave every register as it was."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from iced_x86 import Register

from ...base.cells import fits
from ...base.x86 import CALL
from ...formats import elf
from ..crossings import REL32_SIZE
from .needs import Address, Check, Value
from .spans import Span

PREFIX = "bulkhead_check_"
ANSWER = "bulkhead_span"  # the per-CPU word that the check of a span sets
ON_ENTRY = Check("in")

_WORD = 8
_PUSH_FLAGS, _POP_FLAGS, _PUSH_RDI, _POP_RDI = b"\x9c", b"\x9d", b"\x57", b"\x5f"
_PUSH_REGISTER, _PUSH_IMMEDIATE, _LEA = 0x50, 0x68, 0x8D
_REX_B, _REX_W, _GS = 0x41, 0x48, 0x65
_COMPARE, _JB, _JNE = 0x3B, 0x72, 0x75
_COMPARE_WITH_BYTE = b"\x65\x48\x83\x3d"  # cmpq $imm8, %gs:disp32(%rip)
_INTO_RDI = 7 << 3
_DISP8, _DISP32 = 1 << 6, 2 << 6
# In ModRM and SIB, the numbers of %rsp and %rbp also have these meanings.
_HAS_SIB = _NO_INDEX = 4
_RIP_RELATIVE = _NO_BASE = 5


class Field(NamedTuple):
    """A relocation within a call. It is against a symbol of the module, or by name a check."""

    offset: int
    type: int
    symbol: int | str
    addend: int


@dataclass
class Call:
    """Code to insert."""

    code: bytearray = field(default_factory=bytearray)
    fields: list[Field] = field(default_factory=list)
    depths: dict[int, int] = field(default_factory=dict)  # the bytes pushed, from each offset on
    depth: int = 0

    def move_stack(self, code: bytes, distance: int) -> None:
        self.code += code
        self.depth += distance
        self.depths[len(self.code)] = self.depth

    def extend(self, other: "Call") -> None:
        start = len(self.code)
        self.code += other.code
        self.fields += (it._replace(offset=start + it.offset) for it in other.fields)
        self.depths |= {start + offset: depth for offset, depth in other.depths.items()}

    def relocate(self, type: int, symbol: int | str, addend: int) -> None:
        self.fields.append(Field(len(self.code), type, symbol, addend))


def assemble_in_span(check: Check, span: Span | None) -> Call:
    """Return a call that is skipped if the span has passed. `span` is for its first store."""
    call, own = Call(), assemble(check)
    if span:
        call = assemble(Check("span", span.start, Value(immediate=span.length)))
    if check.value and check.value.register != Register.NONE:
        number = _number(check.value.register)
        call.code += bytes(
            [_GS, _REX_W | number >> 3 << 2, _COMPARE, (number & 7) << 3 | _RIP_RELATIVE]
        )
        call.relocate(elf.R_X86_64_PC32, ANSWER, -REL32_SIZE)
        call.code += bytes([*bytes(REL32_SIZE), _JB, len(own.code)])
    else:
        call.code += _COMPARE_WITH_BYTE
        call.relocate(elf.R_X86_64_PC32, ANSWER, -REL32_SIZE - 1)
        call.code += bytes([*bytes(REL32_SIZE), 0, _JNE, len(own.code)])
    call.extend(own)
    return call


def assemble(check: Check) -> Call:
    """Return [pushf] [push %rdi; [push VALUE;] lea ADDRESS, %rdi;] call CHECK, and the pops."""
    call, name = Call(), check.name
    if check.keeps_flags:
        call.move_stack(_PUSH_FLAGS, _WORD)
        name += "_under_flags" if name == "return" else ""
    if check.address:
        call.move_stack(_PUSH_RDI, _WORD)
        if check.value:
            _push(call, check.value)
        _load_address(call, check.address)
    call.code.append(CALL)
    call.relocate(elf.R_X86_64_PLT32, PREFIX + name, -REL32_SIZE)
    call.code += bytes(REL32_SIZE)
    while call.depth > _WORD * check.keeps_flags:
        call.move_stack(_POP_RDI, -_WORD)
    if check.keeps_flags:
        call.move_stack(_POP_FLAGS, -_WORD)
    return call


def _number(register: int) -> int:
    return register - Register.RAX


def _push(call: Call, value: Value) -> None:
    if value.register != Register.NONE:
        number = _number(value.register)
        call.move_stack(bytes([_REX_B] * (number >> 3) + [_PUSH_REGISTER | number & 7]), _WORD)
        return
    call.code.append(_PUSH_IMMEDIATE)
    if value.rela:
        call.relocate(value.rela.type, value.rela.symbol, value.rela.addend)
    call.move_stack(struct.pack("<i", value.immediate), _WORD)


def _load_address(call: Call, address: Address) -> None:
    base, index, scale, displacement, rela = address
    has_base = base not in (Register.NONE, Register.RIP)
    base_number = _number(base) if has_base else _NO_BASE
    index_number = _NO_INDEX if index == Register.NONE else _number(index)
    pushed = call.depth if base == Register.RSP else 0
    is_short = has_base and not rela and fits(displacement + pushed, 1)
    mode = (_DISP8 if is_short else _DISP32) if has_base else 0

    call.code += bytes([_REX_W | index_number >> 3 << 1 | base_number >> 3, _LEA])
    if base == Register.RIP:
        call.code.append(_INTO_RDI | _RIP_RELATIVE)
    elif has_base and index == Register.NONE and base_number & 7 != _HAS_SIB:
        call.code.append(mode | _INTO_RDI | base_number & 7)
    else:
        scaling = (scale.bit_length() - 1) << 6 if index != Register.NONE else 0
        sib = scaling | (index_number & 7) << 3 | base_number & 7
        call.code += bytes([mode | _INTO_RDI | _HAS_SIB, sib])
    if rela:
        bias = REL32_SIZE if base == Register.RIP else 0
        call.relocate(rela.type, rela.symbol, rela.addend + pushed - bias)
    call.code += struct.pack("<b" if is_short else "<i", 0 if rela else displacement + pushed)
