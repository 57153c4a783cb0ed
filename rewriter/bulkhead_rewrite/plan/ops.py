"""Code that has no address yet, and how it gets one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from ..cells import OPAQUE, Cell, fits, little_endian
from ..draft import Draft
from ..formats import elf
from ..program.fixups import NOWHERE, Fixup
from ..tables.exceptions import Exceptions
from ..tables.jump_labels import JumpLabels
from ..tables.table import Entry
from ..x86 import INT3, JMP, JMP_SHORT, JMP_SHORT_SIZE

Label = tuple[str, int]  # a purpose, and the address of the unit that it serves
AFTER: Label = ("after", 0)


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
    label: Label | None = None  # in place of `target`, for a branch among the ops


@dataclass(frozen=True)
class Op:
    """One instruction, or a span that the kernel patches as a whole."""

    code: bytes
    states: tuple[tuple[int, int], ...]  # the unwind state from each offset on
    fields: tuple[Field, ...] = ()
    entries: tuple[tuple[int, Entry], ...] = ()  # the table entries that follow it, by offset
    label: Label | None = None
    resumes: Label | None = None  # where its exception entry now leads: AFTER it, or to a label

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


def short_jump(label: Label, state: int) -> Op:
    return Op(bytes([JMP_SHORT, 0]), ((0, state),), (Field(1, 1, None, NOWHERE, 2, label),))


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
        code += _resolve(draft, op, start, labels)
        states += [(start + offset, state) for offset, state in op.states]
        for offset, entry in op.entries:
            changes = {"site": start + offset}
            is_short_key = isinstance(entry.table, JumpLabels) and len(op.code) == JMP_SHORT_SIZE
            if is_short_key and not fits(entry.target - start - JMP_SHORT_SIZE, 1):
                raise Impossible("a static key would be out of reach")
            if op.resumes is not None and isinstance(entry.table, Exceptions):
                after = start + len(op.code)
                changes["target"] = after if op.resumes == AFTER else labels[op.resumes]
            if entry.row < 0:
                draft.entries[entry.table].add(replace(entry, site=changes["site"]))
            else:
                draft.update(entry, **changes)
    draft.write(address, bytes(code))
    return states


def _resolve(draft: Draft, op: Op, address: int, labels: Mapping[Label | None, int]) -> bytearray:
    code, program = bytearray(op.code), draft.program
    for field in op.fields:
        span = slice(field.offset, field.offset + field.size)
        fixup, target = field.fixup, labels[field.label] if field.label else field.target
        if not fixup and target is not None and not program.placement.is_fixed(address, target):
            fixup = _new_relocation(draft, field, target)
        if fixup:
            tail = field.end - field.offset if fixup.relative else 0
            draft.fixups.add(replace(shifted(fixup, -tail), address=address + field.offset))
        if fixup and not program.is_image:
            code[span] = bytes(field.size)  # the module loader insists
        elif target is not None:
            if not fits(distance := target - address - field.end, field.size):
                raise Impossible("a branch would be out of reach")
            code[span] = little_endian(distance, field.size)
    return code


def _new_relocation(draft: Draft, field: Field, target: int) -> Fixup:
    """For a branch to another section of an object."""
    symbol = draft.program.anchor_symbol(draft.program.region_at(target))
    if field.size != 4 or symbol is None:
        raise Impossible("a branch would be out of reach")
    addend = target - int(draft.program.symbol_values[symbol])
    return Fixup(0, 4, True, target=target, type=elf.R_X86_64_PC32, symbol=symbol, addend=addend)
