"""BTF, the kernel's compact description of C types (Documentation/bpf/btf.rst)."""

import struct
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from ..errors import InputError
from .elf import string_at

MAGIC = b"\x9f\xeb\x01"
VOID, INT, PTR, ARRAY, STRUCT, UNION, ENUM, FWD, TYPEDEF, VOLATILE, CONST, RESTRICT = range(12)
FUNC, FUNC_PROTO, VAR, DATASEC, FLOAT, DECL_TAG, TYPE_TAG, ENUM64 = range(12, 20)

_HEADER = struct.Struct("<4xIIIII")
_WORDS_AFTER = {INT: 1, ARRAY: 3, VAR: 1, DECL_TAG: 1}
_WORDS_PER_ITEM = {STRUCT: 3, UNION: 3, ENUM: 2, FUNC_PROTO: 2, DATASEC: 3, ENUM64: 3}
_ALIASES = (TYPEDEF, VOLATILE, CONST, RESTRICT, TYPE_TAG)
_TAGS = {STRUCT: "struct", UNION: "union", ENUM: "enum", ENUM64: "enum", FWD: "struct"}
_DEEPEST = 64  # no real type nests so far, so this one contains itself


class Type(NamedTuple):
    kind: int
    name: str
    flag: bool
    size_or_type: int
    words: tuple[int, ...]


class Member(NamedTuple):
    """`offset` and `size` take in every byte that a bit field touches."""

    name: str
    type: int
    offset: int
    size: int


class Parameter(NamedTuple):
    name: str
    type: int  # VOID for "..."


class Btf:
    """Types by number. Split BTF, which Kbuild gives modules, continues its `base`."""

    def __init__(self, data: bytes, base: "Btf | None" = None) -> None:
        if not data.startswith(MAGIC) or len(data) < _HEADER.size:
            raise _damaged("it has no header")
        start, types_at, types_size, names_at, names_size = _HEADER.unpack_from(data)
        if start + max(types_at + types_size, names_at + names_size) > len(data):
            raise _damaged("it is truncated")
        self._names: bytes = data[start + names_at :][:names_size]
        self.types: list[Type] = [Type(VOID, "void", False, 0, ())]
        if not self._names.startswith(b"\0"):
            if not base:
                raise InputError("its BTF continues the kernel's; add --vmlinux-btf FILE")
            self._names, self.types = base._names + self._names, list(base.types)
        self.types += self._read(data[start + types_at :][:types_size])

    def __getitem__(self, number: int) -> Type:
        if number >= len(self.types):
            raise _damaged(f"type {number} does not exist")
        return self.types[number]

    def named(self, kind: int, name: str) -> list[int]:
        return self._by_name.get((kind, name), [])

    def structure(self, name: str) -> int | None:
        """The last of that name, so that a module's own hides the kernel's."""
        found = self.named(STRUCT, name) or self.named(UNION, name) or self.named(TYPEDEF, name)
        return found[-1] if found and self.size(found[-1]) else None

    def resolved(self, number: int) -> Type:
        """Without typedefs and qualifiers."""
        return self._aliases(number)[-1]

    def is_const(self, number: int) -> bool:
        return any(each.kind == CONST for each in self._aliases(number))

    def size(self, number: int) -> int:
        count = 1
        for _ in range(_DEEPEST):
            found = self.resolved(number)
            if found.kind != ARRAY:
                has_size = found.kind in (INT, STRUCT, UNION, ENUM, ENUM64, FLOAT)
                return count * (8 if found.kind == PTR else found.size_or_type * has_size)
            number, count = found.words[0], count * found.words[2]
        raise _circular()

    def members(self, number: int, depth: int = 0) -> Iterator[Member]:
        """Those that C can name, so also the members of an anonymous member."""
        found = self.resolved(number)
        if depth > _DEEPEST:
            raise _circular()
        words = found.words if found.kind in (STRUCT, UNION) else ()
        for name, inner, place in zip(words[::3], words[1::3], words[2::3], strict=True):
            width, bit = divmod(place, 1 << 24) if found.flag else (0, place)
            if name:
                size = (bit % 8 + width + 7) // 8 if width else self.size(inner)
                yield Member(string_at(self._names, name), inner, bit // 8, size)
            elif not width:
                for member in self.members(inner, depth + 1):
                    yield member._replace(offset=bit // 8 + member.offset)

    def parameters(self, prototype: Type) -> list[Parameter]:
        if prototype.kind != FUNC_PROTO:
            raise _damaged("a function has no prototype")
        pairs = zip(prototype.words[::2], prototype.words[1::2], strict=True)
        return [Parameter(string_at(self._names, name), number) for name, number in pairs]

    def prototypes(self, function: str) -> list[Type]:
        """Several, if static functions share the name."""
        return [self[self[number].size_or_type] for number in self.named(FUNC, function)]

    def spelled(self, number: int, name: str = "", depth: int = 0) -> str:
        """A declaration in C. A pointer to a function leaves out the parameters."""
        found = self[number]
        if depth > _DEEPEST:
            raise _circular()
        if found.kind in (PTR, FUNC_PROTO):
            name = f"*{name}" if found.kind == PTR else f"({name})()"
        elif found.kind == ARRAY:
            return self.spelled(found.words[0], f"{name}[{found.words[2]}]", depth + 1)
        elif found.kind == CONST and self[found.size_or_type].kind != PTR:
            return f"const {self.spelled(found.size_or_type, name, depth + 1)}"
        elif found.kind == TYPEDEF or found.kind not in _ALIASES:
            return " ".join(filter(None, (_TAGS.get(found.kind), found.name, name)))
        return self.spelled(found.size_or_type, name, depth + 1)

    def _aliases(self, number: int) -> list[Type]:
        chain = [self[number]]
        while chain[-1].kind in _ALIASES:
            if len(chain) > _DEEPEST:
                raise _circular()
            chain.append(self[chain[-1].size_or_type])
        return chain

    @cached_property
    def _by_name(self) -> dict[tuple[int, str], list[int]]:
        found: dict[tuple[int, str], list[int]] = {}
        for number, each in enumerate(self.types):
            if each.name:
                found.setdefault((each.kind, each.name), []).append(number)
        return found

    def _read(self, data: bytes) -> Iterator[Type]:
        words = struct.unpack_from(f"<{len(data) // 4}I", data)
        at = 0
        while at < len(words):
            if at + 3 > len(words):
                raise _damaged("it ends inside a type")
            name, info, size_or_type = words[at : at + 3]
            kind = info >> 24 & 31
            if not VOID < kind <= ENUM64:
                raise _damaged(f"kind {kind} is unknown")
            end = at + 3 + _WORDS_AFTER.get(kind, 0) + _WORDS_PER_ITEM.get(kind, 0) * (info & 65535)
            if end > len(words):
                raise _damaged("it ends inside a type")
            text = string_at(self._names, name) if name else ""
            yield Type(kind, text, info >> 31 == 1, size_or_type, words[at + 3 : end])
            at = end


def _circular() -> InputError:
    return _damaged("a type contains itself")


def _damaged(detail: str) -> InputError:
    return InputError(f"its BTF is damaged ({detail}); make it again with pahole")
