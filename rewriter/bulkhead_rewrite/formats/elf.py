"""Reading 64-bit ELF files, with every offset checked against the file's size."""

import struct
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError

MAGIC = b"\x7fELF"
ET_REL, ET_EXEC = 1, 2
EM_X86_64, EM_AARCH64 = 62, 183
SHT_PROGBITS, SHT_SYMTAB, SHT_STRTAB, SHT_RELA, SHT_NOTE, SHT_NOBITS, SHT_REL = 1, 2, 3, 4, 7, 8, 9
SHF_WRITE, SHF_ALLOC, SHF_EXECINSTR, SHF_INFO_LINK = 1, 2, 4, 0x40
SHF_RELA_LIVEPATCH = 0x100000
SHN_UNDEF, SHN_LORESERVE, SHN_ABS = 0, 0xFF00, 0xFFF1
STB_LOCAL, STB_GLOBAL, STB_WEAK = 0, 1, 2
STT_NOTYPE, STT_OBJECT, STT_FUNC, STT_SECTION, STT_FILE = range(5)
STV_HIDDEN = 2
R_X86_64_NONE, R_X86_64_64, R_X86_64_PC32, R_X86_64_PLT32 = 0, 1, 2, 4
R_X86_64_32, R_X86_64_32S, R_X86_64_PC64 = 10, 11, 24

FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION_HEADER = struct.Struct("<IIQqQQIIQQ")
PROGRAM_HEADER = struct.Struct("<IIQqQQQQ")
SYMBOL = np.dtype(
    [
        ("name", "<u4"),
        ("info", "u1"),
        ("other", "u1"),
        ("shndx", "<u2"),
        ("value", "<i8"),
        ("size", "<i8"),
    ]
)
RELA = np.dtype([("offset", "<i8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])

_MACHINES = {3: "32-bit x86", 8: "MIPS", 21: "PowerPC", 22: "s390", 40: "Arm", 183: "arm64"}
_GET_A_COPY = "get a fresh copy"


class Section(NamedTuple):
    index: int  # type: ignore[assignment]  # hides tuple.index, which nobody needs
    name: str
    name_offset: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int

    @property
    def stored_size(self) -> int:
        return 0 if self.type == SHT_NOBITS or not self.index else self.size

    @property
    def is_allocated(self) -> bool:
        return bool(self.flags & SHF_ALLOC)

    @property
    def is_code(self) -> bool:
        return bool(self.flags & SHF_EXECINSTR) and self.stored_size > 0


class Elf:
    def __init__(self, data: bytes, machine: int = EM_X86_64) -> None:
        self.data = data
        check_identity(data, machine)
        self._need(0, FILE_HEADER.size, "the ELF header")
        self.header = FILE_HEADER.unpack_from(data)
        _, self.type, _, _, _, phoff, shoff, _, _, _, phnum, shentsize, shnum, names = self.header
        if not shoff or not shnum or shentsize != SECTION_HEADER.size or names >= shnum:
            raise InputError("no usable section headers; use the file as the linker wrote it")
        self._need(shoff, shnum * shentsize, "the section header table")
        self._need(phoff, phnum * PROGRAM_HEADER.size, "the program header table")
        self.names_index: int = names
        self.sections = self._read_sections(data[shoff : shoff + shnum * shentsize])
        segments = PROGRAM_HEADER.iter_unpack(data[phoff : phoff + phnum * PROGRAM_HEADER.size])
        self.segments_end: int = max((s[2] + s[5] for s in segments), default=0)
        self._need(0, self.segments_end, "the last segment")

    @cached_property
    def end(self) -> int:
        """Where the last thing that the headers describe ends."""
        headers_end: int = self.header[6] + len(self.sections) * SECTION_HEADER.size
        stored = (s.offset + s.size for s in self.sections if s.stored_size)
        return max(headers_end, self.segments_end, *stored)

    def find(self, name: str) -> Section | None:
        return next((section for section in self.sections if section.name == name), None)

    def content(self, section: Section) -> bytes:
        return self.data[section.offset : section.offset + section.stored_size]

    @cached_property
    def symtab(self) -> Section | None:
        symtab = next((s for s in self.sections if s.type == SHT_SYMTAB), None)
        if symtab and symtab.link >= len(self.sections):
            raise InputError(f"{symtab.name} has no string table; {_GET_A_COPY}")
        return symtab

    @cached_property
    def symbols(self) -> NDArray[Any]:
        return self._records(self.symtab, SYMBOL) if self.symtab else np.zeros(0, SYMBOL)

    @cached_property
    def symbol_names(self) -> bytes:
        return self.content(self.sections[self.symtab.link]) if self.symtab else b""

    def symbol_name(self, index: int) -> str:
        return string_at(self.symbol_names, int(self.symbols["name"][index]))

    @cached_property
    def relocation_sections(self) -> dict[int, list[Section]]:
        """The RELA sections that apply to each section, by the latter's index."""
        found: dict[int, list[Section]] = {}
        for section in self.sections:
            kind = section.type
            if kind == SHT_REL:
                raise InputError(f"{section.name} is a REL section; x86-64 kernels take only RELA")
            if kind == SHT_RELA and section.info and section.index:
                if section.info >= len(self.sections):
                    raise InputError(f"{section.name} applies to no section; {_GET_A_COPY}")
                found.setdefault(section.info, []).append(section)
        return found

    def relocations(self, sections: Sequence[Section]) -> NDArray[Any]:
        """The records of several RELA sections, end to end."""
        view = memoryview(self.data)
        for section in sections:
            _check_whole(section, RELA)
        records = np.frombuffer(
            b"".join([view[s.offset : s.offset + s.size] for s in sections]), RELA
        )
        if np.count_nonzero(records["symbol"] >= len(self.symbols)):
            names = (s.name for s in sections if self._names_no_symbol(s))
            raise InputError(f"{next(names)} names a symbol that does not exist; {_GET_A_COPY}")
        return records

    def _names_no_symbol(self, section: Section) -> bool:
        return bool((self._records(section, RELA)["symbol"] >= len(self.symbols)).any())

    def _records(self, section: Section, record: np.dtype[Any]) -> NDArray[Any]:
        _check_whole(section, record)
        count = section.stored_size // record.itemsize
        return np.frombuffer(self.data, record, count, section.offset if count else 0)

    def _read_sections(self, table: bytes) -> tuple[Section, ...]:
        headers = list(SECTION_HEADER.iter_unpack(table))
        start, size = headers[self.names_index][4:6]
        self._need(start, size, "the section name table")
        names, end = self.data[start : start + size], FILE_HEADER.size
        sections = [Section._make((i, string_at(names, h[0]), *h)) for i, h in enumerate(headers)]
        for section in sorted(sections[1:], key=attrgetter("offset")):
            if section.size and section.type != SHT_NOBITS:
                is_apart, end = section.offset >= end, section.offset + section.size
                if end > len(self.data):
                    self._need(section.offset, section.size, f"section {section.name}")
                if not is_apart:  # shared bytes would also let a small file be endless work
                    raise InputError(f"section {section.name} overlaps another; {_GET_A_COPY}")
        return tuple(sections)

    def _need(self, offset: int, size: int, what: str) -> None:
        if offset + size > len(self.data):
            raise InputError(
                f"truncated: {what} ends at byte {offset + size}, "
                f"but the file has {len(self.data)}; {_GET_A_COPY}"
            )


def string_at(table: bytes, offset: int) -> str:
    end = table.find(b"\0", offset)
    return table[offset : end if end >= 0 else None].decode("utf-8", "backslashreplace")


def _check_whole(section: Section, record: np.dtype[Any]) -> None:
    if section.size % record.itemsize:
        raise InputError(f"{section.name} ends inside an entry; {_GET_A_COPY}")


def check_identity(data: bytes, wanted: int = EM_X86_64) -> None:
    if not data.startswith(MAGIC):
        raise InputError("not an ELF file; give a kernel image, a module or an object file")
    if len(data) < 20:
        raise InputError(f"truncated: the ELF header has only {len(data)} bytes; {_GET_A_COPY}")
    machine = int.from_bytes(data[18:20], "big" if data[5] == 2 else "little")
    if machine == EM_AARCH64 != wanted:
        raise InputError("built for arm64, which can only be audited; give an x86-64 file")
    if machine != wanted:
        name = _MACHINES.get(machine, f"ELF machine {machine}")
        raise InputError(f"built for {name}; give an x86-64 file")
    if data[4:6] != b"\2\1":
        raise InputError("not 64-bit little-endian ELF; give an x86-64 file")
