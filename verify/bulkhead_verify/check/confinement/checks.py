"""Write the call that must stand before an instruction of a module that is held by checks.

docs/companion/checks.md gives the rules. Any operand in memory that comes first counts as written,
unless the mnemonic is known only to read it, so an unknown instruction never goes unchecked.
"""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...base.elf import R_X86_64_PC32, R_X86_64_PLT32, SHF_WRITE, Section
from ..code.instruction import Instruction, Kind, MemoryOperand
from ..code.registers import REGISTER_PARTS, REGISTERS
from .stubs import Reloc

PREFIX, ANSWER = "bulkhead_check_", "bulkhead_span"
_REACH, _RED_ZONE = 4096, 128
_ONLY_READS = re.compile(
    r"cmp|test|bt|push|nop|prefetch\w*|clflush\w*|clwb|i?div|i?mul|v?ldmxcsr|ver[rw]"
    r"|(rep\w* )?(cmps|scas|lods|outs)[bwdq]"
)
_STRING = re.compile(r"(rep\w* )?(stos|movs|ins)[bwdq]")
_WRITES_UNNAMED = re.compile(r"std|enter|clzero|v?maskmov\w*|movdir64b|enqcmds?")
_OWN_DATA = re.compile(r"\.(?!data\.\.ro_after_init$)(data|bss|(init|exit|ref)\.data).*")


class NoCheckFits(Exception):
    """The instruction may write, and in a way that no check covers."""


class Linked(NamedTuple):
    """An instruction with its relocations, by their offsets within it."""

    instruction: Instruction
    relocs: dict[int, Reloc]

    def operand_relocs(self) -> tuple[Reloc | None, Reloc | None]:
        """Return the relocations of the displacement and of the immediate, which comes last."""
        it = self.instruction
        has_immediate = any(isinstance(operand, int) for operand in it.operands)
        last = self.relocs.get(len(it.raw) - 4) if has_immediate else None
        return next((each for each in self.relocs.values() if each is not last), None), last


@dataclass
class Inserted:
    """The bytes of one call, their relocations, and what is pushed from each offset on."""

    code: bytes = b""
    relocs: list[Reloc] = field(default_factory=list)
    pushed: dict[int, int] = field(default_factory=dict)

    @property
    def depth(self) -> int:
        return list(self.pushed.values())[-1] if self.pushed else 0

    def add(self, code: bytes, words: int = 0, reloc: Reloc | None = None) -> None:
        """Append an instruction that pushes so many words. `reloc` is for its last four bytes."""
        self.code += code
        if reloc:
            self.relocs.append(reloc._replace(offset=len(self.code) - 4))
        if words:
            self.pushed[len(self.code)] = self.depth + 8 * words


class Wanted(NamedTuple):
    """The name of a check, the address that it takes, and the register or number that it tests."""

    name: str
    address: MemoryOperand | None = None
    value: str | int | None = None


def wanted(linked: Linked, target_of: Callable[[Reloc], tuple[Section, int]]) -> Wanted | None:
    """Return the check of a store or of a new stack pointer, or None if none is needed."""
    it = linked.instruction
    if _WRITES_UNNAMED.fullmatch(it.mnemonic):
        raise NoCheckFits
    if it.mnemonic == "leave":
        return Wanted("stack", _at("rbp"))
    if it.kind in (Kind.CALL, Kind.JUMP, Kind.BRANCH) or _ONLY_READS.fullmatch(it.mnemonic):
        return None
    written = it.operands[: 2 if it.mnemonic in ("xchg", "xadd", "mulx") else 1]
    if any(REGISTER_PARTS.get(str(each), [""])[0] == "rsp" for each in written):
        return _of_stack_pointer(it)
    if it.memory is None or it.memory not in written:
        return None

    memory, size = it.memory, it.memory.size
    if memory.address_bits != 64 or memory.segment == "fs" or "{" in it.text:
        raise NoCheckFits
    if _STRING.fullmatch(it.mnemonic) and memory.base == "rdi" and len(it.raw) < 4:
        is_repeated = it.mnemonic.startswith("rep")
        return Wanted(f"string_{size}") if is_repeated else Wanted(str(size), _at("rdi"))
    other = next((each for each in it.operands if each is not memory), None)
    if it.mnemonic in ("bts", "btr", "btc") and isinstance(other, str):
        if memory.segment == "gs":
            raise NoCheckFits
        return Wanted(f"bit_{size}", memory, REGISTER_PARTS[other].whole)
    if _is_own(linked, memory, target_of):
        return None
    if it.mnemonic == "pop":
        raise NoCheckFits
    prefix = "percpu_" if memory.segment == "gs" else ""
    if size == 8 and it.mnemonic in ("mov", "movnti", "xchg", "cmpxchg"):
        assert not isinstance(other, MemoryOperand)
        return Wanted(f"{prefix}word", memory, other)
    return Wanted(f"{prefix}{size}", memory)


def _at(base: str, displacement: int = 0) -> MemoryOperand:
    return MemoryOperand(None, base, None, 1, displacement, 8, 64)


