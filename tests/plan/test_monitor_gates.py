"""With the companion kernel, intended instructions call the monitor's gates."""

import subprocess
import sys

import pytest

from bulkhead_rewrite import engine
from bulkhead_rewrite.errors import InputError
from bulkhead_rewrite.load.loader import load_binary
from bulkhead_rewrite.load.target_kernel import TargetKernel
from bulkhead_rewrite.scan import gates
from support.cache import CHECKOUT
from support.inputs import miniature, monitored
from support.inputs.miniature import function, with_orc
from support.judges import judge
from support.judges.emulator import Emulator
from support.judges.gate_runs import CR0_WP, SAFE_WRMSR, compare, notes, settings
from support.judges.loader import ElfFile, Memory

SITE = with_orc("adc %r8, %r9\nwrmsr\nadc %r10, %r11")
HIDDEN = "mov $0x300f, %eax"
PLT32 = 4


def rewritten(data, profile="default", **options):
    result = engine.rewrite_elf(data, settings(profile, **options))
    assert [refusal.cause for refusal in result.refusals] == []
    return result


def altered(old, new, kernel=SITE, monitor=""):
    source = monitored.source(kernel, monitor)
    assert old in source
    return miniature.boot_image(source.replace(old, new))


def open_symbols(data, **options):
    findings = engine.audit_elf(data, settings(**options)).findings
    return sorted(f.symbol.partition("+")[0] for f in findings if f.status == "open")


def new_code(original, output):
    old = {symbol.name for symbol in ElfFile(original).symbols}
    return [symbol for symbol in ElfFile(output).symbols if symbol.name not in old]


def test_the_shipped_writes_are_what_gnu_as_makes_of_the_header():
    command = [sys.executable, CHECKOUT / "scripts" / "assemble_gates.py", "monitor"]
    assembled = subprocess.run(command, check=True, capture_output=True, text=True)
    assert assembled.stdout == (CHECKOUT / "gate-stubs" / "monitor.toml").read_text()
    assert tuple(gates.writes()) == monitored.WRITES


def test_the_monitors_own_instructions_need_no_rewrite():
    data = monitored.image()
    result = rewritten(data)
    assert result.output is data
    statuses = [(f.status, f.gate) for f in result.after.findings]
    assert statuses == [("allowed", None)] * 9 + [("gate", "monitor")] * 7


@pytest.mark.parametrize("kind", monitored.INSTRUCTIONS)
def test_a_site_calls_the_gate_of_its_kind(kind):
    data = monitored.image(with_orc(f"adc %r8, %r9\n{monitored.INSTRUCTIONS[kind]}\nadc %r8, %r9"))
    result = rewritten(data)
    assert judge.strategies(result) == ["gate"]
    assert notes(result.output)[0]["gates"] == {kind: "monitor"}
    memory = Memory(result.output)
    memory.write(memory[f"bulkhead_boot_{kind}"], b"\xc3")
    trace = Emulator(memory, traced=True).run("f", 0).trace
    entered = [k for k in monitored.INSTRUCTIONS if memory[f"bulkhead_monitor_{k}"] in trace]
    assert entered == [kind]


def test_a_bound_site_makes_the_same_writes():
    data = monitored.image(with_orc("adc %r8, %r9\nwrmsr\nadc %r8, %r9\nmov %rdi, %cr0"))
    assert len(compare(data, rewritten(data).output, rdi=CR0_WP)) == 8


def test_a_refusal_by_the_gate_reaches_the_sites_own_fixup():
    site = with_orc(SAFE_WRMSR.replace("1f", "1f, register=3"))
    data = altered("jmp bulkhead_boot_wrmsr", "addq $2, (%rsp)", site)
    assert compare(data, rewritten(data).output, faults=True) == []


def test_kinds_that_the_monitor_lacks_keep_standalone_gates():
    data = monitored.image(with_orc("adc %r8, %r9\nwrmsr\nadc %r8, %r9\nltr %ax"))
    (note,) = notes(rewritten(data, "strict").output)
    assert note["gates"] == {"ltr": "standalone", "wrmsr": "monitor"}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("__bulkhead_text_room:", "", "__bulkhead_text_room is missing"),
        ("bulkhead_monitor_lidt", "other_lidt", "bulkhead_monitor_lidt is missing"),
        ("0x01484b42", "0x02484b42", "gate convention 2"),
        ("0x024d4b42", "0x034d4b42", "monitor is of version 3"),
        (monitored.GATE_MARK, "nop", "does not start with the mark"),
        ("__bulkhead_text_end:", "__bulkhead_text_end = after_the_veneers", "inside the monitor"),
        ("__bulkhead_text_end:", "__bulkhead_text_end = __bulkhead_text_start", "out of order"),
    ],
)
def test_half_a_monitor_is_refused(old, new, cause):
    data = altered(old, new)
    with pytest.raises(InputError, match=cause):
        rewritten(data)
    scan = engine.audit_elf(data, settings())
    assert scan.incomplete and {f.status for f in scan.findings} == {"open"}


