"""The hashes that a module's signature may use, by the names that sign-file takes."""

from cryptography.hazmat.primitives import hashes

Digest = hashes.SHA224 | hashes.SHA256 | hashes.SHA384 | hashes.SHA512

BY_NAME: dict[str, type[Digest]] = {
    "sha224": hashes.SHA224,
    "sha256": hashes.SHA256,
    "sha384": hashes.SHA384,
    "sha512": hashes.SHA512,
}

# The DER of 2.16.840.1.101.3.4.2, NIST's hash algorithms, and what its last component selects.
_OID_PREFIX = bytes.fromhex("06096086480165030402")
_BY_COMPONENT = {b"\1": "sha256", b"\2": "sha384", b"\3": "sha512", b"\4": "sha224"}


def named_in(signature: bytes) -> str:
    """A kernel is only sure to have the hash that its own modules were signed with."""
    _, _, rest = signature.partition(_OID_PREFIX)
    return _BY_COMPONENT.get(rest[:1], "sha256")
