"""Every module of the companion kernel, confined, and judged by binutils and elfutils."""

import re
import shutil
import subprocess
from collections import Counter

import pytest

from bulkhead_rewrite.confine.crossings import find_crossings
from bulkhead_rewrite.confine.gate_table import read_gates
from bulkhead_rewrite.confine.module import LinkedModule
from bulkhead_rewrite.confine.transform import transform
from bulkhead_rewrite.load.linkage import read_linkage
from bulkhead_rewrite.load.loader import load_binary
from bulkhead_rewrite.run.choices import choose
from bulkhead_verify.live.subject import Subject
from support.command import bulkhead, error_line
from support.inputs.specimens import put
from support.judges.confined import STUBS, policy_text, ungated
from support.judges.loader import ElfFile
from support.kernels import companion
from support.process import run

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

INLINE = ("memcpy", "memset")
UNCONFINED = "bulkhead_selftest.ko"  # it attacks the monitor, with privileged instructions


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds the trees `original` and `confined`."""
    root = tmp_path_factory.mktemp("confined")
    shutil.copytree(
        companion.original_modules(), root / "original", ignore=shutil.ignore_patterns(UNCONFINED)
    )
    for path in (root / "original").rglob("*.ko"):
        put(root / f"policies/{path.stem}.policy", policy_text(path.read_bytes(), INLINE).encode())
    options = "--policy", "policies", "--kernel", companion.vmlinux()
    bulkhead("rewrite", "original", "-o", "confined", *options, cwd=root, status=0)
    return root


@pytest.fixture(scope="module")
def pairs(root):
    names = sorted(path.relative_to(root / "original") for path in root.glob("original/**/*.ko"))
    assert {"dummy", "brd", "ipv6", "nf_tables"} <= {name.stem for name in names}
    return [(root / "original" / name, root / "confined" / name) for name in names]


def test_each_crossing_of_the_original_has_a_gate_and_none_is_left(pairs):
    for original, confined in pairs:
        assert not ungated(confined, INLINE), confined
        crossings = {
            (kind, name)
            for kind, name in ungated(original, INLINE)
            if kind != "patched" and not name.startswith("__x86_indirect_thunk_")
        }
        gates = read_gates(confined.read_bytes())
        assert not [name for _, name in gates if name.startswith("__pfx_")], confined
        assert crossings or not ElfFile(original.read_bytes()).section(".text").size, original
        assert {(kind.name.lower(), name.partition("#")[0]) for kind, name in gates} == crossings


def test_the_search_finds_a_single_call_that_was_put_back(root, tmp_path):
    (path,) = root.glob("confined/**/dummy.ko")
    data = bytearray(path.read_bytes())
    file = ElfFile(bytes(data))
    calls = [r for r in file.relocations if r.listing == ".rela.text"]
    row = next(n for n, r in enumerate(calls) if r.type == 4 and r.symbol.section)
    symbol = [symbol.name for symbol in file.symbols].index("rtnl_lock")
    field = file.section(".rela.text").offset + 24 * row + 12
    data[field : field + 4] = symbol.to_bytes(4, "little")
    assert ungated(put(tmp_path / "dummy.ko", data), INLINE) == {("exit", "rtnl_lock"): 1}


def test_entry_stubs_are_contiguous_and_keep_their_shape(pairs):
    for _, confined in pairs:
        file = ElfFile(confined.read_bytes())
        code = file.content(file.section(STUBS))
        stubs = [s for s in file.symbols if re.fullmatch(r"__bulkhead_entry_.*", s.name)]
        stubs = [stub for stub in stubs if ".bulkhead" not in stub.name]  # not their veneers
        for row, stub in enumerate(stubs):
            assert (stub.value, stub.size) == ((stubs[0].value & -16) + 16 * row, 16), confined
            assert re.match(b"(?s)\xff\x35....\xe9....\xe9", code[stub.value :]), confined


def test_the_tree_audits_clean(root):
    tree = root / "confined"
    bulkhead("audit", tree, "--kernel", companion.vmlinux(), "--modules", tree, status=0)


def test_elflint_remarks_only_on_the_note(pairs):
    def remarks(path):
        done = subprocess.run(["eu-elflint", "--gnu-ld", "-q", path], capture_output=True)
        return Counter(re.sub(rb" *(0x[0-9a-f]+|\d+)", b"", done.stdout + done.stderr).splitlines())

    for original, confined in pairs:
        (remark,) = remarks(confined) - remarks(original)
        assert b"note type with owner name 'bulkhead'" in remark, confined


def test_stripping_before_or_after_gives_the_same_gates(root, tmp_path):
    (original,), (confined,) = (root.glob(f"{t}/**/minix.ko") for t in ("original", "confined"))
    run("strip", "-g", original, "-o", tmp_path / "minix.ko")
    run("strip", "-g", confined, "-o", tmp_path / "after.ko")
    options = "--policy", root / "policies", "-o", tmp_path / "before.ko"
    bulkhead("rewrite", tmp_path / "minix.ko", *options, status=0)
    for path in (tmp_path / "before.ko", tmp_path / "after.ko"):
        assert read_gates(path.read_bytes()) == read_gates(confined.read_bytes())
        assert not ungated(path, INLINE)


def test_importers_are_checked_against_the_stubs_of_exported_functions(root):
    (path,) = root.glob("confined/**/nfnetlink.ko")
    target = choose(["default"], kernel=companion.vmlinux()).kernel
    binary = load_binary(path.read_bytes(), target)
    exports = read_linkage(path.read_bytes(), target).exports
    assert "nfnl_lock" in exports
    for name, offset in exports.items():
        (stub,) = binary.symbols.addresses_of(f"__bulkhead_entry_{name}")
        assert offset == binary.placement.page_offset(stub)


def test_verify_accepts_the_rewrite_that_follows_the_confinement(root, tmp_path):
    (original,) = root.glob("original/**/nf_tables.ko")
    module = LinkedModule(original.read_bytes())
    stubbed = transform(module, find_crossings(module), INLINE, lambda _: None)
    before, after = put(tmp_path / "before.ko", stubbed), tmp_path / "after.ko"
    bulkhead("rewrite", before, "-o", after, "--kernel", companion.vmlinux(), status=0)
    assert after.read_bytes() != stubbed
    assert bulkhead("verify", before, after, status=0).stdout.startswith("SAME")


def test_boot_test_wants_the_compiled_policy_of_a_confined_module(root, tmp_path):
    (module,) = root.glob("confined/**/dummy.ko")
    tree = put(tmp_path / "tree/dummy.ko", module.read_bytes()).parent
    empty = put(tmp_path / "empty", b"bulkhead-policy 1\n")
    for options in ([], ["--policy", empty]):
        line = error_line("boot-test", companion.bzimage(), "--modules", tree, *options)
        assert "module dummy is confined, and loads only with its policy" in line
    compiled = f"bulkhead-policy 1\nmodule dummy {'0' * 64} 0 kill 0\n".encode()
    subject = Subject.read(companion.bzimage(), [tree], policy=put(tmp_path / "full", compiled))
    assert subject.policy == compiled
