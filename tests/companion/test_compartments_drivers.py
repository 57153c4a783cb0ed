"""Confined drivers of QEMU's devices carry traffic intact, by interrupts and DMA."""

import hashlib
import random
import socket
from contextlib import contextmanager
from urllib.request import ProxyHandler, build_opener

import pytest

from bulkhead_verify.vm import host
from support.kernels import companion
from support.pks import compartments, health
from support.system import server

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

PAYLOAD = random.Random("payload").randbytes(200_000)
DIGEST = hashlib.sha256(PAYLOAD).hexdigest()
IOMMU = ("-machine", "q35", "-device", "intel-iommu")
# QEMU's device, and the modules of which the last drives it.
CARDS = {"e1000": ["e1000"], "virtio-net-pci": ["virtio_pci", "virtio_net"]}
DISKS = {
    "nvme0n1": (["nvme,serial=1,drive=nvme0n1"], ["nvme"]),
    "vda": (["virtio-blk-pci,drive=vda"], ["virtio_pci", "virtio_blk"]),
    "sda": (["ahci,id=ahci", "ide-hd,bus=ahci.0,drive=sda"], ["ahci", "sd_mod"]),
}


@contextmanager
def running(modules, options, command_line=""):
    files, programs = {"/www/payload": PAYLOAD}, [host.program("ethtool")]
    with companion.boot(
        command_line, modules=modules, files=files, programs=programs, qemu_options=options
    ) as guest:
        before = compartments.load_all(guest, modules)
        try:
            yield guest
        finally:  # A violation explains any other failure.
            assert not (log := compartments.violations(guest)), "\n".join(log)
        after = compartments.read(guest)[modules[-1]]
        assert after.action == "kill" and after.entries > before[modules[-1]].entries
        guest.check(f"rmmod {modules[-1]}")
        health.assert_sound(guest)


@pytest.mark.parametrize("card", CARDS)
def test_a_card_sends_and_receives(card):
    down, up = server.free_port(), server.free_port()
    forwards = f"hostfwd=tcp:127.0.0.1:{down}-:80,hostfwd=tcp:127.0.0.1:{up}-:81"
    options = "-netdev", f"user,id=n,restrict=on,{forwards}", "-device", f"{card},netdev=n,romfile="
    with running(CARDS[card], options) as guest:
        guest.check("""
            ip address add 10.0.2.15/24 dev eth0; ip link set eth0 up
            httpd -h /www
            nc -l -p 81 -e dd of=/tmp/received >/dev/null 2>&1 &
            ethtool -i eth0; ethtool -S eth0; ethtool eth0
        """)
        companion.wait_until(guest, "grep -q up /sys/class/net/eth0/operstate")
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{down}/payload") as answer:
            assert answer.read() == PAYLOAD
        with socket.create_connection(("127.0.0.1", up)) as connection:
            connection.sendall(PAYLOAD)
            connection.shutdown(socket.SHUT_WR)
            companion.wait_until(guest, f"sha256sum /tmp/received | grep -q {DIGEST}")
        guest.check("ip link set eth0 mtu 1280; ip link set eth0 down")


@pytest.mark.parametrize(
    ("disk", "has_iommu"),
    [
        *(("nvme0n1", True), ("vda", False), ("sda", False)),
        *(
            pytest.param(*it, marks=pytest.mark.accept)
            for it in (("nvme0n1", False), ("sda", True))
        ),
    ],
)
def test_a_disk_is_read_and_written(disk, has_iommu, tmp_path):
    """Behind an IOMMU, a DMA buffer is mapped from scattered pages."""
    (devices, modules), image = DISKS[disk], tmp_path / "disk"
    image.write_bytes(PAYLOAD.ljust(1 << 20, b"\0"))
    options = [*IOMMU * has_iommu, "-drive", f"if=none,id={disk},format=raw,file={image}"]
    options += (word for device in devices for word in ("-device", device))
    with running(modules, options, "intel_iommu=on") as guest:
        companion.wait_until(guest, f"[ -b /dev/{disk} ]")
        assert DIGEST in guest.check(f"head -c {len(PAYLOAD)} /dev/{disk} | sha256sum")
        guest.check(f"dd if=/www/payload of=/dev/{disk} bs=64k seek=8 conv=fsync")
        guest.check(f"dd if=/dev/{disk} of=/dev/null bs=4k count=8 iflag=direct")
        assert image.read_bytes()[512 << 10 :].startswith(PAYLOAD)