def test_the_monitors_names_and_bytes_count_for_nothing_elsewhere():
    source = monitored.source().replace("__bulkhead_text", "__other").replace("_monitor_", "_m_")
    for data in (miniature.boot_image(source), monitored.module(monitored.source())):
        assert len(open_symbols(data)) == 16


@pytest.mark.parametrize(
    ("old", "new", "left_open"),
    [
        ("\nwrite_msr\n", "\nnopl 0x024d4b42(%rax)\nbulkhead_insn_msr: wrmsr\n", 1),
        ("\nwrite_msr\n", '\nwrite_msr\nchecked_write again, "wrmsr", forbid_pkrs, 2\n', 2),
        ("\nwrite_msr\n", "\nwrite_msr\nwrmsr\n", 1),
        ("\nwrite_msr\n", "\n.pushsection .text.unlikely\nwrite_msr\n.popsection\n", 1),
        ("\nwrite_msr\n", "\nstatic_key write_cr2_once\nwrite_msr\n", 1),
        ("begin bulkhead_boot_cr3", "begin bulkhead_boot_cr3\nmov %rax, %cr3", 2),
        ("__bulkhead_boot_text_end:", "__bulkhead_boot_text_end = bulkhead_boot_lidt", 1),
    ],
)
def test_only_whole_single_writes_inside_the_monitor_are_known(old, new, left_open):
    assert len(open_symbols(altered(old, new, function("")))) == left_open


@pytest.mark.parametrize(
    ("site", "fixup", "left_open"),
    [
        ("bulkhead_insn_msr", "write_leave_once", []),
        ("bulkhead_insn_msr", "f", ["bulkhead_insn_msr"]),
        ("bulkhead_insn_msr + 2", "write_leave_once", ["bulkhead_insn_msr"]),
    ],
)
def test_a_write_may_fault_only_into_the_monitor(site, fixup, left_open):
    entry = f'.pushsection __ex_table, "a"\n.long {site} - ., {fixup} - ., 1\n.popsection'
    assert open_symbols(monitored.image(function("") + entry)) == left_open


def test_a_monitor_of_version_1_is_known_but_not_beside_a_newer_one():
    source = monitored.source()
    old = {name: f".byte {', '.join(map(str, it.code))}" for name, it in gates.writes(1).items()}
    assert len(open_symbols(monitored.image(monitor=function(old["msr"])))) == 1
    for name, code in old.items():
        source = source.replace(f"\nwrite_{name}\n", f"\n{code}\n")
    assert "0x024d4b42" in source and source != monitored.source()
    assert open_symbols(miniature.boot_image(source)) == []


def test_a_standalone_gate_is_no_gate_beside_the_monitor():
    body = function(".byte " + ", ".join(map(str, gates.stubs()["cr3"].code)))
    assert open_symbols(miniature.module(body)) == []
    assert open_symbols(monitored.module(body)) == open_symbols(monitored.image(body)) == ["f"]


@pytest.mark.parametrize(
    "data",
    [
        lambda: monitored.image(monitor=function("adc %r8, %r9\nmov %rdi, %cr3")),
        lambda: altered("jmp bulkhead_boot_cr3", "adc %r8, %r9\nmov %rax, %cr3"),
    ],
)
def test_the_monitor_and_its_gates_cannot_call_a_gate(data):
    (refusal,) = engine.rewrite_elf(data(), settings()).refusals
    assert "part of the monitor" in refusal.cause


@pytest.mark.parametrize("hidden", [HIDDEN, "addl $0x300f, (%rdi)", "mov $0x0f, %al\nxor %al, %cl"])
def test_edits_to_the_monitor_stay_in_its_room_and_no_others_enter(hidden):
    data = monitored.image(with_orc(hidden), function(hidden, "inner"))
    output = rewritten(data).output
    old, new = Memory(data), Memory(output)
    text = range(new["__bulkhead_text_start"], new["__bulkhead_text_end"])
    for symbol in new_code(data, output):
        is_inner = symbol.name.startswith("inner")
        assert (symbol.value in text) == is_inner
        assert symbol.value >= new["__bulkhead_text_room"]
    assert all(address in text for address in Emulator(new, traced=True).run("inner", 0).trace)
    assert judge.changed_behaviour(old, new) == {}
    before, after = (Emulator(memory).run("inner", 0).registers for memory in (old, new))
    assert before == after
    assert old.read(old["bulkhead_veneers"], 1 << 16) == new.read(new["bulkhead_veneers"], 1 << 16)


