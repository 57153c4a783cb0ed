"""With every module of the tree loaded, no compartment can write another's memory ungranted.

Most of them have no key at any one time, and each key passes through them all. When a key has
stopped a probe, the kernel says whether a grant would have let the module's own store through.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import pytest

from support.kernels import companion
from support.pks import compartments, trials
from support.pks.trials import Driver

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

LEAST_COMPARTMENTS = 160
SHARED_KEYS = 9
MONITOR_VARIABLES = ("nr_compartments", "compartments", "holdings", "stack_area")
# Each writer, and all of whose heap it is granted.
HEAP_GRANTS = {("libchacha", "adiantum"), ("loop", "minix"), ("sch_pie", "sch_fq_pie")}
# A control: this module is given such a grant, on a heap that is never empty.
PLANTED = ("grantee", "ipv6")

# From pairs.c.
Tally = IntEnum("Tally", "DATA HEAP STACK PARKED RESIDENT INHERITED OWN", start=0)
PLACES = (Tally.DATA, Tally.HEAP, Tally.STACK)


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


@pytest.fixture(scope="module")
def crowd(tmp_path_factory) -> Iterator[Crowd]:
    writer, owner = PLANTED
    sources, rules = {"pairs": "pairs.c", writer: "idle.c"}, {writer: f"write heap:{owner} all"}
    built = trials.build(tmp_path_factory.mktemp("pairs"), sources, rules)
    with trials.boot(built, modules=compartments.in_tree_names()) as driver:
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
def test_each_writes_its_own_data_heap_and_stack_and_no_other(crowd, cpu):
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
    assert stopped[Tally.PARKED] + stopped[Tally.RESIDENT] == crowd.size * (crowd.owning - 1)
    assert stopped[Tally.RESIDENT] == crowd.size * (SHARED_KEYS - 1)
    # A heap that is empty just now has no page to probe.
    known = {(*pair, Tally.HEAP) for pair in HEAP_GRANTS}
    assert crowd.granted() - known == {(*PLANTED, Tally.HEAP)}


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


def test_few_grants_lead_past_the_keys_to_the_heap_or_data_of_another():
    """Grants on a stack reach only the frames of the writer's own callers."""
    granted = {"heap": set(), "data": set()}
    for section in companion.policy().read_text().split("\nmodule ")[1:]:
        writer = section.split()[0]
        for kind, owner in re.findall(r"^write (heap|data(?=:\w+:)):(\w+)", section, re.MULTILINE):
            if owner in compartments.in_tree_names():
                granted[kind].add((writer, owner))
    assert granted == {"heap": HEAP_GRANTS, "data": set()}
