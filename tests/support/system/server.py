"""A Debian 13 server on a disk, for the companion kernel and for one without the monitor."""

import shutil
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from shlex import quote

from bulkhead_verify.vm.guest import Guest, Result, start
from support.cache import BUILD, filled
from support.guests.ways_in import OVMF, SMM, SNAKEOIL
from support.inputs.specimens import put
from support.kernels import apt, companion
from support.process import run
from support.system import disk_image
from support.system.bare_root import BareRoot

PATIENCE = 900
_SERVICES = ("systemd-sysv", "udev", "dbus", "initramfs-tools", "zstd", "openssh-server", "nginx")
_TOOLS = ("nftables", "iproute2", "procps", "sudo", "stress-ng", "python3-minimal", "bc", "psmisc")
_NETWORK_TOOLS = ("dnsmasq-base", "iputils-ping", "ethtool", "jq", "socat", "netcat-openbsd")
_LIBRARIES = ("libc6-i386", "lib32gcc-s1", "libcap2", "libnuma1", "liburing2")
_FILES = {
    "etc/fstab": "/dev/vda / ext4 defaults 0 1\n/dev/vdb1 /efi vfat ro 0 0\n",
    "etc/systemd/network/wired.network": "[Match]\nType=ether\n[Network]\nDHCP=yes\n",
    # Emulation is slow, and these are all the drivers that find the root.
    "etc/initramfs-tools/conf.d/few": "MODULES=list\nRESUME=none\n",
    "etc/initramfs-tools/modules": "virtio_pci\nvirtio_blk\next4\n",
    "etc/hostname": "server\n",
}


def installed_system() -> BareRoot:
    """It lacks only a kernel. Every test shares these files: change a copy."""

    def fill(directory):
        root = BareRoot.make("trixie", directory / "root")
        put(root / "usr/sbin/policy-rc.d", b"#!/bin/sh\nexit 101\n").chmod(0o755)
        root.install(*_SERVICES, *_TOOLS, *_NETWORK_TOOLS, *_LIBRARIES)
        root.check("apt-get", "clean")
        for place, text in (disk_image.FILES | _FILES).items():
            put(root / place, text.encode())
        (root / "efi").mkdir(exist_ok=True)
        root.check("systemctl", "enable", "nftables", "systemd-networkd")
        root.check("systemctl", "mask", "timers.target")

    return BareRoot(filled(BUILD / "servers" / f"{date.today():%Y-%m}", fill) / "root")


def make_disk(root: Path, file: Path) -> Path:
    run("/sbin/mke2fs", "-Fq", "-t", "ext4", "-d", root, file, "4G")
    return file


def copy_of_system(directory: Path) -> BareRoot:
    run("cp", "--archive", "--no-target-directory", installed_system().path, directory)
    return BareRoot(directory)


