"""Modules that no rule was written from work once `confine` has been run on them."""

import pytest

from support.unseen import pool, trial

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

# The drawn one that is quickest to build.
SAMPLE = next(it for it in pool.drawn() if "*" not in it.sources)


@pytest.mark.parametrize(
    "candidate",
    [pytest.param(it, marks=[pytest.mark.accept] * (it != SAMPLE)) for it in pool.drawn()],
    ids=lambda it: it.name,
)
def test_a_drawn_module_passes_its_workload(candidate, tmp_path):
    trial.run_workload(candidate, tmp_path)


@pytest.mark.accept
@pytest.mark.parametrize("candidate", pool.drawn(), ids=lambda it: it.name)
def test_its_workload_passes_unconfined(candidate, tmp_path):
    trial.run_workload(candidate, tmp_path, is_confined=False)
