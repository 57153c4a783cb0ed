"""`rewrite --policy` on small modules: what it writes, and what it refuses."""

import hashlib
import json
import lzma
import struct

import pytest

import bulkhead_rewrite
from bulkhead_rewrite import policy
from bulkhead_rewrite.confine.boundary import AddressUse, find_boundary
from bulkhead_rewrite.confine.gate_table import GateKind, read_gates
from bulkhead_rewrite.errors import InputError
from support.command import bulkhead, error_line
from support.inputs import miniature, monitored
from support.inputs.miniature import function
from support.inputs.specimens import put
from support.judges.confined import STUBS, TABLE, policy_text, ungated
from support.judges.loader import MASK, ElfFile, Memory

SPECIMEN = f"""
    begin callback
        orc 8
        return
    finish callback
    begin work
        call kfree
        jne kfree
        call memcpy
        call helper
        listed .static_call_sites, .long __SCT__cond_resched - .
        call __SCT__cond_resched
        listed .retpoline_sites
        call __x86_indirect_thunk_rax
        listed .retpoline_sites
        .byte 0x2e
        jmp __x86_indirect_thunk_r11
        alternative 12, "call old_way", "call new_way"
    taking:
        mov $callback, %rdi
        mov $schedule, %rsi
        lea 0(%rip), %rdx
        mov $taking, %rcx
        return
    finish work
    {function("", "helper")}
    orc_undefined
    .section .init.text, "ax"
    {function("", "init_module")}
    .data
    .type ops, @object
    ops: .quad 0, callback, noop_llseek
    .size ops, . - ops
    .section .gnu.linkonce.this_module, "aw"
    .quad init_module
    {monitored.export("work")}
"""
MODULE = monitored.module(SPECIMEN)


def arguments(tmp_path, module=MODULE, text=None):
    text = text or policy_text(module, ["memcpy"])
    paths = put(tmp_path / "test.ko", module), put(tmp_path / "test.policy", text.encode())
    return ["rewrite", paths[0], "--policy", paths[1], "-o", tmp_path / "out.ko"]


def confined(tmp_path, module=MODULE, **options) -> bytes:
    _, source, _, rules, _, output = arguments(tmp_path, module)
    assert bulkhead_rewrite.rewrite(source, output, policy=rules, **options).written
    return output.read_bytes()


def refusal(tmp_path, module=MODULE, text=None) -> str:
    line = error_line(*arguments(tmp_path, module, text))
    assert not (tmp_path / "out.ko").exists()
    return line


def test_the_boundary_says_where_each_address_is_taken():
    boundary = find_boundary(MODULE)
    assert (boundary.name, boundary.indirect_calls) == ("test", 2)
    assert boundary.imports == ("__SCT__cond_resched", "kfree", "memcpy", "new_way", "old_way")
    taking = Memory(MODULE)["taking"] + 3 - Memory(MODULE)["work"]
    assert {entry.name: entry.uses for entry in boundary.entries} == {
        "callback": (AddressUse("code", "work", taking), AddressUse("data", "ops", 8)),
        "init_module": (AddressUse("init"),),
        "work": (AddressUse("export"),),
    }


def test_no_crossing_is_left_ungated(tmp_path):
    confined(tmp_path)
    assert ungated(tmp_path / "out.ko") == {("exit", "memcpy"): 1}
    assert ungated(tmp_path / "test.ko", ["memcpy"]) == {
        ("exit", "kfree"): 2,
        **{("exit", name): 1 for name in ("__SCT__cond_resched", "old_way", "new_way")},
        **{("exit", f"__x86_indirect_thunk_{register}"): 1 for register in ("rax", "r11")},
        ("entry", "callback"): 2,
        **{("entry", name): 1 for name in ("work", "init_module")},
        **{("patched", name): 2 for name in (".retpoline_sites", ".static_call_sites")},
    }


