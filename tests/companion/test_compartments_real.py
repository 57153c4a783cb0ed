"""dummy, brd, loop, minix, nf_tables and ipv6 work confined, and leave nothing behind."""

import hashlib
import random
import re
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from bulkhead_verify.vm import host
from support.kernels import companion
from support.pks import compartments, trials
from support.pks.monitor_records import Records

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

WORK = Path(__file__).parent / "real_work"
REAL = ("dummy", "brd", "loop", "minix", "nf_tables", "ipv6")
LIBRARIES = ("crc32c_generic", "libcrc32c", "nfnetlink")
SIZES = {"tiny": 1, "block": 1024, "small": 7169, "medium": 50_001, "large": 290_000}
PAYLOADS = {name: random.Random(name).randbytes(size) for name, size in SIZES.items()}
POOLED_BYTES = 16 << 10  # a stack and its shadow
WARM_UP_CYCLES = 3
# Slabs that are partly used and the per-CPU lists of free pages come and go by this much.
NOISE_KIB = 384


@contextmanager
def booted():
    files = {
        **{f"/bin/{script.stem}": script for script in WORK.glob("*.sh")},
        **{f"/payloads/{name}": content for name, content in PAYLOADS.items()},
        "/rules.nft": WORK / "rules.nft",
    }
    programs = map(host.program, ("ip", "nft", "mkfs.minix", "fsck.minix"))
    with companion.boot(modules=[*LIBRARIES, *REAL], files=files, programs=programs) as guest:
        assert companion.status(guest)["state"] == "protected"
        quiet = guest.log()
        try:
            yield guest
        finally:  # A violation explains any other failure.
            assert not (log := compartments.violations(guest)), "\n".join(log)
        assert guest.log().warnings_beyond(quiet, expected=()) == []


def checksums(guest, directory: str) -> dict[str, str]:
    lines = guest.check(f"cd {directory}; sha256sum *").splitlines()
    return {name: digest for digest, name in map(str.split, lines)}


def counter(guest, name: str) -> tuple[int, int]:
    listing = guest.check("nft list ruleset")
    found = re.search(rf'packets (\d+) bytes (\d+) \w+ comment "{name}"', listing)
    return int(found[1]), int(found[2])


def sent_by_dummy(guest) -> int:
    return int(guest.check("cat /sys/class/net/dummy0/statistics/tx_bytes"))


def test_files_cross_two_disks_and_a_firewall_intact():
    with booted() as guest:
        before = compartments.load_all(guest, [*LIBRARIES, *REAL])
        guest.check("setup")
        unsent = sent_by_dummy(guest)
        guest.check("""
            round_trip 0 large tiny & first=$!
            round_trip 1 block medium small & second=$!
            cd /run/netns
            nsenter -nclient ping -c 5 -i 0.2 -W 1 -s 1111 2001:db8:dead::1 | grep ' 0 packets rec'
            nsenter -nserver httpd -p '[::]:8081' -h /payloads
            if nsenter -nclient nc -w 2 2001:db8:5::17 8081; then exit 1; fi
            wait $first
            wait $second
            kill $(pidof httpd)
            while pidof httpd; do sleep 0.1; done
        """)
        guest.check("""
            umount /mnt/server /mnt/client
            losetup /dev/loop6 /client.img
            echo 3 >/proc/sys/vm/drop_caches
            fsck.minix -f /dev/ram7
            fsck.minix -f /dev/loop6
            mount -t minix -o ro /dev/ram7 /mnt/server
            mount -t minix -o ro /dev/loop6 /mnt/client
        """)

        expected = {name: hashlib.sha256(data).hexdigest() for name, data in PAYLOADS.items()}
        assert checksums(guest, "/mnt/client") == expected
        assert checksums(guest, "/mnt/server/incoming") == expected
        assert counter(guest, "downloaded")[1] > sum(SIZES.values())
        assert counter(guest, "uploaded")[1] > sum(SIZES.values())
        assert counter(guest, "refused")[0] > 0
        assert counter(guest, "discarded") == (5, 5 * (40 + 8 + 1111))
        assert sent_by_dummy(guest) - unsent > 5 * 1111

        after = compartments.read(guest)
        for name in REAL:
            print(name, after[name])
            assert after[name].action == "kill"
            assert after[name].entries >= before[name].entries + 5
            assert after[name].exits > before[name].exits


