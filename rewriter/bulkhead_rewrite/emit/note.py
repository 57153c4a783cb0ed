"""The ELF note that records a rewrite. docs/use/rewriting.md gives the format."""

import hashlib
import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..errors import InputError
from ..formats import elf
from ..formats.elf import Elf
from ..formats.elf_editor import ElfEditor
from ..load.settings import Settings
from ..results.findings import Confinement, Edit
from ..scan.gates import CONVENTION
from ..version import __version__

SECTION = ".note.bulkhead"
OWNER = b"bulkhead\0"
TYPE = 1
VERSION = 1

_HEADER = struct.Struct("<III")  # Elf64_Nhdr: n_namesz, n_descsz, n_type
_ALIGNMENT = 4


def add_note(
    editor: ElfEditor,
    settings: Settings,
    edits: Iterable[Edit],
    gates: Mapping[str, str],
    policy: Confinement | None = None,
    original: bytes | None = None,
) -> None:
    """Append a note, after those of any earlier rewrites. The kernel never loads the section."""
    grouped: dict[str, dict[str, list[tuple[int, int]]]] = {}
    for edit in edits:
        places = grouped.setdefault(edit.section, {}).setdefault(edit.strategy, [])
        places.append((edit.offset, edit.size))
    record = {
        "version": VERSION,
        "tool": __version__,
        "profiles": settings.patterns.profiles,
        **({"patterns": own} if (own := settings.patterns.own) else {}),
        "original_sha256": hashlib.sha256(original or editor.source.data).hexdigest(),
        "gate_convention": CONVENTION if settings.gates else None,
        "gates": dict(sorted(gates.items())),
        "kernel": settings.kernel and settings.kernel.release,
        "edits": grouped,
        **({"policy": policy.fields} if policy else {}),
    }
    text = json.dumps(record, separators=(",", ":")).encode()
    section = editor.source.find(SECTION)
    if not section or section.type != elf.SHT_NOTE or section.is_allocated:
        section = editor.add_section(SECTION, elf.SHT_NOTE, _ALIGNMENT)
    header = _HEADER.pack(len(OWNER), len(text), TYPE)
    editor.append(section, header + _padded(OWNER) + _padded(text))


def recorded_edits(file: Elf) -> list[Edit]:
    """Return the edits that the notes of earlier rewrites list, oldest note first."""
    with _reading():
        return [
            Edit(strategy, name, int(offset), int(length), "", 0)
            for record in _records(file)
            for name, strategies in record["edits"].items()
            for strategy, places in strategies.items()
            for offset, length in places
        ]


def confined_build(file: Elf) -> str | None:
    """Return the hash that a module had before it was confined, or None if no note says so."""
    with _reading():
        return next((r["policy"]["module_sha256"] for r in _records(file) if "policy" in r), None)


def _records(file: Elf) -> Iterator[Any]:
    section = file.find(SECTION)
    content = file.content(section) if section else b""
    while content:
        n_namesz, n_descsz, _ = _HEADER.unpack_from(content)
        start = _HEADER.size + _aligned(n_namesz)
        record = json.loads(content[start : start + n_descsz])
        if record["version"] > VERSION:
            raise InputError(f"{SECTION} is of a later version; upgrade bulkhead-rewrite")
        yield record
        content = content[start + _aligned(n_descsz) :]


@contextmanager
def _reading() -> Iterator[None]:
    """Turn any failure to parse a note into one InputError."""
    try:
        yield
    except (struct.error, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{SECTION} is damaged; rewrite the original again") from None


def _padded(data: bytes) -> bytes:
    return data.ljust(_aligned(len(data)), b"\0")


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
