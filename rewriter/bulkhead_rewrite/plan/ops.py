"""Code that has no address yet, and how it gets one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from ..cells import OPAQUE, Cell, fits, little_endian
from ..draft import Draft
from ..program.fixups import Fixup
from ..tables.exceptions import Exceptions
from ..tables.jump_labels import JumpLabels
from ..tables.table import Entry
from ..x86 import INT3, JMP, JMP_SHORT_SIZE

AFTER = 0


class Impossible(Exception):
    """An attempt at an edit failed. It has no message if the strategy merely does not apply."""


@dataclass(frozen=True)
class Field:
    """A part of an op that depends on an address."""

    offset: int
    size: int
    fixup: Fixup | None = None  # if relative, with its addend counted from `end`
    target: int | None = None  # where a relative field leads
    end: int = 0  # the offset that a relative field counts from


@dataclass(frozen=True)
class Op:
    """One instruction, or a span that the kernel patches as a whole."""

    code: bytes
    states: tuple[tuple[int, int], ...]  # the unwind state from each offset on
    fields: tuple[Field, ...] = ()
    entries: tuple[tuple[int, Entry], ...] = ()  # the table entries that follow it, by offset
    label: int | None = None
    resumes: int | None = None  # where its exception entry now leads: AFTER it, or to a label

    def cells(self, draft: Draft, loaded: bool = True) -> list[Cell]:
        """Its bytes wherever it is put: as the file stores them, or once loaded."""
        cells: list[Cell] = list(self.code)
        for field in self.fields:
            span = slice(field.offset, field.offset + field.size)
            if field.fixup and not draft.program.is_image and not loaded:
                cells[span] = bytes(field.size)
            elif field.target is not None:
                cells[span] = [OPAQUE] * field.size
            elif field.fixup:
                cells[span] = draft.field_cells(field.fixup, self.code[span])
        return cells


def plain(code: bytes, state: int) -> Op:
    return Op(code, ((0, state),))


def jump(target: int, state: int, fixup: Fixup | None = None) -> Op:
    return branch(bytes([JMP]), target, state, fixup)


def branch(opcode: bytes, target: int, state: int, fixup: Fixup | None = None) -> Op:
    field = Field(len(opcode), 4, fixup, target, len(opcode) + 4)
    return Op(opcode + bytes(4), ((0, state),), (field,))


def trap(state: int) -> Op:
    """Stops speculation past the jump or return before it."""
    return plain(bytes([INT3]), state)


def size_of(ops: Sequence[Op]) -> int:
    return sum(len(op.code) for op in ops)


def shifted(fixup: Fixup, amount: int) -> Fixup:
    target = fixup.target and fixup.target + amount
    return replace(fixup, addend=fixup.addend + amount, target=target)


def vacate(draft: Draft, start: int, end: int, filler: bytes) -> None:
    """Overwrite a range whose relocations now belong to ops."""
    for fixup in draft.fixups.between(start, end):
        draft.fixups.remove(fixup)
    draft.write(start, filler)


def place(draft: Draft, ops: Sequence[Op], address: int) -> list[tuple[int, int]]:
    """Write ops at an address, with their fixups and entries. Returns the unwind states."""
    code, states = bytearray(), []
    starts = list(accumulate((len(op.code) for op in ops), initial=address))
    labels = {op.label: start for op, start in zip(ops, starts, strict=False)}
    for op, start in zip(ops, starts, strict=False):
        code += _resolve(draft, op, start)
        states += [(start + offset, state) for offset, state in op.states]
        for offset, entry in op.entries:
            changes = {"site": start + offset}
            is_short_key = isinstance(entry.table, JumpLabels) and len(op.code) == JMP_SHORT_SIZE
            if is_short_key and not fits(entry.target - start - JMP_SHORT_SIZE, 1):
                raise Impossible("a static key would be out of reach")
            if op.resumes is not None and isinstance(entry.table, Exceptions):
                after = start + len(op.code)
                changes["target"] = after if op.resumes == AFTER else labels[op.resumes]
            draft.update(entry, **changes)
    draft.write(address, bytes(code))
    return states


def _resolve(draft: Draft, op: Op, address: int) -> bytearray:
    code, program = bytearray(op.code), draft.program
    for field in op.fields:
        span = slice(field.offset, field.offset + field.size)
        if field.fixup:
            tail = field.end - field.offset if field.fixup.relative else 0
            draft.fixups.add(replace(shifted(field.fixup, -tail), address=address + field.offset))
        if field.fixup and not program.is_image:
            code[span] = bytes(field.size)  # the module loader insists
        elif field.target is not None:
            distance = field.target - address - field.end
            if not program.placement.is_fixed(address, field.target) or not fits(
                distance, field.size
            ):
                raise Impossible("a branch would be out of reach")
            code[span] = little_endian(distance, field.size)
    return code
