"""Which check an instruction needs in front of it, and whether that must keep the flags."""

from typing import NamedTuple

import iced_x86
from iced_x86 import (
    FlowControl,
    Instruction,
    InstructionInfoFactory,
    MemorySizeExt,
    Mnemonic,
    OpAccess,
    OpKind,
    Register,
    RegisterExt,
    RflagsBits,
)

from ...base.access import WRITES
from ...base.cells import signed
from ...formats import elf
from ...formats.elf import Place, Rela
from .code import Code, Step

# A private stack has a guard of 8 KiB on either side, so nothing within this reach can miss it.
STACK_REACH = 4096
_BELOW_STACK = 128
_SIZES, _PERCPU_SIZES = (1, 2, 4, 8, 16, 32, 64), (1, 2, 4, 8, 16)
_STORES_A_VALUE = (Mnemonic.MOV, Mnemonic.MOVNTI, Mnemonic.XCHG, Mnemonic.CMPXCHG)
_CHANGES_A_BIT = (Mnemonic.BTS, Mnemonic.BTR, Mnemonic.BTC)
_MOVES_STACK = (Mnemonic.PUSH, Mnemonic.POP, Mnemonic.PUSHFQ, Mnemonic.POPFQ, Mnemonic.CALL)
_SETS_ALL_FLAGS = {
    *(Mnemonic.ADD, Mnemonic.SUB, Mnemonic.CMP, Mnemonic.NEG, Mnemonic.XADD, Mnemonic.CMPXCHG),
    *(Mnemonic.AND, Mnemonic.OR, Mnemonic.XOR, Mnemonic.TEST, Mnemonic.IMUL, Mnemonic.MUL),
    *(Mnemonic.POPFQ, Mnemonic.CALL, Mnemonic.RET, Mnemonic.UD2, Mnemonic.INT3),
}
_CARRY = RflagsBits.CF
_OTHERS = RflagsBits.OF | RflagsBits.SF | RflagsBits.ZF | RflagsBits.AF | RflagsBits.PF
_SETS_SOME_FLAGS = {
    **dict.fromkeys((Mnemonic.INC, Mnemonic.DEC), _OTHERS),
    **dict.fromkeys((Mnemonic.BT, *_CHANGES_A_BIT), _CARRY),
}
_SHIFTS = (Mnemonic.SHL, Mnemonic.SHR, Mnemonic.SAR)
_TO_MOFFS = (
    *(iced_x86.Code.MOV_MOFFS8_AL, iced_x86.Code.MOV_MOFFS16_AX),
    *(iced_x86.Code.MOV_MOFFS32_EAX, iced_x86.Code.MOV_MOFFS64_RAX),
)
_OWN_DATA = (".data", ".bss", ".init.data", ".exit.data", ".ref.data")
_PERCPU_DATA, _FROZEN_DATA = ".data..percpu", ".data..ro_after_init"


class Address(NamedTuple):
    """A memory operand. `rela` supplies its displacement, and counts from its field's end."""

    base: int = Register.NONE
    scaled: int = Register.NONE  # the index register
    scale: int = 1
    displacement: int = 0
    rela: Rela | None = None


class Value(NamedTuple):
    """A register, or else an immediate that `rela` may supply."""

    register: int = Register.NONE
    immediate: int = 0
    rela: Rela | None = None


class Check(NamedTuple):
    """A call to the kernel's bulkhead_check_NAME."""

    name: str
    address: Address | None = None
    value: Value | None = None
    keeps_flags: bool = False


