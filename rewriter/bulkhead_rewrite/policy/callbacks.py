"""The structure member through which the kernel reaches each callback.

BTF from pahole gives no type to a static variable. So a table of callbacks is taken for the one
structure of its size that has a function pointer of the right type wherever the table has one.
"""

from collections.abc import Iterator, Mapping

from ..confine.boundary import Boundary
from ..formats import btf, elf
from ..formats.btf import Btf
from ..formats.elf import Elf
from .prototypes import Signature, signature

_DEEPEST = 8


def members(file: Elf, boundary: Boundary, types: Btf) -> dict[tuple[str, int], str]:
    """Name callbacks as TYPE.member, by the symbol that holds each and the offset in it."""
    tables: dict[str, dict[int, Signature | None]] = {}
    for entry in boundary.entries:
        found = types.prototypes(entry.name.partition("#")[0])
        for use in entry.uses:
            if use.how == "data":
                known = signature(types, found[0]) if len(found) == 1 else None
                tables.setdefault(use.symbol, {})[use.offset] = known
    sizes = {s.name: s.size for s in file.all_symbols() if s.type == elf.STT_OBJECT}
    layouts = _Layouts(types)
    return {
        (symbol, offset): member
        for symbol, table in tables.items()
        for offset, member in layouts.match(sizes.get(symbol, 0), table).items()
    }


class _Layouts:
    def __init__(self, types: Btf) -> None:
        self._types = types
        self._structures = [
            (number, each) for number, each in enumerate(types.types) if each.kind == btf.STRUCT
        ]
        self._pointers: dict[int, dict[tuple[int, Signature], str]] = {}

    def match(self, size: int, table: Mapping[int, Signature | None]) -> dict[int, str]:
        """Name a table's callbacks by offset, if exactly one of the largest structures fits."""
        known = {offset: each for offset, each in table.items() if each}
        fits: dict[int, list[dict[int, str]]] = {}
        for number, each in self._structures if known and size else ():
            step = each.size_or_type
            if each.name and step and size % step == 0:  # the table may be an array
                pointers = self._pointers_of(number, 0)
                if all((at % step, s) in pointers for at, s in known.items()):
                    names = {at: f"{each.name}.{pointers[at % step, s]}" for at, s in known.items()}
                    fits.setdefault(step, []).append(names)
        best = fits[max(fits)] if fits else []
        return best[0] if len(best) == 1 else {}

    def _pointers_of(self, number: int, depth: int) -> dict[tuple[int, Signature], str]:
        if number not in self._pointers:
            self._pointers[number] = dict(self._find_pointers(number, depth))
        return self._pointers[number]

    def _find_pointers(self, outer: int, depth: int) -> Iterator[tuple[tuple[int, Signature], str]]:
        types = self._types
        for name, number, offset, _ in types.members(outer) if depth < _DEEPEST else ():
            found = types.resolved(number)
            if found.kind != btf.PTR:
                for (at, each), inner in self._pointers_of(number, depth + 1).items():
                    yield (offset + at, each), f"{name}.{inner}"
            elif (function := types.resolved(found.size_or_type)).kind == btf.FUNC_PROTO:
                yield (offset, signature(types, function)), name
