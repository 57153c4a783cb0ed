"""Reading a journal's header and records. docs/use/reports.md gives the format."""

import hashlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from ..base import named_files
from ..base.limits import LARGEST_JOURNAL
from ..errors import InputError

MAGIC = b"BKHJRNL\0"
VERSIONS = (1, 2)
HASH_SIZE = 32
NO_HASH = bytes(HASH_SIZE)
CONTINUES = 1  # a flag: the text goes on in a later record

_HEADER = struct.Struct("<8sIIQQ32s")  # magic, version, zero, size, dropped, head
_RECORD = struct.Struct("<QHHHHII")  # number, source, type, flags, cpu, length, zero
_NUMBER_SIZE = 8
_COPY_AGAIN = "copy /sys/kernel/bulkhead/journal again, byte for byte"


@dataclass(frozen=True)
class Record:
    """One link of the hash chain, as the file has it and not yet checked."""

    number: int
    source: int
    type: int
    flags: int
    cpu: int
    payload: bytes
    hashed: bytes  # the header and the padded payload
    hash: bytes

    def follows(self, previous: bytes, number: int) -> bool:
        """Tell whether this record's hash is right, were it `number` and after `previous`."""
        content = previous + number.to_bytes(_NUMBER_SIZE, "little") + self.hashed[_NUMBER_SIZE:]
        return hashlib.sha256(content).digest() == self.hash


@dataclass(frozen=True)
class Journal:
    """A journal's header fields and its records, not yet checked."""

    size: int
    dropped: int
    head: bytes
    stored: int  # how many of `size` bytes the file has
    records: tuple[Record, ...]  # as far as they can be told apart
    version: int = 1

    @property
    def unread(self) -> int:
        """The number of bytes that the header promises and that belong to no whole record."""
        return self.size - sum(len(record.hashed) + HASH_SIZE for record in self.records)


def read(path: str) -> Journal:
    """Read a journal. Only a bad header raises InputError; `chain.check` judges the records."""
    try:
        data = named_files.read(path, LARGEST_JOURNAL, pipe=True)
        version, size, dropped, head = _header(data[: _HEADER.size])
        body = data[_HEADER.size : _HEADER.size + size]
    except FileNotFoundError:
        remedy = "give a saved journal, or run this on a kernel with the monitor"
        raise InputError(f"no such file; {remedy}", path) from None
    except OSError as error:
        remedy = "run this as root" if isinstance(error, PermissionError) else "give a journal"
        raise InputError(f"cannot read it: {error.strerror}; {remedy}", path) from None
    except InputError as error:
        raise error.within(path) from None
    return Journal(size, dropped, head, len(body), tuple(_records(body)), version)


def _header(data: bytes) -> tuple[int, int, int, bytes]:
    if not data.startswith(MAGIC):
        problem = "this is not a journal" if data else "the file is empty"
        raise InputError(f"{problem}; {_COPY_AGAIN}")
    if len(data) < _HEADER.size:
        raise InputError(f"truncated: the header has only {len(data)} bytes; {_COPY_AGAIN}")
    _, version, zero, size, dropped, head = _HEADER.unpack(data)
    if version not in VERSIONS:
        raise InputError(f"a journal of the unknown version {version}; upgrade bulkhead-rewrite")
    if zero:
        raise InputError(f"the header is damaged at byte 12; {_COPY_AGAIN}")
    return version, size, dropped, head


def _records(body: bytes) -> Iterator[Record]:
    start = 0
    while start + _RECORD.size <= len(body):
        number, source, kind, flags, cpu, length, _ = _RECORD.unpack_from(body, start)
        payload = start + _RECORD.size
        end = payload + length + -length % 8
        if end + HASH_SIZE > len(body):
            return
        content, digest = body[payload : payload + length], body[end : end + HASH_SIZE]
        yield Record(number, source, kind, flags, cpu, content, body[start:end], digest)
        start = end + HASH_SIZE
