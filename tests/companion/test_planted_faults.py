"""Faults that are planted in real modules change nothing outside their rights once confined."""

from collections import Counter

import pytest

from support.faults import experiment

pytestmark = [pytest.mark.kernel, pytest.mark.companion]


@pytest.mark.parametrize(
    ("count", "modules"),
    [(9, ("minix", "brd")), pytest.param(100, None, marks=pytest.mark.accept)],
    ids=["sample", "hundred"],
)
def test_no_fault_changes_memory_outside_a_confined_module(count, modules, tmp_path):
    trials, tally = [], Counter()
    for trial in experiment.run(count, tmp_path, *filter(None, [modules])):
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

    assert len(trials) == count
    # The control: with nothing to stop them, some of the same faults do.
    assert tally["all", "changed unconfined"] > 0
    assert tally["all", "changed confined"] == 0
