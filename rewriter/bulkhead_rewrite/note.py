"""The ELF note that records a rewrite. docs/gates.md gives the format."""

import hashlib
import json
import struct
from collections.abc import Iterable

from .findings import Edit, Settings
from .formats import elf
from .formats.elf_writer import ElfWriter
from .gates import CONVENTION
from .version import __version__

SECTION = ".note.bulkhead"
OWNER = b"bulkhead\0"
TYPE = 1
VERSION = 1


def add_note(writer: ElfWriter, settings: Settings, edits: Iterable[Edit]) -> None:
    """Append a note, after those of any earlier rewrites. The kernel never loads the section."""
    grouped: dict[str, dict[str, list[tuple[int, int]]]] = {}
    for edit in edits:
        places = grouped.setdefault(edit.section, {}).setdefault(edit.strategy, [])
        places.append((edit.offset, edit.size))
    record = {
        "version": VERSION,
        "tool": __version__,
        "profiles": settings.patterns.profiles,
        "original_sha256": hashlib.sha256(writer.source.data).hexdigest(),
        "gate_convention": CONVENTION if settings.gates else None,
        "kernel": settings.kernel and settings.kernel.release,
        "edits": grouped,
    }
    text = json.dumps(record, separators=(",", ":")).encode()
    section = writer.source.find(SECTION)
    if not section or section.type != elf.SHT_NOTE or section.is_allocated:
        section = writer.add_section(SECTION, elf.SHT_NOTE, 4)
    header = struct.pack("<III", len(OWNER), len(text), TYPE)
    writer.content(section).extend(header + _padded(OWNER) + _padded(text))


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
