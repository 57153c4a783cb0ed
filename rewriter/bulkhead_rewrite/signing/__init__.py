"""Sign modules as the kernel's sign-file does, and bzImages as sbsign does.

The key lies in a PEM file, in a PKCS#11 token, or behind a command of the user's. Wherever a
signature comes from, it is checked against the certificate before it is used.
"""

import os
from dataclasses import dataclass, field
from typing import Protocol

from cryptography import x509
from cryptography.hazmat.primitives import hashes

from ..errors import InputError
from . import checks, digests, files, pkcs11
from .command import Command
from .pem import PemKey
from .tools import PIN_VARIABLE, find_sbsign

__all__ = ["PIN_VARIABLE", "Signer", "find_sbsign"]

StrPath = str | os.PathLike[str]


class Key(Protocol):
    """Both methods return the whole signed file."""

    def sign_module(self, module: bytes, digest: str) -> bytes: ...
    def sign_bzimage(self, image: bytes) -> bytes: ...


@dataclass(frozen=True)
class Signer:
    key: Key = field(repr=False)
    certificate: x509.Certificate

    @staticmethod
    def choose(key: StrPath | None, command: str | None, certificate: StrPath | None) -> "Signer":
        if key is not None and command is not None:
            raise InputError("--sign-key and --sign-command exclude each other; give one")
        if certificate is not None and key is not None:
            return Signer.load(os.fspath(key), os.fspath(certificate))
        if certificate is not None and command is not None:
            return Signer(Command.parse(command), files.load_certificate(os.fspath(certificate)))
        raise InputError("--sign-key or --sign-command goes together with --sign-cert; give both")

    @staticmethod
    def load(key: str, certificate_path: str) -> "Signer":
        """`key` is the name of a PEM file, or a PKCS#11 URI."""
        if not pkcs11.is_uri(key):
            pem = PemKey.load(key, certificate_path)
            return Signer(pem, pem.certificate)
        certificate = files.load_certificate(certificate_path)
        signer = Signer(pkcs11.TokenKey.parse(key, certificate), certificate)
        # A token locks after a few wrong PINs: find out once, and not in every worker.
        signer.sign_module(b"a trial of the key\n", None)
        return signer

    @property
    def identity(self) -> str:
        """Equal for signers whose signatures can stand in for each other."""
        how = self.key.words if isinstance(self.key, Command) else ()
        return repr((self.certificate.fingerprint(hashes.SHA256()).hex(), how))

    def sign_module(
        self, module: bytes, old_signature: bytes | None, digest: str | None = None
    ) -> bytes:
        if digest not in digests.BY_NAME:
            digest = digests.named_in(old_signature or b"")
        signed = self.key.sign_module(module, digest)
        if flaw := checks.flaw_in_module(module, signed, self.certificate):
            raise InputError(flaw)
        return signed

    def sign_bzimage(self, image: bytes) -> bytes:
        signed = self.key.sign_bzimage(image)
        if flaw := checks.flaw_in_bzimage(image, signed, self.certificate):
            raise InputError(flaw)
        return signed