def test_addresses_lead_to_one_stub_for_each_function(tmp_path):
    memory = Memory(confined(tmp_path))
    stub, taking = memory["__bulkhead_entry_callback"], memory["taking"]
    assert memory.number(memory["ops"] + 8, 8) & MASK == stub
    assert memory.number(taking + 3, 4) & MASK == stub
    assert memory.sites("__ksymtab", 12) == [memory["__bulkhead_entry_work"]]
    # Those of imports and of labels stay.
    assert memory.number(memory["ops"] + 16, 8) & MASK == memory["noop_llseek"]
    assert memory.number(taking + 10, 4) & MASK == memory["schedule"]
    assert memory.number(taking + 24, 4) & MASK == taking


def test_the_table_has_the_documented_format(tmp_path):
    output = confined(tmp_path)
    memory = Memory(output)
    section, start = memory.file.section(TABLE), memory.rows(TABLE, 1).start
    table = memory.read(start, section.size)
    assert (section.flags, table[:16]) == (2, b"BKHGATES" + struct.pack("<II", 1, 7))
    rows = []
    for gate, target, stub, kind, at in struct.iter_unpack("<QQQII", table[16 : 16 + 7 * 32]):
        name = table[at : table.index(0, at)].decode()
        label = f"__bulkhead_{'entry' if kind == 1 else 'exit'}_{name}"
        assert (gate, target, stub) == (0, memory[name], memory[label])
        rows.append((kind, name))
    assert rows == [
        *((1, name) for name in ("callback", "init_module", "work")),
        *((2, name) for name in ("__SCT__cond_resched", "kfree", "new_way", "old_way")),
    ]
    assert list(read_gates(output)) == rows
    assert read_gates(MODULE) is None


@pytest.mark.parametrize(
    ("offset", "problem"),
    [(0, "damaged"), (8, "of version 255"), (13, "damaged"), (40, "damaged"), (47, "damaged")],
)
def test_a_table_that_cannot_be_read_is_bad_input(tmp_path, offset, problem):
    output = bytearray(confined(tmp_path))
    output[ElfFile(bytes(output)).section(TABLE).offset + offset] = 0xFF
    with pytest.raises(InputError, match=problem):
        read_gates(bytes(output))


def test_a_lea_that_needed_no_relocation_gets_one(tmp_path):
    source = ".type local, @function\nlocal: ret\n" + function("lea local(%rip), %rax")
    module = monitored.module(source)
    assert ElfFile(module).relocations == []
    memory = Memory(confined(tmp_path, module))
    assert memory.follow(memory["f"] + 3) + 4 == memory["__bulkhead_entry_local"]


def test_static_functions_of_one_name_are_numbered(tmp_path):
    source = ".type show, @function\nshow: ret\n.size show, 1\n.data\n.quad show"
    objects = [monitored.module(source), miniature.plain_object(source)]
    output = confined(tmp_path, miniature.linked(objects, "-r"))
    assert read_gates(output) == ((GateKind.ENTRY, "show"), (GateKind.ENTRY, "show#2"))
    memory = Memory(output)
    first, second = (memory.follow(memory[f"__bulkhead_entry_show{n}"] + 12) for n in ("", "#2"))
    assert second == first + 1


def test_an_inline_static_call_stays_in_its_table(tmp_path):
    sites = (f"listed .static_call_sites, .long {n} - .\n{n}_site: call {n}" for n in "ab")
    module = monitored.module(function("\n".join(sites)))
    bulkhead(*arguments(tmp_path, module, policy_text(module, ["b"])), status=0)
    memory = Memory((tmp_path / "out.ko").read_bytes())
    (row,) = memory.rows(".static_call_sites", 8)
    assert (memory.follow(row), memory.follow(row + 4)) == (memory["b_site"], memory["b"])