def _of_stack_pointer(it: Instruction) -> Wanted | None:
    target, source, *_ = (*it.operands, None)
    if target == "rsp" and isinstance(source, int):
        if it.mnemonic in ("add", "sub"):
            distance = -source if it.mnemonic == "sub" else source
            return Wanted("stack", _at("rsp", distance)) if abs(distance) > _REACH else None
        if it.mnemonic == "and" and -_REACH <= source < 0:
            return None
    if target == "rsp" and it.mnemonic == "mov" and source in REGISTERS:
        return Wanted("stack", _at(str(source)))
    if target == "rsp" and it.mnemonic == "lea":
        return Wanted("stack", it.memory)
    raise NoCheckFits


def _is_own(
    linked: Linked, memory: MemoryOperand, target_of: Callable[[Reloc], tuple[Section, int]]
) -> bool:
    reloc, is_percpu = linked.operand_relocs()[0], memory.segment == "gs"
    if memory.index or (reloc and memory.base):
        return False
    if not reloc:
        return memory.base == "rsp" and not is_percpu and -_RED_ZONE <= memory.displacement < _REACH
    section, offset = target_of(reloc)
    offset += len(linked.instruction.raw) - reloc.offset if linked.instruction.relative_field else 0
    is_data = bool(_OWN_DATA.fullmatch(section.name) and section.flags & SHF_WRITE)
    fits = 0 <= offset <= section.size - memory.size
    return is_data and fits and section.name.startswith(".data..percpu") == is_percpu


def write_skippable(check: Wanted, linked: Linked, span: Wanted | None) -> Inserted:
    """Return the check of a store in a span, after that of the span if it is the first."""
    call = write(span, linked._replace(relocs={}), keeps_flags=False) if span else Inserted()
    if isinstance(check.value, str):
        high, low = divmod(REGISTERS.index(check.value), 8)
        compare, condition = bytes([0x65, 0x48 | high << 2, 0x3B, low << 3 | 5]), 0x72
        call.add(compare + bytes(4), reloc=Reloc(0, R_X86_64_PC32, ANSWER, -4))
    else:
        compare, condition = bytes.fromhex("65 48 83 3d"), 0x75
        call.add(compare + bytes(4), reloc=Reloc(0, R_X86_64_PC32, ANSWER, -5))
        call.add(b"\0")
    call.add(bytes([condition, len(write(check, linked, keeps_flags=False).code)]))
    return write(check, linked, keeps_flags=False, after=call)


def write(
    check: Wanted, linked: Linked, keeps_flags: bool, after: Inserted | None = None
) -> Inserted:
    """Return the code that calls a check."""
    call, (displacement, immediate) = after or Inserted(), linked.operand_relocs()
    if keeps_flags:
        call.add(b"\x9c", 1)
    if check.address:
        call.add(b"\x57", 1)
        if isinstance(check.value, str):
            high, low = divmod(REGISTERS.index(check.value), 8)
            call.add(b"\x41" * high + bytes([0x50 + low]), 1)
        elif check.value is not None:
            call.add(struct.pack("<Bi", 0x68, check.value), 1, immediate)
        _lea(call, check.address, linked.instruction, displacement)
    name = "return_under_flags" if keeps_flags and check.name == "return" else check.name
    call.add(b"\xe8" + bytes(4), reloc=Reloc(0, R_X86_64_PLT32, PREFIX + name, -4))
    for _ in range(call.depth // 8 - keeps_flags):
        call.add(b"\x5f", -1)
    if keeps_flags:
        call.add(b"\x9d", -1)
    return call


def _lea(call: Inserted, memory: MemoryOperand, it: Instruction, reloc: Reloc | None) -> None:
    """Load the address into rdi."""
    if it.relative_field:
        if not reloc:
            raise NoCheckFits
        trailing = len(it.raw) - reloc.offset - 4
        call.add(b"\x48\x8d\x3d" + bytes(4), reloc=reloc._replace(addend=reloc.addend + trailing))
        return
    extra = call.depth if memory.base == "rsp" else 0
    distance = 0 if reloc else memory.displacement + extra
    if not -(1 << 31) <= distance < 1 << 31:
        raise NoCheckFits
    base_high, base = divmod(REGISTERS.index(memory.base or "rbp"), 8)
    index_high, index = divmod(REGISTERS.index(memory.index or "rsp"), 8)
    mod = 0 if not memory.base else 1 if not reloc and -128 <= distance < 128 else 2
    if memory.base and not memory.index and base != 4:
        operand = [mod << 6 | 0o70 | base]
    else:
        scale = (1, 2, 4, 8).index(memory.scale if memory.index else 1)
        operand = [mod << 6 | 0o74, scale << 6 | index << 3 | base]
    code = bytes([0x48 | index_high << 1 | base_high, 0x8D, *operand])
    code += distance.to_bytes(1 if mod == 1 else 4, "little", signed=True)
    call.add(code, reloc=reloc and reloc._replace(addend=reloc.addend + extra))