def holdings(guest, records: Records) -> dict[str, int]:
    """What the monitor counts, less the pool of stacks and the heap of ipv6, which stay in use."""
    companion.wait_for_init_sections(guest)
    status, loaded = companion.status(guest), compartments.read(guest)
    ipv6 = loaded["ipv6"]
    return {
        "compartments": int(status["compartments"]),
        "pages": int(status["compartment-pages"]) - ipv6.pages,
        "overhead": int(status["compartment-overhead-bytes"])
        - POOLED_BYTES * int(status["pooled-stacks"]),
        "abandoned pages": int(status["abandoned-heap-pages"]),
        "text pages": int(status["module-text-pages"]),
        # One that leads to the kernel is shared, and lasts as long as the kernel does.
        "veneers": len(records.veneers_to_modules()),
    }


def settled(measure):
    """Some memory is freed by work items, after a grace period."""
    last = None
    for _ in range(30):
        time.sleep(1)
        if last == (last := measure()):
            return last
    raise AssertionError(f"still changing: {last}")


def memory_kib(guest) -> dict[str, int]:
    """In use, so without the empty slabs and the free pages that each CPU keeps at hand."""
    text = guest.check(
        "sleep 2; echo 3 >/proc/sys/vm/drop_caches\n"
        "for cache in /sys/kernel/slab/*; do echo 1 >$cache/shrink; done\n"
        "cat /proc/meminfo /proc/zoneinfo"
    )
    info = {name: int(kib) for name, kib in re.findall(r"^(\w+): +(\d+) kB", text, re.MULTILINE)}
    on_lists = 4 * sum(map(int, re.findall(r"count: +(\d+)", text)))
    return {
        "all": info["MemTotal"] - info["MemFree"] - on_lists,
        **{name: info[name] for name in ("Slab", "VmallocUsed", "Percpu")},
    }


@pytest.mark.parametrize("cycles", [10, pytest.param(100, marks=pytest.mark.accept)])
def test_loading_and_unloading_leaks_nothing(cycles):
    with booted() as guest:
        records = Records(guest)
        compartments.load_all(guest, ["ipv6"])
        baseline = settled(lambda: holdings(guest, records))
        guest.check(f"cycle {WARM_UP_CYCLES}")
        memory_before, ipv6_before = memory_kib(guest), compartments.read(guest)["ipv6"]

        guest.check(f"cycle {cycles}", timeout=60 * cycles)
        memory, ipv6 = memory_kib(guest), compartments.read(guest)["ipv6"]
        drift = {name: memory[name] - memory_before[name] for name in memory}
        print(f"{baseline=}\n{drift=}\n{ipv6_before=}\n{ipv6=}")

        assert settled(lambda: holdings(guest, records)) == baseline
        assert max(drift.values()) <= NOISE_KIB
        # Its heap keeps an empty page of each size, and no more.
        assert ipv6.pages <= ipv6_before.pages + 4

        # The same measures do see modules that have not gone.
        compartments.load_all(guest, [*LIBRARIES, *REAL])
        held = holdings(guest, records)
        growing = held.keys() - {"veneers", "abandoned pages"}
        assert all(held[name] > baseline[name] for name in growing)
        assert memory_kib(guest)["all"] - memory["all"] > NOISE_KIB


def test_an_object_that_a_module_leaves_behind_is_counted_until_it_is_freed(tmp_path):
    built = trials.build(tmp_path, {"forgetful": "forgetful.c"}, {"forgetful": ""})
    with trials.boot(built) as driver:

        def abandoned() -> int:
            return int(companion.status(driver.guest)["abandoned-heap-pages"])

        addresses = driver.check("load forgetful; cat /sys/module/forgetful/parameters/forgotten")
        assert abandoned() == 0
        driver.check("rmmod forgetful")
        for left, address in zip((2, 1), addresses.split(","), strict=True):
            assert abandoned() == left
            driver.call("core:core_free", int(address))
        assert abandoned() == 0
