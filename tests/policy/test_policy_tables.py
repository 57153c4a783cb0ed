"""patterns/imports.toml and patterns/objects.toml."""

import re
from collections import Counter

import pytest

from bulkhead_rewrite import policy
from bulkhead_rewrite.formats.btf import Btf
from bulkhead_rewrite.patterns.catalog import load_data
from bulkhead_rewrite.policy import imports, targets
from support.inputs.specimens import put
from support.kernels import companion
from support.process import run

IMPORTS = load_data("imports.toml")["imports"]
OBJECTS = load_data("objects.toml")
# The last is where a routine ends up once it has smashed its stack.
ENDS = {"__x86_return_thunk", "__stack_chk_fail"}
ONLY_IN_6_1 = {"strlcpy"}
NOT_IN_A_LEAF = re.compile(r"%gs:(?!0x28\b)|\t(lock|cli|sti|stac|int3 \S)\b|\t(call|jmp) +\*")


def test_each_import_is_listed_once_with_a_reason_and_sound_clauses(tmp_path):
    names = Counter(name for entry in IMPORTS for name in entry["names"].split())
    assert names.most_common(1)[0][1] == 1
    for entry in IMPORTS:
        assert entry["reason"] and set(entry) <= {
            "names",
            "reason",
            "inline",
            "unbounded",
            "clauses",
            "newer",
            "allocates",
            "unchecked",
            "leaf",
            "registers",
        }
        clauses = imports.clauses(entry["names"].split()[0], None)
        path = tmp_path / "m.policy"
        path.write_text("\n".join(["policy-format 1", "exit f", *map(str, clauses)]))
        assert policy.load(path).exits["f"].clauses == clauses


@pytest.mark.parametrize(("structure", "argument"), [("module_layout", 2), ("module_memory", 3)])
def test_a_modules_types_choose_between_two_signatures(structure, argument, tmp_path):
    source = f"struct kstat {{ long fields[3]; }} a; struct {structure} {{ int size; }} b;"
    run("gcc", "-g", "-c", put(tmp_path / "m.c", source.encode()), "-o", tmp_path / "m.o")
    run("pahole", f"--btf_encode_detached={tmp_path / 'm.btf'}", tmp_path / "m.o")
    (clause,) = imports.clauses("generic_fillattr", Btf((tmp_path / "m.btf").read_bytes()))
    assert str(clause) == f"writes {argument} 24"


def test_each_object_has_a_reason_and_targets_that_a_rule_can_name():
    for entry in (*OBJECTS["buffers"], *OBJECTS["structures"]):
        assert entry["reason"] and set(entry.get("elements", ())) <= set(entry["targets"])
        for target in entry["targets"]:
            assert targets.TARGET.fullmatch(
                target if "alike" in entry else target.replace("*", "x")
            )


@pytest.mark.kernel
@pytest.mark.companion
def test_inline_imports_are_leaves_in_the_companion_kernel():
    vmlinux = companion.original_vmlinux()
    symbols = [line.split() for line in run("nm", "--print-size", vmlinux).splitlines()]
    extents = {s[3]: (int(s[0], 16), int(s[1], 16)) for s in symbols if len(s) == 4}

    def is_leaf(name: str, seen: set[str]) -> bool:
        if name in seen:
            return True
        seen.add(name)
        if name not in extents or name.startswith(("__SCT__", "__x86_indirect_thunk")):
            return False
        start, size = extents[name]
        bounds = f"--start-address={start}", f"--stop-address={start + size}"
        code = run("objdump", "-d", "--no-show-raw-insn", *bounds, vmlinux)
        callees = re.findall(r"\t(?:call|j\w+) +\w+ <([^+>]+)", code)
        return not NOT_IN_A_LEAF.search(code) and all(is_leaf(each, seen) for each in callees)

    inline = [name for entry in IMPORTS if "inline" in entry for name in entry["names"].split()]
    assert {name for name in inline if not is_leaf(name, set(ENDS))} == ONLY_IN_6_1
    assert not ONLY_IN_6_1 & extents.keys()
    assert not any(is_leaf(name, set(ENDS)) for name in ("kfree", "_raw_spin_lock", "snprintf"))
