"""A whole Debian system on a disk with GRUB, and guests that boot it as far as systemd.

Guests are slow, so packages are installed in a chroot, and the disk is made from that.
"""

import shutil
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bulkhead_verify.vm.guest import Guest, start
from bulkhead_verify.vm.machine import Machine
from support.process import run
from support.system.bare_root import BareRoot

PACKAGES = ("systemd-sysv", "udev", "initramfs-tools", "zstd", "grub-pc-bin", "grub2-common")
MACHINE = Machine(cpus=1, memory_mib=2048)
PATIENCE = 3600

_MIB = 1 << 20
_PARTITIONS = {"boot": (1, 256), "root": (257, 2048)}  # start and size, in MiB

# The other end of `Guest.run`, as the runner's own init is in other guests.
_STEPS = """#!/bin/sh
exec 3<>/dev/ttyS1
stty raw -echo <&3
echo ready >&3
while read -r request <&3; do
    echo "${request#.}" | base64 -d >/run/step
    sh -e /run/step </dev/null >/run/output 2>&1 3>&-
    echo "$? $(base64 -w 0 /run/output)" >&3
done
"""
FILES = {
    "usr/local/sbin/steps": _STEPS,
    "etc/systemd/system/steps.service": (
        "[Unit]\nAfter=multi-user.target bulkhead-rewrite.service\n"
        "[Service]\nExecStart=/bin/sh /usr/local/sbin/steps\n"
        "Environment=DEBIAN_FRONTEND=noninteractive\n"
    ),
    "etc/systemd/system/multi-user.target.d/steps.conf": "[Unit]\nWants=steps.service\n",
    "etc/systemd/system.conf.d/slow.conf": (
        "[Manager]\nDefaultTimeoutStartSec=1h\nDefaultDeviceTimeoutSec=1h\n"
    ),
    "etc/fstab": "/dev/vda2 / ext4 defaults 0 0\n/dev/vda1 /boot ext4 defaults 0 0\n",
    "etc/initramfs-tools/conf.d/resume": "RESUME=none\n",
    "etc/default/grub.d/guest.cfg": (
        f"GRUB_TIMEOUT=0\nGRUB_TERMINAL=serial\nGRUB_CMDLINE_LINUX='{MACHINE.kernel_arguments}'\n"
    ),
}


def bootable_root(suite: str, path: Path) -> BareRoot:
    """A system that lacks only a kernel."""
    root = BareRoot.make(suite, path)
    root.install(*PACKAGES)
    for place, text in FILES.items():
        (root / place).parent.mkdir(parents=True, exist_ok=True)
        (root / place).write_text(text)
    root.check("systemctl", "mask", "timers.target", "getty.target")
    return root


@dataclass(frozen=True)
class DiskImage:
    file: Path

    @staticmethod
    def make(root: BareRoot, release: str, file: Path) -> "DiskImage":
        """Copy the root, with /boot on a partition of its own. `release` boots to install GRUB."""
        boot = Path(shutil.move(root / "boot", file.with_suffix(".boot")))
        (root / "boot").mkdir()
        table = b"".join(
            struct.pack("<4xB3xII", 0x83, at * _MIB // 512, size * _MIB // 512)
            for at, size in _PARTITIONS.values()
        )
        with file.open("wb") as disk:
            disk.write(bytes(446) + table.ljust(64, b"\0") + b"\x55\xaa")
            disk.truncate(sum(_PARTITIONS["root"]) * _MIB)
        for tree, (at, size) in zip((boot, root.path), _PARTITIONS.values(), strict=True):
            options = ("-Fq", "-t", "ext4", "-E", f"offset={at * _MIB}", "-d", tree)
            run("/sbin/mke2fs", *options, file, f"{size}M")
        boot.replace(root / "boot")

        image = DiskImage(file)
        direct = ["-kernel", root / f"boot/vmlinuz-{release}"]
        direct += ["-initrd", root / f"boot/initrd.img-{release}"]
        with image.boot(*direct, "-append", f"{MACHINE.kernel_arguments} root=/dev/vda2") as guest:
            guest.check("grub-install /dev/vda; update-grub", PATIENCE)
        return image

    @contextmanager
    def boot(self, *options) -> Iterator[Guest]:
        """Switch the machine on, and wait until systemd has started all and the hook is idle."""
        drive = ("-drive", f"file={self.file},format=raw,if=virtio,cache=unsafe")
        with start(MACHINE, list(map(str, (*drive, *options))), PATIENCE) as guest:
            wait_for_hook(guest)
            yield guest
            wait_for_hook(guest)
            guest.check("umount /boot; sync", PATIENCE)  # GRUB does not replay a journal


def wait_for_hook(guest: Guest) -> None:
    guest.check("while systemctl -q is-active bulkhead-rewrite; do sleep 5; done", PATIENCE)
