"""Policies with the companion kernel: what `make kernel` binds, and learning in a guest."""

import hashlib
import re
from pathlib import Path

import pytest

from bulkhead_rewrite.confine.gate_table import read_gates
from bulkhead_rewrite.formats import module_signature
from bulkhead_verify.vm.modules import ModuleTree
from support.command import bulkhead, error_line
from support.inputs.policies import store
from support.kernels import companion

pytestmark = [pytest.mark.kernel, pytest.mark.companion]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_module_that_is_not_listed_as_unconfined_is_confined_and_locked():
    files = {
        name: path.read_bytes() for name, path in ModuleTree(companion.modules()).paths.items()
    }
    digests = {
        name: hashlib.sha256(module_signature.split(data)[0]).hexdigest()
        for name, data in files.items()
        if read_gates(data) is not None
    }
    assert digests.keys() == set(companion.confinable_names()) >= {"dummy", "ext4", "e1000"}
    assert dict(re.findall(r"^module (\w+) (\w+)", companion.policy().read_text(), re.M)) == digests
    assert not any(b".debug_info" in data for data in files.values())


def test_the_bound_policies_have_no_problem():
    words = companion.policies(), "--linked", companion.original_modules()
    assert ": 0 problems" in bulkhead("policy", "check", *words, status=0).stdout
    text = (companion.policies() / "dummy.policy").read_text()
    assert "#: net_device_ops.ndo_start_xmit in dummy_netdev_ops\n" in text


def learn_words(confined: companion.Confined, workload: str) -> list:
    Path("workload.sh").write_text(workload)
    return [
        *("policy", "learn", store(name="dummy"), "--linked", companion.original_modules()),
        *("--kernel", companion.bzimage(), "--modules", confined.modules[0].parent),
        *("--policy", confined.policy, "--workload", "workload.sh"),
    ]


@pytest.fixture(scope="module")
def dummy():
    return ModuleTree(companion.original_modules()).paths["dummy"]


@pytest.fixture(scope="module")
def bare(dummy, tmp_path_factory):
    return companion.confine([dummy], tmp_path_factory.mktemp("bare"))


def test_what_one_workload_teaches_suits_another(dummy, bare, tmp_path):
    workload = (
        "load dummy\nip address add 10.0.0.1/24 dev dummy0\nip link set dummy0 up\n"
        "ping -c 1 -W 1 $(cat /peer) || true\n"
        "cat /sys/class/net/dummy0/statistics/tx_packets\nrmmod dummy\n"
    )
    Path("peer").write_text("10.0.0.2")
    extras = "--file", "/peer=peer", "--save-log", "log"
    bulkhead(*learn_words(bare, workload), *extras, status=0)
    assert "dummy write " in Path("log").read_text()
    assert " net_device.features\n" in Path("stored/dummy.policy").read_text()

    taught = companion.confine([dummy], tmp_path / "taught", Path("stored"))
    with companion.boot(modules=taught.modules, policy=taught.policy) as guest:
        guest.check(
            "insmod /modules/dummy.ko numdummies=3\nip address add 10.9.0.1/16 dev dummy2\n"
            "ip link set dummy2 up\nping -c 2 -s 1200 -W 1 10.9.8.7 || true"
        )
        assert guest.check("cat /sys/class/net/dummy2/statistics/tx_packets") == "2\n"
        assert companion.status(guest)["violations"] == "0"
    with companion.boot(modules=bare.modules, policy=bare.policy) as control:
        assert control.run("load dummy").status != 0
        assert "compartment=dummy" in control.check("cat /sys/kernel/bulkhead/log")


def test_a_workload_that_fails_teaches_nothing(bare):
    words = learn_words(bare, "load dummy\necho broken\nexit 3\n")
    assert "workload.sh: it exited with 3 (broken)" in error_line(*words)
    assert "absent: cannot read it" in error_line(*words, "--file", "/x=absent")
    assert Path("stored/dummy.policy").read_text().split() == ["policy-format", "1"]


def test_boot_test_takes_only_a_compiled_policy():
    words = "boot-test", companion.bzimage(), "--policy"
    assert "not a compiled policy" in error_line(*words, store())
    assert "No such file" in error_line(*words, "absent")
