"""Write results so that each appears whole or not at all.

Everything is first staged under a hidden name beside its destination, then renamed.
"""

import errno
import os
import re
import shutil
import stat
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Self

from ..base import named_files
from ..base.extents import CHUNK_SIZE, Data, Extent, chunks
from ..errors import InputError, file_errors
from . import changes
from .claims import Claims
from .inputs import Input, Source, find, is_within
from .listing import DirectoryEntry

SUFFIX = ".bulkhead"
STAGING_NAME = re.compile(r"\.bulkhead-[0-9a-f]{16}")


class Output:
    """Staged files that `commit` renames into place, and that are deleted if it is never called.

    This base class ignores changed files, which is what a dry run needs.
    """

    def __init__(self) -> None:
        self._renames: list[tuple[str, str]] = []
        self._claims = Claims()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for staged, _destination in self._renames:
            shutil.rmtree(staged, ignore_errors=True)
            with suppress(OSError):
                os.unlink(staged)
        self._claims.release()

    def stage(self, source: Source, data: Data) -> None:
        """Record that the output's version of `source` is to hold `data`."""

    def commit(self, confirm: Callable[[], None] = lambda: None) -> None:
        """Rename everything that was staged to its destination.

        `confirm` is called once all is staged, and may raise an error to prevent that.
        """
        self._complete()
        confirm()
        for staged, destination in self._renames:
            with file_errors(destination, "write"):
                self._rename(staged, destination)
        self._renames.clear()

    def staging_name(self, destination: str) -> str:
        """Return a new name that `commit` renames to `destination`, or to where that link leads."""
        self._claims.share(destination)
        destination = os.path.realpath(destination)
        staged = os.path.join(os.path.dirname(destination), f"{SUFFIX}-{os.urandom(8).hex()}")
        self._renames.append((staged, destination))
        return staged

    def _complete(self) -> None:
        """Stage what the output needs besides the changed files."""

    def _rename(self, staged: str, destination: str) -> None:
        os.replace(staged, destination)


class InPlace(Output):
    """Replaces changed files with new inodes, so hard links from elsewhere keep the old bytes."""

    def __init__(self) -> None:
        super().__init__()
        self._expected: dict[str, os.stat_result] = {}  # by staging name

    def take(self, path: str, follow_links: bool = True) -> Input:
        """Claim `path` for this run, delete what a killed run left staged there, and list it."""
        self._claims.take(path)
        found = find(path, follow_links)
        leftovers = [
            entry.path
            for entry in found.entries
            if stat.S_ISREG(entry.status.st_mode) and not entry.is_outside and is_staged(entry.path)
        ]
        for leftover in leftovers:
            with file_errors(leftover, "remove"):
                os.unlink(leftover)
        return found.listed_again() if leftovers else found

    def stage(self, source: Source, data: Data) -> None:
        with file_errors(source.path, "replace"):
            first, *others = map(self.staging_name, source.paths)
            self._expected |= dict.fromkeys((first, *others), source.status)
            _create(first, data, source.status, durable=True)
            for other in others:
                os.link(first, other)

    def _rename(self, staged: str, destination: str) -> None:
        """Look once more, since the renames of a large tree take a while."""
        then, now = self._expected[staged], os.stat(destination)
        if changes.stamp(now) != changes.stamp(then):
            raise InputError(f"it was changed {changes.ADVICE}")
        if then.st_nlink == 1:
            os.replace(staged, destination)
            return
        # Losing this name changes the status that the file's other names are held against.
        with open(destination, "rb") as old:
            os.replace(staged, destination)
            now = os.fstat(old.fileno())
        self._expected |= {name: now for name, each in self._expected.items() if each is then}


class FileCopy(Output):
    """Writes one file under another name, whether or not it changed."""

    def __init__(self, source: Source, destination: str) -> None:
        super().__init__()
        check_file_destination(destination)
        if _is_special(destination):
            raise InputError("not a regular file; to write nothing, use --dry-run", destination)
        self._source = source
        self._destination = destination

    def stage(self, source: Source, data: Data) -> None:
        with file_errors(self._destination, "write"):
            _create(self.staging_name(self._destination), data, source.status, durable=True)

    def _complete(self) -> None:
        if not self._renames:
            with file_errors(self._source.path), self._source.open() as unchanged:
                self.stage(self._source, unchanged)


