"""`confine` and `policy generate --kernel` on real modules, and the tables that they rest on."""

import re
import shutil
from pathlib import Path

import pytest

from bulkhead_rewrite.patterns.catalog import load_data
from bulkhead_rewrite.policy import homes, interfaces, load, targets
from bulkhead_rewrite.policy.analysis.types import Types
from bulkhead_rewrite.policy.modules import read_btf
from bulkhead_verify.vm.modules import ModuleTree
from support.command import bulkhead, error_line, snapshot
from support.inputs.policies import store
from support.kernels import companion, distro

pytestmark = [pytest.mark.kernel, pytest.mark.companion, pytest.mark.usefixtures("in_scratch")]


def linked(name: str) -> Path:
    return ModuleTree(companion.original_modules()).paths[name]


def confine(*words) -> tuple:
    return "confine", *words, "--kernel", companion.bzimage(), "-o", "out"


def test_a_driver_is_confined_from_its_dwarf_and_tried_on_its_device():
    driver = companion.objects() / "drivers/net/ethernet/intel/e1000/e1000.ko"
    said = bulkhead(*confine(driver), status=0).stdout
    assert re.match(r"e1000: kill, since \d+ of \d+ sites \(9\d%\) are known to be covered\n", said)
    assert "network-driver" in said and "pci-driver" in said
    bulkhead("verify", driver, "out/modules/e1000.ko", status=0)

    # The link takes two seconds to come up, which is just when ARP gives up.
    Path("link.sh").write_text(
        "ip address add 10.0.2.15/24 dev eth0; ip link set eth0 up\n"
        "until grep -q up /sys/class/net/eth0/operstate; do usleep 50000; done\n"
        "ping -c 2 -w 30 10.0.2.2\n"
    )
    Path("fails.sh").write_text("echo no luck; exit 1\n")
    words = "boot-test", companion.bzimage(), "--modules", "out/modules", "--policy", "out/policy"
    words += "--netdev", "user,id=n,restrict=on", "--device", "e1000,netdev=n,romfile="
    words += "--no-workload", "--workload", "link.sh", "--workload", "fails.sh", "--format", "json"
    report = bulkhead(*words, status=1).stdout
    assert re.search(r'"name": "link.sh",\s+"outcome": "passed"', report)
    assert re.search(r'"name": "fails.sh",\s+"outcome": "failed",\s+"detail": "no luck"', report)
    assert '"violations": 0' in report


def test_checks_hold_a_module_unless_it_is_sealed_or_somebody_chooses_keys():
    def checked() -> set[str]:
        return {it.stem for it in Path("out/policies").glob("*.policy") if load(it).is_checked}

    store("sealed yes", name="md4")
    stored = store("enforce keys", name="md5").parent
    modules = *map(linked, ("dummy", "md4", "md5")), "--from", stored
    said = bulkhead(*confine(*modules), status=0).stdout
    assert checked() == {"dummy"}
    assert re.findall(r"held by a key, .* since (.*)", said) == ["it is sealed"]

    bound = Path("out/policies/md5.policy")
    bound.write_text(bound.read_text().replace("enforce keys", "enforce checks"))
    words = "policy", "compile", "out/policies", "--modules", "out/modules", "-o", "policy"
    assert "not confined with `enforce checks`; confine it again" in error_line(*words)

    shutil.rmtree("out")
    bulkhead(*confine(*modules, "--enforce", "keys"), status=0)
    assert checked() == set()
    Path("out").rename("first")
    said = bulkhead(
        *confine(*modules[:3], "--from", "first/policies", "--enforce", "checks")
    ).stdout
    assert checked() == set() and "held by keys, as first/policies/dummy.policy says" in said

    shutil.rmtree("out")
    assert "it is confined already" in error_line(*confine("first/modules/dummy.ko"))
    store("sealed yes\nenforce checks", name="md4")
    assert "only a key can seal a module" in error_line(*confine(*modules))


