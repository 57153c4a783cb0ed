"""The QEMU runner itself. Every boot test is only as good as its reports."""

import gzip
import lzma
import subprocess
import sys

import pytest
import zstandard

from bulkhead_verify.errors import LostGuest, SetupError, StepFailed
from bulkhead_verify.vm import host
from bulkhead_verify.vm.guest import Result, boot
from bulkhead_verify.vm.initramfs import Initramfs
from bulkhead_verify.vm.kernel_log import KernelLog
from bulkhead_verify.vm.machine import Machine
from bulkhead_verify.vm.modules import ModuleTree
from support.guests import workload
from support.kernels import distro
from support.process import run


def test_verifier_imports_nothing_from_the_rewriter():
    script = """if True:
        import importlib, pkgutil, sys, bulkhead_verify
        for found in pkgutil.walk_packages(bulkhead_verify.__path__, "bulkhead_verify."):
            importlib.import_module(found.name)
        print(*sys.modules)
    """
    imported = run(sys.executable, "-c", script).split()
    assert "bulkhead_verify.guest" in imported
    assert "bulkhead_rewrite" not in imported


def test_cpio_reads_the_initramfs(tmp_path):
    initramfs = Initramfs()
    contents = {f"a/b/{'x' * size}": bytes(range(size - 1)) for size in range(1, 6)}
    for path, content in contents.items():
        initramfs.add_file(f"/{path}", content)
    initramfs.write(tmp_path / "archive")

    run("cpio", "--extract", "--file=archive", cwd=tmp_path, stdin=subprocess.DEVNULL)

    assert {path: (tmp_path / path).read_bytes() for path in contents} == contents


def test_modules_come_unpacked_and_after_their_dependencies(tmp_path):
    def modinfo(depends):
        return f"license=GPL\0depends={depends}\0name=x\0".encode()

    (tmp_path / "top.ko.xz").write_bytes(lzma.compress(modinfo("left-arm,right,inside")))
    (tmp_path / "left-arm.ko.gz").write_bytes(gzip.compress(modinfo("base")))
    (tmp_path / "right.ko.zst").write_bytes(zstandard.compress(modinfo("base")))
    (tmp_path / "base.ko").write_bytes(modinfo(""))
    (tmp_path / "modules.builtin").write_text("kernel/lib/inside.ko\n")
    tree = ModuleTree(tmp_path)

    modules = tree.with_dependencies(["top"])

    assert [module.name for module in modules] == ["base", "left_arm", "right", "top"]
    assert modules[2].elf == modinfo("base")
    with pytest.raises(SetupError, match="absent"):
        tree.with_dependencies(["absent"])


def test_dependencies_agree_with_modinfo(kernel):
    tree = ModuleTree(kernel.modules)
    for module in tree.with_dependencies(list(tree.paths)[::100]):
        listed = run(host.program("modinfo"), "--field=depends", tree.paths[module.name])
        assert ",".join(module.depends) == listed.strip().replace("-", "_")


def test_missing_program_is_named():
    with pytest.raises(SetupError, match="no-such-program is not installed"):
        host.program("no-such-program")


def test_only_new_warnings_count():
    baseline = KernelLog.parse("<4>[    0.100000] odd page at ffff888001234000, pid 7\n")
    log = KernelLog.parse(
        "<4>[    0.200000] odd page at ffff9a3c0fe00000, pid 112\n"
        "<6>[    0.300000] merely news\n"
        "<4>[    0.400000] hrtimer: interrupt took 5000 ns\n"
        "<4>[    0.500000] WARNING: CPU: 0 PID: 1 at apply_returns+0x10/0x20\n"
        "<4>[    0.500001] Modules linked in: xfs(E)\n"
        "<4>[    0.500002]  ? schedule+0x5/0x10\n"
        "<4>[    0.500003] ---[ end trace 0000000000000000 ]---\n"
        "<1>BUG: without a time stamp\n"
    )
    assert log.warnings_beyond(baseline) == [
        "WARNING: CPU: 0 PID: 1 at apply_returns+0x10/0x20",
        "BUG: without a time stamp",
    ]


def test_a_caller_may_name_the_only_messages_that_it_expects():
    log = KernelLog.parse("<4>htb: too many events!\n<4>workqueue: f hogged CPU for >10000us\n")
    assert log.warnings_beyond(KernelLog(())) == []
    assert log.warnings_beyond(KernelLog(()), expected=["hogged"]) == ["htb: too many events!"]


def test_unbootable_image_quotes_qemu(tmp_path):
    with (
        pytest.raises(SetupError, match=r"QEMU did not start.*qemu.*absent"),
        boot(tmp_path / "absent", Initramfs(), Machine()),
    ):
        pass


@pytest.mark.kernel
def test_steps_report_and_a_panic_is_not_a_failed_step():
    kernel = distro.fetch("cloud")
    initramfs = Initramfs()
    initramfs.add_modules(ModuleTree(kernel.modules), ["loop", "ext4"])

    with boot(kernel.image, initramfs, Machine("EPYC", cpus=3, command_line="nokaslr")) as guest:
        assert guest.run("echo out; echo err >&2; exit 7") == Result(7, "out\nerr\n")
        assert guest.check(f"echo {'x' * 10_000}") == "x" * 10_000 + "\n"
        # Orphans exit while the next request is on its way.
        guest.check("for delay in $(seq 30); do usleep ${delay}0000 & done")
        assert guest.check(f"echo {'x' * 10_000}") == "x" * 10_000 + "\n"
        assert guest.check("grep -c AuthenticAMD /proc/cpuinfo") == "3\n"
        assert not workload.has_kaslr(guest)
        assert "OK" in guest.check("load loop ext4; /smoke/filesystem ext4 mke2fs")
        with pytest.raises(StepFailed, match="xfs is not in the initramfs"):
            guest.check("load xfs; true")
        with pytest.raises(LostGuest, match=r"(?s)stopped during `echo c.*Kernel panic"):
            guest.run("echo c >/proc/sysrq-trigger")


@pytest.mark.kernel
def test_silent_guest_times_out():
    with (
        boot(distro.fetch("cloud").image, Initramfs(), Machine()) as guest,
        pytest.raises(LostGuest, match=r"(?s)silent for 1 s during `sleep 99`.*Run /init"),
    ):
        guest.run("sleep 99", timeout=1)
