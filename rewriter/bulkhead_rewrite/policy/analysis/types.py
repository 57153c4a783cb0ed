"""What the pointers in structures and prototypes lead to."""

import hashlib
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Literal, NamedTuple

from ...formats import btf
from ...formats.btf import Btf, Type
from .. import fields
from ..fields import Field
from ..prototypes import prototype, signature

WORD = 8
_DEEPEST = 12
_MOST_ELEMENTS = 16  # of an array; later ones are reached by an index, which counts as the first


class Pointee(NamedTuple):
    """The type behind a pointer. A function's `name` is its class, and data may hold pointers."""

    kind: Literal["struct", "function", "data"]
    name: str
    size: int = 0
    is_const: bool = False
    element: "Pointee | None" = None


class Slot(NamedTuple):
    """A pointer in a structure, or among a function's arguments."""

    place: int  # an offset, or the number of a register or of a word on the stack
    name: str  # STRUCTURE.member for the innermost structure, or the parameter's name
    pointee: Pointee
    is_overlaid: bool = False  # a union may hold something there that is no pointer


class Function(NamedTuple):
    """The pointers that a function takes and returns, and the class of its prototype."""

    arguments: tuple[Slot, ...]
    result: Pointee | None
    class_name: str
    stacked: tuple[Slot, ...]  # the arguments that have no register

    @property
    def takes_callback(self) -> bool:
        """Whether its second argument is a function, as that of call_rcu() is."""
        return any(it.place == 1 and it.pointee.kind == "function" for it in self.arguments)


