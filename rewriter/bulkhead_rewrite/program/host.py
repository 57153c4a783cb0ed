"""The kernel that modules will be loaded into: its exports, and how its loader lays them out."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..cells import ANY, LOW_NIBBLE, OPAQUE, Addresses, CellMatrix, byte_columns
from ..errors import InputError
from ..formats import elf
from ..formats.elf import Elf, Section
from .fixups import NOWHERE
from .modinfo import modinfo
from .placement import REGION_BITS, SectionPlacement, section_origin
from .program import Program

EXPORT_TABLES = ("__ksymtab", "__ksymtab_gpl")
_EXPORT_SIZE = 12
_PAGE_SIZE = 4096
_NEVER_LOADED = (".modinfo", "__versions", ".data..percpu")
_READ_ONLY_AFTER_INIT = (".data..ro_after_init", "__jump_table")
_UNKNOWN, _KERNEL = -1, -2  # in place of the number of an allocation


@dataclass(frozen=True, eq=False)
class Host:
    program: Program

    def __post_init__(self) -> None:
        if not self.program.is_image or not len(self.program.symbols):
            raise InputError("--kernel needs a kernel image with symbols or kallsyms")
        if not self.exports or not self.release:
            raise InputError("--kernel needs an image that loads modules; this has no exports")

    @cached_property
    def release(self) -> str:
        banner = re.search(rb"Linux version (\d\S*) ", self.program.elf.data)
        return banner[1].decode("latin-1") if banner else ""

    @cached_property
    def exports(self) -> dict[str, int]:
        program, found = self.program, {}
        for table in filter(None, map(program.region_named, EXPORT_TABLES)):
            rows = np.arange(table.start, table.end - _EXPORT_SIZE + 1, _EXPORT_SIZE)
            values, names = (program.rel32_targets(rows + offset) - 4 for offset in (0, 4))
            for value, name in zip(values.tolist(), names.tolist(), strict=True):
                found[elf.string_at(program.read(name, 512), 0)] = value
        return found

    @property
    def allocates_each_class(self) -> bool:
        """Since 6.4 text, read-only data and data get separate allocations."""
        return "module_get_offset" not in self.program.kernel_symbols

    def resolve(self, file: Elf, values: Addresses) -> None:
        """Fill in the addresses of the symbols that a module imports from this kernel."""
        built_for = modinfo(file).get("vermagic", self.release).partition(" ")[0]
        if built_for != self.release:
            raise InputError(
                f"built for {built_for}, but --kernel is {self.release}; give the matching image"
            )
        for index in np.flatnonzero(file.symbols["shndx"] == elf.SHN_UNDEF).tolist():
            values[index] = self.exports.get(file.symbol_name(index), NOWHERE)


class LoadedPlacement(SectionPlacement):
    """A module as the loader arranges it (layout_sections in kernel/module/main.c).

    Within one allocation distances are known. Allocations and the kernel start on page
    boundaries, so between them the low 12 bits are. `sizes` overrides those of some sections.
    """

    def __init__(self, file: Elf, host: Host, sizes: Mapping[int, int]) -> None:
        # Row 0 stands for the kernel's per-CPU symbols, which are small numbers.
        self._allocations = np.full(len(file.sections), _UNKNOWN)
        self._offsets = np.zeros(len(file.sections), np.int64)
        self._allocations[0], self._offsets[0] = _KERNEL, section_origin(0)
        loaded = [s for s in file.sections if s.is_allocated and s.name not in _NEVER_LOADED]
        allocation = offset = 0
        for is_init in (False, True):
            for kind in range(4):
                if host.allocates_each_class or not kind:
                    allocation, offset = allocation + 1, 0
                offset += -offset % _PAGE_SIZE
                for section in loaded:
                    if (section.name.startswith(".init"), _class_of(section)) == (is_init, kind):
                        offset += -offset % max(section.alignment, 1)
                        self._allocations[section.index] = allocation
                        self._offsets[section.index] = offset
                        offset += sizes.get(section.index, section.size)

    def distances(self, origins: Addresses, targets: Addresses) -> CellMatrix:
        (here, start), (there, end) = self._locate(origins), self._locate(targets)
        cells = np.where(
            (here == there)[:, None], byte_columns(end - start), _low_bits(end - start)
        )
        cells[(here == _UNKNOWN) | (there == _UNKNOWN)] = OPAQUE
        return cells

    def absolutes(self, targets: Addresses) -> CellMatrix:
        allocation, offset = self._locate(targets)
        is_per_cpu = (allocation == _KERNEL) & (targets > 0)
        cells = np.where(is_per_cpu[:, None], byte_columns(offset), _low_bits(offset))
        cells[allocation == _UNKNOWN] = OPAQUE
        return cells

    def _locate(self, addresses: Addresses) -> tuple[Addresses, Addresses]:
        index = (addresses >> REGION_BITS).clip(0, len(self._offsets) - 1)
        offsets = addresses - (index << REGION_BITS) - section_origin(0) + self._offsets[index]
        return np.where(addresses == NOWHERE, _UNKNOWN, self._allocations[index]), offsets


def _class_of(section: Section) -> int:
    if section.flags & elf.SHF_EXECINSTR:
        return 0
    if not section.flags & elf.SHF_WRITE:
        return 1
    return 2 if section.name in _READ_ONLY_AFTER_INIT else 3


def _low_bits(values: Addresses) -> CellMatrix:
    cells = byte_columns(values)
    cells[:, 1] = cells[:, 1] % 16 + LOW_NIBBLE
    cells[:, 2:] = ANY
    return cells
