"""Compress an archive again, piece by piece, in a form that both the kernel and dpkg read.

The bytes depend on the content alone, not on the number of threads.
"""

import bz2
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from ..extents import Data, Extent, chunks
from ..formats.compression import LZ4, Decoder
from .archive import Workspace


class _Compressor(Protocol):
    def compress(self, data: bytes, /) -> bytes: ...
    def flush(self) -> bytes: ...


def pack(codec: Decoder, parts: Sequence[Data], workspace: Workspace) -> Extent:
    return workspace.store(_PACKERS[codec.name](parts, workspace.threads))


def _through(compressor: _Compressor, parts: Sequence[Data]) -> Iterator[bytes]:
    yield from map(compressor.compress, chunks(*parts))
    yield compressor.flush()


def _blocks(parts: Sequence[Data], size: int) -> Iterator[bytes]:
    pending = bytearray()
    for chunk in chunks(*parts):
        pending += chunk
        while len(pending) >= size:
            yield bytes(pending[:size])
            del pending[:size]
    if pending:
        yield bytes(pending)


def _zstd(parts: Sequence[Data], threads: int) -> Iterator[bytes]:
    import zstandard

    compressor = zstandard.ZstdCompressor(level=9, write_checksum=True, threads=threads)
    return _through(compressor.compressobj(size=sum(map(len, parts))), parts)


def _lz4(parts: Sequence[Data], threads: int) -> Iterator[bytes]:
    yield LZ4.magic
    for block in _blocks(parts, LZ4.BLOCK_SIZE):
        yield LZ4.block(block, level=9)


_PACKERS: dict[str, Callable[[Sequence[Data], int], Iterable[bytes]]] = {
    "gzip": lambda parts, _: _through(zlib.compressobj(wbits=16 + zlib.MAX_WBITS), parts),
    "bzip2": lambda parts, _: _through(bz2.BZ2Compressor(), parts),
    "lzma": lambda parts, _: _through(lzma.LZMACompressor(lzma.FORMAT_ALONE), parts),
    "xz": lambda parts, _: _through(lzma.LZMACompressor(check=lzma.CHECK_CRC32), parts),
    "zstd": _zstd,
    "lz4": _lz4,
}
