"""The monitor itself decides which modules become text."""

import re
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bulkhead_verify.base.x86 import PAGE_SIZE
from support.faults.debugger import BREAKPOINT, Debugger
from support.kernels import companion
from support.pks import health
from support.pks.monitor_records import Records
from support.process import run

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

VOUCHED = "bulkhead.modules=vouched"
MARKER = b"~Module signature appended~\n"
TOP = (1 << 34) - 1  # the last GiB, where modules are
NOP = b"\x90"
REFUSAL = "refused: the monitor cannot vouch for its code"


def without_signature(tree: Path, name: str) -> bytes:
    (module,) = tree.rglob(f"{name}.ko")
    data = module.read_bytes().removesuffix(MARKER)
    return data[: -12 - int.from_bytes(data[-4:], "big")]


def signed_by_stranger(data: bytes, directory: Path) -> bytes:
    key, module = directory / "key.pem", directory / "module.ko"
    request = "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=stranger"
    run("openssl", *request, "-keyout", key, "-out", directory / "certificate.pem")
    module.write_bytes(data)
    run(
        companion.objects() / "scripts/sign-file",
        "sha256",
        key,
        directory / "certificate.pem",
        module,
    )
    return module.read_bytes()


def kinds(guest) -> list[str]:
    return [line.split()[1] for line in guest.check("cat /sys/kernel/bulkhead/log").splitlines()]


@pytest.mark.parametrize("is_vouched", [True, False])
def test_a_module_needs_a_signature_or_a_hash_in_the_policy(tmp_path, is_vouched):
    """The kernel would load all of these, since its own check is not enforced."""
    unsigned = without_signature(companion.unconfined_modules(), "brd")
    files = {
        "/unsigned.ko": unsigned,
        "/stranger.ko": signed_by_stranger(unsigned, tmp_path),
        "/signed.ko": next(companion.unconfined_modules().rglob("brd.ko")),
        "/listed.ko": without_signature(companion.modules(), "dummy"),
    }
    policy = companion.policy_for(["dummy"])
    with companion.boot(VOUCHED * is_vouched, files=files, policy=policy, memory_mib=256) as guest:
        for name in ("unsigned", "stranger"):
            assert (guest.run(f"insmod /{name}.ko && rmmod brd").status != 0) == is_vouched
        assert (REFUSAL in str(guest.log())) == is_vouched
        assert set(kinds(guest)) == ({"unsigned"} if is_vouched else set())
        guest.check("insmod /signed.ko; insmod /listed.ko; [ -b /dev/ram0 ]; ip link show dummy0")


def test_if_the_kernel_enforces_signatures_so_does_the_monitor():
    names = companion.module_names()
    with companion.boot("module.sig_enforce=1", modules=names) as guest:
        assert companion.status(guest)["module-code"] == "vouched"
        before = companion.status(guest)["patch-sites"]
        guest.check("load crc32c_generic ext4")
        assert int(companion.status(guest)["patch-sites"]) > int(before)
        guest.check("rmmod ext4 jbd2 mbcache")
        companion.wait_for_init_sections(guest)
        assert int(companion.status(guest)["patch-sites"]) - int(before) < 10
        guest.check("load ext4 ipv6 nf_tables")
        health.assert_sound(guest)


def test_a_store_to_a_modules_code_while_it_loads_is_found(tmp_path):
    """The kernel has checked the signature by then. The same load without the store passes."""
    options = "-gdb", f"unix:{tmp_path}/gdb,server,nowait"
    with companion.boot(VOUCHED, modules=["dummy"], memory_mib=256, qemu_options=options) as guest:
        place = Records(guest).address("bulkhead_admit_text")
        debugger = Debugger(tmp_path / "gdb")
        debugger.mark(BREAKPOINT, place)
        debugger.resume()
        with ThreadPoolExecutor() as pool:
            loading = pool.submit(guest.run, "load dummy")
            debugger.reply()
            # struct module points to its text, which starts with the padding of a function.
            words = array("Q", debugger.read(debugger.registers()["rdi"], 1024))
            pages = (it for it in words if it >> 30 == TOP and not it % PAGE_SIZE)
            text = next(it for it in pages if debugger.read(it + 8, 8) == NOP * 8)
            debugger.write(text + 8, b"\xfc")
            debugger.mark(BREAKPOINT, place, is_on=False)
            debugger.resume()
            # After a refusal, busybox tries another system call.
            assert loading.result().status == 0
        (refusal,) = guest.check("cat /sys/kernel/bulkhead/log").splitlines()
        assert re.match(rf"1 unsigned cpu=\d address={text + 8:#x} value=0x1 ", refusal)
        assert str(guest.log()).count(f"dummy: {REFUSAL}") == 1


def test_a_full_list_of_patch_sites_refuses_the_module_and_says_so():
    with companion.boot("bulkhead.module_sites=0", modules=companion.module_names()) as guest:
        # The kernel's init code leaves some room.
        guest.run("for module in /modules/*.ko; do load $(basename $module .ko) || :; done")
        assert "the list of patch sites is full; raise bulkhead.module_sites=" in str(guest.log())
        health.assert_sound(guest, "patch sites is full")
