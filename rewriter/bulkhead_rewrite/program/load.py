"""Building a Program from an image or an object."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cells import Addresses, unsigned
from ..errors import InputError, NotKernelCode
from ..formats import elf, kallsyms
from ..formats.elf import Elf, Section
from . import kaslr
from .fixups import FIXUP, NOWHERE, read_fixups
from .host import EXPORT_TABLES, Host, LoadedPlacement
from .placement import REGION_BITS, Placement, SectionPlacement, section_origin
from .program import Program, Region
from .symbols import Symbols

NO_SYMBOLS = (
    "no symbol table and no kallsyms: findings have no names, and static keys, static calls, "
    "ftrace sites and thunks were not checked; use the vmlinux from the build tree"
)
NO_KASLR = (
    "no relocations, so KASLR slides were not checked; "
    "if this kernel is built with KASLR, use its bzImage"
)
NO_EXPORTS = "no {} section, so --kernel cannot resolve what modules import from it"

# Freed with .init.* in an image, although a module keeps them.
_FREED_FROM_IMAGE = (".altinstr_", ".exit.")
_KERNEL_MAP = -(1 << 31)
_ADDRESS_BITS = 56  # with five levels of page tables, less the sign


def load(data: bytes, host: Host | None = None, sizes: Mapping[int, int] | None = None) -> Program:
    """With `host`, a module is seen as that kernel would lay it out, given section `sizes`."""
    file = Elf(data)
    if file.type == elf.ET_REL:
        return _load_object(file, host if file.find(".modinfo") else None, sizes or {})
    code = [section for section in file.sections if section.is_code]
    if file.type == elf.ET_EXEC and code and all(_KERNEL_MAP <= s.address < 0 for s in code):
        return _load_image(file)
    raise NotKernelCode(
        "a program or library, not a Linux kernel; give a vmlinux, bzImage, module or object file"
    )


def _load_object(file: Elf, host: Host | None, sizes: Mapping[int, int]) -> Program:
    regions = tuple(
        Region(section, section_origin(section.index), _lifetime(section, (".init",)))
        for section in file.sections
        if section.stored_size and (section.is_allocated or section.is_code)
    )
    if any(region.section.size >> REGION_BITS - 2 for region in regions):
        raise InputError("a section exceeds 1 GiB, which no kernel loads; link it smaller")
    shndx = file.symbols["shndx"].astype(np.int64)
    defined = (shndx != elf.SHN_UNDEF) & (shndx < len(file.sections))
    values = np.where(defined, (shndx << REGION_BITS) + section_origin(0), NOWHERE)
    values += np.where(defined, file.symbols["value"], 0)
    if host:
        host.resolve(file, values)
    fixups = _by_address(_code_fixups(file, regions, values))
    symbols = Symbols.from_symtab(file, values)
    placement = LoadedPlacement(file, host, sizes) if host else SectionPlacement()
    kernel = host.program if host else None
    return Program(file, False, regions, symbols, values, fixups, placement, host=kernel)


def _load_image(file: Elf) -> Program:
    sections = (s for s in file.sections if s.stored_size and (s.is_allocated or s.is_code))
    regions = tuple(
        Region(section, section.address, _lifetime(section, (".init", *_FREED_FROM_IMAGE)))
        for section in sorted(sections, key=lambda section: section.address)
    )
    for region in regions:
        if abs(region.start) >> _ADDRESS_BITS:
            raise InputError(f"{region.section.name} has an impossible address; get a fresh copy")
    for first, second in pairwise(regions):
        if first.end > second.start:
            names = f"{first.section.name} and {second.section.name}"
            raise InputError(f"sections {names} overlap; get a fresh copy")
    values = file.symbols["value"]
    symbols = _image_symbols(file, values)
    kaslr_list = kaslr.read_list(file)
    fixups = _code_fixups(file, regions, values)
    if kaslr_list and len(fixups):
        raise InputError("has both relocation sections and a KASLR list; give the plain vmlinux")
    if kaslr_list:
        fixups = kaslr_list.fixups()
        in_code = np.zeros(len(fixups), bool)
        for region in regions:
            if region.section.is_code:
                in_code |= (fixups["address"] >= region.start) & (fixups["address"] < region.end)
        fixups = fixups[in_code]
    else:
        kaslr.derive_slides(file, fixups)
    gaps = (NO_SYMBOLS,) * (not len(symbols)) + (NO_KASLR,) * (not kaslr_list and not len(fixups))
    gaps += tuple(NO_EXPORTS.format(name) for name in EXPORT_TABLES if not file.find(name))
    fixups = _by_address(fixups)
    return Program(file, True, regions, symbols, values, fixups, Placement(), kaslr_list, gaps)


def _image_symbols(file: Elf, values: Addresses) -> Symbols:
    symbols, rodata = Symbols.from_symtab(file, values), file.find(".rodata")
    if not len(symbols) and rodata:
        table = kallsyms.decode(file.content(rodata), unsigned(rodata.address))
        if table:
            return Symbols.from_kallsyms(table)
    return symbols


def _code_fixups(file: Elf, regions: tuple[Region, ...], values: Addresses) -> NDArray[Any]:
    parts = [read_fixups(file, r.section, r.start, values) for r in regions if r.section.is_code]
    return np.concatenate([np.zeros(0, FIXUP), *parts])


def _by_address(fixups: NDArray[Any]) -> NDArray[Any]:
    return fixups.take(np.argsort(fixups["address"], kind="stable"))


def _lifetime(section: Section, freed_prefixes: tuple[str, ...]) -> str:
    return "init" if section.name.startswith(freed_prefixes) else "resident"
