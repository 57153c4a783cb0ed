"""Checking a journal's hash chain, and saying where it first breaks."""

import hashlib
from dataclasses import dataclass
from typing import Literal

from ..reports.layout import counted
from .records import NO_HASH, Journal

ProblemKind = Literal["altered", "removed", "reordered", "dropped", "expected"]

_COUNT_SIZE = 8


@dataclass(frozen=True)
class ChainProblem:
    """One reason not to trust a journal, with the number of the record concerned if any."""

    kind: ProblemKind
    record: int | None
    text: str


@dataclass(frozen=True)
class ChainVerdict:
    """How much of a journal its hash chain vouches for, and what is wrong with the rest."""

    verified: int  # how many records, from the first, the chain vouches for
    head: bytes  # the hash of the last of those; from version 2 on, with the count of dropped ones
    expected_at: int | None  # the record that has the expected hash; 0 for the hash of no records
    problems: tuple[ChainProblem, ...]


def check(journal: Journal, expected: bytes | None = None) -> ChainVerdict:
    """Follow the chain from the first record. `expected` is an earlier head that must be in it."""
    hashes = [NO_HASH]
    for number, record in enumerate(journal.records, 1):
        if record.number != number or not record.follows(hashes[-1], number):
            break
        hashes.append(record.hash)
    problems = []
    if broken := _first_break(journal, len(hashes), hashes[-1]):
        problems.append(broken)
    if journal.dropped:
        text = f"{counted(journal.dropped, 'record')} found no room, and went unrecorded"
        problems.append(ChainProblem("dropped", None, text))
    expected_at = None
    if expected is not None:
        expected_at, problem = _find(expected, hashes, journal.dropped)
        problems += [ChainProblem("expected", None, problem)] if problem else []
    head = _head(hashes[-1], journal.dropped if journal.version > 1 else 0)
    return ChainVerdict(len(hashes) - 1, head, expected_at, tuple(problems))


def _head(last_hash: bytes, dropped: int) -> bytes:
    """The head ends with the count, so that a later journal can be checked against it."""
    if not dropped:
        return last_hash
    count = dropped.to_bytes(_COUNT_SIZE, "little")
    return hashlib.sha256(last_hash + count).digest()[:-_COUNT_SIZE] + count


def _count_in(head: bytes) -> int:
    return int.from_bytes(head[-_COUNT_SIZE:], "little")


def _find(expected: bytes, hashes: list[bytes], dropped: int) -> tuple[int | None, str | None]:
    """Return the record at which `expected` was the head, and what is wrong if anything."""
    if expected in hashes:
        return hashes.index(expected), None
    count = _count_in(expected)
    for number, digest in enumerate(hashes):
        if _head(digest, count) == expected:
            earlier = f"{counted(count, 'record')} had been dropped when that was the head"
            return (
                number,
                f"{earlier}, but the journal counts {dropped}" if count > dropped else None,
            )
    why = "the journal was rewritten or cut short, or is from another boot"
    return None, f"{expected.hex()} is not in the chain: {why}"


def _first_break(journal: Journal, number: int, previous: bytes) -> ChainProblem | None:
    """Say why the chain stops before record `number`, or return None if it ends there."""

    def problem(kind: ProblemKind, evidence: str) -> ChainProblem:
        return ChainProblem(kind, number, f"record {number} was {kind}: {evidence}")

    if rest := journal.records[number - 1 :]:
        if rest[0].number == number or rest[0].follows(previous, number):
            return problem("altered", "its hash does not match")
        in_its_place = f"record {rest[0].number} is in its place"
        if any(record.number == number for record in rest):
            return problem("reordered", in_its_place)
        return problem("removed", in_its_place)
    if missing := journal.size - journal.stored:
        return problem("removed", f"the file lacks {counted(missing, 'byte')} that it should have")
    if journal.unread:
        return problem("altered", "it runs past the size that the header gives")
    if journal.head == _head(previous, journal.dropped if journal.version > 1 else 0):
        return None
    if journal.head in (previous, _head(previous, _count_in(journal.head))):
        text = "the count of dropped records was altered: the header's head does not match it"
        return ChainProblem("altered", None, text)
    return problem("removed", "the header's head is not the hash of the last record")
