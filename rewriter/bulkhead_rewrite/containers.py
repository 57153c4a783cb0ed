"""Recognise a file by its content, peel it down to ELF, and put the layers back afterwards."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO, Protocol

from .errors import InputError
from .formats import compression, module_signature
from .formats.bzimage import BzImage, is_bzimage

if TYPE_CHECKING:
    from .signing import Signer

ELF_MAGIC = b"\x7fELF"
ELF_TYPE, ET_REL = 16, b"\1\0"

HEAD_SIZE = 1024  # holds every magic number that is looked for
COMPRESSED_HEAD_SIZE = 256 << 10  # holds a whole first block, even of zstd

# Files that may have kernel code inside, but that are not opened: offset, magic, description.
UNOPENED = (
    (0, b"07070", "a cpio archive, such as an initramfs"),
    (0, b"!<arch>\ndebian", "a Debian package"),
    (0, b"!<arch>\n", "an ar archive"),
    (0, b"\xed\xab\xee\xdb", "an RPM package"),
    (0, compression.LZ4.magic, "an lz4 stream"),
    (257, b"ustar", "a tar archive"),
)
ARM64_IMAGE_MAGIC = (0x38, b"ARM\x64")


class Layer(Protocol):
    """One step from a file's bytes towards its code."""

    @property
    def name(self) -> str: ...
    @property
    def signed(self) -> bool: ...
    @property
    def signable(self) -> bool: ...
    def wrap(self, content: bytes, signer: Signer | None) -> bytes: ...


@dataclass(frozen=True)
class _Compressed:
    codec: compression.ModuleCodec
    signed = False
    signable = False

    @property
    def name(self) -> str:
        return self.codec.name

    def wrap(self, content: bytes, signer: Signer | None) -> bytes:
        return self.codec.compress(content)


@dataclass(frozen=True)
class _Object:
    """A relocatable object. Those that are modules may have a signature appended."""

    signature: bytes | None
    name = "object"
    signable = True

    @property
    def signed(self) -> bool:
        return self.signature is not None

    def wrap(self, content: bytes, signer: Signer | None) -> bytes:
        return signer.sign_module(content, self.signature) if signer else content


class _Linked:
    name = "vmlinux"
    signed = False
    signable = False

    def wrap(self, content: bytes, signer: Signer | None) -> bytes:
        return content


@dataclass(frozen=True)
class _Bootable:
    image: BzImage

    @property
    def name(self) -> str:
        return f"bzImage+{self.image.codec.name}"

    @property
    def signed(self) -> bool:
        return self.image.signed

    @property
    def signable(self) -> bool:
        return self.image.pe is not None

    def wrap(self, content: bytes, signer: Signer | None) -> bytes:
        if signer is None or not self.signable:
            return self.image.repack(content)
        from .signing import find_sbsign

        find_sbsign()  # complain before packing, which is slow
        return signer.sign_bzimage(self.image.repack(content))


@dataclass(frozen=True)
class Unwrapped:
    elf: bytes
    layers: tuple[Layer, ...]  # innermost first

    @property
    def format(self) -> str:
        return "+".join(layer.name for layer in self.layers)

    @property
    def signed(self) -> bool:
        return any(layer.signed for layer in self.layers)

    @property
    def signable(self) -> bool:
        return any(layer.signable for layer in self.layers)

    def rewrap(self, elf: bytes, signer: Signer | None) -> bytes:
        """The file that holds `elf` instead. Old signatures are gone, as they would be void."""
        for layer in self.layers:
            elf = layer.wrap(elf, signer)
        return elf


def unwrap(data: bytes) -> Unwrapped:
    codec = compression.module_codec(data)
    if codec is None:
        return _unwrap_plain(data)
    if not is_code(head := codec.peek(data, HEAD_SIZE)):
        raise _unrecognised(head)
    content, rest = codec.decompress(data)
    if rest.strip(b"\0"):
        raise InputError(
            f"more data follows the {codec.name} stream, and the kernel would not read it; "
            "compress the file as one stream"
        )
    inner = _unwrap_plain(content)
    return Unwrapped(inner.elf, (*inner.layers, _Compressed(codec)))


def content_head(file: BinaryIO) -> bytes:
    """How the content begins, compressed or not, without reading all of a large file."""
    head = file.read(COMPRESSED_HEAD_SIZE)
    codec = compression.module_codec(head)
    return codec.peek(head, HEAD_SIZE) if codec else head[:HEAD_SIZE]


def is_code(head: bytes) -> bool:
    return head.startswith(ELF_MAGIC) or is_bzimage(head)


def why_unopened(head: bytes) -> str | None:
    """For a file that may hold kernel code out of reach, the problem and its remedy."""
    for offset, magic, description in UNOPENED:
        if head.startswith(magic, offset):
            return f"this is {description}, which is not opened; unpack it and give its contents"
    offset, magic = ARM64_IMAGE_MAGIC
    if head.startswith(magic, offset):
        return "this is an arm64 kernel; only x86-64 is supported"
    if head.startswith(b"MZ"):
        return "this is a PE file but no bzImage; from a unified image, extract the .linux section"
    return None


def _unwrap_plain(data: bytes) -> Unwrapped:
    if data.startswith(ELF_MAGIC):
        if not data.startswith(ET_REL, ELF_TYPE):
            return Unwrapped(data, (_Linked(),))
        elf, signature = module_signature.split(data)
        return Unwrapped(elf, (_Object(signature),))
    if is_bzimage(data):
        image = BzImage.parse(data)
        return Unwrapped(image.unpack(), (_Bootable(image),))
    raise _unrecognised(data[:HEAD_SIZE])


def _unrecognised(head: bytes) -> InputError:
    problem = "this is neither ELF nor a bzImage" if head else "the file is empty"
    return InputError(
        why_unopened(head) or f"{problem}; give a vmlinux, a bzImage, a module or a directory"
    )
