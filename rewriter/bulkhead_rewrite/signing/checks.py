"""Whether a signed file is the file we handed over, with one signature that will be accepted."""

from asn1crypto import cms
from asn1crypto import x509 as asn1_x509
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

from ..formats import module_signature
from ..formats.pe import PeHeader
from . import digests, files, tools

_UNSIGNED = "the signer left the file without a signature; it must sign its last argument in place"
_ALTERED = "the signer changed more than the signature; it must add one signature and nothing else"
_FOREIGN = "the new signature does not verify with the certificate; give that of the signing key"
_MALFORMED = (
    "the new signature is not as sign-file makes it; the kernel wants detached PKCS#7 with one "
    "signer, no attributes and, here, a SHA-2 hash"
)


def flaw_in_module(module: bytes, signed: bytes, certificate: x509.Certificate) -> str | None:
    _, signature = module_signature.split(signed)
    if signature is None:
        return _UNSIGNED
    if signed != module_signature.append(module, signature):
        return _ALTERED
    try:
        message = cms.ContentInfo.load(signature)["content"].native
        (signer,) = message["signer_infos"]
        digest = digests.BY_NAME[signer["digest_algorithm"]["algorithm"]]()
        if signer["signed_attrs"] or message["encap_content_info"]["content"]:
            return _MALFORMED
    except (ValueError, TypeError, KeyError):
        return _MALFORMED

    key = certificate.public_key()
    assert isinstance(key, files.PublicKey)
    try:
        if isinstance(key, rsa.RSAPublicKey):
            key.verify(signer["signature"], module, padding.PKCS1v15(), digest)
        else:
            key.verify(signer["signature"], module, ec.ECDSA(digest))
    except InvalidSignature:
        return _FOREIGN
    # The kernel finds the key by this name. Another certificate for the same key would not do.
    return None if signer["sid"] in _names_of(certificate) else _FOREIGN


def flaw_in_bzimage(image: bytes, signed: bytes, certificate: x509.Certificate) -> str | None:
    header = PeHeader.find(image)
    assert header is not None
    if len(signed) < len(image):
        return _ALTERED
    if not header.certificates(signed):
        return _UNSIGNED
    before, after = bytearray(image), bytearray(signed)
    header.undo_signing(before)
    header.undo_signing(after)
    if after != before + bytes(-len(before) % 8):  # signatures start at a multiple of 8
        return _ALTERED
    sbverify = tools.find("sbverify", "signing a bzImage", "sbsigntool")
    with tools.workbench(signed=signed, certificate=files.as_pem(certificate)) as bench:
        return _FOREIGN if bench.run([sbverify, "--cert", "certificate", "signed"]) else None


def _names_of(certificate: x509.Certificate) -> list[object]:
    parsed = asn1_x509.Certificate.load(certificate.public_bytes(serialization.Encoding.DER))
    by_issuer = {"issuer": parsed.issuer.native, "serial_number": parsed.serial_number}
    return [by_issuer, parsed.key_identifier]