class Types:
    """One BTF, and behind it another for what the first lacks. A structure is known by its name."""

    def __init__(self, own: Btf, kernel: "Types | None" = None) -> None:
        self.btf, self.kernel = own, kernel
        self.slots = cache(self._slots)
        self.slots_by_offset = cache(self._slots_by_offset)
        self.functions = cache(self._functions)
        self.size = cache(self._size)
        self.field = cache(self._field)
        self.covering = cache(self._covering)
        self._pointee = cache(self._find_pointee)

    def defining(self, structure: str) -> Btf | None:
        """Return the BTF that has a structure's members."""
        if self.btf.structure(structure) is not None:
            return self.btf
        return self.kernel.defining(structure) if self.kernel else None

    def is_private(self, structure: str) -> bool:
        """Tell whether a structure is known to be one that the core kernel has never seen."""
        return bool(self.kernel and self.size(structure) and not self.kernel.size(structure))

    def sole_container(self, structure: str) -> tuple[str, int] | None:
        """Return the one private structure that has this one as a member, and the offset there."""
        found = self._containers.get(structure, [])
        return found[0] if len(found) == 1 else None

    @cached_property
    def private(self) -> list[str]:
        """The structures that the core kernel has never seen."""
        names = {it.name for it in self.btf.types if it.kind == btf.STRUCT and it.name}
        return sorted(filter(self.is_private, names))

    @cached_property
    def _containers(self) -> dict[str, list[tuple[str, int]]]:
        found: dict[str, list[tuple[str, int]]] = {}
        for name in self.private:
            for member in self.btf.members(self.btf.structure(name) or 0):
                if (inner := self.btf.resolved(member.type)).kind == btf.STRUCT:
                    found.setdefault(inner.name, []).append((name, member.offset))
        return found

    def is_open_ended(self, structure: str) -> bool:
        """Tell whether a structure ends in a flexible array, directly or in its last member."""
        if not (types := self.defining(structure)):
            return True
        number = types.structure(structure) or 0
        for _ in range(_DEEPEST):
            if not (members := list(types.members(number))):
                break
            last = max(reversed(members), key=lambda member: member.offset)
            if not last.size and types.resolved(last.type).kind == btf.ARRAY:
                return True
            number = last.type
        return False

    def _shared(self, structure: str) -> "Types | None":
        """Return the kernel's types if they have the same structure, since all modules ask them."""
        is_same = self.kernel and self.kernel.size(structure) == self.size(structure)
        return self.kernel if is_same else None

    def _field(self, path: str) -> Field | None:
        if kernel := self._shared(fields.structure_of(path)):
            return kernel.field(path)
        return fields.by_name(self.btf, path)

    def _covering(self, structure: str, start: int, end: int) -> list[Field]:
        if kernel := self._shared(structure):
            return kernel.covering(structure, start, end)
        return fields.covering(self.btf, structure, start, end)

    def _size(self, structure: str) -> int:
        types = self.defining(structure)
        return types.size(types.structure(structure) or 0) if types else 0

    def _slots(self, structure: str) -> tuple[Slot, ...]:
        if kernel := self._shared(structure):
            return kernel.slots(structure)
        return tuple(self._slots_in(self.btf.structure(structure) or 0, structure, 0))

    def _slots_by_offset(self, structure: str) -> dict[int, list[Slot]]:
        found: dict[int, list[Slot]] = {}
        for slot in self.slots(structure):
            found.setdefault(slot.place, []).append(slot)
        return found

    def _slots_in(self, number: int, name: str, depth: int) -> Iterator[Slot]:
        members = list(self.btf.members(number)) if depth < _DEEPEST else []
        others = [m for m in members if m.size and not self._pointee(m.type)]
        for member in members:
            is_overlaid = any(
                other is not member
                and other.offset < member.offset + member.size
                and member.offset < other.offset + other.size
                for other in others
            )
            for slot in self._slots_of(member.type, f"{name}.{member.name}", depth):
                place = member.offset + slot.place
                yield slot._replace(place=place, is_overlaid=slot.is_overlaid or is_overlaid)

    def _slots_of(self, number: int, path: str, depth: int) -> Iterator[Slot]:
        found = self.btf.resolved(number)
        if pointee := self._pointee(number):
            yield Slot(0, path, pointee)
        elif found.kind in (btf.STRUCT, btf.UNION):
            yield from self._slots_in(number, found.name or path, depth + 1)
        elif found.kind == btf.ARRAY and depth < _DEEPEST:
            inner = list(self._slots_of(found.array.type, path, depth + 1))
            step = self.btf.size(found.array.type)
            for index in range(min(found.array.nelems or 1, _MOST_ELEMENTS) if inner else 0):
                yield from (slot._replace(place=slot.place + index * step) for slot in inner)

    def _find_pointee(self, number: int, depth: int = 0) -> Pointee | None:
        if (pointer := self.btf.resolved(number)).kind != btf.PTR or depth > _DEEPEST:
            return None
        target = pointer.size_or_type
        found, is_const = self.btf.resolved(target), self.btf.is_const(target)
        if found.kind == btf.FUNC_PROTO:
            return Pointee("function", self._class_of(found))
        name = found.name or self.btf.typedef_name(target)
        if found.kind in (btf.STRUCT, btf.UNION, btf.FWD) and name:
            return Pointee("struct", name, is_const=is_const)
        element = self._pointee(target, depth + 1)
        return Pointee("data", name, self.btf.size(target), is_const, element)

    def _class_of(self, found: Type) -> str:
        return hashlib.sha256(repr(signature(self.btf, found)).encode()).hexdigest()[:10]

    def _functions(self, name: str) -> tuple[Function, ...]:
        """Static functions may share a name."""
        found = []
        for each in self.btf.prototypes(name):
            arguments = zip(
                prototype(self.btf, name, each).arguments, self.btf.parameters(each), strict=True
            )
            slots, stacked = [], []
            for argument, parameter in arguments:
                if pointee := self._pointee(parameter.type):
                    if argument.register is None:
                        stacked.append(Slot(argument.word, argument.name, pointee))
                    else:
                        slots.append(Slot(argument.register, argument.name, pointee))
            result = self._pointee(each.size_or_type)
            found.append(Function(tuple(slots), result, self._class_of(each), tuple(stacked)))
        return tuple(found)
