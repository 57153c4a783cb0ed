"""The processors, memory and devices of real servers."""

import re
import struct
from pathlib import Path

import pytest

from bulkhead_verify.base.x86 import CR4_PKS
from support.kernels import companion
from support.pks import health
from support.process import run

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

HERE = Path(__file__).parent
Q35 = ("-machine", "q35", "-device", "intel-iommu,intremap=on,eim=on")
MC_ACTION_REQUIRED_LOAD = 0xBD80000000000134  # valid, uncorrected, with an address
MC_IN_PROGRESS_AT_IP, MC_PHYSICAL_PAGE = 0x7, 0x8C


def program(name: str, directory: Path, *options: str) -> dict[str, Path]:
    return {f"/bin/{name}": health.compiled(HERE / f"{name}.c", directory, *options)}


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    directory = tmp_path_factory.mktemp("machine")
    files = program("ia32", directory, "-m32") | program("huge_pages", directory)
    options = [*Q35, "-device", "ahci,id=ahci"]
    for name, device in (("nvme", "nvme,serial=1"), ("sata", "ide-hd,bus=ahci.0")):
        run("/sbin/mke2fs", "-Fq", "-t", "ext4", directory / name, "16M")
        options += ["-drive", f"if=none,id={name},format=raw,file={directory / name}"]
        options += ["-device", f"{device},drive={name}"]
    options += ["-netdev", "user,id=net,restrict=on", "-device", "e1000,netdev=net,romfile="]
    with companion.boot(
        "intel_iommu=on hugepagesz=1G hugepages=1 hugepagesz=2M hugepages=2",
        modules=["nvme", "ahci", "sd_mod", "e1000", "ext4", "crc32c_generic", "msr"],
        files=files,
        tree=companion.unconfined_modules(),
        policy=None,
        memory_mib=2560,
        qemu_options=options,
    ) as running:
        yield running


@pytest.fixture
def machine(guest):
    yield guest
    health.assert_sound(guest)


def test_an_intel_cpu_clears_its_buffers_and_uses_x2apic(machine):
    assert "GenuineIntel" in machine.check("cat /proc/cpuinfo")
    assert "Clear CPU buffers" in machine.check("cat /sys/devices/system/cpu/vulnerabilities/mds")
    assert re.search(r"Switched APIC routing to: \w+ x2apic", str(machine.log()))
    assert companion.status(machine)["dma"] == "confined"
    # Each interrupt ends with a write to an MSR.
    assert int(companion.status(machine)["gate-wrmsr"]) > 10


def test_memory_types_can_be_set(machine):
    assert "x86/PAT: Configuration [0-7]: WB  WC" in str(machine.log())
    machine.check("echo 'base=0x4000000000 size=0x100000 type=write-through' >/proc/mtrr")
    assert "write-through" in machine.check("cat /proc/mtrr")


@pytest.mark.parametrize("address", [0, 0x8000, 0xB8000])
def test_dev_mem_reads_the_first_mib_and_refuses_to_write_it(machine, address):
    assert machine.check(f"dd if=/dev/mem bs=1 count=4 skip={address} 2>/dev/null | wc -c") == "4\n"
    for command in (
        f"dd if=/dev/zero of=/dev/mem bs=1 count=1 seek={address}",
        f"devmem {address} 8 0",
    ):
        assert machine.run(command, timeout=30).status == 1


def test_boot_options_mean_what_they_say_or_name_themselves():
    with companion.boot("bulkhead.learn=0 bulkhead.jit=0", memory_mib=256) as guest:
        status = companion.status(guest)
        assert (status["state"], status["jit"]) == ("protected", "shut")
    with companion.boot("bulkhead.journal=1G", memory_mib=256) as guest:
        assert "lower bulkhead.journal=" in companion.status(guest)["state"]


def test_threads_of_a_32_bit_program_keep_their_tls(machine):
    assert machine.check("taskset 1 ia32; ia32") == "32 bits: 1 2 3 4\n" * 2


@pytest.mark.parametrize("kind", ["transparent", "2M", "1G"])
def test_huge_pages_work_and_are_counted(machine, kind):
    output = machine.check(f"huge_pages {kind}")
    assert "\nproblems: 0\n" in output
    assert bool(re.search(r"AnonHugePages: +2048 kB", output)) == (kind == "transparent")


@pytest.mark.parametrize(("drivers", "disk"), [("nvme", "nvme0n1"), ("ahci sd_mod", "sda")])
def test_a_disk_keeps_what_is_written(machine, drivers, disk):
    machine.check(f"load crc32c_generic ext4 {drivers}")
    companion.wait_until(machine, f"[ -b /dev/{disk} ]")
    mount = f"mount -t ext4 /dev/{disk} /mnt"
    machine.check(f"{mount}; cp /bin/busybox /mnt; umount /mnt; echo 3 >/proc/sys/vm/drop_caches")
    machine.check(f"{mount}; cmp /bin/busybox /mnt/busybox; umount /mnt")


