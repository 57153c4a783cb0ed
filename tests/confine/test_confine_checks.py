"""Which instructions get a check, as objdump sees them, and what `verify` makes of the result."""

import re
from pathlib import Path

import pytest

import bulkhead_rewrite
from support.command import bulkhead, error_line
from support.inputs import monitored
from support.inputs.miniature import function
from support.inputs.specimens import put
from support.judges.confined import policy_text
from support.judges.loader import ElfFile
from support.process import run
from support.verifier.stored_edits import with_bytes, with_relocation

pytestmark = pytest.mark.usefixtures("in_scratch")

DATA = """
    .data
    word: .quad 0
    .section .data..percpu, "aw"
    counter: .quad 0
    .section .data..ro_after_init, "aw"
    frozen: .quad 0
"""
FAR = ".rept 12\nmov %eax, (%rsi, %rcx)\n.endr"
# All that the kernel's tables can say, around code that has to grow.
SAMPLE = f"""
    begin work
        orc 8
        test %eax, %eax
        jz 1f
        static_key 1f
        xchg %ax, %ax
        may_fault 2f
        mov %rax, 8(%rdi)
        mov %eax, 16(%rdi)
        test %eax, %eax
        listed .smp_locks
        lock incl (%rdx)
        {FAR}
    1:  alternative 14, "mfence", "lock addl $0, -4(%rsp)"
        movq $other, 8(%rbx)
        call other
        mov $0x300f, %eax
    2:  return
        warning 7
    finish work
    {function("", "other")}
    orc_undefined
    {DATA}
    .quad work
"""


def prepare(source: str, inline: tuple[str, ...] = ()) -> tuple[str, ...]:
    module = monitored.module(source)
    rules = policy_text(module, inline).replace(
        "policy-format 1", "policy-format 2\nenforce checks"
    )
    put(Path("test.ko"), module)
    put(Path("test.policy"), rules.encode())
    return "rewrite", "test.ko", "--policy", "test.policy", "-o", "out.ko"


def checks_in(code: str) -> list[str]:
    """Those of one function, without the two that every function has."""
    bulkhead(*prepare(function(code, "work") + DATA), status=0)
    bulkhead("verify", "test.ko", "out.ko", status=0)
    first, *names, last = re.findall(r"bulkhead_check_(\w+)", run("objdump", "-dr", "out.ko"))
    assert (first, last) == ("in", "return")
    return names


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("movb $1, (%rdi); addw %ax, 2(%rsi); setz (%r12, %r13, 8)", "1 2 1"),
        ("mov %rax, (%rdi); addq $1, (%rsi); xchg %rax, (%rdx)", "word 8 word"),
        ("movups %xmm0, (%rdi); vmovdqu %ymm0, (%rsi); lock cmpxchg16b (%rdx)", "16 32 16"),
        ("lock bts %rax, (%rdi); btrl %eax, (%rsi); btsq $3, (%rdx)", "bit_8 bit_4 8"),
        ("rep stosq; rep movsb; stosl", "string_8 string_1 4"),
        ("incl %gs:8(%rax); mov %rax, %gs:elsewhere(%rip)", "percpu_4 percpu_word"),
        ("mov %eax, (%rdi); mov %eax, 4(%rdi); mov %rax, 8(%rdi)", "span 4 4 word"),
        ("mov %eax, (%rdi); add $4, %rdi; mov %eax, (%rdi)", "4 4"),
        ("mov %eax, (%rdi); 1: mov %eax, 4(%rdi); dec %eax; jnz 1b", "4 4"),
        ("mov %rax, 8(%rsp); mov %eax, word(%rip); incq %gs:counter(%rip)", ""),
        ("mov %eax, 4096(%rsp); mov %eax, (%rsp, %rcx)", "4 4"),
        ("mov %rax, word+4(%rip); mov %eax, frozen(%rip); mov %eax, jiffies(%rip)", "word 4 4"),
        (
            "sub $64, %rsp; and $-16, %rsp; sub $8192, %rsp; mov %rbp, %rsp; leave",
            "stack stack stack",
        ),
        ("cmp %eax, (%rdi); push (%rdi); pop %rax; prefetchw (%rdi); mull (%rsi)", ""),
        ("test %eax, %eax; jz kfree", "return_under_flags"),
    ],
)
def test_each_store_that_could_stray_has_its_check(code, names):
    assert checks_in(code) == names.split()


