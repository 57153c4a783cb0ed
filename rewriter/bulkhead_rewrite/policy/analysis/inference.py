"""Types for the pointers that have none, from how they are used.

C loses a type in a void pointer, in a static variable that BTF does not describe, and in
container_of(). It comes back when the pointer is passed or assigned to something that has one.
"""

from .types import Pointee, Types
from .values import ALLOCATED, Kind, Source, Value


class Inference:
    """What the uses seen so far say about each source of pointers, within one module."""

    def __init__(self, types: Types, embedded: frozenset[str]) -> None:
        self._types, self._embedded = types, embedded
        self._sources: dict[Source, tuple[str, int]] = {}  # a structure, and the offset in it
        self._around: dict[str, tuple[str, int]] = {}  # the same, by a structure of the kernel's
        self._hosts: dict[tuple[str, int], Value] = {}  # by a callback's section and offset
        self.allocated: set[str] = set()
        self.own_members: set[str] = set()  # those in which the module keeps what it has allocated

    def __len__(self) -> int:
        return len(self._sources) + len(self._around) + len(self._hosts) + len(self.own_members)

    def produced(self, value: Value, source: Source) -> Value:
        """Mark a new value with its source, and give it the type that its uses have shown."""
        if source in self._sources:
            structure, offset = self._sources[source]
            origin = ALLOCATED if value.is_own else value.origin
            value = Value(Kind.STRUCTURE, structure, offset, False, origin)
        return value._replace(source=source)

    def widened(self, value: Value) -> Value:
        """Take a pointer that has left its structure for one into the module's own around it."""
        if value.kind is not Kind.STRUCTURE or 0 <= value.offset < self._types.size(value.name):
            return value
        outer = self._around.get(value.name) or self._types.sole_container(value.name)
        if not outer or not 0 <= value.offset + outer[1] < self._types.size(outer[0]):
            return value
        return value._replace(name=outer[0], offset=value.offset + outer[1], source=0)

    def used_as(self, value: Value, pointee: Pointee) -> None:
        """Note that a pointer is used as one to `pointee`. The largest structure holds the rest."""
        name, size = pointee.name, self._types.size
        if pointee.kind != "struct" or name in self._embedded or value.is_indexed:
            return
        if value.origin == ALLOCATED and value.kind is Kind.DATA and not value.offset:
            self.allocated.add(name)
        if value.kind is Kind.STRUCTURE and value.name not in self._embedded:
            if value.offset >= size(value.name) > 0 and self._types.is_private(name):
                self._around.setdefault(value.name, (name, -value.offset))
            if value.offset > 0 or size(name) <= size(value.name):
                return
        elif value.kind not in (Kind.UNKNOWN, Kind.DATA, Kind.STRUCTURE) or value.offset > 0:
            return
        self._note(value.source, name, -value.offset)

    def assigned(self, source: Source, value: Value) -> None:
        """Note what is stored in a void pointer or a static variable."""
        if value.kind is Kind.STRUCTURE and not value.offset and value.name not in self._embedded:
            self._note(source, value.name, 0)

    def armed(self, part: Value, callback: Value) -> None:
        """Note that a callback is set up for a part of a structure, such as a timer in it."""
        is_hosted = part.kind is Kind.STRUCTURE and part.name not in self._embedded
        if is_hosted and callback.kind is Kind.OWN and ".text" in callback.name:
            host = Value(Kind.STRUCTURE, part.name, part.offset)
            self._hosts.setdefault((callback.name, callback.offset), host)

    def hosted(self, part: Value, section: str, offset: int) -> Value:
        """Take the first argument of the callback at a place for a pointer into that structure."""
        return self._hosts.get((section, offset), part) if part.name in self._embedded else part

    def _note(self, source: Source, structure: str, offset: int) -> None:
        earlier = self._sources.get(source)
        if source and (not earlier or self._types.size(structure) > self._types.size(earlier[0])):
            self._sources[source] = structure, offset
