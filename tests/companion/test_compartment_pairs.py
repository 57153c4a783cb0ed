"""With every module of the tree loaded, no compartment can write another's memory ungranted.

Where checks hold them, a probe enters each and calls its checks. Where keys do, most have no key at
any one time, and each key passes through them all. When a key has stopped a probe, the kernel says
whether a grant would have let the module's own store through.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from fnmatch import fnmatchcase

import pytest

from support.kernels import companion
from support.pks import compartments, trials
from support.pks.subjects import with_keys
from support.pks.trials import Driver

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

LEAST_COMPARTMENTS = 160
SHARED_KEYS = 9
MONITOR_VARIABLES = ("nr_compartments", "compartments", "holdings", "stack_area")
# The core module of each subsystem, and those that build on it and share its objects.
SUBSYSTEMS = {
    "af_alg": "algif_skcipher",
    "fat": "vfat",
    "jbd2": "ext4",
    "libahci": "ahci",
    "libata": "ahci libahci",
    "mbcache": "ext4",
    "nf_conntrack": "nf_nat nft_ct nft_masq nft_nat",
    "nf_tables": "nft_*",
    "nvme_core": "nvme",
    "scsi_mod": "libata sd_mod",
    "virtio*": "virtio*",
}
# A control: this module is given such a grant, on a heap that is never empty.
PLANTED = ("grantee", "ipv6")

# From pairs.c.
Tally = IntEnum("Tally", "DATA HEAP STACK PARKED RESIDENT INHERITED OWN", start=0)
PLACES = (Tally.DATA, Tally.HEAP, Tally.STACK)


def are_one_subsystem(*pair: str) -> bool:
    return any(
        fnmatchcase(one, core) and fnmatchcase(other, user)
        for one, other in (pair, pair[::-1])
        for core, users in SUBSYSTEMS.items()
        for user in users.split()
    )


@dataclass(frozen=True)
class Crowd:
    driver: Driver
    size: int  # those that can be entered; a module of tables alone cannot
    owning: int  # those that have any memory to write

    def run(self, how: str, cpu: int) -> dict[Tally, int]:
        """How many distinct ordered pairs were stopped. No probe may have gone wrong."""
        # A timer that enters a module, as ipv6's does every two minutes, moves a key and a tally.
        for _ in range(3):
            entries = self.entries()
            failures = self.driver.call(f"pairs:{how}", cpu)
            assert failures == 0, self.driver.check("dmesg | grep pairs:")
            assert compartments.violations(self.driver.guest) == []
            if self.entries() == entries:
                return {which: self.driver.call("pairs:tally", which) for which in Tally}
        raise AssertionError("the modules are never all idle")

    def granted(self) -> set[tuple[str, str, Tally]]:
        """Each writer, owner and place for which a grant leads past the key."""
        found = re.findall(r"granted: (\w+) (\w+) (\d)", self.driver.check("dmesg"))
        return {(writer, owner, Tally(int(place))) for writer, owner, place in found}

    def entries(self) -> int:
        """Probes do not count."""
        return sum(each.entries for each in compartments.read(self.driver.guest).values())


@pytest.fixture(scope="module", params=trials.ENFORCEMENTS)
def enforce(request) -> str:
    return request.param


@pytest.fixture(scope="module")
def crowd(tmp_path_factory, enforce) -> Iterator[Crowd]:
    writer, owner = PLANTED
    sources, rules = {"pairs": "pairs.c", writer: "idle.c"}, {writer: f"write heap:{owner} all"}
    directory, tree = tmp_path_factory.mktemp("pairs"), companion.held_by(enforce)["tree"]
    built = trials.build(directory, sources, rules, enforce=enforce, beside_keyed=enforce == "keys")
    with trials.boot(built, modules=compartments.in_tree_names(), tree=tree) as driver:
        driver.load("pairs", writer)
        compartments.load_all(driver.guest)
        # A page that is about to be freed must not be chosen as a target.
        loaded = compartments.settled(driver.guest)
        variables = (driver.address(f"bulkhead_{name}") for name in MONITOR_VARIABLES)
        size = driver.call("pairs:find_members", *variables)
        assert len(loaded) >= size > LEAST_COMPARTMENTS
        owning = sum(each.pages > 0 for each in compartments.read(driver.guest).values())
        yield Crowd(driver, size, owning)


@pytest.mark.parametrize("cpu", [0, 1])
def test_each_writes_its_own_data_heap_and_stack_and_no_other(crowd, enforce, cpu):
    owners, writers = (
        {place: crowd.driver.call("pairs:owners", place, only_writers) for place in PLACES}
        for only_writers in (False, True)
    )
    assert writers[Tally.STACK] == crowd.size
    assert writers[Tally.DATA] > crowd.size / 2 and writers[Tally.HEAP] > 0

    stopped = crowd.run("sweep", cpu)
    for place in PLACES:
        assert stopped[place] == owners[place] * crowd.size - writers[place], place
    assert stopped[Tally.OWN] == sum(writers.values())
    if enforce == "keys":
        assert stopped[Tally.PARKED] + stopped[Tally.RESIDENT] == crowd.size * (crowd.owning - 1)
        assert stopped[Tally.RESIDENT] == crowd.size * (SHARED_KEYS - 1)
    print(
        f"{crowd.size} writers; {len({grant[:2] for grant in crowd.granted()})} pairs have a grant"
    )
    strangers = {grant for grant in crowd.granted() if not are_one_subsystem(*grant[:2])}
    assert strangers == {(*PLANTED, Tally.HEAP)}


@with_keys
@pytest.mark.parametrize("cpu", [0, 1])
def test_none_writes_the_holder_of_another_key_or_the_last_holder_of_its_own(crowd, cpu):
    pairs = crowd.size * (crowd.size - 1)
    before = int(companion.status(crowd.driver.guest)["rebinds"])
    stopped = crowd.run("walk", cpu)
    assert stopped[Tally.RESIDENT] == pairs
    assert stopped[Tally.OWN] == crowd.size
    # Which key a compartment gets is the monitor's choice, so not every pair comes to share one.
    assert stopped[Tally.INHERITED] > pairs / 2
    rebinds = int(companion.status(crowd.driver.guest)["rebinds"]) - before
    assert rebinds >= stopped[Tally.INHERITED]


def test_only_grants_within_a_subsystem_lead_to_the_heap_or_data_of_another():
    """Grants on a stack reach only the frames of the writer's own callers."""
    pairs = {
        (section.split()[0], other)
        for section in companion.policy().read_text().split("\nmodule ")[1:]
        for other in re.findall(r"^(?:admit |write heap:|write data:(?=\w+:))(\w+)", section, re.M)
    }
    assert ("vfat", "fat") in pairs
    assert [pair for pair in pairs if len(set(pair)) == 2 and not are_one_subsystem(*pair)] == []