def test_e1000_gets_an_address(machine):
    output = machine.check("load e1000; ip link set eth0 up; udhcpc -n -q -t 20 -i eth0")
    assert "lease of 10.0.2.15 obtained" in output


def test_parked_siblings_have_their_keys():
    threads = ("-smp", "4,cores=2,threads=2")
    options = {"cpus": 4, "memory_mib": 256, "qemu_options": threads, "modules": ["dummy"]}
    with companion.boot("nosmt", **options) as guest:
        # The monitor makes no text until the parked CPUs have flushed their TLBs too.
        guest.check("load dummy; rmmod dummy")
        assert guest.check("cat /sys/devices/system/cpu/offline") == "1,3\n"
        assert [bool(cpu["CR4"] & CR4_PKS) for cpu in guest.monitor.cpus()] == [True] * 4
        assert guest.run("echo on >/sys/devices/system/cpu/smt/control").status != 0
        health.assert_no_sequence_outside_monitor(guest, companion.bzimage())
        health.assert_sound(guest)


def madt(cpus: int) -> bytes:
    """The body of an ACPI table that lists so many CPUs, and QEMU's I/O APIC with its timer."""
    processors = (struct.pack("<BBxxIII", 9, 16, number, 1, number) for number in range(cpus))
    io_apic = struct.pack("<BBxxII", 1, 12, 0xFEC00000, 0) + struct.pack("<BBxxIxx", 2, 10, 2)
    return struct.pack("<II", 0xFEE00000, 1) + b"".join(processors) + io_apic


def test_over_512_possible_cpus_are_no_obstacle(tmp_path):
    """So many real ones would take too long to start."""
    (tmp_path / "madt").write_bytes(madt(600))
    options = *Q35, "-smp", "2,maxcpus=600", "-acpitable", f"sig=APIC,data={tmp_path}/madt"
    with companion.boot("acpi_apic_instance=2 maxcpus=2", qemu_options=options) as guest:
        assert guest.check("cat /sys/devices/system/cpu/possible") == "0-599\n"
        health.assert_sound(guest)


def test_a_machine_check_in_a_copy_from_user_space_kills_only_the_process(tmp_path):
    # QEMU stops inside a `rep` only if it counts instructions.
    options = {"cpus": 1, "memory_mib": 256, "qemu_options": ("-icount", "shift=2")}
    with companion.boot(files=program("copying", tmp_path), **options) as guest:
        guest.check("(copying >/tmp/page || echo $? >/tmp/status) >/dev/null 2>&1 &")
        companion.wait_until(guest, "[ -s /tmp/page ]")
        virtual, physical = map(int, guest.check("cat /tmp/page").split())

        def inject_if_copying() -> bool:
            with guest.monitor.paused():
                (cpu,) = guest.monitor.cpus()
                is_copying = cpu["CPL"] == 0 and virtual < cpu["RSI"] < virtual + 4000
                if is_copying:
                    bank = MC_ACTION_REQUIRED_LOAD, MC_IN_PROGRESS_AT_IP, physical, MC_PHYSICAL_PAGE
                    guest.monitor._ask(f"mce 0 1 {' '.join(map(hex, bank))}")
            return is_copying

        assert any(inject_if_copying() for _ in range(5000))
        companion.wait_until(guest, "! pidof copying")
        assert f"Memory failure: {physical >> 12:#x}" in str(guest.log())
        health.assert_sound(guest)


def test_policies_are_refused_while_slab_caches_are_merged():
    with companion.boot("slab_merge", modules=["dummy"], memory_mib=128) as guest:
        assert "boot with slab_nomerge" in str(guest.log())
        assert guest.run("load dummy").status != 0
        assert companion.status(guest)["state"] == "protected"


def test_grants_hold_for_objects_that_kfence_guards():
    sampling = "kfence.sample_interval=1 kfence.burst=50"
    with companion.boot(sampling, modules=["dummy"], memory_mib=256) as guest:
        guest.check("mount -t debugfs debugfs /sys/kernel/debug; load dummy")
        guest.check(
            """for i in $(seq 30); do
                ip link add d$i type dummy; ip address add 10.0.$i.1/24 dev d$i
                ip link set d$i up; ping -c 1 -w 1 -W 1 -i 0.01 10.0.$i.2 >/dev/null &
            done; wait"""
        )
        statistics = guest.check("cat /sys/kernel/debug/kfence/stats")
        assert int(re.search(r"total allocations: (\d+)", statistics)[1]) > 100
        health.assert_sound(guest)
