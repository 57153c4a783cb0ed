"""`audit --running` on made-up /proc and /sys trees. No test here reads the host's own."""

import errno
import json
import os
import struct
from functools import partial
from random import Random

import pytest

from bulkhead_rewrite import cli, reports
from bulkhead_rewrite.run import running_audit
from bulkhead_rewrite.run.running_audit import audit_running
from bulkhead_rewrite.running import procfs
from bulkhead_rewrite.scan.gates import stubs
from support.command import snapshot
from support.inputs.made_up_machine import (
    DIRECT_MAP,
    LARGE,
    MODULE_AREA,
    NX,
    PAGE,
    TEXT,
    MadeUpMachine,
)
from support.inputs.specimens import put

RET = b"\xc3"
WRMSR = b"\x0f\x30"
HIDDEN = b"\xb8\x11\x0f\x30\x11" + RET  # mov $0x11300f11, %eax
GATE = stubs()["wrmsr"].code + RET
FORMATS = (*reports.AUDIT_FORMATS, reports.SUMMARY)


@pytest.fixture
def audit(tmp_path):
    return lambda machine, **options: audit_running(root=machine.write(tmp_path), **options)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run the command line on the tree in `tmp_path`, and return its status and both streams."""
    monkeypatch.setattr(running_audit, "audit_running", partial(audit_running, root=tmp_path))

    def run(*words):
        arguments = cli.audit.parser().parse_words(["--running", *map(str, words)])
        return cli.audit.run(arguments), *capsys.readouterr()

    return run


def found(result):
    return [
        (file.path.removeprefix("/proc/kcore!/"), finding.symbol, finding.category)
        for file in result.files
        for finding in file.scan.findings
    ]


def states(result):
    return {each.name: each.state for each in (result.running.image, *result.running.modules)}


def mixed():
    machine = MadeUpMachine(GATE)
    machine.add_module("late", MODULE_AREA, HIDDEN)
    machine.add_module("done", MODULE_AREA + 2 * PAGE, RET, "probe.bulkhead")
    machine.add_module("plain", MODULE_AREA + 4 * PAGE, RET)
    return machine


@pytest.mark.parametrize("options", [{}, {"levels": 5}, {"encryption_bit": 1 << 47}])
def test_what_is_executable_is_searched_and_nothing_else(audit, options):
    machine = MadeUpMachine(HIDDEN + WRMSR, **options)
    machine.add_code(MODULE_AREA, HIDDEN)
    machine.add_code(MODULE_AREA + PAGE, HIDDEN, NX)
    result = audit(machine)
    assert found(result) == [
        ("[generated]", "(unnamed)+0x2", "unintended"),
        ("vmlinux", "first+0x2", "unintended"),
        ("vmlinux", "first+0x6", "intended"),
    ]
    assert [f.address for f in result.findings] == [MODULE_AREA + 2, TEXT + 2, TEXT + 6]
    assert result.running.executable_bytes == (2 << 20) + PAGE
    assert result.exit_status() == 1


def test_the_operand_of_a_far_jump_does_not_decide_what_follows_it(audit):
    """As in pvh_start_xen, after a KASLR slide of 0x24c00000."""
    far_jump, operands = "ea a708c025 0800", "b9 010100c0 b8 40031103 31d2"
    machine = MadeUpMachine(bytes.fromhex(far_jump + operands) + WRMSR + RET)
    assert found(audit(machine)) == [("vmlinux", "first+0x13", "intended")]


def test_a_sequence_may_run_from_one_module_into_the_next(audit):
    machine = MadeUpMachine(GATE)
    machine.add_module("one", MODULE_AREA, b"\x90" * (PAGE - 1) + WRMSR[:1])
    machine.add_module("two", MODULE_AREA + PAGE, WRMSR[1:])
    assert ("one.ko", "probe+0xfff", "unintended") in found(audit(machine))


def test_a_page_that_is_mapped_twice_counts_once(audit):
    machine = MadeUpMachine()
    frame = machine.add_code(MODULE_AREA, HIDDEN)
    machine.map(DIRECT_MAP + frame, frame)
    assert [finding.address for finding in audit(machine).findings] == [MODULE_AREA + 2]


def test_each_module_gets_its_state_whatever_is_looked_for(audit):
    expected = {
        "vmlinux": "rewritten",
        "late": "not-rewritten",
        "done": "rewritten",
        "plain": "nothing-to-rewrite",
    }
    assert states(audit(mixed())) == states(audit(mixed(), only=["sgdt"])) == expected
    assert states(audit(MadeUpMachine(HIDDEN))) == {"vmlinux": "not-rewritten"}


@pytest.mark.parametrize(
    ("code", "state"),
    [
        ("e8 110f30c1", "nothing-to-rewrite"),  # a call into the kernel
        ("48c7c7 110f30c1", "nothing-to-rewrite"),  # an absolute address
        ("488b05 110f3000", "nothing-to-rewrite"),  # a distance to data
        ("658b0425 0f300000", "nothing-to-rewrite"),  # a per-CPU offset
        ("48c7c7 110f3011", "not-rewritten"),
        ("e9 0f010000", "not-rewritten"),  # a jump within the section
    ],
)
def test_a_sequence_in_an_address_fails_but_proves_no_lack_of_a_rewrite(audit, code, state):
    machine = MadeUpMachine(GATE)
    machine.add_module("m", MODULE_AREA, bytes.fromhex(code))
    result = audit(machine)
    assert (states(result)["m"], result.exit_status()) == (state, 1)


@pytest.mark.parametrize(("distance", "state"), [(64, "rewritten"), (0, "not-rewritten")])
def test_an_image_without_gates_is_known_by_its_trampolines(audit, distance, state):
    function = b"\xe9" + struct.pack("<i", distance) + WRMSR + RET
    text = function.ljust(5 + 64, b"\xcc") + b"\x90" + RET
    assert states(audit(MadeUpMachine(text))) == {"vmlinux": state}


def test_a_gate_is_known_by_its_bytes(audit):
    assert [f.status for f in audit(MadeUpMachine(GATE)).findings] == ["gate"]
    unchecked = GATE.replace(b"\xe1\x06", b"\xe2\x06", 1)
    assert [f.status for f in audit(MadeUpMachine(unchecked)).findings] == ["open"]


def test_the_allow_list_covers_the_image_and_no_module_that_borrows_a_name(audit):
    machine = MadeUpMachine(RET + WRMSR + RET)
    machine.symbols.append((TEXT + 1, "entry_ibpb", None))
    machine.add_module("sly", MODULE_AREA, WRMSR + RET, "entry_ibpb")
    machine.add_module("vmlinux", MODULE_AREA + 2 * PAGE, WRMSR + RET, "entry_ibpb")
    assert [f.status for f in audit(machine).findings] == ["open", "allowed", "open"]
    assert {f.status for f in audit(machine, builtin_allow=False).findings} == {"open"}


@pytest.mark.parametrize(("taints", "status"), [("", "allowed"), ("E", "allowed"), ("OE", "open")])
def test_guest_entry_is_allowed_in_the_kernels_own_kvm(audit, taints, status):
    machine, code = MadeUpMachine(), WRMSR + b"\x0f\x01\xd8" + RET
    machine.add_module("kvm_amd", MODULE_AREA, code, "__svm_vcpu_run", ".noinstr.text", taints)
    assert [f.status for f in audit(machine, only=["wrmsr"]).findings] == [status]


@pytest.mark.parametrize(("word", "status"), [(0x99000, "allowed"), (0, "open")])
def test_the_real_mode_trampoline_is_known_by_its_header(audit, word, status):
    machine = MadeUpMachine()
    machine.store(0x98000, struct.pack("<I", word))
    machine.store(0x99000, WRMSR + RET)
    machine.map(DIRECT_MAP + 0x99000, 0x99000)
    assert [(f.address, f.status) for f in audit(machine).findings] == [
        (DIRECT_MAP + 0x99000, status)
    ]


def test_generated_code_is_named_only_as_far_as_its_symbol_reaches(audit):
    machine, start = MadeUpMachine(), MODULE_AREA + PAGE
    machine.add_module("before", MODULE_AREA, RET)
    program = b"\x74\x01" + RET + HIDDEN  # je over the first return
    machine.add_code(start, HIDDEN.ljust(64, b"\xcc") + program + b"\xcc" * 4 + HIDDEN)
    machine.add_code(start + PAGE, RET + HIDDEN)
    machine.symbols += [
        (start + 64, "bpf_prog_1_named", "bpf"),
        (start + PAGE, "ftrace_trampoline", "__builtin__ftrace"),
    ]
    result = audit(machine)
    assert [(f.symbol, f.kind_guessed) for f in result.findings] == [
        ("(unnamed)+0x2", True),
        ("bpf_prog_1_named+0x5", None),
        ("(unnamed)+0x6", True),
        ("ftrace_trampoline+0x3", None),
    ]
    assert states(result)["before"] == "nothing-to-rewrite"


def test_a_gadget_is_followed_from_a_module_into_the_image(audit):
    machine = MadeUpMachine(b"\x5b" + RET)
    jump = b"\xe9" + struct.pack("<i", TEXT - MODULE_AREA - 7)
    machine.add_module("m", MODULE_AREA, WRMSR + jump)
    machine.add_module("n", MODULE_AREA + 2 * PAGE, WRMSR + jump)
    reaches, misses = (finding.gadget for finding in audit(machine, gadgets=True).findings)
    assert (reaches.ends, reaches.instructions) == ("return", ("jmp first", "pop rbx", "ret"))
    assert misses.ends == "trap"


def outside_ram(machine):
    machine.map(MODULE_AREA, 1 << 32)


def withheld(machine):
    machine.add_module("m", MODULE_AREA, bytes(PAGE))


def without_sysfs(machine):
    machine.add_module("m", MODULE_AREA, RET)
    machine.sections.clear()


def other_frames(machine):
    machine.info["NUMBER(phys_base)"] = 0


def without_nx(machine):
    for gigabyte in range(2):
        machine.map(DIRECT_MAP + (gigabyte << 30), gigabyte << 30, LARGE, level=3)


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (outside_ram, "4,096 executable bytes lie outside RAM"),
        (withheld, "4,096 executable bytes read as zeros"),
        (without_sysfs, "mount sysfs"),
        (other_frames, "page tables are not understood"),
        (without_nx, "noexec=off"),
        (lambda machine: machine.info.clear(), "VMCOREINFO note lacks"),
    ],
)
def test_memory_that_is_not_seen_is_never_clean(command, tmp_path, harm, words):
    machine = MadeUpMachine(GATE)
    harm(machine)
    machine.write(tmp_path)
    status, out, err = command()
    assert status == 2 and out.startswith("INCOMPLETE") and words in out and words in err


def test_control_the_same_machine_unharmed_is_clean(command, tmp_path):
    MadeUpMachine(GATE).write(tmp_path)
    before = snapshot(tmp_path)
    status, out, err = command()
    assert (status, err) == (0, "")
    assert out.startswith("CLEAN: no open finding in the running kernel")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("format", reports.AUDIT_FORMATS)
@pytest.mark.parametrize(
    ("error", "lockdown", "words"),
    [
        (errno.ENOENT, "", "CONFIG_PROC_KCORE"),
        (errno.EACCES, "[none] integrity confidentiality", "only root may read it"),
        (errno.EPERM, "none integrity [confidentiality]", "locked down"),
        (errno.EPERM, "", "CAP_SYS_RAWIO"),
    ],
)
def test_a_refused_kcore_is_explained(
    command, tmp_path, monkeypatch, error, lockdown, words, format
):
    put(mixed().write(tmp_path) / "sys/kernel/security/lockdown", lockdown.encode())
    real_open = os.open

    def refusing(path, *rest, **options):
        if str(path).endswith("kcore"):
            raise OSError(error, os.strerror(error))
        return real_open(path, *rest, **options)

    monkeypatch.setattr(os, "open", refusing)
    status, out, err = command("--format", format)
    assert status == 2 and words in out and "CLEAN" not in out
    assert words in err and len(err.splitlines()) == 1


def test_with_hidden_addresses_the_names_still_show_some_rewrites(tmp_path):
    result = audit_running(root=mixed().write(tmp_path, hides_addresses=True))
    assert result.exit_status() == 2 and "kptr_restrict" in result.errors[0].reason
    unknown = dict.fromkeys(("vmlinux", "late", "plain"), "unknown")
    assert states(result) == {**unknown, "done": "rewritten"}


def test_a_masked_kcore_and_an_empty_root_are_explained(tmp_path):
    assert "CONFIG_PROC_KCORE" in audit_running(root=tmp_path).errors[0].reason
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/kcore").symlink_to(os.devnull)
    assert "container" in audit_running(root=tmp_path).errors[0].reason


@pytest.mark.parametrize(("changes", "is_complete"), [(1, True), (100, False)])
def test_a_module_that_is_loaded_meanwhile_is_not_missed(
    tmp_path, monkeypatch, changes, is_complete
):
    machine, real_sections = mixed(), procfs.Procfs.sections

    def sections(self, module):
        count = len(machine.modules)
        if module == "plain" and count < 3 + changes:
            machine.add_module(f"new{count}", MODULE_AREA + 2 * count * PAGE, HIDDEN)
            machine.write(tmp_path)
        return real_sections(self, module)

    monkeypatch.setattr(procfs.Procfs, "sections", sections)
    result = audit_running(root=machine.write(tmp_path))
    assert states(result)["new3"] == "not-rewritten"
    assert result.incomplete != is_complete


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_names_the_module_that_was_not_rewritten(audit, format):
    machine = mixed()
    machine.add_module("<blink>\x1b[2J", MODULE_AREA + 6 * PAGE, HIDDEN)
    result = audit(machine, excerpts=True, gadgets=True)
    report = reports.render_audit(format, result, ())
    assert "\x1b" not in report and "rewrite /proc" not in report and "static audit" not in report
    if format in ("json", "sarif"):
        document = json.loads(report)
        running = (document["runs"][0]["properties"] if format == "sarif" else document)["running"]
        assert {m["name"]: m["state"] for m in running["modules"]}["late"] == "not-rewritten"
    else:
        assert "[2J late" in report.partition("NOT rewritten: ")[2].splitlines()[0]
        assert ("<blink>" in report) == (format in ("text", reports.SUMMARY))


@pytest.mark.parametrize("recording", ["--write-baseline", "--format json -o"])
def test_a_baseline_outlasts_a_new_load_address(command, tmp_path, recording):
    baseline = tmp_path / "baseline"
    mixed().write(tmp_path)
    command(*recording.split(), baseline)
    machine = MadeUpMachine(GATE)
    machine.add_module("late", MODULE_AREA + 9 * PAGE, HIDDEN)
    machine.write(tmp_path)
    assert command("--baseline", baseline)[0] == 0
    machine.add_module("later", MODULE_AREA, HIDDEN)
    machine.write(tmp_path)
    assert command("--baseline", baseline)[0] == 1


@pytest.mark.parametrize("words", ["a.ko", "--kernel k", "--modules m", "--programs"])
def test_options_for_files_are_refused(command, words):
    with pytest.raises(cli.InputError, match="--running reads memory"):
        command(*words.split())


def test_damage_to_any_file_causes_no_crash(tmp_path):
    root, random = mixed().write(tmp_path), Random(1)
    statuses = set()
    for name in ("kcore", "kallsyms", "modules") * 40:
        with (root / "proc" / name).open("r+b") as file:
            original = file.read(PAGE + 256)
            offset = random.randrange(min(len(original), 240))
            offset += PAGE * (name == "kcore" and random.random() < 0.3)
            os.pwrite(file.fileno(), random.randbytes(1), offset)
            statuses.add(audit_running(root=root).exit_status())
            os.pwrite(file.fileno(), original, 0)
    assert statuses == {1, 2}
