"""Take the kernel out of a bzImage, and put another one in its place.

The payload sits in the middle of the decompressor, which has neither symbols nor relocations
left, so its length cannot change. A new payload is the stream, zeros up to the old length, and
the unpacked size in the last four bytes. See Documentation/arch/x86/boot.rst for the header.
"""

import zlib
from dataclasses import dataclass

from ..errors import InputError
from ..limits import LARGEST_FILE, Allowance
from . import compression
from .pe import U32, PeHeader

# Offsets of the setup header's fields.
SETUP_SECTS = 0x1F1
SYSSIZE = 0x1F4
BOOT_FLAG = 0x1FE
HEADER_MAGIC = 0x202
VERSION = 0x206
XLOADFLAGS = 0x236
PAYLOAD_OFFSET = 0x248
PAYLOAD_LENGTH = 0x24C
INIT_SIZE = 0x260
HEADER_END = 0x264

OLDEST_PROTOCOL = 0x020C  # the first with xloadflags
XLF_KERNEL_64 = 1
SECTOR_SIZE = 512
PAGE_SIZE = 4096
UNSUPPORTED_PAYLOADS = {b"BZh": "bzip2", b"\x5d\0\0": "lzma", b"\x89LZO": "lzo"}
WAY_OUT = "rewrite vmlinux in the kernel's build tree, then run `make bzImage`"


def is_bzimage(head: bytes) -> bool:
    return head.startswith(b"\x55\xaa", BOOT_FLAG) and head.startswith(b"HdrS", HEADER_MAGIC)