class Needs:
    """The checks of one module. Raises Uncheckable for an instruction that none fits."""

    def __init__(self, code: Code) -> None:
        self._code, self._module, self._info = code, code.module, InstructionInfoFactory()
        # What is called notes its return address first. A jump there comes with one already.
        self.called = {
            place
            for place, function in code.module.functions.items()
            if ".cold" not in function.name
        }
        self.checks: dict[Place, Check] = {}
        for place, step in code.steps.items():
            if check := self._check_for(step):
                if code.is_replacement(place) or code.patched.get(place, place) != place:
                    raise code.refusal(place, "needs a check inside an alternative")
                self.checks[place] = check._replace(keeps_flags=self._reads_flags(place))
            if step.instruction.is_call_near and (callee := code.destination(step)):
                self.called.add(callee)
                if self._reads_flags(step.end, past_alternatives=True):
                    raise code.refusal(place, "calls a function that returns its result in a flag")
        for place in self.called:
            if place not in code.steps or code.patched.get(place, place) != place:
                raise code.refusal(place, "is called, but starts no instruction of its own")

    def _check_for(self, step: Step) -> Check | None:
        it = step.instruction
        if it.mnemonic == Mnemonic.STD:
            raise self._code.refusal(step.place, "makes string instructions run backwards")
        if it.mnemonic == Mnemonic.RET:
            return Check("return")
        if step.is_branch:
            leaves = not it.is_call_near and not self._code.destination(step)
            return Check("return") if leaves else None
        info = self._info.info(it)
        written = [number for number in range(it.op_count) if info.op_access(number) in WRITES]
        in_memory = [n for n in written if it.op_kind(n) in (OpKind.MEMORY, OpKind.MEMORY_ESRDI)]
        if it.mnemonic in _MOVES_STACK and (
            it.mnemonic != Mnemonic.POP or it.op0_register != Register.RSP
        ):
            return self._store_check(step, in_memory[0]) if in_memory else None
        if any(
            RegisterExt.full_register(used.register) == Register.RSP and used.access in WRITES
            for used in info.used_registers()
        ):
            return self._stack_check(step)
        if in_memory:
            return self._store_check(step, in_memory[0])
        if any(used.access in WRITES for used in info.used_memory()):
            raise self._code.refusal(step.place, "writes memory that is not among its operands")
        return None

    def _stack_check(self, step: Step) -> Check | None:
        it = step.instruction
        if it.mnemonic == Mnemonic.LEAVE:
            return Check("stack", Address(Register.RBP))
        if it.op0_register == Register.RSP and not step.relas:
            amount = _immediate(it)
            if it.mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and amount is not None:
                distance = amount if it.mnemonic == Mnemonic.ADD else -amount
                is_near = abs(distance) <= STACK_REACH
                return (
                    None
                    if is_near
                    else Check("stack", Address(Register.RSP, displacement=distance))
                )
            if it.mnemonic == Mnemonic.AND and amount is not None and -STACK_REACH <= amount < 0:
                return None
            if it.mnemonic == Mnemonic.MOV and RegisterExt.is_gpr64(it.op1_register):
                return Check("stack", Address(it.op1_register))
            if it.mnemonic == Mnemonic.LEA:
                return Check("stack", self._address(step))
        raise self._code.refusal(step.place, "sets the stack pointer in a way that no check knows")

    def _store_check(self, step: Step, operand: int) -> Check | None:
        it, size = step.instruction, MemorySizeExt.size(step.instruction.memory_size)
        if it.op_kind(operand) == OpKind.MEMORY_ESRDI:
            is_repeated = it.has_rep_prefix or it.has_repne_prefix
            return (
                Check(f"string_{size}") if is_repeated else Check(str(size), Address(Register.RDI))
            )

        is_percpu, address = it.segment_prefix == Register.GS, self._address(step)
        if it.mnemonic == Mnemonic.POP and not self._is_own(address, size, is_percpu):
            raise self._code.refusal(step.place, "pops into memory outside its frame")
        is_whole = self._info.info(it).op_access(operand) != OpAccess.COND_WRITE
        if it.segment_prefix == Register.FS or not is_whole or it.op_mask != Register.NONE:
            raise self._code.refusal(step.place, "makes a store whose extent no check knows")
        if it.mnemonic in _CHANGES_A_BIT and it.op1_kind == OpKind.REGISTER:
            if is_percpu or size == 2:
                raise self._code.refusal(step.place, "makes a store whose extent no check knows")
            return Check(f"bit_{size}", address, Value(RegisterExt.full_register(it.op1_register)))
        if size not in (_PERCPU_SIZES if is_percpu else _SIZES):
            raise self._code.refusal(step.place, "makes a store whose extent no check knows")
        if self._is_own(address, size, is_percpu):
            return None

        prefix = "percpu_" if is_percpu else ""
        if size == 8 and it.mnemonic in _STORES_A_VALUE:
            rela = step.relas.get(step.immediate_at) if step.immediate_at else None
            value = Value(it.op_register(1 - operand), _immediate(it) or 0, rela)
            return Check(f"{prefix}word", address, value)
        return Check(f"{prefix}{size}", address)

    def _address(self, step: Step) -> Address:
        it = step.instruction
        registers = [r for r in (it.memory_base, it.memory_index) if r != Register.NONE]
        rela = step.relas.get(step.displacement_at) if step.displacement_at else None
        is_relative = it.memory_base == Register.RIP
        is_unusual = it.code in _TO_MOFFS or (not registers and it.memory_displ_size != 8)
        is_computable = rela if is_relative else all(map(RegisterExt.is_gpr64, registers))
        if not is_computable or is_unusual:
            raise self._code.refusal(step.place, "has an address that no check can compute")
        if rela and is_relative:
            assert step.displacement_at
            rela = rela._replace(addend=rela.addend + it.len - step.displacement_at)
        displacement = 0 if rela else signed(it.memory_displacement & 0xFFFFFFFF, 4)
        return Address(it.memory_base, it.memory_index, it.memory_index_scale, displacement, rela)

    def _is_own(self, address: Address, size: int, is_percpu: bool) -> bool:
        """Tell whether an address is fixed, in the function's frame or in the module's data."""
        if address.scaled != Register.NONE:
            return False
        if not address.rela:
            is_near = -_BELOW_STACK <= address.displacement < STACK_REACH
            return address.base == Register.RSP and is_near and not is_percpu
        index, offset = self._module.target(address.rela)
        sections = self._module.file.sections
        if address.base not in (Register.RIP, Register.NONE) or not 0 < index < len(sections):
            return False
        section = sections[index]
        return (
            section.name.startswith(_OWN_DATA)
            and bool(section.flags & elf.SHF_WRITE)
            and section.name != _FROZEN_DATA
            and section.name.startswith(_PERCPU_DATA) == is_percpu
            and 0 <= offset <= section.size - size
        )

    def _reads_flags(self, start: Place, past_alternatives: bool = False) -> bool:
        """Tell whether a path from `start` may read a flag before it sets that flag."""
        code, waiting, seen = self._code, [(start, _CARRY | _OTHERS)], set()
        while waiting:
            place, flags = path = waiting.pop()
            if not flags or path in seen or place not in code.steps:
                continue
            seen.add(path)
            step = code.steps[place]
            it = step.instruction
            if place in code.patched and not past_alternatives:
                return True
            if it.rflags_read & flags and it.mnemonic != Mnemonic.INT3:
                return True
            flags &= ~_flags_set_by(it)
            if place in code.static_keys or it.flow_control != FlowControl.UNCONDITIONAL_BRANCH:
                waiting.append((step.end, flags))
            if target := code.destination(step) if step.is_branch else code.static_keys.get(place):
                waiting.append((target, flags))
        return False


def _flags_set_by(it: Instruction) -> int:
    """Go by a short list, which the verifier's decoder can follow too, and miss the rest."""
    is_shift = it.mnemonic in _SHIFTS and it.op1_kind == OpKind.IMMEDIATE8 and it.immediate8 & 31
    if is_shift or it.mnemonic in _SETS_ALL_FLAGS:
        return _CARRY | _OTHERS
    return _SETS_SOME_FLAGS.get(it.mnemonic, 0)


def _immediate(it: Instruction) -> int | None:
    """Return the second operand, if it is an immediate that is extended to 64 bits."""
    is_immediate = it.op_count > 1 and it.op1_kind in (
        OpKind.IMMEDIATE8TO64,
        OpKind.IMMEDIATE32TO64,
    )
    return signed(it.immediate(1), 8) if is_immediate else None