@pytest.mark.parametrize(("use", "is_kept"), [("setz %al", True), ("test %eax, %eax", False)])
def test_flags_are_kept_only_if_they_are_read(use, is_kept):
    assert checks_in(f"cmp %eax, %ecx; mov %eax, (%rdi); {use}") == ["4"]
    assert ("pushf" in run("objdump", "-d", "out.ko")) == is_kept


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("std; rep stosb; cld", "makes string instructions run backwards"),
        ("fxsave (%rdi)", "makes a store whose extent no check knows"),
        ("vmovdqu8 %zmm0, (%rdi){%k1}", "makes a store whose extent no check knows"),
        ("maskmovdqu %xmm0, %xmm1", "writes memory that is not among its operands"),
        ("mov %eax, (%edi)", "has an address that no check can compute"),
        ("pop (%rdi)", "pops into memory outside its frame"),
        ("mov (%rdi), %rsp", "sets the stack pointer in a way that no check knows"),
        ('alternative 14, "nop", "mov %eax, (%rdi)"', "needs a check inside an alternative"),
        (f"jrcxz 1f\n{FAR}\n1:", "is a short branch that cannot grow"),
        ("call 1f; jc 1f; 1:", "calls a function that returns its result in a flag"),
    ],
)
def test_code_that_no_check_fits_is_refused_with_the_remedy(code, problem):
    line = error_line(*prepare(function(code, "work")))
    assert problem in line and "`enforce keys`" in line


def test_an_import_that_writes_cannot_be_inline():
    words = prepare(function("call memcpy; call strlen", "work"), ("memcpy", "strlen"))
    assert "no key would bound what memcpy writes" in error_line(*words)
    bulkhead(*prepare(function("call memcpy; call strlen", "work"), ("strlen",)), status=0)


@pytest.fixture
def confined() -> bytes:
    prepare(SAMPLE)
    (result,) = bulkhead_rewrite.rewrite("test.ko", "out.ko", policy="test.policy").files
    assert result.confinement.checks == 16
    return Path("out.ko").read_bytes()


def test_the_tables_follow_their_instructions(confined):
    bulkhead("verify", "test.ko", "out.ko", status=0)
    file = ElfFile(confined)
    text = file.content(file.section(".text"))

    def named_by(table: str, offset: int = 0) -> bytes:
        (found,) = (
            r for r in file.relocations if (r.listing, r.offset) == (f".rela{table}", offset)
        )
        return text[found.symbol.value + found.addend :]

    assert named_by("__ex_table").startswith(b"\x48\x89\x47\x08")
    assert named_by("__ex_table", 4).startswith(b"\xe8")  # the check of the return
    assert named_by(".smp_locks").startswith(b"\xf0\xff\x02")
    assert named_by("__bug_table").startswith(b"\x0f\x0b")
    assert named_by("__jump_table").startswith(b"\x0f\x1f\x44")  # it no longer reached
    assert named_by("__jump_table", 4).startswith(b"\x0f\xae\xf0")
    assert named_by(".altinstructions").startswith(b"\x0f\xae\xf0")


def call_of(data: bytes, name: str) -> int:
    found = (r for r in ElfFile(data).relocations if r.listing == ".rela.text")
    return next(r.offset for r in found if r.symbol.name == f"bulkhead_check_{name}")


MUTANTS = {
    "a narrower check": lambda data: with_relocation(
        data, ".rela.text", call_of(data, "word"), symbol="bulkhead_check_4"
    ),
    "another address": lambda data: with_bytes(data, ".text", call_of(data, "word") - 2, b"\x10"),
    "a shorter span": lambda data: with_bytes(data, ".text", call_of(data, "span") - 9, b"\x08"),
    "a return unchecked": lambda data: with_relocation(
        data, ".rela.text", call_of(data, "return"), symbol="bulkhead_check_in"
    ),
    "a fixup past its check": lambda data: with_relocation(data, ".rela__ex_table", 4, shift=5),
    "the table of a keyed module": lambda data: with_bytes(data, ".bulkhead.gates", 8, b"\1"),
}


@pytest.mark.parametrize("mutant", MUTANTS)
def test_verify_finds_a_check_that_is_wrong(confined, mutant):
    put(Path("out.ko"), MUTANTS[mutant](confined))
    bulkhead("verify", "test.ko", "out.ko", status=1)
