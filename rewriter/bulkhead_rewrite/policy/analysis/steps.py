"""Reducing a module's instructions to what they do to pointers."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from iced_x86 import (
    Decoder,
    FlowControl,
    Instruction,
    InstructionInfoFactory,
    MemorySizeExt,
    Mnemonic,
    OpKind,
    Register,
    RegisterExt,
)

from ...base.access import WRITES
from ...confine.crossings import REGISTERS
from ...confine.module import LinkedModule
from ...formats import elf
from ...formats.elf import Place, Rela, Section
from ...load.tables.exceptions import Exceptions
from ...load.tables.jump_labels import JumpLabels
from .values import Kind, Value

RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI = range(8)
NONE = 16  # in place of a register
THIS_MODULE = "__this_module"

_THUNKS = {f"__x86_indirect_thunk_{name}": number for number, name in enumerate(REGISTERS)}
_IMMEDIATES = (
    OpKind.IMMEDIATE8TO64,
    OpKind.IMMEDIATE32TO64,
    OpKind.IMMEDIATE32,
    OpKind.IMMEDIATE64,
)
_ENDS = (FlowControl.RETURN, FlowControl.INTERRUPT, FlowControl.UNCONDITIONAL_BRANCH)
_NO_EFFECT = (Mnemonic.CMP, Mnemonic.TEST, Mnemonic.NOP, Mnemonic.BT)
_CONDITIONAL_MOVES = {n for name, n in vars(Mnemonic).items() if name.startswith("CMOV")}
_NUMBERS = {
    register: RegisterExt.full_register(register) - Register.RAX
    for name, register in vars(Register).items()
    if name.isupper() and Register.AL <= register <= Register.R15
}
_WIDE = {register for register in _NUMBERS if RegisterExt.size(register) == 8}


class Effect(Enum):
    """What a step does, besides making its `clobbered` registers unknown."""

    NOTHING = auto()
    COPY = auto()  # the register gets the source
    ADD = auto()  # the source is added to the register
    INDEX = auto()  # the register still points into the same object
    CHOOSE = auto()  # the register keeps its value, or gets the source
    ADDRESS = auto()  # the register gets the address of the memory operand
    STORE = auto()  # `size` bytes of the memory operand are written
    FILL = auto()  # the same, %rcx times
    PUSH = auto()
    POP = auto()
    CALL = auto()  # of the source, or of the module's function at `target`


class Memory(NamedTuple):
    """A memory operand. A displacement that has a relocation is a pointer itself."""

    base: int
    indexer: int
    is_scaled: bool
    displacement: Value


@dataclass(slots=True)
class Step:
    """One instruction. Its source is a register's number, a constant, or its memory operand."""

    place: Place
    effect: Effect = Effect.NOTHING
    register: int = NONE
    source: int | Value | None = None
    memory: Memory | None = None
    size: int = 0
    clobbered: tuple[int, ...] = ()
    target: Place | None = None
    is_vector: bool = False
    is_jump: bool = False
    goes_on: bool = True


def read_steps(module: LinkedModule) -> dict[int, list[Step]]:
    """Decode each code section of a module that `find_boundary` has accepted."""
    reader = _Reader(module)
    sections = (each for each in module.file.sections if each.is_code and each.is_allocated)
    return {section.index: list(reader.read(section)) for section in sections}


def hidden_jumps(module: LinkedModule) -> dict[Place, Place]:
    """Return where static keys and exception fix-ups lead, by the instruction that they leave."""
    found: dict[Place, Place] = {}
    for table in (JumpLabels.name, Exceptions.name):
        if section := module.file.find(table):
            fields = {rela.offset: module.target(rela) for rela in module.relocations(section)}
            code = sorted(offset for offset, place in fields.items() if module.is_code(place))
            found |= {fields[at]: fields[to] for at, to in zip(code[::2], code[1::2], strict=False)}
    return found


