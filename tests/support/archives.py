"""Archives made and read by the usual tools, which share no code with the rewriter."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from support.specimens import piped, put

INITRAMFS_PACKERS = {
    "plain": ["cat"],
    "gzip": ["gzip", "-n"],
    "bzip2": ["bzip2"],
    "lzma": ["xz", "--format=lzma"],
    "xz": ["xz", "--check=crc32"],
    "lz4": ["lz4", "-l", "-c"],
    "zstd": ["zstd", "-q"],
}

Files = dict[str, bytes] | Path


@contextmanager
def as_tree(files: Files) -> Iterator[Path]:
    if isinstance(files, Path):
        yield files
        return
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            put(Path(scratch, name), content)
        for path in Path(scratch).rglob("*"):
            os.utime(path, (0, 0))
        yield Path(scratch)


def cpio(files: Files, packer: str = "plain", form: str = "newc") -> bytes:
    with as_tree(files) as root:
        names = sorted(os.fsencode(path.relative_to(root)) + b"\0" for path in root.rglob("*"))
        command = ["cpio", "--create", "--null", "--reproducible", "-H", form]
        done = subprocess.run(
            command, input=b"".join(names), cwd=root, capture_output=True, check=True
        )
    return piped(INITRAMFS_PACKERS[packer], done.stdout)


def cpio_entry(name: bytes, content: bytes = b"", mode: int = 0o100644) -> bytes:
    """One entry, for the names and repetitions that cpio itself will not write."""
    fields = (1, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
    header = b"070701" + b"".join(b"%08X" % field for field in fields) + name + b"\0"
    return header + bytes(-len(header) % 4) + content + bytes(-len(content) % 4)


CPIO_TRAILER = cpio_entry(b"TRAILER!!!", mode=0)


def unpack_cpio(archive: bytes, directory: Path) -> Path:
    directory.mkdir(exist_ok=True)
    command = ["cpio", "--extract", "--quiet", "--preserve-modification-time", "-d"]
    done = subprocess.run(command, input=archive, cwd=directory, capture_output=True, check=True)
    assert not done.stderr, done.stderr  # a wrong checksum is only a complaint
    return directory
