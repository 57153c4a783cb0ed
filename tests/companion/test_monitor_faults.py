"""A page fault that has taken tables from the pool may find that another thread was first."""

from pathlib import Path

import pytest

from support.kernels import companion
from support.process import run

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

ROUNDS = 20


def test_threads_that_race_to_link_a_table_lose_no_store_and_no_table(tmp_path):
    program, source = tmp_path / "racing_faults", Path(__file__).with_name("racing_faults.c")
    run("gcc", "-O2", "-Wall", "-Werror", "-static", "-pthread", source, "-o", program)
    # Then a thread can be preempted between allocating the tables and linking them.
    command_line = "preempt=full sysctl.vm.overcommit_memory=1 transparent_hugepage=never"
    with companion.boot(command_line, files={"/bin/racing_faults": program}) as guest:
        quiet, before = guest.log(), companion.status(guest)
        guest.check(f"racing_faults {ROUNDS}", timeout=300)
        # An idle CPU keeps the last address space that it ran.
        guest.check("taskset 1 /bin/true; taskset 2 /bin/true")
        after = companion.status(guest)

        assert (after["state"], after["violations"]) == ("protected", "0")
        # The kernel warns of a process that exits with pages or tables still counted.
        assert guest.log().warnings_beyond(quiet, expected=()) == []
        # Each of the 300 races of a round would cost at least one, if it leaked.
        assert int(after["pool-tables-used"]) - int(before["pool-tables-used"]) < ROUNDS / 2
