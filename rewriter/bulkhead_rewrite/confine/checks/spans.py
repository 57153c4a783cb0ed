"""Runs of stores through one register, which one question to the kernel can often settle.

The question comes before the first store, and refuses nothing. Each store then skips its own check
if the answer was yes. So a span may take in stores that a branch leaves out.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from iced_x86 import ConditionCode, Instruction, Mnemonic, OpKind, Register, RegisterExt

from ...formats.elf import Place
from .code import Code
from .needs import Address, Check

LONGEST = 4096
_SIZES = {"1": 1, "2": 2, "4": 4, "8": 8, "word": 8}
_ONLY_READ = (Mnemonic.CMP, Mnemonic.TEST, Mnemonic.BT)
# These write nothing but the flags and their first operand.
_SIMPLE = {
    *(Mnemonic.MOV, Mnemonic.MOVZX, Mnemonic.MOVSX, Mnemonic.MOVSXD, Mnemonic.LEA, Mnemonic.BSWAP),
    *(Mnemonic.ADD, Mnemonic.SUB, Mnemonic.ADC, Mnemonic.SBB, Mnemonic.INC, Mnemonic.DEC),
    *(Mnemonic.AND, Mnemonic.OR, Mnemonic.XOR, Mnemonic.NEG, Mnemonic.NOT, Mnemonic.NOP),
    *(Mnemonic.SHL, Mnemonic.SHR, Mnemonic.SAR, Mnemonic.ROL, Mnemonic.ROR),
    *(Mnemonic.BTS, Mnemonic.BTR, *_ONLY_READ),
}


class Span(NamedTuple):
    """The bytes that the stores at `members` write between them."""

    start: Address
    length: int
    members: list[Place]


def find_spans(code: Code, checks: Mapping[Place, Check], called: set[Place]) -> Iterator[Span]:
    """Yield spans of two stores or more. None starts before the last has ended."""
    labels, last = called | code.labels(), Place(0, 0)
    for first, check in sorted(checks.items()):
        if first <= last or not _extent(check):
            continue
        assert check.address
        base, members, written = check.address.base, [], _extent(check)
        for place in _run(code, first, base, labels):
            other = checks.get(place)
            if other and other.address and other.address.base == base and (more := _extent(other)):
                joined = range(min(written.start, more.start), max(written.stop, more.stop))
                if len(joined) <= LONGEST:
                    written = joined
                    members.append(place)
        if len(members) > 1:
            yield Span(Address(base, displacement=written.start), len(written), members)
            last = members[-1]


def _extent(check: Check) -> range:
    """Return the displacements that a store writes, or none if it cannot be in a span."""
    address, value = check.address, check.value
    if not address or check.name not in _SIZES or check.keeps_flags:
        return range(0)
    is_plain = address.scaled == Register.NONE and not address.rela
    may_be_code = value and value.register == Register.NONE and (value.rela or value.immediate < 0)
    if not is_plain or may_be_code or address.base in (Register.NONE, Register.RSP):
        return range(0)
    return range(address.displacement, address.displacement + _SIZES[check.name])


def _run(code: Code, place: Place, base: int, labels: set[Place]) -> Iterator[Place]:
    """Yield the instructions that can be reached only from `place`, with `base` unchanged."""
    while place in code.steps and place not in code.patched:
        step = code.steps[place]
        if not _keeps(step.instruction, base):
            return
        yield place
        if (place := step.end) in labels:
            return


def _keeps(it: Instruction, base: int) -> bool:
    is_conditional = it.condition_code != ConditionCode.NONE and not it.is_loopcc
    if it.mnemonic not in _SIMPLE and not is_conditional:
        return False
    is_written = it.op_count and it.op0_kind == OpKind.REGISTER and it.mnemonic not in _ONLY_READ
    return not is_written or RegisterExt.full_register(it.op0_register) != base
