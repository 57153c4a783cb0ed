"""Rewrites of one instruction into several, none of which holds the troublesome constant.

The flags end as the original leaves them, unless nothing reads those that differ. The access
to memory stays one instruction, so it stays atomic and faults as a whole.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from iced_x86 import (
    Code,
    FlowControl,
    Instruction,
    InstructionInfoFactory,
    MemoryOperand,
    OpKind,
    Register,
    RegisterExt,
)

from ..cells import fits, signed, unsigned
from ..program.fixups import Fixup
from .ops import shifted
from .reencode import widen_displacement
from .steps import IcedEnum, Step, code_named

RED_ZONE = 128

# What to take out of a constant. Each changes other bytes of it; none is itself a sequence.
_PARTS = (1, -1, 0x40, -0x40, 0x1144, -0x1144, 0x114411, -0x114411, 0x11441144, -0x11441144)
# A physical address less this is negative at every slide, so no zero byte follows those that vary.
_BEYOND_EVERY_SLIDE = 0x7F000000
_ALTERNATE_BYTES = (0x00FF00FF, 0x00FFFF00, 0x0F0F0F0F)  # masks that part a constant in two
# Never %rbp, which unwinding may need, nor %rax, %rcx or %rdx, which fault handlers write.
_SCRATCH = (6, 7, 3, 8, 9, 10, 11, 12, 13, 14, 15)
_STACK_POINTER = 4
_FIRST_REGISTER = {16: Register.AX, 32: Register.EAX, 64: Register.RAX}

_WITH_IMMEDIATE = re.compile(r"(ADD|OR|ADC|SBB|AND|SUB|XOR|CMP|TEST|MOV)_(RM\d+|[ER]?AX)_IMM")
_MOVE_IMMEDIATE = re.compile(r"MOV_RM?(16|32|64)_IMM")
_FULL_LOAD = re.compile(r"(MOV|MOVZX|MOVSX|MOVSXD)_R(32|64)_RM\d+$")
_MULTIPLY = re.compile(r"IMUL_R(\d+)_RM\d+_IMM")
_ABSOLUTE_MOVE = re.compile(r"MOV_(?:\w+_MOFFS(\d+)|MOFFS(\d+)_\w+)$")

Steps = list[Step]


@dataclass(frozen=True)
class Freedom:
    """What a rewrite may do at one instruction."""

    may_push: bool
    has_red_zone: bool
    fault_register: int | None = None  # set where a fault resumes, in a handler that may write it
    carries_are_dead: bool = False  # nothing reads the carry, overflow or adjust flag it leaves

    @property
    def may_fault(self) -> bool:
        return self.fault_register is not None


def splits(step: Step, freedom: Freedom) -> Iterator[Steps]:
    """Cheapest first. Where a fault can resume, whatever follows the access only restores."""
    if step.code_name.startswith("BNDMK_"):
        return  # its base is a bound, so none of the displacement can move there
    if _reaches_below_stack(step):
        freedom = replace(freedom, has_red_zone=True)
    yield from _split_move(step)
    yield from _split_lea(step)
    if not freedom.may_fault:
        yield from _address_in_destination(step)
    if not freedom.may_push:
        yield from _address_in_base(step, freedom)
        yield from _split_logic(step)
        if freedom.carries_are_dead:
            yield from _split_arithmetic(step)
        return
    if names_stack_pointer(step):
        if not freedom.may_fault:
            yield from _stand_in_for_stack_pointer(step, freedom)
    elif not step.instruction.stack_pointer_increment and not step.instruction.is_jmp_near_indirect:
        yield from _immediate_in_scratch(step, freedom)
        yield from _address_in_scratch(step, freedom)
        yield from _absolute_address_in_scratch(step, freedom)
        if not freedom.may_fault:
            yield from _multiply_in_scratch(step, freedom)
    elif not freedom.may_fault:
        yield from _push_through_scratch(step, freedom)


def _split_move(step: Step) -> Iterator[Steps]:
    """mov $c, %r  ->  mov $c-k, %r; lea k(%r), %r  or  mov $~c, %r; not %r"""
    instruction, match = step.instruction, _MOVE_IMMEDIATE.match(step.code_name)
    if not match or step.has_memory_operand or names_stack_pointer(step):
        return
    bits, number = int(match[1]), RegisterExt.number(instruction.op0_register)
    value, is_narrow = signed(instruction.immediate(1)), step.code_name.endswith("64_IMM32")
    for part in _parts(step.immediate):
        if not is_narrow or fits(value - part, 4):
            fixup = step.immediate and shifted(step.immediate, -part)
            first = replace(
                step, instruction=_with_immediate(instruction, value - part), immediate=fixup
            )
            yield [first, Step(_lea(number, number, part, bits), depth=step.depth)]
    if not step.immediate:
        invert = Instruction.create_reg(_code(f"NOT_RM{bits}"), instruction.op0_register)
        first = replace(step, instruction=_with_immediate(instruction, ~value))
        yield [first, Step(invert, depth=step.depth)]


def _split_lea(step: Step) -> Iterator[Steps]:
    """lea d(...), %r  ->  lea d-k(...), %r; lea k(%r), %r"""
    instruction = step.instruction
    if step.code_name.startswith("LEA_") and not names_stack_pointer(step):
        bits, number = _bits(instruction.op0_register), RegisterExt.number(instruction.op0_register)
        for part, first in _displacement_parts(step):
            rest = _lea(number, number, part, min(bits, _address_bits(instruction)))
            yield [first, Step(rest, depth=step.depth)]


def _address_in_destination(step: Step) -> Iterator[Steps]:
    """mov d(%b), %r  ->  lea k(%b), %r; mov d-k(%r), %r"""
    instruction = step.instruction
    if not _FULL_LOAD.match(step.code_name) or not step.has_memory_operand:
        return
    destination = RegisterExt.full_register(instruction.op0_register)
    index = RegisterExt.full_register(instruction.memory_index)
    if destination not in (index, Register.RSP, Register.RBP):
        yield from _rebased(step, RegisterExt.number(destination))


def _address_in_base(step: Step, freedom: Freedom) -> Iterator[Steps]:
    """op d(%b)  ->  lea k(%b), %b; op d-k(%b); lea -k(%b), %b"""
    instruction, base = step.instruction, step.instruction.memory_base
    if not step.has_memory_operand or not RegisterExt.is_gpr64(base) or step.has_irregular_address:
        return
    uses = InstructionInfoFactory().info(instruction).used_registers()
    is_only_base = sum(RegisterExt.full_register(use.register) == base for use in uses) == 1
    goes_on = instruction.flow_control == FlowControl.NEXT and not freedom.may_fault
    if is_only_base and goes_on and base not in (Register.RSP, Register.RBP):
        number = RegisterExt.number(base)
        for part, rest in _displacement_parts(step):
            yield [Step(_lea(number, number, part)), rest, Step(_lea(number, number, -part))]


def _split_logic(step: Step) -> Iterator[Steps]:
    """and $c, %r  ->  and $c|m, %r; and $c|~m, %r, and likewise or and xor."""
    operation = _register_operation(step)
    if operation not in ("AND", "OR", "XOR") or step.immediate:
        return
    value = signed(step.instruction.immediate(1))
    for mask in _ALTERNATE_BYTES:
        halves = [value | m if operation == "AND" else value & m for m in (mask, ~mask)]
        yield [replace(step, instruction=_with_immediate(step.instruction, h)) for h in halves]


def _split_arithmetic(step: Step) -> Iterator[Steps]:
    """add $c, %r  ->  lea k(%r), %r; add $c-k, %r, and likewise sub and cmp. The carries differ."""
    operation = _register_operation(step)
    if operation not in ("ADD", "SUB", "CMP"):
        return
    number, bits = (
        RegisterExt.number(step.instruction.op0_register),
        _bits(step.instruction.op0_register),
    )
    value = signed(step.instruction.immediate(1), 4)
    for part in (part for part in _parts(step.immediate) if fits(value - part, 4)):
        fixup = step.immediate and shifted(step.immediate, -part)
        rest = replace(
            step, instruction=_with_immediate(step.instruction, value - part), immediate=fixup
        )
        if operation == "CMP":  # it writes nothing, so the whole register must come back
            yield [Step(_lea(number, number, -part)), rest, Step(_lea(number, number, part))]
        else:
            yield [Step(_lea(number, number, part if operation == "ADD" else -part, bits)), rest]


def _register_operation(step: Step) -> str | None:
    """The name of `op $c, %r`, where the constant has 16 bits or more."""
    match = _WITH_IMMEDIATE.match(step.code_name)
    if (
        not match
        or step.has_memory_operand
        or names_stack_pointer(step)
        or step.code_name.endswith("IMM8")
    ):
        return None
    return match[1]


def _address_in_scratch(step: Step, freedom: Freedom) -> Iterator[Steps]:
    """op d(%b)  ->  push %s; lea k(%b), %s; op d-k(%s); pop %s"""
    if step.has_memory_operand and "MOFFS" not in step.code_name:
        yield from _borrowing(step, freedom, _rebased)


def _absolute_address_in_scratch(step: Step, freedom: Freedom) -> Iterator[Steps]:
    """movabs a, %rax  ->  push %s; movabs $a, %s; mov (%s), %rax; pop %s"""

    def body(inner: Step, scratch: int) -> Iterator[Steps]:
        assert match
        changed, address = inner.instruction.copy(), inner.instruction.memory_displacement
        changed.code = _code(
            f"MOV_R{match[1]}_RM{match[1]}" if match[1] else f"MOV_RM{match[2]}_R{match[2]}"
        )
        changed.memory_base, changed.memory_displacement = _register(scratch), 0
        changed.memory_displ_size = 0
        load = Instruction.create_reg_u64(Code.MOV_R64_IMM64, _register(scratch), address)
        yield [
            Step(load, immediate=inner.displacement, depth=inner.depth),
            replace(inner, instruction=changed, displacement=None),
        ]

    if match := _ABSOLUTE_MOVE.match(step.code_name):
        yield from _borrowing(step, freedom, body)


def _immediate_in_scratch(step: Step, freedom: Freedom) -> Iterator[Steps]:
    """op $c, x  ->  push %s; mov $c, %s; op %s, x; pop %s"""

    def body(inner: Step, scratch: int) -> Iterator[Steps]:
        assert match
        changed = inner.instruction.copy()
        changed.code = _code(f"{match[1]}_RM{bits}_R{bits}")
        changed.op1_kind, changed.op1_register = OpKind.REGISTER, _register(scratch, bits)
        yield [
            _load_immediate(inner, scratch, bits),
            replace(inner, instruction=changed, immediate=None),
        ]

    if match := _WITH_IMMEDIATE.match(step.code_name):
        bits = (
            int(match[2][2:]) if match[2].startswith("RM") else _bits(step.instruction.op0_register)
        )
        if bits > 8:
            yield from _borrowing(step, freedom, body)


def _multiply_in_scratch(step: Step, freedom: Freedom) -> Iterator[Steps]:
    """imul $c, x, %r  ->  push %s; mov $c, %s; imul x, %s; mov %s, %r; pop %s"""

    def body(inner: Step, scratch: int) -> Iterator[Steps]:
        changed, product = inner.instruction.copy(), _register(scratch, bits)
        changed.code, changed.op0_register = _code(f"IMUL_R{bits}_RM{bits}"), product
        store = Instruction.create_reg_reg(
            _code(f"MOV_RM{bits}_R{bits}"), inner.instruction.op0_register, product
        )
        yield [
            _load_immediate(inner, scratch, bits),
            replace(inner, instruction=changed, immediate=None),
            Step(store, depth=inner.depth),
        ]

    if match := _MULTIPLY.match(step.code_name):
        bits = int(match[1])
        yield from _borrowing(step, freedom, body)


def _push_through_scratch(step: Step, freedom: Freedom) -> Iterator[Steps]:
    """push x  ->  push %s; mov x, %s; xchg %s, (%rsp)"""
    if step.instruction.code not in (Code.PUSHQ_IMM32, Code.PUSH_RM64):
        return
    scratch = _free_register(step, freedom)
    inner = deeper(step, 8)
    if step.has_memory_operand:
        load = inner.instruction.copy()
        load.code, load.op1_kind = Code.MOV_R64_RM64, OpKind.MEMORY
        load.op0_kind, load.op0_register = OpKind.REGISTER, _register(scratch)
        fetch = replace(inner, instruction=load)
    else:
        fetch = replace(_load_immediate(inner, scratch, 64), is_principal=step.is_principal)
    swap = Instruction.create_mem_reg(
        Code.XCHG_RM64_R64, MemoryOperand(Register.RSP), _register(scratch)
    )
    yield [_push(scratch, step.depth), fetch, Step(swap, depth=inner.depth)]


def _stand_in_for_stack_pointer(step: Step, freedom: Freedom) -> Iterator[Steps]:
    """op x, %rsp  ->  the same on a copy of %rsp, which `pop %rsp` then installs at once."""
    if step.instruction.stack_pointer_increment or step.depth:
        return
    scratch = _free_register(step, freedom)
    slot = RED_ZONE * freedom.has_red_zone + 8
    changed = step.instruction.copy()
    for operand in range(changed.op_count):
        register = changed.op_register(operand)
        if (
            changed.op_kind(operand) == OpKind.REGISTER
            and RegisterExt.full_register(register) == Register.RSP
        ):
            if _bits(register) == 8:
                return
            changed.set_op_register(operand, _register(scratch, _bits(register)))
    if _is_on_stack(step):
        changed.memory_base = _register(scratch, _address_bits(changed))
    store = MemoryOperand(Register.RSP, displ=8, displ_size=1)
    yield [
        move_stack(-slot, 0),
        _push(scratch, slot),
        Step(_lea(scratch, _STACK_POINTER, slot + 8), depth=slot + 8),
        replace(step, instruction=changed, depth=slot + 8),
        Step(
            Instruction.create_mem_reg(Code.MOV_RM64_R64, store, _register(scratch)), depth=slot + 8
        ),
        _pop(scratch, slot + 8),
        _pop(_STACK_POINTER, slot),
    ]


def _borrowing(
    step: Step, freedom: Freedom, body: Callable[[Step, int], Iterator[Steps]]
) -> Iterator[Steps]:
    """Wrap each rewrite from `body` in the saving and restoring of a scratch register."""
    scratch = _free_register(step, freedom)
    skipped = RED_ZONE if freedom.has_red_zone and not step.depth else 0
    inner = deeper(step, skipped + 8)
    enter, leave = [_push(scratch, inner.depth - 8)], [_pop(scratch, inner.depth)]
    if skipped:
        enter.insert(0, move_stack(-skipped, 0))
        leave.append(move_stack(skipped, skipped))
    for steps in body(inner, scratch):
        yield [*enter, *steps, *leave]


def _rebased(step: Step, register: int) -> Iterator[Steps]:
    """Move the base and part of the displacement into a register. The segment stays put."""
    instruction = step.instruction
    bits = _address_bits(instruction)
    for part, rest in _displacement_parts(step, keep_whole=True):
        changed = rest.instruction.copy()
        changed.memory_base = _register(register, bits)
        if instruction.memory_base == Register.NONE:
            load = Instruction.create_reg_i32(Code.MOV_RM64_IMM32, _register(register), part)
        else:
            load = _lea(register, RegisterExt.number(instruction.memory_base), part, bits)
        yield [Step(load, depth=step.depth), replace(rest, instruction=changed)]


def _displacement_parts(step: Step, keep_whole: bool = False) -> Iterator[tuple[int, Step]]:
    """Each part that can be taken out of the displacement, and the step with what is left."""
    instruction = step.instruction
    if instruction.is_ip_rel_memory_operand:
        return  # its value changes with the address, so placing it elsewhere is the cure
    value = signed(instruction.memory_displacement, _address_bits(instruction) // 8)
    # Taking all of a short displacement leaves none, where taking a part would widen it.
    whole = (0, value) if keep_whole and not step.displacement else ()
    for part in (*whole, *_parts(step.displacement)):
        if fits(value - part, 4):
            yield part, _displaced(step, -part)


def _displaced(step: Step, amount: int) -> Step:
    changed = step.instruction.copy()
    size = _address_bits(changed) // 8
    value = signed(changed.memory_displacement + amount, size)
    changed.memory_displacement = unsigned(value, size)
    if step.displacement or not fits(value, 1) or changed.memory_base == Register.NONE:
        widen_displacement(changed)
    else:
        changed.memory_displ_size = 1
    fixup = step.displacement and shifted(step.displacement, amount)
    return replace(step, instruction=changed, displacement=fixup)


def deeper(step: Step, pushed: int) -> Step:
    moved = _displaced(step, pushed) if _is_on_stack(step) else step
    return replace(moved, depth=step.depth + pushed)


def _is_on_stack(step: Step) -> bool:
    return bool(RegisterExt.full_register(step.instruction.memory_base) == Register.RSP)


def _reaches_below_stack(step: Step) -> bool:
    """Whether the operand lies where a push would save a register."""
    return _is_on_stack(step) and -RED_ZONE <= signed(step.instruction.memory_displacement, 4) < 0


def _parts(fixup: Fixup | None) -> tuple[int, ...]:
    """An address must stay within reach of its 32-bit relocation, so it gives up little."""
    if fixup and fixup.size == 8:
        return (*_PARTS[:-2], _BEYOND_EVERY_SLIDE)
    return _PARTS[:-2] if fixup else _PARTS


def _load_immediate(step: Step, register: int, bits: int) -> Step:
    value = signed(step.instruction.immediate(step.instruction.op_count - 1), 4)
    if bits == 64:
        load = Instruction.create_reg_i32(Code.MOV_RM64_IMM32, _register(register), value)
    else:
        load = Instruction.create_reg_u32(
            Code.MOV_R32_IMM32, _register(register, 32), unsigned(value, 4)
        )
    return Step(load, immediate=step.immediate, depth=step.depth)


def _with_immediate(instruction: Instruction, value: int) -> Instruction:
    changed = instruction.copy()
    if changed.op1_kind == OpKind.IMMEDIATE32TO64:
        changed.set_immediate_i64(1, value)
    else:
        changed.set_immediate_u64(1, unsigned(value, _bits(changed.op0_register) // 8))
    return changed


def _free_register(step: Step, freedom: Freedom) -> int:
    used = InstructionInfoFactory().info(step.instruction).used_registers()
    taken = {RegisterExt.full_register(use.register) for use in used}
    return next(n for n in _SCRATCH if _register(n) not in taken and n != freedom.fault_register)


def names_stack_pointer(step: Step) -> bool:
    instruction = step.instruction
    return any(
        instruction.op_kind(operand) == OpKind.REGISTER
        and RegisterExt.full_register(instruction.op_register(operand)) == Register.RSP
        for operand in range(instruction.op_count)
    )


def _lea(destination: int, base: int, displacement: int, bits: int = 64) -> Instruction:
    address = MemoryOperand(_register(base), displ=displacement, displ_size=1)
    return Instruction.create_reg_mem(
        _code(f"LEA_R{bits}_M"), _register(destination, bits), address
    )


def move_stack(amount: int, depth: int) -> Step:
    return Step(_lea(_STACK_POINTER, _STACK_POINTER, amount), depth=depth)


def _push(register: int, depth: int) -> Step:
    return Step(Instruction.create_reg(Code.PUSH_R64, _register(register)), depth=depth)


def _pop(register: int, depth: int) -> Step:
    return Step(Instruction.create_reg(Code.POP_R64, _register(register)), depth=depth)


def _register(number: int, bits: int = 64) -> IcedEnum:
    return _FIRST_REGISTER[bits] + number


def _bits(register: IcedEnum) -> int:
    return RegisterExt.size(register) * 8


def _address_bits(instruction: Instruction) -> int:
    registers = (instruction.memory_base, instruction.memory_index)
    return (
        32
        if any(map(RegisterExt.is_gpr32, registers)) or instruction.memory_displ_size == 4
        else 64
    )


def _code(name: str) -> IcedEnum:
    code = code_named(name)
    assert code is not None, name
    return code
