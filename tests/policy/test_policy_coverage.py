"""The analysis of a module's stores and calls, as `policy check` reports it."""

import re
from pathlib import Path

import pytest

from support.command import bulkhead
from support.inputs import policies
from support.process import run

pytestmark = pytest.mark.usefixtures("in_scratch")

HEAD = """
struct sk_buff {
	struct sk_buff *next; unsigned int len, mark; void (*destructor)(struct sk_buff *);
};
struct Qdisc { struct sk_buff *first; void *private; long limit; };
void keep(void *), send(struct sk_buff *), *__kmalloc_noprof(long, int);
const char name[] __attribute__((section(".modinfo"))) = "name=sample\\0vermagic=6.1.0 bulkhead=1 ";
char this_module[64] __attribute__((section(".gnu.linkonce.this_module")));
static long counter;
static __attribute__((noipa)) void take(struct sk_buff *skb) { keep(skb); }
static void entry(struct Qdisc *queue, int n, long address) {
"""


def open_sites(body: str, rules: str = "") -> list[str]:
    Path("sample.c").write_text(f"{HEAD}{body}\n}}\nvoid *const table = entry;\n")
    thunks = "-mindirect-branch=thunk-extern", "-mindirect-branch-register"
    policies.build("linked/sample.ko", *thunks, source=Path("sample.c"))
    said = bulkhead(
        "policy", "check", policies.store(rules), "--linked", "linked", "--sites", status=0
    )
    return re.findall(r"^    entry[.\w]*\+0x\w+ (.*)", said.stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("queue->limit = n;", "writes Qdisc.limit"),
        ("queue->first->next->mark = n;", "writes sk_buff.mark"),
        (
            "if (__builtin_expect(n < 0, 0)) { keep(0); queue->first->len = 0; }",
            "writes sk_buff.len",
        ),
        (
            "for (struct sk_buff *s = queue->first; s; s = s->next) s->len = n;",
            "writes sk_buff.len",
        ),
        ("struct sk_buff *s = queue->private; s->mark = n; take(s);", "writes sk_buff.mark"),
        ("*(int *)address = n;", "writes what an untyped pointer leads to"),
        ("queue->first->destructor(0);", "calls what sk_buff.destructor points to"),
    ],
    ids=["argument", "chain", "error path", "loop", "typed by use", "untyped", "call"],
)
def test_a_site_without_a_rule_is_listed(body, expected):
    assert open_sites(body) == [expected]


@pytest.mark.parametrize(
    "body",
    [
        "counter += n; keep(&counter);",
        "long local[4] = { n }; local[n] = 1; keep(local);",
        "long *fresh = __kmalloc_noprof(64, 0); fresh[n] = 1;",
    ],
    ids=["static", "stack", "heap"],
)
def test_its_own_memory_needs_no_rule(body):
    assert open_sites(body) == []


def test_a_callback_knows_the_structure_around_its_argument():
    body = """}
    struct work_struct { long data; void (*func)(struct work_struct *); };
    struct holder { struct sk_buff *held; struct work_struct work; };
    static void entry_later(struct work_struct *work) { ((struct sk_buff **)work)[-1]->len = 0; }
    void set_up(struct holder *holder) { holder->work.func = entry_later;"""
    assert "writes sk_buff.len" in open_sites(body)


def test_a_copy_of_unknown_length_earns_nothing_beside_its_field():
    body = "__builtin_memcpy(&queue->private, (void *)address, (unsigned char)n);"
    sites = open_sites(body)
    assert "rep movs" in run("objdump", "-d", "linked/sample.ko")
    assert set(sites) == {"writes Qdisc.private"}


def test_a_grant_covers_its_field_and_no_other():
    body = "queue->first->mark = n; keep(0); queue->first->len = n;"
    assert open_sites(body, "write slab:skbuff_head_cache sk_buff.mark") == ["writes sk_buff.len"]


def test_the_share_and_the_reach_are_reported():
    rules = "write slab:skbuff_head_cache sk_buff.mark\nwrite page:cache all"
    open_sites("queue->first->mark = n; keep(0); queue->limit = n;", rules)
    said = bulkhead("policy", "check", "stored", "--linked", "linked", status=0).stdout
    assert "1 of 2 sites (50%) are known to be covered\n" in said
    assert (
        "it can write 4 bytes in 1 kind of shared object, and all or the rest of page:cache" in said
    )