class TreeCopy(Output):
    """Writes a copy of a directory, keeping its links, modes and owners."""

    def __init__(self, tree: Input, destination: str) -> None:
        super().__init__()
        if is_within(destination, tree.root.path):
            raise InputError("the output would lie inside the input; choose another", destination)
        check_tree_destination(destination)
        self._tree = tree
        self._destination = destination
        self._copies: dict[tuple[int, int], str] = {}  # by inode, to keep hard links

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            on_failure.push(self)
            self._claims.share(self._tree.root.path)
            self._root = self.staging_name(self._destination)
            with file_errors(self._destination, "write"):
                os.mkdir(self._root, 0o700)
            on_failure.pop_all()
        return self

    def stage(self, source: Source, data: Data) -> None:
        copy = self._copy_of(source.path)
        with file_errors(self._destination, "write"):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            _create(copy, data, source.status, durable=False)
        self._copies[DirectoryEntry(source.path, source.status).inode] = copy

    def _complete(self) -> None:
        entries = self._tree.entries
        for entry in entries:
            with file_errors(entry.path, "copy"):
                self._copy(entry)
        # Last and from the bottom up, since a directory's own mode may forbid filling it.
        for entry in (*reversed(entries), self._tree.root):
            if stat.S_ISDIR(entry.status.st_mode) and not entry.link_in_copy:
                with file_errors(self._destination, "write"):
                    _inherit(self._copy_of(entry.path), entry.status, times=True)

    def _copy_of(self, path: str) -> str:
        return os.path.join(self._root, path[len(self._tree.root.path) :].lstrip("/"))

    def _copy(self, entry: DirectoryEntry) -> None:
        copy, mode = self._copy_of(entry.path), entry.status.st_mode
        if entry.link_in_copy:
            os.symlink(entry.link_in_copy, copy)
        elif stat.S_ISDIR(mode):
            os.makedirs(copy, exist_ok=True)
        elif first := self._copies.get(entry.inode):
            if first != copy:
                os.link(first, copy, follow_symlinks=False)
        else:
            if stat.S_ISREG(mode):
                with named_files.opened(entry.path, sys.maxsize) as content:
                    _copy_keeping_holes(content, copy)
            elif stat.S_ISLNK(mode):
                os.symlink(os.readlink(entry.path), copy)
            else:
                os.mknod(copy, mode, entry.status.st_rdev)
            _inherit(copy, entry.status, times=True)
            self._copies[entry.inode] = copy


def is_staged(path: str) -> bool:
    """Whether `path` has the hidden name of a staged file."""
    return bool(STAGING_NAME.fullmatch(os.path.basename(path)))


def default_destination(path: str) -> str:
    """Return INPUT.bulkhead, which lies beside the input even if that is `.` or `..`."""
    path = path.rstrip("/") or "/"
    return (os.path.abspath(path) if os.path.basename(path) in (".", "..") else path) + SUFFIX


def would_be_booted(path: str) -> bool:
    """Whether update-grub would take the default output for a newer kernel, with no initrd."""
    directory, name = os.path.split(os.path.abspath(path))
    return os.path.basename(directory) == "boot" and name.startswith(("vmlinuz-", "vmlinux-"))


def copy_of(found: Input, destination: str) -> Output:
    """Return the output that writes a copy of a file or a directory to `destination`."""
    if os.path.realpath(destination) == os.path.realpath(found.root.path):
        raise InputError("the output is the input; to replace it, use --in-place", destination)
    if found.is_directory:
        return TreeCopy(found, destination)
    return FileCopy(found.sources[0], destination)


def check_tree_destination(path: str) -> None:
    """Fail now, rather than after the work, if a new directory would replace anything."""
    with file_errors(path, "write"):
        if os.path.exists(path) and (not os.path.isdir(path) or os.listdir(path)):
            raise InputError("already exists; remove it, or choose another name with -o")


def check_file_destination(path: str) -> None:
    """Fail now, rather than after the work, if no file can be put at `path`."""
    if _is_special(path):
        if stat.S_IFMT(os.stat(path).st_mode) in (stat.S_IFBLK, stat.S_IFSOCK):
            raise InputError("this is a disk or a socket, not a regular file; give a file", path)
        return
    if os.path.isdir(path) or path.endswith("/"):
        raise InputError("this names a directory; give the name of a file", path)
    directory = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(directory):
        raise InputError("cannot write it: its directory does not exist; create that first", path)
    if not os.access(directory, os.W_OK):
        raise InputError("cannot write it: its directory is not writable; choose another", path)


def write_document(path: str, text: str) -> None:
    """Write a report. A device or a pipe, such as /dev/stdout, is written to and not replaced."""
    with file_errors(path, "write"):
        if _is_special(path):
            with open(path, "wb", opener=_open_stream) as stream:
                stream.write(text.encode())
        else:
            with Output() as output:
                with open(output.staging_name(path), "xb") as file:
                    file.write(text.encode())
                output.commit()


def _is_special(path: str) -> bool:
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _open_stream(path: str, flags: int) -> int:
    try:
        descriptor = os.open(path, flags | os.O_NONBLOCK)
    except OSError as error:
        if error.errno == errno.ENXIO:
            raise InputError("nothing reads from this pipe or device; give a file") from None
        raise
    os.set_blocking(descriptor, True)
    return descriptor


def _copy_keeping_holes(content: Extent, path: str) -> None:
    """Copy a file without filling the disk with the zeros that a sparse one only implies."""
    with open(path, "xb") as file:
        position = 0
        while (position := _next_data(content, position)) < len(content):
            file.seek(position)
            position += file.write(content[position : position + CHUNK_SIZE])
        file.truncate(len(content))


def _next_data(content: Extent, position: int) -> int:
    try:
        return os.lseek(content.descriptor, position, os.SEEK_DATA)
    except OSError as error:  # ENXIO means that only a hole is left
        return len(content) if error.errno == errno.ENXIO else position


def _create(path: str, data: Data, like: os.stat_result, *, durable: bool) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.writelines(chunks(data))
        if durable:  # it may replace the only kernel that boots
            file.flush()
            os.fsync(file.fileno())
    _inherit(path, like, times=False)  # new bytes get a new time, which make relies on


def _inherit(path: str, status: os.stat_result, *, times: bool) -> None:
    mode = stat.S_IMODE(status.st_mode)
    try:
        os.chown(path, status.st_uid, status.st_gid, follow_symlinks=False)
    except OSError:  # only root may give a file away; the copy must not run as us instead
        mode &= ~(stat.S_ISUID | stat.S_ISGID)
    if not stat.S_ISLNK(status.st_mode):
        with suppress(PermissionError):  # an EFI system partition has no modes
            os.chmod(path, mode)
    if times:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
