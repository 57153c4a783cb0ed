"""A confined module is compared with the verifier's own confinement of the original."""

import struct

import pytest

import bulkhead_rewrite
from support.inputs import monitored
from support.inputs.miniature import function
from support.inputs.specimens import put
from support.judges.confined import STUBS, TABLE, policy_text
from support.judges.loader import ElfFile
from support.verifier.stored_edits import with_bytes, with_relocation, with_section_size

SOURCE = f"""
    .type local, @function
    local: orc 8; return
    .size local, . - local
    begin work
        call kfree
        jne vfree
        call memcpy
        listed .static_call_sites, .long __SCT__might_resched - .
        call __SCT__might_resched
        listed .retpoline_sites
        call __x86_indirect_thunk_r11
        lea local(%rip), %rsi
        mov $other, %rdi
        mov $schedule, %rdx
        lea 0(%rip), %rcx
        call other
        mov $0x300f, %eax
        return
    finish work
    {function("", "other")}
    orc_undefined
    .data
    .quad work, noop_llseek
    {monitored.export("work")}
"""
ORIGINAL = monitored.module(SOURCE)
ENTRY_STUBS, ROWS, ROW = 3 * 16, 16, 32
DISPATCHER = ENTRY_STUBS + 3 * 11


@pytest.fixture(scope="module")
def confined(tmp_path_factory):
    directory = tmp_path_factory.mktemp("confined")
    rules = put(directory / "test.policy", policy_text(ORIGINAL, ["memcpy"]).encode())
    output = directory / "out.ko"
    bulkhead_rewrite.rewrite(put(directory / "test.ko", ORIGINAL), output, policy=rules)
    return output.read_bytes()


def test_a_confined_module_passes_with_its_rewrite(verify, confined):
    status, report = verify(ORIGINAL, confined)
    assert status == 0 and "1 way into edited code" in report, report
    assert "Confined: 1 module" in report and "but not policies" in report
    assert "as the notes allow: memcpy." in report


def field_of(name):
    """The offset in .text of the original's relocation for a symbol."""
    found = ElfFile(ORIGINAL).relocations
    return next(r.offset for r in found if r.listing == ".rela.text" and r.symbol.name == name)


def restored(name):
    return lambda data: with_relocation(data, ".rela.text", field_of(name), symbol=name, addend=-4)


def shifted(listing, offset, distance):
    return lambda data: with_relocation(data, listing, offset, shift=distance)


def aimed(listing, offset, symbol, addend=None):
    return lambda data: with_relocation(data, listing, offset, symbol=symbol, addend=addend)


def changed(section, offset, content):
    return lambda data: with_bytes(data, section, offset, content)


def in_note(was, now):
    def mutate(data):
        note = ElfFile(data).section(".note.bulkhead")
        return with_bytes(data, note.name, ElfFile(data).content(note).index(was), now)

    return mutate


def in_trampoline(data):
    start = next(each.value for each in ElfFile(data).symbols if each.name == "work.bulkhead")
    return with_bytes(data, ".text", start + 1, b"\7")


