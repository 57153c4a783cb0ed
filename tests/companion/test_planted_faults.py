"""Faults that are planted in real modules change nothing outside their rights once confined."""

from collections import Counter

import pytest

from support.faults import experiment
from support.pks.trials import ENFORCEMENTS

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

FAULTS = 100


def test_a_far_store_is_contained(tmp_path):
    """Few of the other faults leave the module's rights, so these make a better sample."""
    for trial in experiment.run(45, tmp_path, "checks", ("minix",), is_far=True):
        assert not trial.confined.has_changed_outside, trial
        # The control: with nothing to stop it, the same fault does.
        if trial.logged.has_changed_outside:
            return
    pytest.fail("no fault changed memory outside the module")


@pytest.mark.accept
@pytest.mark.parametrize("enforce", ENFORCEMENTS)
def test_no_fault_changes_memory_outside_a_confined_module(tmp_path, enforce):
    trials, tally = [], Counter()
    for trial in experiment.run(FAULTS, tmp_path, enforce):
        print(trial, flush=True)
        trials.append(trial)
        for kind in (trial.fault.kind, "all"):
            tally[kind, "planted"] += 1
            tally[kind, "noticed"] += trial.confined.is_noticed
            tally[kind, "changed unconfined"] += trial.logged.has_changed_outside
            tally[kind, "changed confined"] += trial.confined.has_changed_outside
            tally[kind, "survived unconfined"] += trial.unconfined.has_survived
            tally[kind, "survived confined"] += trial.confined.has_survived
    print(
        *(f"{kind}, {what}: {number}" for (kind, what), number in sorted(tally.items())), sep="\n"
    )

    assert len(trials) == FAULTS
    # The control: with nothing to stop them, some of the same faults do.
    assert tally["all", "changed unconfined"] > 0
    assert tally["all", "changed confined"] == 0
