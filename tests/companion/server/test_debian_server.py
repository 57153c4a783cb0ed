"""Debian 13 with the kernel's package: UEFI, Secure Boot, systemd, sshd, nginx and nftables."""

import os
import shutil
from http.client import HTTPConnection
from pathlib import Path

import pytest

from bulkhead_verify.errors import LostGuest
from support.cache import BUILD, CHECKOUT
from support.guests.ways_in import SNAKEOIL
from support.kernels import companion
from support.pks import health
from support.process import run
from support.system import server

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

PACKAGE_SCRIPT = CHECKOUT / "kernel-config/package.sh"
# At once, systemd might kill the shell before it has answered.
SOON = "(sleep 3; systemctl --no-block {}) >/dev/null 2>&1 &"
TRACKING = """nft add rule inet filter input ct state established,related accept
nft add rule inet filter input tcp dport 80 ct state new counter accept
"""


def signing(directory: Path) -> dict[str, str]:
    key = server.secure_boot_key(directory)
    return os.environ | {"SECURE_BOOT_KEY": str(key), "SECURE_BOOT_CERT": SNAKEOIL("pem")}


def production_package(directory: Path) -> tuple[Path, Path]:
    said = run("make", "-s", "-C", CHECKOUT, "kernel-deb", env=signing(directory))
    kernel = BUILD / "kernel-server"
    assert "CONFIG_BULKHEAD_SELFTEST=" not in (kernel / "objects/.config").read_text()
    assert b"bulkhead.weaken" not in (kernel / "vmlinux").read_bytes()
    return CHECKOUT / said.splitlines()[-1], kernel / "bzImage"


def package_for_tests(directory: Path) -> tuple[Path, Path]:
    """Of the kernel that the other tests use, which spares a build. Only dummy is confined."""
    kernel, modules = directory / "kernel", companion.modules()
    tree = shutil.copytree(modules, kernel / "lib/modules" / modules.name, symlinks=True)
    shutil.copytree(companion.unconfined_modules(), tree / "kernel", dirs_exist_ok=True)
    shutil.copy(modules / "kernel/drivers/net/dummy.ko", tree / "kernel/drivers/net")
    (kernel / "policy").write_bytes(companion.policy_for(["dummy"]))
    (kernel / "bzImage").symlink_to(companion.bzimage())
    for name in ("objects", "source.version"):
        (kernel / name).symlink_to(companion.objects().parent / name)
    said = run(PACKAGE_SCRIPT, kernel, directory / "dist", env=signing(directory))
    return Path(said.strip()), companion.bzimage()


def fetch(port: int) -> str:
    connection = HTTPConnection("127.0.0.1", port, timeout=server.PATIENCE)
    connection.request("GET", "/")
    return connection.getresponse().read().decode()


def assert_running(guest, machine: server.Server, release: str, policies: int) -> None:
    state = guest.run("systemctl is-system-running --wait; systemctl --failed", server.PATIENCE)
    assert state.output.startswith("running\n"), state.output
    log = str(guest.log())
    assert "Secure boot enabled" in log and f"locked the policies of {policies} modules" in log
    assert machine.ssh("uname -r") == f"{release}\n"
    assert "table inet filter" in machine.ssh("nft list ruleset")
    assert "Welcome to nginx" in fetch(machine.http_port)


@pytest.mark.parametrize(
    ("make_package", "policies"),
    [(package_for_tests, 1), pytest.param(production_package, 0, marks=pytest.mark.accept)],
    ids=["testing", "production"],
)
def test_a_server_boots_serves_reboots_and_powers_off(make_package, policies, tmp_path):
    package, image = make_package(tmp_path)
    release = package.name.removeprefix("linux-image-").partition("_")[0]
    root = server.copy_of_system(tmp_path / "root")
    root.check("dpkg", "--install", f"/{Path(shutil.copy(package, root.path)).name}")
    shutil.copy(health.compiled(Path(__file__).with_name("bpf_programs.c"), tmp_path), root / "opt")
    machine = server.Server.install(root, release, tmp_path)

    with machine.switch_on() as guest:
        assert_running(guest, machine, release, policies)
        machine.ssh(TRACKING)
        assert "Welcome to nginx" in fetch(machine.http_port)
        assert "counter packets 1 " in machine.ssh("nft list ruleset")
        assert "vfat" in machine.ssh("findmnt /efi")
        assert "interpreted" not in machine.ssh("/opt/bpf_programs stay")
        # systemd has loaded some of its own.
        assert "bpf_prog_" in machine.ssh("grep 'sd_.*bpf\\]' /proc/kallsyms")
        health.assert_no_sequence_outside_monitor(guest, image)
        health.assert_sound(guest)

        guest.check(SOON.format("reboot"))
        guest.wait_for_init(server.PATIENCE)
        assert_running(guest, machine, release, policies)
        health.assert_sound(guest)

        guest.check(SOON.format("poweroff"))
        with pytest.raises(LostGuest, match="the guest stopped"):
            guest.wait_for_init(server.PATIENCE)
        console = guest.console()
    assert "reboot: Restarting system" in console and "reboot: Power down" in console
    assert "bulkhead: violation" not in console and "unchecked MSR" not in console

    root.check("dpkg", "--purge", f"linux-image-{release}")
    assert [*root.path.glob(f"boot/*{release}"), *root.path.glob("usr/lib/modules/*")] == []