def test_little_coverage_gets_log_unless_somebody_chooses():
    stored = store("action halt\nwrite data:jiffies 0 8  # mine", name="dummy")
    said = bulkhead(*confine(linked("pcbc"), linked("dummy"), "--from", stored), status=0).stdout
    assert re.search(r"^pcbc: log, since only .*, and kill takes 90%$", said, re.MULTILINE)
    assert "dummy: halt, as stored/dummy.policy says" in said and "protects nothing" in said
    assert re.findall(r"^module (\w+) \w+ \d+ (\w+)", Path("out/policy").read_text(), re.M) == [
        ("dummy", "halt"),
        ("pcbc", "log"),
    ]

    # Deriving again keeps what was chosen, and makes the rest afresh.
    before = snapshot(Path("out/policies"))
    words = "policy", "generate", linked("pcbc"), linked("dummy"), "--from", "out/policies"
    assert "add --kernel" in error_line(*words, "-o", "again")
    bulkhead(*words, "-o", "out/policies", "--kernel", companion.bzimage(), status=0)
    assert snapshot(Path("out/policies")) == before
    assert "write data:jiffies 0 8  # mine\n" in Path("out/policies/dummy.policy").read_text()

    Path("out/policies/kernel.facts").unlink()
    words = "policy", "compile", "out/policies", "--modules", "out/modules", "-o", "new"
    assert "kernel.facts" in error_line(*words)
    words = "policy", "check", "out/policies/dummy.policy", "--linked", linked("dummy")
    assert "kernel.facts" in error_line(*words)


def test_a_rule_that_names_no_symbol_of_the_kernel_gets_a_caution():
    stored = store("write data:jifies 0 8\ncall kfre\ncall kfree", name="dummy")
    checking = (
        "policy",
        "check",
        stored,
        "--linked",
        linked("dummy"),
        "--kernel",
        companion.vmlinux(),
    )
    for words in (confine(linked("dummy"), "--from", stored), checking):
        said = bulkhead(*words, status=0).stdout
        found = re.findall(
            r"^stored/dummy.policy:(\d): caution: this kernel has no (\S+),", said, re.M
        )
        assert found == [("2", "data:jifies"), ("3", "kfre")]


def test_two_modules_of_one_name_are_refused():
    assert "is dummy too; give one" in error_line(*confine(linked("dummy"), linked("dummy")))


def test_a_module_with_vector_stores_is_warned_of():
    said = bulkhead(*confine(linked("chacha_x86_64")), status=0).stdout
    assert "warning: a vector store to shared memory kills the task" in said


@pytest.mark.parametrize(
    ("module", "rules", "complaint"),
    [
        ("dummy", "write type:fiel all", "stored/dummy.policy: line 2: patterns/types.toml does"),
        ("bulkhead_selftest", None, "bulkhead_selftest.ko: cannot be confined"),
        ("dummy", "write page:other all", "dummy.policy: line 2: nothing may write page:other"),
        (
            "dummy",
            "call-member net_device.mtu",
            "line 2: net_device.mtu is no pointer to a function",
        ),
    ],
)
def test_a_refusal_leaves_nothing_behind(module, rules, complaint):
    stored = ("--from", store(rules, name=module)) if rules else ()
    assert complaint in error_line(*confine(linked(module), *stored))
    assert {path.name for path in Path().iterdir()} <= {"stored"}


def test_a_stock_kernel_and_a_used_directory_are_refused():
    Path("out/mine").mkdir(parents=True)
    assert "out: already exists" in error_line(*confine(linked("dummy")))
    words = "confine", linked("dummy"), "-o", "new", "--kernel", distro.fetch("cloud").image
    assert "it has no monitor" in error_line(*words)


def test_no_rule_of_the_kernels_own_reaches_an_allocator_or_any_other_page():
    named = set(re.findall(r"^(?:write|free) (\S+)", companion.policy().read_text(), re.MULTILINE))
    assert len(named) > 50
    assert {name for name in named if targets.why_too_wide(name) or "bucket_table" in name} == set()
    assert load(companion.policies() / "ipv6.policy").is_derived


def test_every_name_in_the_tables_means_something():
    """Names that this kernel lacks are passed over, and so a misspelt one would be."""
    kernel = Types(read_btf(str(companion.original_modules() / "vmlinux.btf")))
    names = ("ipv6", "nf_conntrack", "virtio_ring", "cbc", "scsi_mod")
    known = [Types(read_btf(str(linked(name).with_suffix(".btf"))), kernel) for name in names]
    paths, members = set(), set()
    for each in interfaces.known().values():
        assert set(each.includes) <= interfaces.known().keys() and each.reason.endswith(".")
        assert all(homes.has_home(re.split(r"\W", path)[0]) for path in each.fields), each.name
        paths |= {path for path in each.fields if not homes.lies_anywhere(path)}
        paths |= {f"task_struct.{it}" for it in each.current} | {
            f"inode.{it}" for it in each.inodes
        }
        paths |= {it.partition("=")[2] for it in each.memory if "=" in it}
        members |= {it.removesuffix(".*") for it in (*each.calls, *each.lends) if "." in it}
    for entry in load_data("types.toml")["types"]:
        paths |= {*entry.get("inside", "").split()}
        paths |= {f"{entry['names']}.{member}" for member in entry.get("only", "").split()}
    assert {it for it in paths | members if not any(types.field(it) for types in known)} == set()
