"""Find every address space of a paused guest, without the guest's help.

A root is a top-level page table (a PGD). Any root that can run the kernel must map it, so all of
memory is searched for copies of the entries that do.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from ...base.x86 import PAGE_SIZE
from ...vm.qmp import Registers
from .page_tables import (
    PTE_ACCESSED,
    PTE_DIRTY,
    PTE_NX,
    PTE_PFN_MASK,
    PTE_PRESENT,
    PTE_PSE,
    PTE_RW,
    PTE_USER,
    ReadPhysical,
    canonical,
    entry_span,
    paging_levels,
)

KEY_TEXT, KEY_MONITOR = 1, 2
"""The protection keys that the companion kernel gives to code and to the monitor's pages."""

_PKEY_SHIFT, _PKEY_MASK = 59, 0xF
_KERNEL_HALF = 256  # the index of a root's first entry for kernel addresses
_CHUNK = 16 << 20
# Linux allocates nothing in the first MiB, where the real-mode trampoline leaves an unused root.
_RESERVED = 1 << 20


class Rights(NamedTuple):
    """The access that every level of a page walk has granted."""

    user: bool = True
    writable: bool = True
    executable: bool = True

    def limited_by(self, entry: int) -> "Rights":
        """Return the rights that are left after passing through one more entry."""
        return Rights(
            self.user and bool(entry & PTE_USER),
            self.writable and bool(entry & PTE_RW),
            self.executable and not entry & PTE_NX,
        )


class Region(NamedTuple):
    """Pages that are neighbours both virtually and physically, with the same rights and key."""

    virtual: int
    physical: int
    size: int
    rights: Rights
    key: int

    @property
    def is_code(self) -> bool:
        return self.rights.executable and not self.rights.user


@dataclass(frozen=True)
class AddressSpaces:
    """The page tables of every process, and the registers of every CPU."""

    cpus: tuple[Registers, ...]
    roots: frozenset[int]
    tables: frozenset[int]
    """The physical addresses of the page tables of all levels, roots included."""
    regions: frozenset[Region]
    """The mappings under all roots together."""
    current: frozenset[Region]
    """The mappings under the root that the search started from."""

    @classmethod
    def take(
        cls, read: ReadPhysical, ram: Iterable[range], cpus: Sequence[Registers], start: Registers
    ) -> "AddressSpaces":
        """Search `ram` for roots and walk each. `start` is a CPU on the kernel's page tables."""
        walker = _Walker(read, paging_levels(start["CR4"]))
        first = start["CR3"] & PTE_PFN_MASK
        current = frozenset(walker.regions(first))
        keyed = [range(r.physical, r.physical + r.size) for r in current if r.key == KEY_MONITOR]
        roots = {cpu["CR3"] & PTE_PFN_MASK for cpu in cpus} | {first}
        for frame, is_whole in _copies(read, ram, first):
            # One word can match by chance, but hardly in memory that only the monitor writes.
            if is_whole or any(frame in frames for frames in keyed):
                roots.add(frame)
        regions = frozenset(region for root in roots for region in walker.regions(root))
        return cls(tuple(cpus), frozenset(roots), frozenset(walker.tables), regions, current)


def _copies(read: ReadPhysical, ram: Iterable[range], root: int) -> Iterator[tuple[int, bool]]:
    """Yield each frame whose last entry, which maps the kernel's image, is that of `root`.

    The flag beside the frame says whether the whole kernel half is the same, but for the one
    entry in which a CPU's fixed root maps its own memory.
    """
    significant = ~np.uint64(PTE_ACCESSED | PTE_DIRTY)
    model = np.frombuffer(read(root, PAGE_SIZE), "<u8")[_KERNEL_HALF:] & significant
    for bank in ram:
        for start in range(max(bank.start, _RESERVED), bank.stop, _CHUNK):
            frames = np.frombuffer(read(start, min(_CHUNK, bank.stop - start)), "<u8")
            halves = frames.reshape(-1, 2 * _KERNEL_HALF)[:, _KERNEL_HALF:]
            for index in np.flatnonzero(halves[:, -1] & significant == model[-1]).tolist():
                yield start + index * PAGE_SIZE, np.sum(halves[index] & significant != model) <= 1


class _Walker:
    """Walks page tables, and remembers every table that it has passed through."""

    def __init__(self, read: ReadPhysical, levels: int) -> None:
        self.tables: set[int] = set()
        self._read, self._levels = read, levels
        self._below = cache(self._walk)  # All roots share the kernel's tables.

    def regions(self, root: int) -> Iterator[Region]:
        for region in self._walk(root, self._levels, Rights()):
            yield region._replace(virtual=canonical(region.virtual, self._levels))

    def _walk(self, table: int, level: int, above: Rights) -> list[Region]:
        self.tables.add(table)
        span = entry_span(level)
        entries = np.frombuffer(self._read(table, PAGE_SIZE), "<u8")
        present = np.flatnonzero(entries & np.uint64(PTE_PRESENT))
        found: list[Region] = []
        for index, entry in zip(present.tolist(), entries[present].tolist(), strict=True):
            base, rights = index * span, above.limited_by(entry)
            if level > 1 and not entry & PTE_PSE:
                for region in self._below(entry & PTE_PFN_MASK, level - 1, rights):
                    _append(found, region._replace(virtual=base + region.virtual))
            else:
                key = entry >> _PKEY_SHIFT & _PKEY_MASK
                _append(found, Region(base, entry & PTE_PFN_MASK & -span, span, rights, key))
        return found


def _append(regions: list[Region], new: Region) -> None:
    """Add a region to the list, joined to the last one if it continues that."""
    if regions:
        virtual, physical, size, rights, key = regions[-1]
        follows = new.virtual - virtual == new.physical - physical == size
        if follows and (new.rights, new.key) == (rights, key):
            regions[-1] = Region(virtual, physical, size + new.size, rights, key)
            return
    regions.append(new)
