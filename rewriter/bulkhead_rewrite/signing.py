"""Sign modules as the kernel's sign-file does, and bzImages with sbsign."""

import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import pkcs7

from .errors import InputError
from .formats import module_signature

PrivateKey = rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey
Digest = hashes.SHA224 | hashes.SHA256 | hashes.SHA384 | hashes.SHA512

PASSPHRASE_VARIABLE = "KBUILD_SIGN_PIN"  # the one that sign-file reads

# The DER of 2.16.840.1.101.3.4.2, NIST's hash algorithms, but for the last component.
HASH_OID_PREFIX = bytes.fromhex("06096086480165030402")
DIGESTS: dict[bytes, type[Digest]] = {
    b"\1": hashes.SHA256,
    b"\2": hashes.SHA384,
    b"\3": hashes.SHA512,
    b"\4": hashes.SHA224,
}


@dataclass(frozen=True)
class Signer:
    key: PrivateKey = field(repr=False)
    certificate: x509.Certificate

    @staticmethod
    def load(key_path: str, certificate_path: str) -> "Signer":
        key, certificate = _load_key(key_path), _load_certificate(certificate_path)
        if key.public_key() != certificate.public_key():
            raise InputError(
                f"this certificate is not for the key in {key_path}; give a matching pair",
                certificate_path,
            )
        return Signer(key, certificate)

    def sign_module(self, module: bytes, old_signature: bytes | None) -> bytes:
        options = [
            pkcs7.PKCS7Options.Binary,
            pkcs7.PKCS7Options.DetachedSignature,
            pkcs7.PKCS7Options.NoAttributes,  # the kernel refuses them on a module
            pkcs7.PKCS7Options.NoCerts,
        ]
        signature = (
            pkcs7.PKCS7SignatureBuilder()
            .set_data(module)
            .add_signer(self.certificate, self.key, _digest_of(old_signature or b""))
            .sign(serialization.Encoding.DER, options)
        )
        return module_signature.append(module, signature)

    def sign_bzimage(self, image: bytes) -> bytes:
        pem = serialization.Encoding.PEM
        key = self.key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        # The decrypted key goes through memory, so that it never rests on a disk.
        with (
            tempfile.TemporaryDirectory() as scratch,
            open(os.memfd_create("key"), "wb", buffering=0) as key_file,
        ):
            key_file.write(key)
            Path(scratch, "certificate").write_bytes(self.certificate.public_bytes(pem))
            Path(scratch, "image").write_bytes(image)
            command = [find_sbsign(), "--key", f"/proc/self/fd/{key_file.fileno()}"]
            command += ["--cert", "certificate", "--output", "signed", "image"]
            result = subprocess.run(
                command,
                cwd=scratch,
                pass_fds=[key_file.fileno()],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
            if result.returncode:
                raise InputError(
                    f"sbsign failed ({' '.join(result.stderr.split())}); "
                    "use --unsigned and sign the result yourself"
                )
            return Path(scratch, "signed").read_bytes()


def find_sbsign() -> str:
    if path := shutil.which("sbsign"):
        return os.path.abspath(path)
    raise InputError("signing a bzImage needs sbsign; install sbsigntool, or use --unsigned")


def _digest_of(signature: bytes) -> Digest:
    """A kernel is only sure to have the hash that its own modules were signed with."""
    _, _, rest = signature.partition(HASH_OID_PREFIX)
    return DIGESTS.get(rest[:1], hashes.SHA256)()


def _load_key(path: str) -> PrivateKey:
    if path.startswith("pkcs11:"):  # never echoed: the URI may hold a PIN
        raise InputError(
            "--sign-key takes a PEM file, not a PKCS#11 URI; "
            "use --unsigned, then sign with the kernel's sign-file or with sbsign"
        )
    pem = _read(path)
    passphrase = os.environb.get(PASSPHRASE_VARIABLE.encode()) if b"ENCRYPTED" in pem else None
    try:
        key = serialization.load_pem_private_key(pem, passphrase)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InputError(
            f"no usable PEM private key; if it is encrypted, set {PASSPHRASE_VARIABLE} to its "
            "passphrase",
            path,
        ) from None
    if not isinstance(key, PrivateKey):
        raise InputError("the kernel cannot check this kind of key; use RSA or ECDSA", path)
    return key


def _load_certificate(path: str) -> x509.Certificate:
    data = _read(path)
    is_pem = b"-----BEGIN" in data
    try:
        return (x509.load_pem_x509_certificate if is_pem else x509.load_der_x509_certificate)(data)
    except ValueError:
        raise InputError("no X.509 certificate; give one as PEM or DER", path) from None


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}", path) from None
