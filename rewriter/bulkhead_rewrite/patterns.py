"""The byte patterns and profiles under patterns/, compiled for searching."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .cells import (
    ANY,
    CELL_CODES,
    LOW_NIBBLE,
    SLIDE_STEP,
    SLIDES,
    Addresses,
    CellMatrix,
    byte_columns,
)
from .errors import InputError

DATA = Path(__file__).parent / "data"
DATA_VERSION = 1

_TOP_STEPS = np.arange((SLIDES[-1] >> 24) + 2)  # what a slide can add to byte 3, carry included


@dataclass(frozen=True)
class Encoding:
    """One spelling of a pattern. `accepts[i][cell]` is 1 where byte i may be that cell."""

    pattern: str
    accepts: tuple[bytes, ...]


@dataclass(frozen=True)
class PatternSet:
    profiles: tuple[str, ...]
    names: tuple[str, ...]
    encodings: tuple[Encoding, ...]

    @cached_property
    def reach(self) -> int:
        """How far a sequence can extend past any one of its bytes."""
        return max(len(encoding.accepts) for encoding in self.encodings) - 1

    @cached_property
    def first_bytes(self) -> bytes:
        return bytes(b for b in range(256) if any(e.accepts[0][b] for e in self.encodings))

    @cached_property
    def _first_pairs(self) -> NDArray[np.bool_]:
        pairs = np.zeros((CELL_CODES, CELL_CODES), bool)
        for encoding in self.encodings:
            first, second = (np.frombuffer(accepts, bool) for accepts in encoding.accepts[:2])
            pairs |= np.outer(first, second)
        return pairs

    def search(self, cells: NDArray[Any]) -> Iterator[tuple[Encoding, Addresses]]:
        """Every offset in a flat array of bytes or cell codes at which an encoding matches."""
        starts = np.concatenate([np.flatnonzero(cells[:-1] == b) for b in self.first_bytes])
        starts = starts[self._first_pairs[cells[starts], cells[starts + 1]]]
        if not len(starts):
            return
        for encoding in self.encodings:
            found = starts[starts + len(encoding.accepts) <= len(cells)]
            for position, accepts in enumerate(encoding.accepts):
                found = found[np.frombuffer(accepts, bool)[cells[found + position]]]
            if len(found):
                yield encoding, found

    def suspect_rows(self, *columns: CellMatrix, starts: int | None = None) -> Addresses:
        """The rows in which a sequence could start, whatever follows them.

        The blocks of `columns` stand side by side; one with a single row applies to all.
        With `starts`, only that many leading columns count as a start.
        """
        width = sum(block.shape[1] for block in columns) + self.reach
        rows = np.full((len(columns[0]), width), ANY, np.uint16)
        filled = 0
        for block in columns:
            rows[:, filled : filled + block.shape[1]] = block
            filled += block.shape[1]
        found = [at[at % width < (starts or width)] // width for _, at in self.search(rows.ravel())]
        return np.concatenate(found) if found else np.empty(0, np.int64)

    def suspect_slides(
        self, before: CellMatrix, values: Addresses, direction: int, after: CellMatrix
    ) -> Addresses:
        """The rows in which a sequence could touch a 32-bit value that moves with the slide.

        A slide gives byte 2 one of eight values and byte 3 one of 65, which is far fewer
        combinations than there are slides once byte 2 has been tried alone.
        """
        before, after = (np.broadcast_to(m, (len(values), m.shape[1])) for m in (before, after))
        stored = byte_columns(values)
        found = []
        for high_bits in range(0, 256, SLIDE_STEP >> 16):
            third = (stored[:, 2:3] % (SLIDE_STEP >> 16) + high_bits).astype(np.uint16)
            rows = np.unique(self.suspect_rows(before, stored[:, :2], third))
            rows, steps = np.repeat(rows, len(_TOP_STEPS)), np.tile(_TOP_STEPS, len(rows))
            top = ((stored[rows, 3] + direction * steps) & 255).astype(np.uint16)[:, None]
            slid = (before[rows], stored[rows, :2], third[rows], top, after[rows])
            found.append(rows[self.suspect_rows(*slid, starts=before.shape[1] + 3)])
        for byte in self.first_bytes:
            distance = direction * (byte - stored[:, 3].astype(np.int64)) & 255
            rows = np.flatnonzero(distance < len(_TOP_STEPS))
            top = np.full((len(rows), 1), byte, np.uint16)
            found.append(rows[self.suspect_rows(top, after[rows], starts=1)])
        return np.unique(np.concatenate(found))


def select(profiles: Sequence[str], only: Sequence[str] = ()) -> PatternSet:
    """The patterns of some profiles, or just those named in `only`."""
    return _select(tuple(dict.fromkeys(profiles)), tuple(dict.fromkeys(only)))


@cache
def _select(profiles: tuple[str, ...], only: tuple[str, ...]) -> PatternSet:
    sequences = load_data("sequences.toml")
    wanted = {name for profile in profiles for name in _profile(profile)}
    for name in only:
        if name not in sequences:
            raise InputError(f"no pattern is called {name!r}; choose from {', '.join(sequences)}")
    names = tuple(name for name in sequences if name in (only or wanted))
    if not names:
        raise InputError("no pattern is selected; name a profile, such as default")
    encodings = (
        Encoding(name, tuple(_element(word, i == 0) for i, word in enumerate(text.split())))
        for name in names
        for text in sequences[name]["encodings"]
    )
    return PatternSet(profiles, names, tuple(encodings))


@cache
def load_data(name: str) -> dict[str, Any]:
    content = tomllib.loads((DATA / "patterns" / name).read_text(encoding="utf-8"))
    if content.pop("version", None) != DATA_VERSION:
        raise InputError(f"is not version {DATA_VERSION}; reinstall bulkhead-rewrite", name)
    return content


def _profile(name: str) -> list[str]:
    profiles = load_data("profiles.toml")
    if name not in profiles:
        raise InputError(f"no profile is called {name!r}; choose from {', '.join(profiles)}")
    parent = profiles[name].get("extends")
    return [*(_profile(parent) if parent else ()), *profiles[name]["patterns"]]


def _element(word: str, first: bool) -> bytes:
    values = _byte_values(word)
    accepts = bytearray(CELL_CODES)
    for value in values:
        accepts[value] = 1
        accepts[LOW_NIBBLE + (value & 15)] = not first
    accepts[ANY] = not first
    return bytes(accepts)


def _byte_values(word: str) -> list[int]:
    if modrm := re.fullmatch(r"(m?)/([0-7](?:,[0-7])*)", word):
        limit = 0xC0 if modrm[1] else 0x100
        return [value for value in range(limit) if str(value >> 3 & 7) in modrm[2]]
    if len(word) == 8:
        mask = int(word.replace("0", "1").replace("x", "0"), 2)
        return [value for value in range(256) if value & mask == int(word.replace("x", "0"), 2)]
    return [int(word, 16)]
