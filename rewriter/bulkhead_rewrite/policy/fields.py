"""Fields by name and by offset. An array is one field."""

from collections.abc import Iterator
from typing import NamedTuple

from ..formats import btf
from ..formats.btf import Btf, Member
from .model import WHOLE

_DEEPEST = 16


class Field(NamedTuple):
    path: str  # TYPE.member.member
    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


def by_name(types: Btf, path: str) -> Field | None:
    name, *steps = path.split(".")
    if (number := types.structure(name)) is None:
        return None
    offset, length = 0, types.size(number)
    for step in steps:
        if not (member := next((m for m in types.members(number) if m.name == step), None)):
            return None
        offset += member.offset
        is_open = _is_open_ended(types, number, member)
        number, length = member.type, WHOLE - offset if is_open else member.size
    return Field(path, offset, length) if length > 0 else None


def touched(types: Btf, name: str, start: int, end: int) -> list[Field]:
    """The fields of a structure that hold any of these bytes. They may overlap."""
    number = types.structure(name)
    return list(_touched(types, number, Field(name, 0, 0), start, end)) if number else []


def _touched(types: Btf, number: int, outer: Field, start: int, end: int) -> Iterator[Field]:
    for member in types.members(number):
        offset = outer.offset + member.offset
        length = WHOLE - offset if _is_open_ended(types, number, member) else member.size
        field = Field(f"{outer.path}.{member.name}", offset, length)
        if length <= 0 or field.end <= start or end <= offset:
            continue
        is_whole = start <= offset and field.end <= end
        is_structure = types.resolved(member.type).kind in (btf.STRUCT, btf.UNION)
        if is_structure and not is_whole and field.path.count(".") < _DEEPEST:
            yield from _touched(types, member.type, field, start, end)
        else:
            yield field


def _is_open_ended(types: Btf, structure: int, member: Member) -> bool:
    """A flexible array, as opposed to an empty one that only marks a place."""
    return (
        not member.size
        and types.resolved(member.type).kind == btf.ARRAY
        and not any(m.size and m.offset >= member.offset for m in types.members(structure))
    )
