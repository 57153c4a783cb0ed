"""`verify` on kernels that have the monitor, and on their modules: as rewritten, then damaged."""

import pytest

from bulkhead_rewrite.scan import gates
from support.inputs import miniature, monitored
from support.inputs.miniature import function, with_orc
from support.judges.loader import Memory
from support.verifier.steps import patched, rejection, rewrite
from support.verifier.written_rewrites import BACK, HIDDEN, JUMP, SPLIT

FILL = "adc %r8, %r9"
EVERY_KIND = "\n".join(f"{FILL}\n{code}" for code in monitored.INSTRUCTIONS.values())


@pytest.mark.parametrize("build", [miniature.boot_image, miniature.build_tree_image])
def test_an_image_bound_to_the_monitor_passes(verify, build):
    site = with_orc(f"{EVERY_KIND}\nmay_fault 1f, 3\nwrmsr\n{FILL}\n1: {HIDDEN}\n{FILL}\nltr %ax")
    original = build(monitored.source(site, function(f"{HIDDEN}\naddl $0x300f, (%rdi)", "inner")))
    status, report = verify(original, rewrite(original, "strict"))
    assert status == 0, report
    assert "10 gates" in report and "7  in the monitor" in report and "1  in gates" in report


def test_a_module_bound_to_the_monitor_passes(verify):
    original = monitored.module(with_orc(f"{EVERY_KIND}\nmay_fault 1f\nwrmsr\n{FILL}\n1:"))
    status, report = verify(original, rewrite(original))
    assert status == 0 and "9 gates" in report and "Sequences left: 0" in report


def test_the_monitor_alone_is_no_claim_that_sites_are_gated(verify):
    original = monitored.image(with_orc(f"{HIDDEN}\n{FILL}\nwrmsr"))
    status, report = verify(original, rewrite(original, gates=False))
    assert status == 0 and "1  intended and unchanged" in report


def test_a_call_to_the_wrong_gate_in_an_image_is_rejected(verify):
    original = monitored.image(with_orc(f"{FILL}\nmov %rdi, %cr3"))
    rewritten = rewrite(original)
    memory = Memory(rewritten)
    start = memory["f.bulkhead"]
    field = start + memory.read(start, 32).index(0xE8) + 1
    assert memory.follow(field) + 4 == memory["bulkhead_monitor_cr3"]
    for callee, reason in (
        (memory["bulkhead_monitor_cr4"], "rewritten code executes `mov to cr4`"),
        (memory["bulkhead_monitor_cr3"] + 7, "rewritten code calls bulkhead_monitor_cr3+0x7"),
        (memory["bulkhead_boot_cr3"], "rewritten code calls bulkhead_boot_cr3"),
    ):
        distance = (callee - field - 4).to_bytes(4, "little", signed=True)
        assert reason in rejection(verify, original, patched(rewritten, field, distance))


@pytest.mark.parametrize(
    ("name", "reason"),
    [(b"monitor_cr4", "executes `mov to cr4`"), (b"monitor_cr9", "not a weak name for new code")],
)
def test_an_import_of_the_wrong_gate_is_rejected(verify, name, reason):
    original = monitored.module(with_orc(f"{FILL}\nmov %rdi, %cr3"))
    assert reason in rejection(verify, original, rewrite(original).replace(b"monitor_cr3", name))


def test_each_kind_of_module_must_have_its_own_kind_of_gate(verify):
    ours, other = b"bulkhead=1", b"something1"
    bound = monitored.module(with_orc(f"{FILL}\nwrmsr"))
    plain = bound.replace(ours, other)
    assert "a way around" in rejection(verify, bound, rewrite(plain).replace(other, ours))
    report = rejection(verify, plain, rewrite(bound).replace(ours, other))
    assert "symbol bulkhead_monitor_wrmsr: it is new" in report


def detoured(site_in, new_code_in):
    """A correct detour, but for where its two ends may lie."""
    anchors = {
        "boot text": ".balign 4096, 0xcc\n__bulkhead_boot_text_end:",
        "monitor": "__bulkhead_text_room:",
        "room": ".skip 1024, 0xcc",
        "kernel": "bulkhead_veneers:",
    }

    def build(site, filler, new):
        source = monitored.source()
        body = function(f".Lrun: {site}\n.org .Lrun + 24, {filler}\n.Lback: not %rbx")
        spare = f"int3\n.Lnew: {new}\n.org .Lnew + 0x40, 0xcc"
        for place, code in ((site_in, body), (new_code_in, spare)):
            source = source.replace(anchors[place], f"{code}\n{anchors[place]}")
        return miniature.boot_image(source)

    return build(HIDDEN, 0x90, ""), build(JUMP, 0xCC, f"{SPLIT}\n{BACK}\nint3")


@pytest.mark.parametrize(
    ("site_in", "new_code_in", "reason"),
    [
        ("monitor", "room", None),
        ("kernel", "kernel", None),
        ("boot text", "kernel", None),
        ("monitor", "kernel", "outside the monitor's room"),
        ("monitor", "monitor", "outside the monitor's room"),
        ("kernel", "room", "lies in the monitor"),
        ("kernel", "boot text", "unmapped after boot"),
    ],
)
def test_new_code_must_lie_on_its_own_side(verify, site_in, new_code_in, reason):
    status, report = verify(*detoured(site_in, new_code_in))
    assert status == bool(reason) and (reason or "SAME") in report, report


@pytest.mark.parametrize(
    ("symbol", "offset", "code", "reason"),
    [
        ("bulkhead_insn_enter", 8, "0bc8", "one of the monitor's writes"),  # the same `or`
        ("bulkhead_insn_cr3", -4, "00000000", "one of the monitor's writes"),  # still a no-op
        ("bulkhead_halt_cr4", 0, "90", "one of the monitor's writes"),
        ("bulkhead_monitor_cr2", 3, "00000000", "the mark of a monitor's gate"),
        ("bulkhead_veneers", 0x800, "6666666690", "the kernel's own veneers"),
    ],
)
def test_bytes_that_the_monitor_depends_on_must_stay(verify, symbol, offset, code, reason):
    original = monitored.image(with_orc(HIDDEN))
    mutant = patched(rewrite(original), Memory(original)[symbol] + offset, bytes.fromhex(code))
    assert f"an edit touches {reason}" in rejection(verify, original, mutant)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\nwrite_msr\n", '\nwrite_msr\nchecked_write again, "wrmsr", forbid_pkrs, 2\n'),
        ("\nwrite_msr\n", "\n.pushsection .text.unlikely\nwrite_msr\n.popsection\n"),
        ("\nwrite_cr3\n", "\nmay_fault f\nwrite_cr3\n"),
        ("__bulkhead_boot_text_end:", "__bulkhead_boot_text_end = bulkhead_boot_lidt"),
        ("__bulkhead_text_room:", ""),
    ],
)
def test_what_only_resembles_the_monitor_is_not_excused(verify, old, new):
    image = miniature.boot_image(monitored.source(function("")).replace(old, new))
    assert "intended and unchanged, in files without gates" in verify(image, image)[1]


def test_a_standalone_gate_beside_the_monitor_is_not_excused(verify):
    body = ".byte " + ", ".join(map(str, gates.stubs()["cr3"].code))
    assert "1  in gates" in verify(*[miniature.module(function(body))] * 2)[1]
    assert "1  intended and unchanged" in verify(*[monitored.module(function(body))] * 2)[1]
