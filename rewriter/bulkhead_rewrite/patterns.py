"""The byte patterns and profiles under patterns/, compiled for searching."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from .cells import ANY, CELL_CODES, LOW_NIBBLE
from .errors import InputError

DATA = Path(__file__).parent / "data"
DATA_VERSION = 1


class Encoding(NamedTuple):
    """One spelling of a pattern. `accepts[i][cell]` is 1 where byte i may be that cell."""

    pattern: str
    accepts: tuple[bytes, ...]


@dataclass(frozen=True, eq=False)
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
    def starting_with(self) -> dict[int, list[Encoding]]:
        return {b: [e for e in self.encodings if e.accepts[0][b]] for b in self.first_bytes}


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
