"""Account for the bytes around the ELF file: compression, signatures and the rest of a bzImage."""

import struct
import zlib
from collections.abc import Iterator

import numpy as np

from bulkhead_verify.check.verdict import Difference
from bulkhead_verify.unpack import BzImage, Unpacked

_INIT_SIZE = 0x260
_XZ_CHECK, _XZ_KERNEL_CHECKS = 7, (0, 1)  # None and CRC32.
_MOST_ROUNDING = 1 << 21


def check(old: Unpacked, new: Unpacked, new_stored: bytes) -> Iterator[Difference]:
    if old.compression != new.compression or bool(old.bzimage) != bool(new.bzimage):
        yield Difference("file", "it is not packed as the original is")
        return
    if new.signature and new.signature == old.signature and new.elf != old.elf:
        yield Difference("signature", "it is the original's, so the kernel will refuse the module")
    if new.compression == "xz" and new.elf != old.elf:
        yield from _check_xz(new_stored)
    if old.bzimage and new.bzimage and old.bzimage.data != new.bzimage.data:
        yield from _check_bzimage(old.bzimage, new.bzimage, len(old.elf), len(new.elf))


def _check_xz(stream: bytes) -> Iterator[Difference]:
    if stream[_XZ_CHECK] not in _XZ_KERNEL_CHECKS:
        yield Difference("xz stream", "the kernel's decompressor does not know its checksum")


def _word(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 4], "little")


class _Pe:
    """The offsets of the fields of a bzImage's PE header that follow from its content."""

    def __init__(self, data: bytes) -> None:
        header = _word(data, 0x3C)
        self.present = data[:2] == b"MZ" and data[header : header + 4] == b"PE\0\0"
        self.sizes: list[int] = []
        self.excluded: list[int] = []
        self.end = len(data)
        if self.present:
            count, optional_size = struct.unpack_from("<6xH12xH", data, header)
            optional = header + 24
            sections = [optional + optional_size + 40 * number for number in range(count)]
            highest = max(sections, key=lambda section: _word(data, section + 12))
            self.sizes = [optional + 56, highest + 8]  # SizeOfImage and VirtualSize
            certificate = optional + 144
            self.excluded = [optional + 64, certificate, certificate + 4]  # with the checksum
            if _word(data, certificate + 4):
                self.end = _word(data, certificate)


def _check_bzimage(old: BzImage, new: BzImage, was: int, size: int) -> Iterator[Difference]:
    if (old.payload, old.compression) != (new.payload, new.compression):
        yield Difference("bzImage", "the payload has another position, length or compression")
        return
    yield from _check_payload(new, size)
    old_pe, new_pe = _Pe(old.data), _Pe(new.data)
    certificate = new.data[new_pe.end :]
    if certificate and certificate == old.data[old_pe.end :]:
        yield Difference("bzImage", "it carries the original's signature, which is now void")

    # The decompressor trusts output_len, which mkpiggy puts just after input_len.
    lengths = struct.pack("<II", len(old.payload), was)
    found = old.data.find(lengths, old.payload.stop)
    if _word(new.data, found + 4) != size if found >= 0 else size != was:
        yield Difference("bzImage", "the decompressor's output_len is not the kernel's size")

    # It unpacks in place, so the output must not catch up with the input any sooner than before.
    needed = max(size - was, 0) + max(len(old.stream) - len(new.stream) - 4, 0)
    growth = _word(new.data, _INIT_SIZE) - _word(old.data, _INIT_SIZE)
    if not needed <= growth <= needed + _MOST_ROUNDING:
        yield Difference("bzImage", f"init_size grew by {growth} bytes, but {needed} are needed")
    covered = old_pe.present and _word(old.data, old_pe.sizes[0]) >= _word(old.data, _INIT_SIZE)
    for offset in old_pe.sizes:
        grown = _word(new.data, offset) - _word(old.data, offset)
        if not (growth <= grown <= growth + _MOST_ROUNDING if covered else grown == 0):
            yield Difference("bzImage", "a size in the PE header does not follow init_size")

    explained = [_INIT_SIZE, *old_pe.sizes, *old_pe.excluded, *([found + 4] if found >= 0 else [])]
    if _has_crc(old.data, old_pe, old_pe.end):
        explained.append(old_pe.end - 4)
        if not _has_crc(new.data, old_pe, old_pe.end):
            yield Difference("bzImage", "its CRC-32 is wrong")
    # A signature starts on a multiple of 8.
    if new_pe.end < old_pe.end or new.data[old_pe.end : new_pe.end] not in map(bytes, range(8)):
        yield Difference("bzImage", "its length differs")
        return
    before, after = (np.frombuffer(image.data, np.uint8, old_pe.end) for image in (old, new))
    differing = before != after
    differing[old.payload.start : old.payload.stop] = False
    for offset in explained:
        differing[offset : offset + 4] = False
    if differing.any():
        place = f"bzImage offset {int(differing.argmax()):#x}"
        yield Difference(place, "a byte outside the payload differs")


def _check_payload(image: BzImage, size: int) -> Iterator[Difference]:
    payload = image.data[image.payload.start : image.payload.stop]
    if _word(payload, len(payload) - 4) != size or payload[len(image.stream) : -4].strip(b"\0"):
        yield Difference("bzImage", "the stream is not followed by zeros and the kernel's size")
    if image.compression == "xz":
        yield from _check_xz(image.stream)


def _has_crc(data: bytes, pe: _Pe, end: int) -> bool:
    body = bytearray(data[:end])
    for offset in pe.excluded:
        body[offset : offset + 4] = bytes(4)
    return zlib.crc32(body) == 0xFFFF_FFFF
