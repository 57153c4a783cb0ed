"""Symbols by address and by name, from a symbol table or from kallsyms."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..cells import Addresses
from ..formats import elf, kallsyms
from ..formats.elf import Elf


class Symbols:
    def __init__(
        self, addresses: Addresses, types: NDArray[np.uint8], name: Callable[[int], str]
    ) -> None:
        # Among symbols at one address, a function is the best name, so it sorts last.
        self._order = np.lexsort((types == elf.STT_FUNC, addresses))
        self.addresses: Addresses = addresses[self._order]
        self._sorted = self.addresses.data
        self._types = types[self._order]
        self._name = name
        self._by_suffix: dict[str, dict[str, int]] = {}

    @classmethod
    def from_symtab(cls, file: Elf, addresses: Addresses) -> "Symbols":
        types = file.symbols["info"] & 15
        named = (types <= elf.STT_FUNC) & (file.symbols["name"] != 0)
        kept = np.flatnonzero(named & (file.symbols["shndx"] != elf.SHN_UNDEF))
        names, offsets = file.symbol_names, file.symbols["name"][kept].tolist()
        return cls(addresses[kept], types[kept], lambda i: elf.string_at(names, offsets[i]))

    @classmethod
    def from_kallsyms(cls, table: kallsyms.Kallsyms) -> "Symbols":
        types = np.full(len(table.names), elf.STT_NOTYPE, np.uint8)
        return cls(table.addresses.view(np.int64), types, table.names.__getitem__)

    def __len__(self) -> int:
        return len(self.addresses)

    @cached_property
    def by_name(self) -> dict[str, int]:
        names = map(self._name, self._order.tolist())
        return dict(zip(names, self.addresses.tolist(), strict=True))

    def ending_with(self, suffix: str) -> dict[str, int]:
        if suffix not in self._by_suffix:  # every module asks this of its kernel
            self._by_suffix[suffix] = {n: a for n, a in self.by_name.items() if n.endswith(suffix)}
        return self._by_suffix[suffix]

    def addresses_of(self, name: str) -> list[int]:
        rows = enumerate(self._order.tolist())
        return sorted({self._sorted[i] for i, row in rows if self._name(row) == name})

    def at_or_before(self, address: int) -> int | None:
        index = bisect_right(self._sorted, address)
        return self._sorted[index - 1] if index else None

    def after(self, address: int) -> int | None:
        index = bisect_right(self._sorted, address)
        return self._sorted[index] if index < len(self) else None

    def names_at(self, address: int) -> list[str]:
        """Every name for an address, best first."""
        names = [self._name(int(self._order[i])) for i in reversed(self._indices_at(address))]
        return sorted(names, key=_is_marker)

    def types_at(self, address: int) -> set[int]:
        return {int(self._types[i]) for i in self._indices_at(address)}

    def _indices_at(self, address: int) -> range:
        return range(bisect_left(self._sorted, address), bisect_right(self._sorted, address))


def _is_marker(name: str) -> bool:
    """Linker-script bounds and aliases share an address with the function that a person knows."""
    return name.endswith(("text", "_start", "_end", "_begin")) or name in (
        "init_module",
        "cleanup_module",
    )
