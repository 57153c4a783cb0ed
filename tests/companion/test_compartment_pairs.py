"""With every module of the tree loaded, no compartment can write another's memory.

Most of them have no key at any one time, and each key passes through them all.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import pytest

from support import companion, compartments, trials
from support.trials import Driver

pytestmark = pytest.mark.kernel

LEAST_COMPARTMENTS = 160
SHARED_KEYS = 9
MONITOR_VARIABLES = ("nr_compartments", "compartments", "holdings", "stack_area")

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
        logged = companion.status(self.driver.guest)["violations"]
        failures = self.driver.call(f"pairs:{how}", cpu)
        assert failures == 0, self.driver.check("dmesg | grep pairs:")
        assert companion.status(self.driver.guest)["violations"] == logged
        return {which: self.driver.call("pairs:tally", which) for which in Tally}


@pytest.fixture(scope="module")
def crowd(tmp_path_factory) -> Iterator[Crowd]:
    built = trials.build(tmp_path_factory.mktemp("pairs"), {"pairs": "pairs.c"}, {})
    with trials.boot(built, modules=compartments.in_tree_names()) as driver:
        driver.load("pairs")
        loaded = compartments.load_all(driver.guest)
        # The pages of init sections are freed a little later, and must not be chosen as targets.
        driver.check("sleep 1")
        variables = (driver.address(f"bulkhead_{name}") for name in MONITOR_VARIABLES)
        size = driver.call("pairs:find_members", *variables)
        assert len(loaded) >= size >= LEAST_COMPARTMENTS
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
