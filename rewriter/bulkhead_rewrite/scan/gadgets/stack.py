"""The return addresses that a gadget's own calls have pushed.

A `ret` that takes one of those stays within the gadget. Any other `ret` takes an address from the
stack that the attacker prepared.
"""

from typing import NamedTuple

from iced_x86 import (
    Instruction,
    InstructionInfoFactory,
    Mnemonic,
    OpKind,
    Register,
    RegisterExt,
)

from ...base.access import WRITES
from ...base.cells import signed

_WORD = 8
_SIGNS = {Mnemonic.ADD: 1, Mnemonic.SUB: -1}
_IMMEDIATES = (OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64)
_INFO = InstructionInfoFactory()


class Slot(NamedTuple):
    """A word that a call pushed. Its address is None once the gadget has overwritten it."""

    offset: int
    address: int | None


class Stack(NamedTuple):
    """The stack on one path. Offsets count from %rsp at the start of the path."""

    top: int = 0
    frame: int | None = None  # %rbp, while it is a copy of %rsp
    slots: tuple[Slot, ...] = ()

    def after_call(self, return_address: int) -> "Stack":
        top = self.top - _WORD
        return self._replace(top=top, slots=(*self.slots, Slot(top, return_address)))

    def return_slot(self) -> Slot | None:
        """Return the slot that a `ret` would take, if a call on this path pushed it."""
        return next((slot for slot in self.slots if slot.offset == self.top), None)

    def after(self, instruction: Instruction) -> "Stack":
        """Return the stack after any instruction but a call."""
        if not self.slots:  # nothing to keep track of, and equal stacks let paths merge
            return Stack()
        info = _INFO.info(instruction)
        written = {
            RegisterExt.full_register(used.register)
            for used in info.used_registers()
            if used.access in WRITES
        }
        top = self._top_after(instruction) if Register.RSP in written else self.top
        if top is None:
            return Stack()
        frame = self.frame
        if Register.RBP in written:
            frame = self.top if _copies(instruction, Register.RBP, Register.RSP) else None
        slots = self.slots
        for used in info.used_memory():
            if used.access in WRITES and used.base == Register.RSP and not used.index:
                offset = self.top + signed(used.displacement)
                slots = tuple(_stored(s, instruction) if s.offset == offset else s for s in slots)
        return Stack(top, frame, slots).moved_to(top)

    def moved_to(self, top: int) -> "Stack":
        """Return the stack with a new %rsp, and without the slots that this frees."""
        kept = tuple(slot for slot in self.slots if slot.offset >= top)
        return Stack(top, self.frame, kept) if kept else Stack()

    def _top_after(self, instruction: Instruction) -> int | None:
        sets_top = instruction.op_count and _is_register(instruction, 0, Register.RSP)
        if instruction.mnemonic == Mnemonic.LEAVE:
            return None if self.frame is None else self.frame + _WORD
        if not sets_top or instruction.mnemonic == Mnemonic.PUSH:
            step = instruction.stack_pointer_increment
            return self.top + step if step else None
        if (addend := _addend(instruction)) is not None:
            return self.top + addend
        if instruction.mnemonic == Mnemonic.LEA and not instruction.memory_index:
            base = {Register.RSP: self.top, Register.RBP: self.frame}.get(instruction.memory_base)
            return None if base is None else base + signed(instruction.memory_displacement)
        return self.frame if _copies(instruction, Register.RSP, Register.RBP) else None


def _stored(slot: Slot, instruction: Instruction) -> Slot:
    """A gate adds to its return address, and a retpoline replaces it."""
    addend = _addend(instruction)
    if addend is None or slot.address is None:
        return Slot(slot.offset, None)
    return Slot(slot.offset, slot.address + addend)


def _addend(instruction: Instruction) -> int | None:
    if instruction.mnemonic in _SIGNS and instruction.op1_kind in _IMMEDIATES:
        return _SIGNS[instruction.mnemonic] * signed(instruction.immediate(1))
    return None


def _is_register(instruction: Instruction, operand: int, register: int) -> bool:
    is_register = instruction.op_kind(operand) == OpKind.REGISTER
    return is_register and instruction.op_register(operand) == register


def _copies(instruction: Instruction, destination: int, source: int) -> bool:
    return (
        instruction.mnemonic == Mnemonic.MOV
        and _is_register(instruction, 0, destination)
        and _is_register(instruction, 1, source)
    )