@dataclass(frozen=True)
class BzImage:
    data: bytes
    payload: range
    end: int  # of what the kernel's build wrote; a certificate may follow
    codec: compression.Codec
    pe: PeHeader | None

    @staticmethod
    def parse(data: bytes) -> "BzImage":
        if not is_bzimage(data):
            raise InputError("not a bzImage: it has no setup header")
        if len(data) < HEADER_END:
            raise _damaged("it is truncated within its header")
        if int.from_bytes(data[VERSION : VERSION + 2], "little") < OLDEST_PROTOCOL:
            raise InputError("the bzImage's boot protocol is older than 2.12; give its vmlinux")
        if not data[XLOADFLAGS] & XLF_KERNEL_64:
            raise InputError("this is a 32-bit bzImage; only x86-64 kernels are supported")

        setup_size = ((data[SETUP_SECTS] or 4) + 1) * SECTOR_SIZE
        start = setup_size + _u32(data, PAYLOAD_OFFSET)
        payload = range(start, start + _u32(data, PAYLOAD_LENGTH))
        end = setup_size + 16 * _u32(data, SYSSIZE)
        if len(data) < end:
            raise _damaged(f"it is truncated to {len(data):,} of {end:,} bytes")
        if len(payload) <= U32.size or payload.stop > end:
            raise _damaged("its header points at no payload")
        pe = PeHeader.find(data)
        certificates = pe.certificates(data) if pe else None
        if certificates and not end <= certificates.start < certificates.stop <= len(data):
            raise _damaged("its signature is truncated or misplaced")
        return BzImage(data, payload, end, _codec(data[start : start + 8]), pe)

    @property
    def signed(self) -> bool:
        return bool(self.pe and self.pe.certificates(self.data))

    @property
    def unpacked_size(self) -> int:
        return _u32(self.data, self.payload.stop - U32.size)

    def unpack(self, allowance: Allowance | None = None) -> bytes:
        """The ELF file, followed by the KASLR list if the kernel has one."""
        return self._unpack(self.data[self.payload.start : self.payload.stop], allowance)

    def repack(self, kernel: bytes) -> bytes:
        """An unsigned image like this one that holds `kernel`, given as `unpack` returns it."""
        output_len = self._output_len_offset() if len(kernel) != self.unpacked_size else None
        stream = self._fitting_stream(kernel)
        padding = len(self.payload) - len(stream) - U32.size
        payload = stream + bytes(padding) + U32.pack(len(kernel))
        if self._unpack(payload) != kernel:
            raise RuntimeError(f"the {self.codec.name} stream does not unpack to what was packed")

        image = bytearray(self.data)
        if self.pe:
            self.pe.undo_signing(image)
        crc_offset = self.end - U32.size
        had_crc = _crc(image[:crc_offset]) == _u32(image, crc_offset)

        image[self.payload.start : self.payload.stop] = payload
        if output_len is not None:
            U32.pack_into(image, output_len, len(kernel))
        self._widen_buffer(image, padding, growth=max(len(kernel) - self.unpacked_size, 0))
        if had_crc:
            U32.pack_into(image, crc_offset, _crc(image[:crc_offset]))
        if self.pe and self.pe.has_checksum(self.data):
            self.pe.update_checksum(image)
        return bytes(image)

    def _unpack(self, payload: bytes, allowance: Allowance | None = None) -> bytes:
        size = _u32(payload, len(payload) - U32.size)
        # A gzip stream ends with the size anyway, so the build appends none.
        stream = payload if self.codec is compression.GZIP else payload[: -U32.size]
        kernel, _ = self.codec.decompress(stream, min(size, LARGEST_FILE), allowance)
        if len(kernel) != size:
            raise _damaged(f"its payload unpacks to {len(kernel):,} bytes instead of {size:,}")
        return kernel

    def _fitting_stream(self, kernel: bytes) -> bytes:
        room = len(self.payload) - U32.size
        shortfalls = []
        for stream in self.codec.compress_tightly(kernel):
            if len(stream) <= room:
                return stream
            shortfalls.append(len(stream) - room)
        raise InputError(
            f"the rewritten kernel no longer fits in the bzImage: its best {self.codec.name} "
            f"stream is {min(shortfalls)} bytes too long; {WAY_OUT}"
        )

    def _output_len_offset(self) -> int:
        """The decompressor ignores the header and uses its own `input_len` and `output_len`."""
        pair = U32.pack(len(self.payload)) + U32.pack(self.unpacked_size)
        if self.data.count(pair, self.payload.stop, self.end) != 1:
            raise InputError(
                "the kernel's size changes, but the bzImage's decompressor has no single "
                f"output_len to update; {WAY_OUT}"
            )
        return self.data.index(pair, self.payload.stop) + U32.size

    def _widen_buffer(self, image: bytearray, padding: int, growth: int) -> None:
        """Keep the output from overtaking the stream, as both share a buffer of `init_size`.

        The stream lies at the buffer's end. Padding moves it towards the output, and growth
        lengthens the output and the margin of 1/256 that arch/x86/boot/header.S allows for.
        """
        extra = (padding + growth + (growth + 255) // 256 + PAGE_SIZE - 1) & -PAGE_SIZE
        init_size = _u32(image, INIT_SIZE)
        if init_size + extra > LARGEST_FILE:
            raise _damaged(f"its header asks for {init_size:,} bytes of memory")
        U32.pack_into(image, INIT_SIZE, init_size + extra)
        # An EFI stub that unpacks where it was loaded counts on the firmware for that buffer.
        if self.pe and self.pe.memory_size(image) >= init_size:
            self.pe.grow_in_memory(image, extra)


def _codec(head: bytes) -> compression.Codec:
    if codec := compression.image_codec(head):
        return codec
    name = next(
        (name for magic, name in UNSUPPORTED_PAYLOADS.items() if head.startswith(magic)), ""
    )
    raise InputError(
        f"the bzImage is packed with {name or 'an unknown compressor'}, not gzip, xz, zstd or lz4; "
        "give the vmlinux that it was made from"
    )


def _u32(data: bytes | bytearray, offset: int) -> int:
    return int(U32.unpack_from(data, offset)[0])


def _crc(data: bytearray) -> int:
    """CRC-32 as arch/x86/boot/tools/build.c takes it: without the final inversion."""
    return zlib.crc32(data) ^ 0xFFFF_FFFF


def _damaged(detail: str) -> InputError:
    return InputError(f"the bzImage is damaged: {detail}; fetch or build it again")