STUB_RELOCS, TABLE_RELOCS = f".rela{STUBS}", f".rela{TABLE}"
MUTANTS = {
    "a call that passes no gate": (restored("kfree"), "the rewritten code calls kfree"),
    "a branch that passes no gate": (restored("vfree"), "goes on at vfree"),
    "a retpoline left": (restored("__x86_indirect_thunk_r11"), "calls __x86_indirect_thunk_r11"),
    "a call to the next exit": (shifted(".rela.text", field_of("kfree"), 11), "exit_vfree"),
    "an address in code left": (aimed(".rela.text", field_of("other"), "other", 0), "rdi is"),
    "an assembled address left": (
        aimed(".rela.text", field_of("other") - 7, "local", -4),
        "rsi is",
    ),
    "an import's address redirected": (
        aimed(".rela.text", field_of("schedule"), "__bulkhead_exit_kfree"),
        "rdx is",
    ),
    "a pointer left": (aimed(".rela.data", 0, "work", 0), ".data+0x0: data differs"),
    "a pointer past the gate": (shifted(".rela.data", 0, 11), ".data+0x0: data differs"),
    "an export left": (aimed(".rela__ksymtab", 0, "work", 0), "__ksymtab+0x0: data differs"),
    "a stub that pushes another gate": (shifted(STUB_RELOCS, 2, ROW), "the address is"),
    "an entry by the exit gate": (aimed(STUB_RELOCS, 7, "bulkhead_exit_gate"), "exit_gate"),
    "a stub for another function": (aimed(STUB_RELOCS, 12, "other"), "goes on at other"),
    "an exit that skips the gate": (aimed(STUB_RELOCS, ENTRY_STUBS + 7, "kfree"), "at kfree"),
    "exits taken for entries": (shifted(STUB_RELOCS, DISPATCHER + 14, 16), "flags differ"),
    "no test of alignment": (changed(STUBS, DISPATCHER + 23, b"\0"), "flags differ"),
    "a return to the gate's jump": (changed(STUBS, DISPATCHER + 30, b"\6"), "differ"),
    "another register pushed": (changed(STUBS, DISPATCHER + 42, b"\x52"), "memory differs"),
    "an unknown version": (changed(TABLE, 8, b"\3"), f"{TABLE}+0x8: data differs"),
    "checks that it lacks": (changed(TABLE, 8, b"\2"), "bulkhead_checked_entry: confining adds"),
    "a row left out of the count": (changed(TABLE, 12, b"\5"), f"{TABLE}+0xc: data differs"),
    "a gate's number set": (changed(TABLE, ROWS, b"\1"), f"{TABLE}+0x10: data differs"),
    "a row for another target": (aimed(TABLE_RELOCS, ROWS + 8, "other"), f"{TABLE}+0x18"),
    "a row for another stub": (shifted(TABLE_RELOCS, ROWS + 16, 16), f"{TABLE}+0x20"),
    "an entry listed as an exit": (changed(TABLE, ROWS + 24, b"\2"), f"{TABLE}+0x28"),
    "another name": (changed(TABLE, ROWS + 6 * ROW, b"x"), "data differs"),
    "a stub without its frame": (
        lambda data: with_bytes(data, ".orc_unwind", 3 * 6, struct.pack("<h", 8)),
        "ORC state",
    ),
    "a site that the kernel patches back": (
        lambda data: with_section_size(data, ".retpoline_sites", 4),
        ".retpoline_sites",
    ),
    "an inline import that the note lacks": (in_note(b"memcpy", b"memset"), "passes no gate"),
    "a wrong rewrite on top": (
        in_trampoline,
        "rax is",
    ),
}


@pytest.mark.parametrize("kind", MUTANTS)
def test_a_mutant_is_rejected(verify, confined, kind):
    mutate, reason = MUTANTS[kind]
    status, report = verify(ORIGINAL, mutate(confined))
    assert status == 1 and reason in report, report


def test_an_entry_stub_must_keep_its_shape(verify, confined):
    """A short jump to the function would behave the same, but the kernel reads the stub."""
    jump = with_relocation(confined, STUB_RELOCS, 12, kind=0)
    status, report = verify(ORIGINAL, with_bytes(jump, STUBS, 11, b"\xeb"))
    assert status == 1 and "is not a push and two jumps" in report, report


@pytest.mark.parametrize(
    ("was", "now", "reason"),
    [
        ("call other", "call *%rax; .nops 3", "an indirect branch, which no gate takes"),
        (".quad work", ".quad work + 5", "a pointer into a function, which no gate takes"),
        ("call kfree", "call kfree + 5", "the middle of an import, which no gate takes"),
        (".data", '.section .ibt_endbr_seal, "a"; .long 0; .data', "cannot be confined"),
    ],
)
def test_an_original_that_no_stubs_could_confine_is_rejected(verify, confined, was, now, reason):
    status, report = verify(monitored.module(SOURCE.replace(was, now)), confined)
    assert status == 1 and reason in report, report
