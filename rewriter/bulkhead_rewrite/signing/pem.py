"""A private key in a PEM file."""

import os
from dataclasses import dataclass, field

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import pkcs7

from ..errors import InputError
from ..formats import module_signature
from . import digests, files, tools

PrivateKey = rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey


@dataclass(frozen=True)
class PemKey:
    key: PrivateKey = field(repr=False)
    certificate: x509.Certificate

    @staticmethod
    def load(key_path: str, certificate_path: str) -> "PemKey":
        key, certificate = _load_key(key_path), files.load_certificate(certificate_path)
        if key.public_key() != certificate.public_key():
            raise InputError(
                f"this certificate is not for the key in {key_path}; give a matching pair",
                certificate_path,
            )
        return PemKey(key, certificate)

    def sign_module(self, module: bytes, digest: str) -> bytes:
        options = [
            pkcs7.PKCS7Options.Binary,
            pkcs7.PKCS7Options.DetachedSignature,
            pkcs7.PKCS7Options.NoAttributes,  # the kernel refuses them on a module
            pkcs7.PKCS7Options.NoCerts,
        ]
        signature = (
            pkcs7.PKCS7SignatureBuilder()
            .set_data(module)
            .add_signer(self.certificate, self.key, digests.BY_NAME[digest]())
            .sign(serialization.Encoding.DER, options)
        )
        return module_signature.append(module, signature)

    def sign_bzimage(self, image: bytes) -> bytes:
        key = self.key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        with tools.workbench(image=image, certificate=files.as_pem(self.certificate)) as bench:
            if complaint := bench.run(tools.sbsign("--key", bench.secret(key))):
                raise InputError(
                    f"sbsign failed ({' '.join(complaint.split())}); "
                    "use --unsigned and sign the result yourself"
                )
            return bench.read("signed")


def _load_key(path: str) -> PrivateKey:
    pem = files.read(path, "key")
    passphrase = os.environb.get(tools.PIN_VARIABLE.encode()) if b"ENCRYPTED" in pem else None
    try:
        key = serialization.load_pem_private_key(pem, passphrase)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InputError(
            f"no usable PEM private key; if it is encrypted, set {tools.PIN_VARIABLE} to its "
            "passphrase",
            path,
        ) from None
    if not isinstance(key, PrivateKey):
        raise InputError("the kernel cannot check this kind of key; use RSA or ECDSA", path)
    return key
