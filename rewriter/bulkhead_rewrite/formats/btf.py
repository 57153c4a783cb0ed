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

_HEADER = struct.Struct("<4xIIIII")  # hdr_len, type_off, type_len, str_off, str_len
_TYPE_WORDS = 3  # of struct btf_type
_INT_SIGNED = 1 << 24  # BTF_INT_SIGNED, within the word that follows an INT
_POINTER_SIZE = 8
_WORDS_AFTER = {INT: 1, ARRAY: 3, VAR: 1, DECL_TAG: 1}
_WORDS_PER_ITEM = {STRUCT: 3, UNION: 3, ENUM: 2, FUNC_PROTO: 2, DATASEC: 3, ENUM64: 3}
_ALIASES = (TYPEDEF, VOLATILE, CONST, RESTRICT, TYPE_TAG)
_SIZED = (INT, STRUCT, UNION, ENUM, ENUM64, FLOAT)
_TAGS = {STRUCT: "struct", UNION: "union", ENUM: "enum", ENUM64: "enum", FWD: "struct"}
_DEEPEST = 64  # a type that nests more deeply is taken to contain itself


class Array(NamedTuple):
    """The fields of struct btf_array."""

    type: int
    index_type: int
    nelems: int


class Type(NamedTuple):
    """One struct btf_type, with its name looked up and its info word taken apart."""

    kind: int
    name: str
    kind_flag: bool
    size_or_type: int
    words: tuple[int, ...]  # what follows struct btf_type, which depends on the kind

    @property
    def array(self) -> Array:
        """The description that follows a type of kind ARRAY."""
        return Array(*self.words)

    @property
    def is_signed(self) -> bool:
        """Whether an integer or an enumeration is signed."""
        return bool(self.words[0] & _INT_SIGNED) if self.kind == INT else self.kind_flag


class Member(NamedTuple):
    """A member of a structure or union. For a bit field, the extent is every byte it touches."""

    name: str
    type: int
    offset: int
    size: int


class Parameter(NamedTuple):
    """A parameter of a function prototype, with the number of its type."""

    name: str
    type: int  # VOID for "..."


class Btf:
    """A table of types, indexed by number. A module's split BTF continues the kernel's `base`."""

    def __init__(self, data: bytes, base: "Btf | None" = None) -> None:
        if not data.startswith(MAGIC) or len(data) < _HEADER.size:
            raise _damaged("it has no header")
        hdr_len, type_off, type_len, str_off, str_len = _HEADER.unpack_from(data)
        if hdr_len + max(type_off + type_len, str_off + str_len) > len(data):
            raise _damaged("it is truncated")
        self._names: bytes = data[hdr_len + str_off :][:str_len]
        self.types: list[Type] = [Type(VOID, "void", False, 0, ())]
        if not self._names.startswith(b"\0"):
            if not base:
                raise InputError("its BTF continues the kernel's; add --vmlinux-btf FILE")
            self._names, self.types = base._names + self._names, list(base.types)
        self.types += self._read(data[hdr_len + type_off :][:type_len])

    def __getitem__(self, number: int) -> Type:
        if number >= len(self.types):
            raise _damaged(f"type {number} does not exist")
        return self.types[number]

    def named(self, kind: int, name: str) -> list[int]:
        """Return the numbers of all types that have this kind and this name."""
        return self._by_name.get((kind, name), [])

    def structure(self, name: str) -> int | None:
        """Find a structure, union or typedef that has a size. A module's hides the kernel's."""
        found = self.named(STRUCT, name) or self.named(UNION, name) or self.named(TYPEDEF, name)
        return found[-1] if found and self.size(found[-1]) else None

    def resolved(self, number: int) -> Type:
        """Return the type that remains when typedefs and qualifiers are stripped."""
        return self._aliases(number)[-1]

    def is_const(self, number: int) -> bool:
        """Tell whether a type is const, directly or through typedefs."""
        return any(each.kind == CONST for each in self._aliases(number))

    def typedef_name(self, number: int) -> str:
        """Return the innermost typedef's name, which is all that an anonymous structure has."""
        return next((it.name for it in reversed(self._aliases(number)) if it.kind == TYPEDEF), "")

    def size(self, number: int) -> int:
        """Return a type's size in bytes, or 0 if it has none, like void or a function."""
        count = 1
        for _ in range(_DEEPEST):
            found = self.resolved(number)
            if found.kind == PTR:
                return count * _POINTER_SIZE
            if found.kind != ARRAY:
                return count * found.size_or_type if found.kind in _SIZED else 0
            number, count = found.array.type, count * found.array.nelems
        raise _circular()

    def members(self, number: int, depth: int = 0) -> Iterator[Member]:
        """Yield the members that C can name, including those of anonymous members."""
        found = self.resolved(number)
        if depth > _DEEPEST:
            raise _circular()
        words = found.words if found.kind in (STRUCT, UNION) else ()
        for name, inner, place in zip(words[::3], words[1::3], words[2::3], strict=True):
            # BTF_MEMBER_BITFIELD_SIZE and BTF_MEMBER_BIT_OFFSET
            width, bit = divmod(place, 1 << 24) if found.kind_flag else (0, place)
            if name:
                size = (bit % 8 + width + 7) // 8 if width else self.size(inner)
                yield Member(string_at(self._names, name), inner, bit // 8, size)
            elif not width:
                for member in self.members(inner, depth + 1):
                    yield member._replace(offset=bit // 8 + member.offset)

    def parameters(self, prototype: Type) -> list[Parameter]:
        """Return the parameters of a FUNC_PROTO, in order."""
        if prototype.kind != FUNC_PROTO:
            raise _damaged("a function has no prototype")
        pairs = zip(prototype.words[::2], prototype.words[1::2], strict=True)
        return [Parameter(string_at(self._names, name), number) for name, number in pairs]

    def prototypes(self, function: str) -> list[Type]:
        """Return the FUNC_PROTO of each function of that name; static ones may share it."""
        return [self[self[number].size_or_type] for number in self.named(FUNC, function)]

    def spelled(self, number: int, name: str = "", depth: int = 0) -> str:
        """Declare `name` with this type in C. A function pointer's parameters are left out."""
        found = self[number]
        if depth > _DEEPEST:
            raise _circular()
        if found.kind in (PTR, FUNC_PROTO):
            name = f"*{name}" if found.kind == PTR else f"({name})()"
        elif found.kind == ARRAY:
            return self.spelled(found.array.type, f"{name}[{found.array.nelems}]", depth + 1)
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
            if at + _TYPE_WORDS > len(words):
                raise _damaged("it ends inside a type")
            name_off, info, size_or_type = words[at : at + _TYPE_WORDS]
            kind_flag, kind, vlen = bool(info >> 31), info >> 24 & 0x1F, info & 0xFFFF
            if not VOID < kind <= ENUM64:
                raise _damaged(f"kind {kind} is unknown")
            start = at + _TYPE_WORDS
            end = start + _WORDS_AFTER.get(kind, 0) + _WORDS_PER_ITEM.get(kind, 0) * vlen
            if end > len(words):
                raise _damaged("it ends inside a type")
            name = string_at(self._names, name_off) if name_off else ""
            yield Type(kind, name, kind_flag, size_or_type, words[start:end])
            at = end


def _circular() -> InputError:
    return _damaged("a type contains itself")


def _damaged(detail: str) -> InputError:
    return InputError(f"its BTF is damaged ({detail}); make it again with pahole")