@dataclass(frozen=True)
class Server:
    """It boots by UEFI with Secure Boot. This machine can reach two of its ports, and no more."""

    options: tuple[str, ...]
    ssh_key: Path
    ssh_port: int
    http_port: int

    @staticmethod
    def install(root: BareRoot, release: str, directory: Path) -> "Server":
        """`root` has the kernel's package. Its image must be signed with `secure_boot_key`."""
        key, partition = directory / "ssh-key", directory / "partition"
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        put(root / "root/.ssh/authorized_keys", key.with_suffix(".pub").read_bytes())

        loader = apt.one_file(
            "systemd-boot-efi", "/usr/lib/systemd/boot/efi/systemd-bootx64.efi", apt.debian_12()
        )
        signed = put(partition / "EFI/BOOT/BOOTX64.EFI", b"")
        signing = "--key", secure_boot_key(directory), "--cert", SNAKEOIL("pem")
        run("sbsign", *signing, "--output", signed, loader)
        shutil.copy(root / f"boot/vmlinuz-{release}", partition / "vmlinuz")
        shutil.copy(root / f"boot/initrd.img-{release}", partition / "initrd")
        arguments = f"{companion.machine().kernel_arguments} root=/dev/vda intel_iommu=on"
        entry = f"linux /vmlinuz\ninitrd /initrd\noptions {arguments}\n"
        put(partition / "loader/entries/server.conf", entry.encode())

        ssh, http = free_port(), free_port()
        forwards = f"hostfwd=tcp:127.0.0.1:{ssh}-:22,hostfwd=tcp:127.0.0.1:{http}-:80"
        variables = shutil.copy(OVMF / "OVMF_VARS_4M.snakeoil.fd", directory)
        disk = make_disk(root.path, directory / "disk")
        options = (
            *(*SMM, "-action", "reboot=reset", "-device", "intel-iommu,intremap=on,eim=on"),
            *("-drive", f"if=pflash,format=raw,readonly=on,file={OVMF}/OVMF_CODE_4M.snakeoil.fd"),
            *("-drive", f"if=pflash,format=raw,file={variables}"),
            *("-drive", f"if=none,id=root,format=raw,cache=unsafe,file={disk}"),
            *("-drive", f"if=none,id=esp,format=raw,readonly=on,file=fat:{partition}"),
            *("-device", "virtio-blk-pci,drive=root"),
            *("-device", "virtio-blk-pci,drive=esp,bootindex=0"),
            *("-netdev", f"user,id=net,restrict=on,{forwards}"),
            *("-device", "virtio-net-pci,netdev=net,romfile="),
        )
        return Server(options, key, ssh, http)

    def switch_on(self):
        return start(companion.machine(), self.options, PATIENCE)

    def ssh(self, command: str) -> str:
        known = f"UserKnownHostsFile={self.ssh_key.with_name('known-hosts')}"
        options = ("StrictHostKeyChecking=accept-new", known, "IdentityAgent=none")
        words = [word for option in (*options, "LogLevel=ERROR") for word in ("-o", option)]
        login = "-F", "none", "-i", self.ssh_key, "-p", str(self.ssh_port), "root@127.0.0.1"
        return run("ssh", "-n", *words, *login, command, timeout=PATIENCE)


def secure_boot_key(directory: Path) -> Path:
    """Debian's firmware for tests trusts this published key alone."""
    key = directory / "secure-boot.pem"
    run("openssl", "pkey", "-in", SNAKEOIL("key"), "-passin", "pass:snakeoil", "-out", key)
    return key


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Workbench:
    """The server's programs in a chroot, with no systemd to wait for."""

    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        guest.check(
            """load virtio_pci virtio_blk crc32c_generic ext4 loop
            mount -t ext4 /dev/vda /mnt; cd /mnt
            mount -t proc proc proc; mount -t sysfs sysfs sys; mount -t devtmpfs devtmpfs dev
            mkdir -p dev/shm dev/pts; ln -s /proc/self/fd dev/fd; ln -s fd/1 dev/stdout
            mount -t tmpfs tmpfs dev/shm; mount -t devpts devpts dev/pts
            mount -t debugfs debugfs sys/kernel/debug; mount -t cgroup2 cgroup2 sys/fs/cgroup
            mkswap /dev/vdb; swapon /dev/vdb; ip link set lo up"""
        )

    def run(self, script: str, timeout: float = PATIENCE) -> Result:
        path = "/usr/sbin:/usr/bin"
        return self.guest.run(f"chroot /mnt env PATH={path} bash -c {quote(script)}", timeout)


@contextmanager
def workbench(
    directory: Path,
    trees: Mapping[str, Path],
    *,
    modules: Sequence[str] = (),
    command_line: str = "",
    **options,
) -> Iterator[Workbench]:
    """`trees` are copied to those places, and `options` are companion.boot()'s."""
    disk, swap = directory / "disk", directory / "swap"
    if not disk.exists():
        root = copy_of_system(directory / "root")
        for place, tree in trees.items():
            shutil.copytree(tree, root / place.lstrip("/"), symlinks=True)
        make_disk(root.path, disk)
        shutil.rmtree(root.path)
        run("truncate", "--size=1G", swap)
    drives = [f"if=virtio,format=raw,cache=unsafe,snapshot=on,file={it}" for it in (disk, swap)]
    with companion.boot(
        command_line,
        modules=["virtio_pci", "virtio_blk", "crc32c_generic", "ext4", "loop", *modules],
        qemu_options=[word for drive in drives for word in ("-drive", drive)],
        **options,
    ) as guest:
        yield Workbench(guest)
