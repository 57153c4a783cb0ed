"""Debian 13 with the kernel's package: UEFI, Secure Boot, systemd, sshd, nginx and nftables."""

import os
import re
import shutil
from http.client import HTTPConnection
from pathlib import Path

import pytest

from bulkhead_verify.errors import LostGuest
from support.cache import BUILD, CHECKOUT
from support.guests.ways_in import SNAKEOIL
from support.kernels import apt, companion
from support.pks import compartments, health
from support.process import run
from support.system import server

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

PACKAGE_SCRIPT = CHECKOUT / "kernel-config/package.sh"
# At once, systemd might kill the shell before it has answered.
SOON = "(sleep 3; systemctl --no-block {}) >/dev/null 2>&1 &"
TRACKING = """nft add rule inet filter input ct state established,related accept
nft add rule inet filter input tcp dport 80 ct state new counter accept
"""
# A name server on another host, which is asked over IPv6.
NAME_SERVICE = """set -e
ip netns add client
ip netns add names
ip -n client link add asking up type veth peer name answering netns names
ip -n client address add fd00:7::1/64 dev asking nodad
ip -n names address add fd00:7::53/64 dev answering nodad
ip -n names link set answering up
ip netns exec names dnsmasq --no-resolv --no-hosts --host-record=printer.test,fd00:7::99
echo 'nameserver fd00:7::53' >/etc/resolv.conf
ip netns exec client ping -c 1 -w 60 fd00:7::53 >/dev/null
ip netns exec client getent hosts printer.test
"""
ON_THE_PATH = {"virtio_blk", "virtio_net", "ext4", "ipv6", "nf_tables", "nf_conntrack"}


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
    """Of the kernel that the other tests use, which spares a build. Its modules are confined."""
    kernel = directory / "kernel"
    kernel.mkdir()
    for name in ("bzImage", "lib", "policy"):
        (kernel / name).symlink_to(companion.outputs() / name)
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
    ("make_package", "is_confined"),
    [(package_for_tests, True), pytest.param(production_package, False, marks=pytest.mark.accept)],
    ids=["testing", "production"],
)
def test_a_server_boots_serves_reboots_and_powers_off(make_package, is_confined, tmp_path):
    package, image = make_package(tmp_path)
    policies = len(compartments.in_tree_names()) * is_confined
    release = package.name.removeprefix("linux-image-").partition("_")[0]
    root = server.copy_of_system(tmp_path / "root")
    root.check("dpkg", "--install", f"/{Path(shutil.copy(package, root.path)).name}")
    shutil.copy(health.compiled(Path(__file__).with_name("bpf_programs.c"), tmp_path), root / "opt")
    run("apt-get", *apt.suite("trixie"), "download", "hello", cwd=root / "opt")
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
        assert machine.ssh(NAME_SERVICE).split()[:2] == ["fd00:7::99", "printer.test"]
        # QEMU's router advertises this prefix.
        assert re.search(r"fec0::\S+/64 .*dynamic", machine.ssh("ip -6 address"))
        assert "Hello, world!" in machine.ssh("dpkg --install /opt/hello_*.deb && sync && hello")
        loaded = compartments.read(guest)
        enforced = {name for name, each in loaded.items() if each.action == "kill" and each.entries}
        assert enforced >= ON_THE_PATH if is_confined else loaded == {}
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
