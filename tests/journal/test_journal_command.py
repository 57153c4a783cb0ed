"""`log`, on journals that are built here from the format's description."""

import json
import re

import pytest

from bulkhead_rewrite.errors import InputError
from bulkhead_rewrite.journal import chain, entries, records
from support.cache import CHECKOUT
from support.command import bulkhead, error_line
from support.inputs.journals import audited, chained, journal, violation

KERNEL = CHECKOUT / "kernel-config/overlay/arch/x86"


CONTENTS = [violation(0, b"by x"), audited(b"apparmor=DENIED", 1), violation(23), audited(b"")]
FOUR = chained(*CONTENTS)
HEAD = FOUR[-1][-32:]


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "journal").write_bytes(data)
        return tmp_path / "journal"

    return save


def report(path, *words, status):
    return json.loads(bulkhead("log", path, "--format", "json", *words, status=status).stdout)


def test_a_whole_journal_is_listed_and_bytes_beyond_its_size_are_ignored(saved):
    assert bulkhead("log", saved(journal(FOUR) + b"\xff" * 99), status=0).stdout.splitlines() == [
        "1 violation store cpu=0 ip=0xffffffff81000010 address=0x1000 value=0x7 by x",
        "2 audit type=1400 cpu=1 apparmor=DENIED",
        "3 violation credentials cpu=0 ip=0xffffffff81000010 address=0x1000 value=0x7",
        "4 audit type=1400 cpu=0",
        "",
        "WHOLE: 4 records, none dropped",
        f"Head: {HEAD.hex()}",
    ]


def test_the_head_of_an_empty_journal_is_in_every_chain(saved):
    head = report(saved(journal([])), status=0)["head"]
    assert report(saved(journal(FOUR)), "--expect", head, status=0)["expected_at"] == 0


@pytest.mark.parametrize(
    ("data", "kind", "number"),
    [
        (journal(FOUR).replace(b"DENIED", b"denied"), "altered", 2),
        (journal([FOUR[0], b"\x09" + FOUR[1][1:], *FOUR[2:]]), "altered", 2),
        (journal(FOUR[1:]), "removed", 1),
        (journal([*FOUR[:2], FOUR[3]]), "removed", 3),
        (journal(FOUR[:3], head=HEAD), "removed", 4),
        (journal(FOUR)[:-1], "removed", 4),
        (journal([FOUR[0], FOUR[2], FOUR[1], FOUR[3]]), "reordered", 2),
    ],
    ids=range(7),
)
def test_the_first_bad_record_is_named(saved, data, kind, number):
    found = report(saved(data), status=1)
    assert [(p["kind"], p["record"]) for p in found["problems"]] == [(kind, number)]
    assert sum(entry["verified"] for entry in found["entries"]) == number - 1
    text = bulkhead("log", saved(data), status=1).stdout
    assert f"FAILED: record {number} was {kind}" in text and "Head:" not in text


def test_no_changed_byte_and_no_cut_passes(saved):
    good = journal(FOUR)
    changed = [good[:i] + bytes([good[i] ^ 0x81]) + good[i + 1 :] for i in range(len(good))]
    for data in changed + [good[:i] for i in range(len(good))]:
        try:
            assert chain.check(records.read(saved(data))).problems
        except InputError:
            assert data[:16] != good[:16] or len(data) < 64


def with_count(data: bytes, dropped: int) -> bytes:
    return data[:24] + dropped.to_bytes(8, "little") + data[32:]


def kinds(found: dict) -> list[str]:
    return [problem["kind"] for problem in found["problems"]]


@pytest.mark.parametrize(("dropped", "claimed"), [(1234, 0), (1234, 1), (0, 5)])
def test_from_version_2_on_the_count_of_dropped_records_is_hashed(saved, dropped, claimed):
    new, old = (with_count(journal(FOUR, dropped, version=it), claimed) for it in (2, 1))
    first, *_ = report(saved(new), status=1)["problems"]
    assert first["kind"] == "altered" and "count of dropped records" in first["text"]
    assert "altered" not in kinds(report(saved(old), status=int(claimed > 0)))


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_head_vouches_for_the_count_at_that_time(saved, version):
    head = report(saved(journal(FOUR[:2], 7, version=2)), status=1)["head"]
    later = report(saved(journal(FOUR, 9, version=version)), "--expect", head, status=1)
    assert (later["expected_at"], kinds(later)) == (2, ["dropped"])

    forged = report(saved(journal(FOUR, 0, version=version)), "--expect", head, status=1)
    assert kinds(forged) == ["expected"]
    assert "7 records had been dropped" in forged["problems"][0]["text"]


def test_dropped_records_are_counted(saved):
    path = saved(journal(FOUR, dropped=1234))
    assert "FAILED: 1,234 records found no room" in bulkhead("log", path, status=1).stdout
    assert report(path, status=1)["dropped"] == 1234


def test_only_a_saved_head_exposes_a_chain_that_was_made_anew(saved):
    earlier = FOUR[2][-32:].hex()
    assert report(saved(journal(FOUR)), "--expect", earlier.upper(), status=0)["expected_at"] == 3
    forged = saved(journal(chained(CONTENTS[0], *CONTENTS[2:])))
    assert report(forged, status=0)["whole"]
    assert report(forged, "--expect", earlier, status=1)["problems"][0]["kind"] == "expected"


def test_a_long_text_is_joined_across_other_records(saved):
    made = chained(
        audited(b"caf\xc3", flags=1),
        audited(b"other", cpu=1, flags=1),
        violation(999),
        audited(b"\xa9"),
    )
    found = report(saved(journal(made)), status=0)["entries"]
    assert [(e["records"], e["text"], e["unfinished"]) for e in found] == [
        ([1, 4], "café", False),
        ([2], "other", True),
        ([3], "", False),
    ]


def test_text_cannot_act_on_a_terminal_or_forge_a_line(saved):
    path = saved(journal(chained(audited(b"a\x1b[2J\nWHOLE\xff\xc2\x9b\0"))))
    line = bulkhead("log", path, status=0).stdout.splitlines()[0]
    assert line == r"1 audit type=1400 cpu=0 a\x1b[2J\nWHOLE\xff\x9b\x00"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"1 store cpu=0\n", "not a journal"),
        (journal([])[:40], "truncated"),
        (journal([], version=3), "version 3"),
    ],
    ids=range(4),
)
def test_what_is_no_journal_is_an_error(saved, data, words):
    line = error_line("log", path := saved(data))
    assert str(path) in line and words in line


def test_bad_arguments_are_errors(tmp_path):
    assert "no such file" in error_line("log", tmp_path / "none")
    assert "directory" in error_line("log", tmp_path)
    assert "64 hex digits" in error_line("log", tmp_path, "--expect", "abc")


def test_violations_have_the_names_that_the_kernel_gives_them():
    header = (KERNEL / "include/asm/bulkhead_abi.h").read_text()
    members = re.search(r"enum bulkhead_violation \{(.*?)BULKHEAD_NR_", header, re.S)[1]
    names = dict(re.findall(r'\[(\w+)\]\s*= "(.*)"', (KERNEL / "bulkhead/core/log.c").read_text()))
    in_order = tuple(names[member] for member in re.findall(r"^\t(BULKHEAD_\w+)", members, re.M))
    assert in_order == entries.VIOLATIONS
