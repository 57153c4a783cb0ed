"""NAME.policy: what it means, how it is written back, and how bad text is turned down."""

from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bulkhead_rewrite import policy
from bulkhead_rewrite.errors import InputError
from bulkhead_rewrite.policy import reader, writer
from bulkhead_rewrite.policy.model import WHOLE, Clause, WriteRule

SAMPLE = f"""\
# Reviewed.
policy-format 1
module sample
sha256 {"ab" * 32}
group net
action halt  # for now
sealed yes

entry probe#2
    stack-words 2
    # As the datasheet says.
    range 1 s32 -5 16
    take 0

exit snprintf
    writes-sized 0 1

inline memcpy

call other:function

write data:other:table all
write slab:skbuff_head_cache sk_buff.len 112 4  # trims the packet
write stack:caller 8 4

free kmalloc:load_msg

# The end.
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sample.policy"


def load(path: Path, content: str | bytes) -> policy.Policy:
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return policy.load(path)


def test_every_rule_is_read_and_written_back(path):
    read = load(path, SAMPLE)
    assert (read.module, read.group, read.action, read.sealed) == ("sample", "net", "halt", True)
    assert read.entries["probe#2"].clauses == (
        Clause("range", 1, (-5, 16), "s32"),
        Clause("take", 0),
    )
    assert read.writes[:2] == (
        WriteRule("data:other:table", 0, WHOLE),
        WriteRule("slab:skbuff_head_cache", 112, 4, "sk_buff.len"),
    )
    assert writer.as_text(read) == SAMPLE


DERIVED = """\
policy-format 2

entry receive
    lend 0 rest by prototype
    lend 1 16 8 24

call unconfined:* by code

call-member Qdisc_ops.enqueue 0123456789 by queueing-discipline
call-member sock.sk_data_ready

write alloc_percpu:alloc_netdev_mqs all
write inode:any inode.i_lock
write page:skb_page_frag_refill all
write slab:bio-* all
write task:current task_struct.flags 44 4 by code
write type:sock sock.sk_err

free type:posix_acl by file-system

link lists by code

admit jbd2 by journal
"""


def test_the_rules_of_format_2_are_read_and_written_back(path):
    read = load(path, DERIVED)
    assert read.entries["receive"].clauses == (
        Clause("lend", 0, (0,)),
        Clause("lend", 1, (16, 8, 24)),
    )
    assert read.members["Qdisc_ops.enqueue"].origin == "queueing-discipline"
    assert writer.as_text(read) == DERIVED
    assert " by " not in writer.as_text(read.as_chosen())
    assert len(read.as_chosen().rules) == len(read.rules) - DERIVED.count(" by ")


def test_the_version_alone_is_a_policy_for_the_module_that_names_the_file(tmp_path):
    read = load(tmp_path / "nls_iso8859-1.policy", "policy-format 1")
    assert read == policy.Policy("nls_iso8859_1", action="kill")


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace(" ", "\t"),
        SAMPLE.replace(" ", "\N{NO-BREAK SPACE}"),
        SAMPLE.replace("    ", ""),
        SAMPLE.replace("policy-format", "Policy_Format").replace("halt", "HALT"),
        SAMPLE.replace("112", "0x70").replace("ab" * 32, "AB" * 32),
    ],
    ids=["crlf", "bom", "utf-16", "tabs", "no-break", "flush", "capitals", "hexadecimal"],
)
def test_other_spellings_mean_the_same(path, content):
    assert load(path, content) == load(path, SAMPLE)


@pytest.mark.parametrize(
    ("rules", "complaint"),
    [
        ("permit x", "unknown rule 'permit'"),
        ("action", "write action log|kill|halt"),
        ("action warn", "use one of log, kill, halt"),
        ("sealed yes\nsealed no", "already set on line 2"),
        ("sha256 abc", "not a SHA-256"),
        ("module ../x", "not a name"),
        ("entry a\nentry a", "already on line 2"),
        ("exit a\ninline a", "already on line 2"),
        ("entry a-b", "not a symbol"),
        ("frees 0", "belongs to an exit"),
        ("entry a\nfrees 0", "belongs to an exit"),
        ("exit a\ncall b\nfrees 0", "belongs to an exit"),
        ("exit a\nfrees 6", "from 0 to 5"),
        ("exit a\nwrites 0 0", "'0' is no length"),
        ("exit a\nrange 0 1 2", "needs a type"),
        ("entry a\nrange 0 u8 0 256", "from 0 to 255"),
        ("entry a\nrange 0 u8 2 1", "smaller first"),
        ("entry a\nstack-words 33", "from 0 to 32"),
        ("exit a\nlend 0 8", "belongs to an entry"),
        ("entry a\nlend 0 8 1 2 3", "write lend ARGUMENT"),
        ("call-member enqueue", "write call-member STRUCTURE.MEMBER"),
        ("link trees", "use one of lists"),
        ("admit a/b", "not a name"),
        ("write skbuff 0 4", "not a target"),
        ("write slab:TCP* all", "would match no cache"),
        ('free slab:"TCP"', "would match no cache"),
        ("free slab:TCP;", "would match no cache"),
        ("write slab:x 4", "then TYPE.FIELD, OFFSET LENGTH or all"),
        ("write slab:x -1 4", "no offset"),
        ("write page:cache 0 4", "write `write page:cache all`"),
    ],
)
def test_a_bad_rule_is_named_by_file_and_line(path, rules, complaint):
    with pytest.raises(InputError) as raised:
        load(path, f"policy-format 1\n{rules}\n")
    assert str(raised.value).startswith(f"{path}: line {2 + rules.count(chr(10))}: ")
    assert complaint in str(raised.value)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("# nothing\n", "it is empty"),
        ("entry a\n", "not a policy"),
        ("bulkhead-policy 1\n", "a compiled policy"),
        ("policy-format 1.0\n", "write just `policy-format 1`"),
        ("policy-format 3\n", "upgrade"),
        (b"\x7fELF\0\xff", "not UTF-8"),
    ],
)
def test_another_kind_of_file_is_turned_down(path, content, complaint):
    with pytest.raises(InputError, match=complaint):
        load(path, content)


def test_two_files_for_one_module_are_turned_down(path):
    path.write_text(SAMPLE)
    path.with_stem("copy").write_text(SAMPLE)
    with pytest.raises(InputError, match=r"copy\.policy is for sample too"):
        policy.load_all(path.parent)


WORDS = st.sampled_from(
    [*reader.USAGE, *(SAMPLE + DERIVED).split(), "#:", "-0x1", "a[1].b..c", "a+", "²"]
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(st.integers(1, SAMPLE.count("\n")), st.lists(WORDS, max_size=5))
def test_any_added_line_is_refused_or_survives_a_round_trip(path, place, words):
    lines = SAMPLE.splitlines()
    lines.insert(place, " ".join(words))
    try:
        text = writer.as_text(load(path, "\n".join(lines)))
    except InputError as error:
        assert error.problem.startswith("line ") and "\n" not in str(error)
    else:
        assert writer.as_text(load(path, text)) == text