class _Reader:
    def __init__(self, module: LinkedModule) -> None:
        self._module = module
        self._factory = InstructionInfoFactory()

    def read(self, section: Section) -> Iterator[Step]:
        code, module = self._module.file.content(section), self._module
        waiting = sorted(module.relocations(section), reverse=True)
        starts = {offset for index, offset in module.functions if index == section.index}
        for start, end in pairwise(sorted({0, len(code)} | {s for s in starts if s < len(code)})):
            decoder = Decoder(64, code[start:end], ip=start)
            for instruction in decoder:
                relas = []
                while waiting and waiting[-1].offset < instruction.next_ip:
                    relas.append(waiting.pop())
                step = Step(Place(section.index, instruction.ip))
                step.goes_on = instruction.flow_control not in _ENDS
                if instruction.op0_kind == OpKind.NEAR_BRANCH64:
                    self._branch(step, instruction, relas)
                elif step.goes_on and instruction.mnemonic not in _NO_EFFECT:
                    self._operation(step, instruction, *self._fields(decoder, instruction, relas))
                yield step

    def _branch(self, step: Step, instruction: Instruction, relas: list[Rela]) -> None:
        symbol = self._module.symbols[relas[0].symbol] if relas else None
        step.is_jump = not instruction.is_call_near
        if symbol and symbol.is_import:
            step.effect = Effect.CALL
            step.source = _THUNKS.get(symbol.name, Value(Kind.SYMBOL, symbol.name))
            return
        step.target = Place(step.place.section, instruction.near_branch_target)
        if relas:
            step.target = self._module.target(relas[0], instruction.next_ip - relas[0].offset)
        function = self._module.functions.get(step.target)
        if instruction.is_call_near or (function and ".cold" not in function.name):
            step.effect = Effect.CALL

    def _fields(
        self, decoder: Decoder, instruction: Instruction, relas: list[Rela]
    ) -> tuple[Value | None, Value | None]:
        """Return the displacement and the immediate, if they have relocations."""
        displacement = immediate = None
        for rela in relas:
            is_relative = rela.type in (elf.R_X86_64_PC32, elf.R_X86_64_PLT32)
            value = self._pointer(rela, instruction.next_ip - rela.offset if is_relative else 0)
            offsets = decoder.get_constant_offsets(instruction)
            if offsets.has_immediate and rela.offset == instruction.ip + offsets.immediate_offset:
                immediate = value
            else:
                displacement = value
        return displacement, immediate

    def _pointer(self, rela: Rela, bias: int) -> Value:
        symbol = self._module.symbols[rela.symbol]
        if symbol.is_import or symbol.name == THIS_MODULE:
            return Value(Kind.SYMBOL, symbol.name, rela.addend + bias)
        sections, (index, offset) = self._module.file.sections, self._module.target(rela, bias)
        return Value(Kind.OWN, sections[index].name if index < len(sections) else "", offset)

    def _operation(
        self,
        step: Step,
        instruction: Instruction,
        displacement: Value | None,
        immediate: Value | None,
    ) -> None:
        mnemonic, first = instruction.mnemonic, instruction.op0_kind
        operands = instruction.op_count
        last = instruction.op_kind(operands - 1) if operands else None
        if OpKind.MEMORY in (first, last) and operands:
            step.memory = _memory(instruction, displacement)
        if last == OpKind.REGISTER and instruction.op_register(operands - 1) in _WIDE:
            step.source = _NUMBERS[instruction.op_register(operands - 1)]
        elif last in _IMMEDIATES:
            number = _signed(instruction.immediate(operands - 1))
            step.source = immediate or Value(Kind.NUMBER, offset=number)
        elif last != OpKind.MEMORY:
            step.source = Value(Kind.UNKNOWN)

        register = instruction.op0_register if first == OpKind.REGISTER else Register.NONE
        if mnemonic in (Mnemonic.PUSH, Mnemonic.PUSHFQ, Mnemonic.POP, Mnemonic.POPFQ):
            is_push = mnemonic in (Mnemonic.PUSH, Mnemonic.PUSHFQ)
            step.effect = Effect.PUSH if is_push else Effect.POP
            step.register = _NUMBERS.get(register, NONE)
        elif register in _NUMBERS and (effect := _effect_on(register, step, instruction)):
            step.effect, step.register = effect, _NUMBERS[register]
        else:
            self._other(step, instruction)

    def _other(self, step: Step, instruction: Instruction) -> None:
        info = self._factory.info(instruction)
        step.clobbered = tuple(
            _NUMBERS[used.register]
            for used in info.used_registers()
            if used.access in WRITES and used.register in _NUMBERS
        )
        if not any(used.access in WRITES for used in info.used_memory()):
            return
        step.effect, step.size = Effect.STORE, MemorySizeExt.size(instruction.memory_size)
        step.is_vector = any(
            RegisterExt.is_vector_register(it.register) for it in info.used_registers()
        )
        if instruction.mnemonic not in (Mnemonic.MOV, Mnemonic.XCHG, Mnemonic.CMPXCHG):
            step.source = Value(Kind.UNKNOWN)
        if instruction.is_string_instruction:
            step.memory = Memory(RDI, NONE, False, Value(Kind.NUMBER))
            step.effect = Effect.FILL if instruction.has_rep_prefix else Effect.STORE
        elif instruction.mnemonic in (Mnemonic.BTS, Mnemonic.BTR, Mnemonic.BTC) and step.memory:
            # A register may name any bit of an array.
            index = _NUMBERS.get(instruction.op1_register, step.memory.indexer)
            step.memory = step.memory._replace(indexer=index, is_scaled=True)


def _effect_on(register: int, step: Step, instruction: Instruction) -> Effect | None:
    """Return what an instruction does to a register that may go on to hold a pointer."""
    mnemonic, source = instruction.mnemonic, step.source
    if mnemonic == Mnemonic.XOR and instruction.op1_register == register:
        step.source = Value(Kind.NUMBER)
        return Effect.COPY
    if mnemonic == Mnemonic.MOV and (register in _WIDE or isinstance(source, Value)):
        return Effect.COPY
    if register not in _WIDE:
        return None
    if mnemonic == Mnemonic.LEA:
        return Effect.ADDRESS
    if mnemonic == Mnemonic.SUB and isinstance(source, Value) and source.kind is Kind.NUMBER:
        step.source = source._replace(offset=-source.offset)
        return Effect.ADD
    if mnemonic == Mnemonic.ADD:
        return Effect.ADD
    # The low bits of a pointer may hold flags, and a pointer may be aligned.
    if mnemonic in (Mnemonic.AND, Mnemonic.OR) and isinstance(source, Value):
        return Effect.NOTHING if -64 <= source.offset < 8 else None
    if mnemonic in (Mnemonic.SUB, Mnemonic.INC, Mnemonic.DEC):
        return Effect.INDEX
    return Effect.CHOOSE if mnemonic in _CONDITIONAL_MOVES else None


def _memory(instruction: Instruction, displacement: Value | None) -> Memory:
    if not displacement and instruction.is_ip_rel_memory_operand:
        displacement = Value(Kind.OWN)
    return Memory(
        _NUMBERS.get(instruction.memory_base, NONE),
        _NUMBERS.get(instruction.memory_index, NONE),
        instruction.memory_index_scale > 1,
        displacement or Value(Kind.NUMBER, offset=_signed(instruction.memory_displacement)),
    )


def _signed(number: int) -> int:
    return number - (1 << 64) if number >> 63 else number
