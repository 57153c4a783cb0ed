"""Run OpenSSL and sbsigntool. Secrets reach them through memory, never by argument or disk."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..errors import SigningError

PIN_VARIABLE = "KBUILD_SIGN_PIN"  # the one that sign-file reads


class Workbench:
    """A private directory in which a tool finds its inputs and leaves its output."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.descriptors: list[int] = []

    def secret(self, content: bytes) -> str:
        """A name under which the tool can read `content`."""
        self.descriptors.append(descriptor := os.memfd_create("secret"))
        os.write(descriptor, content)
        return f"/proc/self/fd/{descriptor}"

    def run(self, command: Sequence[str], variables: Mapping[str, str] | None = None) -> str | None:
        """None if all went well, or else what the tool said."""
        environment = {name: value for name, value in os.environ.items() if name != PIN_VARIABLE}
        done = subprocess.run(
            command,
            cwd=self.directory,
            env={**environment, **(variables or {})},
            pass_fds=self.descriptors,
            start_new_session=True,  # with no terminal to ask for a PIN on, it cannot hang
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        return (done.stdout.strip() or f"status {done.returncode}") if done.returncode else None

    def read(self, name: str) -> bytes:
        return (self.directory / name).read_bytes()


@contextmanager
def workbench(**inputs: bytes) -> Iterator[Workbench]:
    with tempfile.TemporaryDirectory(prefix="bulkhead-sign-") as directory:
        bench = Workbench(Path(directory))
        for name, content in inputs.items():
            (bench.directory / name).write_bytes(content)
        try:
            yield bench
        finally:
            for descriptor in bench.descriptors:
                os.close(descriptor)


def find(program: str, purpose: str, package: str) -> str:
    if path := shutil.which(program):
        return os.path.abspath(path)
    raise SigningError(f"{purpose} needs {program}; install {package}, or use --unsigned")


def find_sbsign() -> str:
    return find("sbsign", "signing a bzImage", "sbsigntool")


def sbsign(*key_options: str) -> list[str]:
    """The command that makes `signed` from `image` and `certificate`."""
    return [find_sbsign(), *key_options, "--cert", "certificate", "--output", "signed", "image"]