def test_a_roomy_monitor_lends_no_room():
    data = altered(".skip 1024, 0xcc", ".skip 0x8000, 0xcc", with_orc(HIDDEN))
    output = rewritten(data).output
    assert [s.value > Memory(data)["bulkhead_veneers"] for s in new_code(data, output)] == [True]


def test_a_full_room_is_a_refusal():
    filling = ".balign 4096, 0x90\n.skip 4090, 0x90"
    data = altered(".skip 1024, 0xcc", "", monitor=function(HIDDEN, "inner") + filling)
    (refusal,) = engine.rewrite_elf(data, settings()).refusals
    assert "no room" in refusal.cause


def test_a_second_rewrite_keeps_the_first_ones_trampolines():
    data = monitored.image(monitor=function(f"{HIDDEN}\nadc %r8, %r9\nmov $0x230f, %ebx", "inner"))
    output = rewritten(rewritten(data).output, "strict").output
    assert len(new_code(data, output)) == 2
    before, after = (Emulator(Memory(d)).run("inner", 0).registers for d in (data, output))
    assert before == after


def test_an_edit_beside_a_write_or_a_gates_mark_leaves_them_whole():
    straddling = "mov $0x0f, %al\nxor %al, %cl\n"
    data = altered("\nwrite_cr3\n", f"\nwrite_cr3\n{straddling}")
    source = monitored.source().replace(
        "jmp bulkhead_boot_cr3", f"{straddling}jmp bulkhead_boot_cr3"
    )
    for image in (data, miniature.boot_image(source)):
        after = rewritten(image).after
        assert not after.incomplete
        assert [finding.gate for finding in after.findings].count("monitor") == 7


@pytest.mark.parametrize("with_kernel", [False, True])
def test_a_module_imports_the_gates_that_it_needs(with_kernel):
    body = "adc %r8, %r9\nwrmsr\nadc %r8, %r9\nmov %rdi, %cr4\nadc %r8, %r9\nwrmsr"
    data = monitored.module(with_orc(body))
    result = rewritten(
        data, kernel=TargetKernel(load_binary(monitored.image())) if with_kernel else None
    )
    assert result.after.findings == () and set(judge.strategies(result)) == {"gate"}
    imports = [symbol.name for symbol in new_code(data, result.output) if not symbol.section]
    assert imports == ["bulkhead_monitor_wrmsr", "bulkhead_monitor_cr4"]
    calls = [r for r in ElfFile(result.output).relocations if r.symbol.name in imports]
    assert [(r.type, r.addend) for r in calls] == [(PLT32, -4)] * 3
    memory = Memory(result.output)
    expected = [memory[f"bulkhead_monitor_{kind}"] for kind in ("wrmsr", "cr4", "wrmsr")]
    assert Emulator(memory).run("f", 0).calls == expected
    assert notes(result.output)[0]["gates"] == {"cr4": "monitor", "wrmsr": "monitor"}


@pytest.mark.parametrize(
    "other", [function("call bulkhead_monitor_wrmsr", "g"), "bulkhead_monitor_wrmsr: ret"]
)
def test_a_module_reuses_an_import_but_never_a_definition(other):
    file = ElfFile(rewritten(monitored.module(SITE + other)).output)
    named = [s for s in file.symbols if s.name == "bulkhead_monitor_wrmsr"]
    assert [symbol.section for symbol in named].count(0) == 1
    assert {r.symbol.section for r in file.relocations if r.symbol in named} == {0}


@pytest.mark.parametrize("token", ["bulkhead=2", "bulkhead=", "bulkhead=1 bulkhead=10"])
def test_a_module_for_another_convention_is_refused(token):
    with pytest.raises(InputError, match="gate convention"):
        rewritten(monitored.module(SITE, token))


def test_a_module_for_the_monitor_needs_a_kernel_that_has_one():
    source = monitored.source().replace("__bulkhead_text", "__other").replace("_monitor_", "_m_")
    with pytest.raises(InputError, match="--kernel has none"):
        rewritten(
            monitored.module(SITE), kernel=TargetKernel(load_binary(miniature.boot_image(source)))
        )
