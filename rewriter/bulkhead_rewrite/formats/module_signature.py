"""The signature appended to a module: a PKCS#7 message, its description, and a marker."""

import struct

from ..errors import InputError

MARKER = b"~Module signature appended~\n"

# struct module_signature: id_type, signer_len, key_id_len and sig_len; the rest is zero.
DESCRIPTION = struct.Struct(">2xBBB3xI")
PKEY_ID_PKCS7 = 2


def split(module: bytes) -> tuple[bytes, bytes | None]:
    """The module without signatures, and the outermost one, which is what the kernel checks."""
    signatures = []
    while module.endswith(MARKER):  # sign-file adds to an old signature rather than replacing it
        end = len(module) - len(MARKER) - DESCRIPTION.size
        lengths = DESCRIPTION.unpack_from(module, end)[1:] if end > 0 else None
        if lengths is None or sum(lengths) >= end:
            raise InputError("the module's signature is damaged; fetch or build it again")
        start = end - sum(lengths)
        signatures.append(module[start:end])
        module = module[:start]
    return module, signatures[0] if signatures else None


def append(module: bytes, signature: bytes) -> bytes:
    return module + signature + DESCRIPTION.pack(PKEY_ID_PKCS7, 0, 0, len(signature)) + MARKER
