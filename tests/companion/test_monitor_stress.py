"""All kinds of work at once leave no violation, no warning and no protected page behind."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import pytest

from bulkhead_verify.vm import host
from support.kernels import companion
from support.pks import loading_modules
from support.pks.monitor_records import Records
from support.process import run

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

HERE = Path(__file__).parent
WORK = {"processes", "memory", "tmpfs", "minix", "ipv4", "ipv6", "modules", "veneers", "preemption"}
# They cannot unload, or the others need them.
RESIDENT = ("crc32c_generic", "libcrc32c", "nfnetlink", "ipv6")
# As on a stock kernel, tables for vmalloc space stay. Its addresses are reused once 64 MiB of them
# are free, so they level off. This many map 256 MiB.
MOST_NEW_KERNEL_TABLES = 128


@pytest.fixture(scope="module")
def boot(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stress")
    program = directory / "stress"
    options = ("-O2", "-Wall", "-Werror", "-static", "-pthread")
    run("gcc", *options, *HERE.glob("stress/*.c"), "-o", program)
    loading_modules.build(directory, "hidden", "retargeted")
    modules = [
        *RESIDENT,
        *("dummy", "nf_tables", "brd", "minix"),
        *directory.glob("rewritten/*.ko"),
        companion.build_module(HERE / "leaking_module", directory / "leaking"),
    ]
    files = {"/bin/stress": program, "/bin/mixed": HERE / "stress/mixed.sh"}

    @contextmanager
    def booted(command_line=""):
        programs = [host.program("mkfs.minix")]
        with companion.boot(
            command_line,
            modules=modules,
            files=files,
            programs=programs,
            tree=companion.unconfined_modules(),
            policy=None,
        ) as guest:
            assert companion.status(guest)["state"] == "protected"
            # The first module from outside the tree taints the kernel, with a warning.
            guest.check(f"load {' '.join(RESIDENT)} hidden; rmmod hidden")
            yield guest

    return booted


class Balance:
    """Protected pages and veneers, beside what they were at the start."""

    def __init__(self, guest) -> None:
        self.guest, self.records = guest, Records(guest)
        self.resident = self.records.modules().values()
        self.kernel_tables = self.records.kernel_tables()
        self.start = next(self.counts())

    def counts(self) -> Iterator[dict[str, int]]:
        """Each that the next confirms: the kernel can take a table in the middle of a count."""
        samples = (self.count() for _ in range(20))
        return (count for count, again in pairwise(samples) if count == again)

    def count(self) -> dict[str, int]:
        companion.wait_for_init_sections(self.guest)
        census = self.guest.check("stress census 0")
        assert "\nproblems: 0\n" in census, census[:400]
        figures = {name: int(n) for name, n in re.findall(r"^(\S+): (\d+)$", census, re.MULTILINE)}
        used = figures["pool-tables-used"]
        # VmPTE leaves out the root.
        owned = sum(int(kib) // 4 + 1 for kib in re.findall(r"VmPTE:\s+(\d+) kB", census))
        return {
            "text pages": figures["module-text-pages"],
            "unreachable tables": used - figures["tables"],
            "tables of neither the kernel nor a process": (
                used - self.records.kernel_tables() - owned
            ),
            "veneers": sum(
                not any(target in module for module in self.resident)
                for target in self.records.veneers_to_modules()
            ),
        }

    def leaks(self, *expected: str) -> dict[str, int]:
        """What has not come back. Any but these get time, since some wait for a grace period."""
        leaks = None
        for now in self.counts():
            leaks = {name: now[name] - was for name, was in self.start.items() if now[name] != was}
            if leaks.keys() <= set(expected):
                break
            time.sleep(0.25)
        assert leaks is not None, "no two counts agree"
        return leaks


def mix(guest, seconds: int) -> dict[str, int]:
    output = guest.check(f"mixed {seconds}", timeout=seconds + 300)
    rounds = {name: int(count) for name, count in map(str.split, output.splitlines())}
    assert rounds.keys() == WORK
    return rounds


@pytest.mark.parametrize("seconds", [30, pytest.param(600, marks=pytest.mark.accept)])
def test_mixed_work_leaves_nothing_behind(boot, seconds):
    with boot() as guest:
        balance, quiet = Balance(guest), guest.log()
        before = companion.status(guest)
        rounds = mix(guest, seconds)
        leaks, after = balance.leaks(), companion.status(guest)
        new_kernel_tables = balance.records.kernel_tables() - balance.kernel_tables
        print(f"{rounds=}\n{before=}\n{after=}\n{new_kernel_tables=}")

        assert min(rounds.values()) > seconds // 120
        assert int(after["monitor-entries"]) - int(before["monitor-entries"]) > sum(rounds.values())
        assert after["violations"] == "0", guest.check("cat /sys/kernel/bulkhead/log")
        assert guest.log().warnings_beyond(quiet, expected=()) == []
        assert leaks == {}
        assert new_kernel_tables <= MOST_NEW_KERNEL_TABLES


def test_each_kind_of_leak_is_noticed_and_so_is_a_wrong_result(boot):
    with boot() as guest:
        balance = Balance(guest)
        guest.check("load retargeted; echo 0x300f >/sys/module/retargeted/parameters/aim_site")
        assert balance.leaks("text pages", "veneers").keys() == {"text pages", "veneers"}
        guest.check("rmmod retargeted")
        assert balance.leaks() == {}

        guest.check("insmod /modules/leaking.ko address_space=1; rmmod leaking")
        ownerless = "tables of neither the kernel nor a process"
        leaks = balance.leaks(ownerless)
        assert leaks.keys() == {ownerless}

        allocator = balance.records.address("pte_alloc_one_kernel")
        guest.check(f"insmod /modules/leaking.ko allocator={allocator}; rmmod leaking")
        expected = {"unreachable tables": 1, ownerless: leaks[ownerless] + 1}
        assert balance.leaks(*expected) == expected

        wrong = guest.run("sed -i s/0x7a300f11/0x7a300f12/ /bin/mixed; mixed 100")
        assert wrong.status == 1
        assert "modules failed in round 1\n" in wrong.output


def test_a_process_that_drains_the_pool_is_killed_and_the_machine_goes_on(boot):
    with boot("bulkhead.tables=4M transparent_hugepage=never") as guest:
        balance, quiet = Balance(guest), guest.log()
        guest.check("stress tables 256")
        for _ in range(2):
            assert guest.run("stress tables 2048").status == 128 + 9
        assert {
            re.sub(r"\[\d+\]", "", text) for text in guest.log().warnings_beyond(quiet, expected=())
        } == {"bulkhead: stress: killed: all 1024 page tables are in use; raise bulkhead.tables="}
        assert balance.leaks() == {}

        # More processes than ever before need tables of other levels than those that came back.
        guest.check("set -o pipefail; sleep 3" + " | sleep 3" * 19)
        assert min(mix(guest, 2).values()) >= 1
        assert balance.leaks() == {}
        assert companion.status(guest)["violations"] == "0"


def test_others_wait_for_the_tables_of_a_killed_process(boot):
    with boot("bulkhead.tables=6M bulkhead.tables=50% transparent_hugepage=never") as guest:
        assert companion.status(guest)["pool-tables"] == "1536"
        guest.check(
            """for cpu in 1 2; do
                (until [ -e /tmp/enough ]; do stress tables 8 || touch /tmp/harmed; done) &
                bystanders="$bystanders $!"
            done
            for round in 1 2 3; do stress tables 4096 || [ $? = 137 ]; done
            touch /tmp/enough
            for bystander in $bystanders; do wait $bystander; done
            [ ! -e /tmp/harmed ]"""
        )
        assert str(guest.log()).count("killed: all 1536 page tables") == 3


def test_a_cgroup_is_charged_for_its_page_tables(boot):
    with boot("transparent_hugepage=never") as guest:
        peak, after = guest.check(
            """mount -t cgroup2 none /sys/fs/cgroup; cd /sys/fs/cgroup
            echo +memory >cgroup.subtree_control; mkdir hog
            sh -c 'echo $$ >hog/cgroup.procs; exec stress tables 2048'
            sleep 2; cat hog/memory.peak hog/memory.current"""
        ).split()
        # Each of its pages has a table to itself.
        assert int(peak) >= 2 * 2048 * 4096 and int(after) < 1024 * 4096