def test_the_padding_before_a_function_is_no_entry(tmp_path):
    padding = """.type __pfx_f, @function
        __pfx_f: .fill 16, 1, 0x90
        .size __pfx_f, 16
        .pushsection __patchable_function_entries, "aw"; .quad __pfx_f; .popsection"""
    assert read_gates(confined(tmp_path, monitored.module(f"{padding}\n{function('')}"))) == ()
    bulkhead("verify", tmp_path / "test.ko", tmp_path / "out.ko", status=0)


def test_a_module_without_crossings_gets_an_empty_table(tmp_path):
    assert read_gates(confined(tmp_path, monitored.module(".data\ntable: .quad 1"))) == ()


def test_the_note_the_report_and_the_summary_record_the_policy(tmp_path):
    done = bulkhead(*arguments(tmp_path), "--report", tmp_path / "report.json", status=0)
    assert "Confined 1 module: 3 entry gates, 4 exit gates and 2 indirect calls." in done.stdout
    file = ElfFile((tmp_path / "out.ko").read_bytes())
    note = json.loads(file.content(file.section(".note.bulkhead"))[24:].rstrip(b"\0"))
    assert note["original_sha256"] == hashlib.sha256(MODULE).hexdigest()
    assert note["policy"] == {
        "module": "test",
        "module_sha256": policy.module_hash(MODULE),
        "entries": 3,
        "exits": 4,
        "inline": ["memcpy"],
        "indirect_calls": 2,
    }
    (reported,) = json.loads((tmp_path / "report.json").read_text())["files"]
    assert reported["policy"] == note["policy"]


def test_sequences_are_removed_too_and_a_second_rewrite_changes_nothing(tmp_path):
    confined(tmp_path, monitored.module(function("orc 8\nmov $0x300f, %eax\ncall kfree")))
    bulkhead("audit", tmp_path / "test.ko", status=1)
    bulkhead("audit", tmp_path / "out.ko", status=0)
    assert not ungated(tmp_path / "out.ko")
    assert not bulkhead_rewrite.rewrite(tmp_path / "out.ko", dry_run=True).files[0].changed


def test_the_first_instruction_of_an_entry_can_still_be_edited(tmp_path):
    source = function("orc 8\nmov $0x300f, %eax") + ".data\n.quad f"
    assert read_gates(confined(tmp_path, monitored.module(source))) == ((GateKind.ENTRY, "f"),)
    bulkhead("audit", tmp_path / "out.ko", status=0)


def test_in_a_tree_only_modules_with_a_policy_are_confined(tmp_path):
    other = monitored.module(SPECIMEN, name="other")
    put(tmp_path / "tree/test.ko.xz", MODULE)
    put(tmp_path / "tree/other.ko", other)
    put(tmp_path / "policies/test.policy", policy_text(MODULE).encode())
    bulkhead("rewrite", "tree", "--policy", "policies", "-o", "out", cwd=tmp_path, status=0)
    assert read_gates(lzma.decompress((tmp_path / "out/test.ko.xz").read_bytes()))
    assert (tmp_path / "out/other.ko").read_bytes() == other
    line = error_line("rewrite", "tree/other.ko", "--policy", "policies", cwd=tmp_path)
    assert "no policy in policies is for it" in line


