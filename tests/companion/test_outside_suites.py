"""Suites that others wrote give the same results with the modules confined, under enforcement."""

import pytest

from support.suites import cases, programs, running

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

LEAST_PASSING = 300


def passing(chosen, mode, directory, trees) -> set[str]:
    outcomes = list(running.run_all(chosen, mode, directory, trees))
    assert [it for it in outcomes if it.violations] == []
    return {it.name for it in outcomes if it.has_passed}


def test_a_sample_passes(tmp_path):
    """The first case of each discipline's and each file system's, which need no long build."""
    first = {}
    for case in cases.all_cases():
        if not case.name.startswith("net") and not case.is_held_out:
            first.setdefault(case.name.rpartition("-")[0], case)
    sample = list(first.values())
    assert len(sample) > 25
    assert passing(sample, "kill", tmp_path, {}) == {case.name for case in sample}


@pytest.mark.accept
def test_all_give_the_same_results(tmp_path):
    trees = {cases.PLACE: programs.networking()}
    expected = passing(cases.all_cases(), "unconfined", tmp_path, trees)
    print(f"{len(expected)} of {len(cases.all_cases())} pass unconfined")
    assert len(expected) >= LEAST_PASSING
    chosen = [case for case in cases.all_cases() if case.name in expected]
    assert passing(chosen, "kill", tmp_path, trees) == expected
