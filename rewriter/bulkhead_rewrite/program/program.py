"""An ELF file seen as memory."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cells import Addresses, CellMatrix
from ..formats.elf import STT_SECTION, Elf, Section
from ..x86 import INT3
from .fixups import NOWHERE, read_fixups
from .kaslr import KaslrList
from .placement import Placement
from .symbols import Symbols


@dataclass(frozen=True)
class Region:
    """A section that has bytes, at its address."""

    section: Section
    start: int
    lifetime: str

    @property
    def end(self) -> int:
        return self.start + self.section.size


@dataclass(frozen=True, eq=False)
class Program:
    """An image, at its link addresses, or an object, at made-up ones."""

    elf: Elf
    is_image: bool
    regions: tuple[Region, ...]  # by address
    symbols: Symbols
    symbol_values: Addresses  # by symbol table index
    fixups: NDArray[Any]  # those in code, by address
    placement: Placement
    kaslr_list: KaslrList | None = None
    gaps: tuple[str, ...] = ()
    host: "Program | None" = None  # the image that a module will be loaded into

    @cached_property
    def code(self) -> tuple[Region, ...]:
        return tuple(region for region in self.regions if region.section.is_code)

    @cached_property
    def is_kernel_code(self) -> bool:
        """False for an object that may be user-space code, which has a red zone."""
        marks = (".modinfo", ".gnu.linkonce.this_module", ".orc_unwind")
        return self.is_image or any(map(self.elf.find, marks))

    @cached_property
    def file_bytes(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.elf.data, np.uint8)

    @cached_property
    def fixup_addresses(self) -> Addresses:
        return np.ascontiguousarray(self.fixups["address"])

    @cached_property
    def _starts(self) -> list[int]:
        return [region.start for region in self.regions]

    def kernel_symbol(self, name: str) -> int | None:
        """The address of a symbol of the kernel that this code runs in, if that is known."""
        return self.kernel_symbols.get(name)

    @property
    def kernel_symbols(self) -> dict[str, int]:
        return self.kernel.symbols.by_name if self.kernel else {}

    @property
    def kernel(self) -> "Program | None":
        return self if self.is_image else self.host

    def in_entry_text(self, address: int) -> bool:
        low, high = map(self.kernel_symbol, ("__entry_text_start", "__entry_text_end"))
        return bool(low and high and low <= address < high)

    def region_at(self, address: int) -> Region:
        """The region that holds an address, or else the last one before it."""
        return self.regions[max(bisect_right(self._starts, address) - 1, 0)]

    def region_named(self, name: str) -> Region | None:
        return next((region for region in self.regions if region.section.name == name), None)

    def bytes_of(self, region: Region) -> NDArray[np.uint8]:
        section = region.section
        return self.file_bytes[section.offset : section.offset + section.size]

    def read(self, address: int, size: int) -> bytes:
        """Bytes as stored. Past the end of an object's section is room, which reads as int3."""
        region = self.region_at(address)
        if self.is_image and address + size > region.end:
            # The next section need not lie as far on in the file as it does in memory.
            split = self.region_at(address + size - 1).start - address
            if 0 < split < size:
                return self.read(address, split) + self.read(address + split, size - split)
        start = region.section.offset + address - region.start
        stored = size if self.is_image else min(size, region.end - address)
        found = self.elf.data[start : start + stored] if stored > 0 and start >= 0 else b""
        return found.ljust(size, bytes([INT3]))

    def in_code(self, addresses: Addresses, inclusive: bool = False) -> NDArray[np.bool_]:
        """Which addresses lie in code or, with `inclusive`, just past the end of some."""
        if not self.code:
            return np.zeros(len(addresses), bool)
        starts, ends = np.array([(region.start, region.end) for region in self.code]).T
        index = np.searchsorted(starts, addresses, "right") - 1
        inside: NDArray[np.bool_] = (index >= 0) & (addresses < ends[index] + inclusive)
        return inside

    def gather(self, addresses: Addresses, start: int, stop: int) -> CellMatrix:
        """For each address, a row with the stored bytes from `start` to `stop` relative to it."""
        index = np.maximum(np.searchsorted(self._starts, addresses, "right") - 1, 0)
        shifts = np.array([r.section.offset - r.start for r in self.regions], np.int64)
        offsets = np.clip(addresses + shifts[index] + start, 0, len(self.file_bytes) - stop + start)
        windows = np.lib.stride_tricks.sliding_window_view(self.file_bytes, stop - start)
        return np.asarray(windows[offsets], np.uint16)

    def rel32_targets(self, fields: Addresses) -> Addresses:
        """Where displacements lead that end their instruction; NOWHERE if out of this file."""
        stored = self.gather(fields, 0, 4).astype(np.uint8).view("<i4")[:, 0]
        targets: Addresses = fields + 4 + stored
        if not self.is_image and len(self.fixups):
            index = np.searchsorted(self.fixup_addresses, fields).clip(max=len(self.fixups) - 1)
            relocated = self.fixups["target"][index]
            relocated = np.where(relocated == NOWHERE, NOWHERE, relocated + 4)
            targets = np.where(self.fixup_addresses[index] == fields, relocated, targets)
        return targets

    def relocations_of(self, region: Region) -> NDArray[Any]:
        return read_fixups(self.elf, region.section, region.start, self.symbol_values)

    def anchor_symbol(self, region: Region) -> int | None:
        """A symbol from which a relocation can count: if possible, one that nothing overrides."""
        if region not in self._anchors:
            inside = np.flatnonzero(self.elf.symbols["shndx"] == region.section.index)
            info = self.elf.symbols["info"][inside]
            order = np.lexsort((info & 15 != STT_SECTION, info >> 4))
            self._anchors[region] = int(inside[order[0]]) if len(inside) else None
        return self._anchors[region]

    @cached_property
    def _anchors(self) -> dict[Region, int | None]:
        return {}

    def symbol_start(self, address: int) -> int:
        """The address of the symbol that covers `address`, or else of its section."""
        start = self.symbols.at_or_before(address)
        section_start = self.region_at(address).start
        return section_start if start is None else max(start, section_start)

    def names_for(self, address: int) -> list[str]:
        names = self.symbols.names_at(self.symbol_start(address))
        return names or [self.region_at(address).section.name]

    def describe(self, address: int) -> str:
        return f"{self.names_for(address)[0]}+{address - self.symbol_start(address):#x}"
