"""A vmlinux rewritten in its build tree goes on to become a clean bzImage that boots."""

import shutil

import pytest

from bulkhead_verify.guest import boot
from bulkhead_verify.initramfs import Initramfs
from bulkhead_verify.machine import Machine
from support import installed, kbuild, small_kernel, workload

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("profile", ["default", "strict"])
def test_make_packs_a_rewritten_vmlinux(profile, tmp_path):
    options = ("--profile", profile)
    with small_kernel.build_tree() as tree:
        original = pack(tree, tmp_path / "original")
        installed.rewrite_in_place(tree / "vmlinux", *options)
        vmlinux = (tree / "vmlinux").read_bytes()
        rewritten = pack(tree, tmp_path / "rewritten")
        assert (tree / "vmlinux").read_bytes() == vmlinux, "make linked the kernel again"

    assert installed.open_kinds(original, *options, status=1) == {"intended", "unintended"}
    assert installed.open_kinds(rewritten, *options, status=0) == set()

    addresses = set()
    for cpu in ("Skylake-Server", "EPYC", "qemu64"):
        _, original_log = smoke(original, cpu)
        address, log = smoke(rewritten, cpu)
        assert log.warnings_beyond(original_log) == []
        addresses.add(address)
    # Only a kernel that has moved shows that its relocations are right.
    assert len(addresses) > 1


def pack(tree, output):
    kbuild.make(tree, "bzImage")
    return shutil.copy(tree / "arch/x86/boot/bzImage", output)


def smoke(image, cpu):
    with boot(image, Initramfs(), Machine(cpu)) as guest:
        assert guest.check("nproc") == "2\n"
        guest.check("/smoke/processes")
        return workload.text_address(guest), guest.log()
