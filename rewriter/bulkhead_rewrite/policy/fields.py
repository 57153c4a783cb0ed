"""Fields by name and by offset. An array is one field.

sk_buff.len, sk_buff.headers.mark   a member
sk_buff[1].len                      the same in the second of several
sk_buff.cb..len                     from one member to another, with the padding between
net_device                          the whole structure
net_device+                         whatever follows it
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ..formats import btf
from ..formats.btf import Btf, Member
from .model import FIELD, WHOLE

_DEEPEST = 16


class Field(NamedTuple):
    """A run of bytes in a structure, with the path by which a rule names it."""

    path: str
    offset: int
    end: int


def by_name(types: Btf, path: str) -> Field | None:
    """Look a path up in BTF. Return None if it names nothing, or a field without bytes."""
    parts = FIELD.fullmatch(path)
    if not parts or (number := types.structure(parts["type"])) is None:
        return None
    size = types.size(number)
    start = size * int(parts["index"] or 0)
    if parts["after"]:
        found = Field(path, start + size, WHOLE)
    else:
        first = _member(types, number, parts["first"] or "", start)
        last = _member(types, number, parts["last"], start) if parts["last"] else first
        if not first or not last or last.offset < first.offset:
            return None
        found = Field(path, first.offset, max(first.end, last.end))
    return found if found.offset < found.end <= WHOLE else None


def covering(types: Btf, name: str, start: int, end: int) -> list[Field]:
    """Return the narrowest fields that hold these bytes, without the padding at either end.

    A field is left out if its path would not lead back to it, since BTF can give any name.
    """
    return [
        each for each in _covering(types, name, start, end) if by_name(types, each.path) == each
    ]


def structure_of(path: str) -> str:
    """Return the name with which a path begins."""
    return re.split(r"\W", path, maxsplit=1)[0]


def in_element(path: str, index: int) -> str:
    """Make a path name the same field in element `index` of an array of the structure."""
    return re.sub(r"^\w+", rf"\g<0>[{index}]", path) if index else path


def _covering(types: Btf, name: str, start: int, end: int) -> list[Field]:
    if (number := types.structure(name)) is None:
        return []
    if start == 0 and end == types.size(number):
        return [Field(name, start, end)]
    candidates = list(_touched(types, number, Field(name, 0, 0), start, end))
    chosen: list[Field] = []
    at = start
    while at < end and (ahead := [field for field in candidates if field.end > at]):
        at = max(at, min(field.offset for field in ahead))
        # Members of a union compete: take the most that was written, or else the least.
        here = [field for field in ahead if field.offset <= at]
        inside = [field for field in here if start <= field.offset and field.end <= end]
        best = max(inside, key=lambda f: f.end) if inside else min(here, key=_length)
        chosen.append(best)
        at = best.end
    if any(left.end < right.offset for left, right in pairwise(chosen)):
        first, last = chosen[0], chosen[-1]
        return [Field(f"{first.path}..{last.path.partition('.')[2]}", first.offset, last.end)]
    return chosen


def _length(field: Field) -> int:
    return field.end - field.offset


def _member(types: Btf, number: int, steps: str, offset: int) -> Field | None:
    end = offset + types.size(number)
    for step in filter(None, steps.split(".")):
        if not (member := next((m for m in types.members(number) if m.name == step), None)):
            return None
        offset += member.offset
        end = WHOLE if _is_flexible(types, number, member) else offset + member.size
        number = member.type
    return Field(steps, offset, end)


def _touched(types: Btf, number: int, outer: Field, start: int, end: int) -> Iterator[Field]:
    size = types.size(number)
    for member in types.members(number):
        offset = outer.offset + member.offset
        last = WHOLE if _is_flexible(types, number, member) else offset + member.size
        field = Field(f"{outer.path}.{member.name}", offset, last)
        if end <= offset:
            continue
        is_structure = types.resolved(member.type).kind in (btf.STRUCT, btf.UNION)
        if is_structure and field.path.count(".") < _DEEPEST:
            # The last member may itself end in a flexible array.
            runs_on = end > last and member.offset + member.size == size
            if runs_on or (start < last and not start <= offset < last <= end):
                yield from _touched(types, member.type, field, start, end)
                continue
        if max(start, offset) < last:
            yield field


def _is_flexible(types: Btf, structure: int, member: Member) -> bool:
    """Tell a flexible array member from an empty array that only marks a place."""
    return (
        not member.size
        and types.resolved(member.type).kind == btf.ARRAY
        and not any(m.size and m.offset >= member.offset for m in types.members(structure))
    )
