"""The symbols of a stripped image, from the tables that scripts/kallsyms.c puts in .rodata."""

import struct
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from bulkhead_verify.check.elf import KERNEL_MAP

# Every digit occurs in some name, so each is its own token.
_DIGIT_TOKENS = b"".join(b"%d\0" % digit for digit in range(10))
_MOST_SYMBOLS = 1 << 20


@lru_cache(maxsize=1)
def read(rodata: bytes) -> tuple[list[str], list[int]]:
    """Names and addresses, or nothing if the tables are not there."""
    for tokens, start, end in _token_tables(rodata):
        for count_at, count in _counts(rodata, start):
            # The addresses precede the count in 6.1, and follow the tokens' index in 6.12.
            before = count_at - 8 - _aligned(4 * count)
            addresses = _addresses(rodata, before, count) or _addresses(rodata, end, count)
            if addresses:
                return list(_names(rodata, count_at + 8, count, tokens)), addresses
    return [], []


def _aligned(offset: int) -> int:
    return offset + -offset % 8


def _token_tables(data: bytes) -> Iterator[tuple[list[str], int, int]]:
    """The tokens, where their table starts, and where the index after it ends."""
    digits = -1
    while (digits := data.find(_DIGIT_TOKENS, digits + 1)) >= 0:
        tail = data[digits : digits + 4096].split(b"\0")[: 256 - ord("0")]
        index_at = _aligned(digits + sum(len(token) + 1 for token in tail))
        if index_at + 512 > len(data):
            continue
        index = struct.unpack_from("<256H", data, index_at)
        start = digits - index[ord("0")]
        if index[0] == 0 and index[ord("9")] - index[ord("0")] == 18:
            tokens = [data[start + at : data.find(0, start + at)] for at in index]
            yield [token.decode("latin-1") for token in tokens], start, index_at + 512


def _counts(data: bytes, limit: int) -> Iterator[tuple[int, int]]:
    """Candidates for kallsyms_num_syms: so many names follow, and then markers that fit them."""
    words = np.frombuffer(data, "<u8", limit // 8)
    for slot in np.flatnonzero((words > 256) & (words < _MOST_SYMBOLS))[::-1].tolist():
        count, start = int(words[slot]), slot * 8 + 8
        if not 2 * count < limit - start < 64 * count:
            continue
        position, markers = start, []
        for number in range(count):
            if number % 256 == 0:
                markers.append(position - start)
            first, position = _name_span(data, position)
            if first == position or position >= limit:
                break
        else:
            if data.startswith(struct.pack(f"<{len(markers)}I", *markers), _aligned(position)):
                yield slot * 8, count


def _name_span(data: bytes, position: int) -> tuple[int, int]:
    length, position = data[position], position + 1
    if length & 0x80:
        length, position = length & 0x7F | data[position] << 7, position + 1
    return position, position + length


def _names(data: bytes, position: int, count: int, tokens: list[str]) -> Iterator[str]:
    for _ in range(count):
        first, position = _name_span(data, position)
        # The first letter is the symbol's type.
        yield data[first:position].decode("latin-1").translate(tokens)[1:]


def _addresses(data: bytes, start: int, count: int) -> list[int] | None:
    base_at = start + _aligned(4 * count)
    if start < 0 or base_at + 8 > len(data):
        return None
    (base,) = struct.unpack_from("<q", data, base_at)
    offsets = np.frombuffer(data, "<i4", count, start).astype(np.int64)
    # With absolute per-CPU symbols, the others are stored negated.
    found = (
        np.where(offsets < 0, base - 1 - offsets, offsets) if offsets[-1] < 0 else base + offsets
    )
    ordered = found.view(np.uint64)
    in_order = bool((ordered[1:] >= ordered[:-1]).all())
    return list(found.tolist()) if KERNEL_MAP <= base < 0 and in_order else None