def test_the_cache_follows_the_gates_of_a_policy_and_not_its_grants(tmp_path):
    source = put(tmp_path / "test.ko", MODULE)

    def rewritten(text):
        rules = text and put(tmp_path / "test.policy", text.encode())
        (file,) = bulkhead_rewrite.rewrite(source, policy=rules, cache=tmp_path / "cache").files
        return file

    plain, first = rewritten(None), rewritten(policy_text(MODULE))
    granted = rewritten(policy_text(MODULE) + "call kfree\n")
    inlined = rewritten(policy_text(MODULE, ["memcpy"]))
    assert [file.cached for file in (first, granted, inlined)] == [False, True, False]
    assert (granted.output_sha256, granted.confinement) == (first.output_sha256, first.confinement)
    assert len({file.output_sha256 for file in (plain, first, inlined)}) == 3


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (policy.module_hash(MODULE), "0" * 64, "is for another build of test"),
        ("sha256", "# sha256", "is bound to no build of test"),
        ("entry work\n", "", "lacks entry work;"),
        ("exit kfree\n", "", "lacks exit kfree;"),
        ("exit ", "call ", "lacks exit __SCT__cond_resched, exit kfree, exit memcpy and 2 more;"),
        ("module test", "module other", "is for the module other, which is not here"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(tmp_path, old, new, problem):
    assert problem in refusal(tmp_path, text=policy_text(MODULE).replace(old, new))


def test_a_module_for_another_kernel_is_refused(tmp_path):
    assert "not built for the monitor" in refusal(tmp_path, monitored.module(SPECIMEN, token=""))


def test_a_confined_module_is_refused(tmp_path):
    module = confined(tmp_path / "first")
    assert "already confined" in refusal(tmp_path, module, policy_text(MODULE))


def test_a_rewritten_module_is_refused(tmp_path):
    source = put(tmp_path / "first.ko", monitored.module(function("mov $0x300f, %eax")))
    bulkhead_rewrite.rewrite(source, in_place=True)
    assert "already rewritten" in refusal(tmp_path, source.read_bytes())


@pytest.mark.parametrize("options", [[], ["--no-gates"]])
def test_a_privileged_instruction_is_refused(tmp_path, options):
    line = error_line(*arguments(tmp_path, monitored.module(function("wrmsr"))), *options)
    assert "f+0x0 executes wrmsr, whose call to the monitor would leave the compartment" in line


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("call *%rax", r"f\+0x0 is a bare indirect branch"),
        ("nop\njmp *8(%rdi)", r"f\+0x1 is a bare indirect branch"),
        ("lcall *(%rax)", "is a bare indirect branch"),
        ('alternative 12, "nop5", "call *%rax"', "is a bare indirect branch"),
        ("call __x86_indirect_its_thunk_rax", "branches through __x86_indirect_its_thunk_rax"),
        ("call kfree + 5", "branches to neither"),
        ("call d\n.pushsection .data\nd: ret\n.popsection", "branches to neither"),
        (".byte 0xe9\n.long 0x1000", "branches out of its section"),
        (".byte 6", "is no instruction"),
        (".quad kfree", "has a relocation in its opcode"),
        ("nop\n1: .pushsection .data\n.quad 1b\n.popsection", "not the start of a function"),
        ('mov $1f, %eax\n.pushsection .text.a, "ax"\n1: ret\n.popsection', "that is no function"),
        ("may_fault kfree\nnop", "leads out of the module's code"),
        ("static_key kfree\nnop5", "leads out of the module's code"),
        ('.pushsection .static_call.text, "ax"\njmp f\n.popsection', "defines static calls"),
        ("absolute __mcount_loc\ncall __fentry__", "has ftrace sites"),
    ],
)
def test_a_crossing_that_no_stub_can_take_is_refused(body, problem):
    with pytest.raises(InputError, match=f"cannot be confined: .*{problem}"):
        find_boundary(monitored.module(function(body)))


def test_a_patched_site_that_is_no_branch_to_an_import_is_refused(tmp_path):
    module = monitored.module(function("listed .static_call_sites, .long 0\ncall f"))
    assert "lists a site that is no branch to an import" in refusal(tmp_path, module)


def test_a_section_with_the_name_of_the_stubs_is_refused(tmp_path):
    module = monitored.module(f'.section {STUBS}, "ax"\nown: ret')
    assert f"it has a section {STUBS}" in refusal(tmp_path, module)


def test_verify_accepts_a_confined_module(tmp_path):
    confined(tmp_path)
    done = bulkhead("verify", tmp_path / "test.ko", tmp_path / "out.ko", status=0)
    assert "Confined: 1 module" in done.stdout


def test_an_instruction_without_a_gate_stays(tmp_path):
    module = monitored.module(function("xrstor (%rdi)"))
    assert b"\x0f\xae\x2f" in confined(tmp_path, module, profiles=["default", "pku"])
