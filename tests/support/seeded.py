"""Hypothesis settings under which every run draws the same examples."""

from hypothesis import HealthCheck, Phase, settings


def seeded(examples: int) -> settings:
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # each example runs the assembler, so shrinking takes minutes
        suppress_health_check=[HealthCheck.too_slow],
    )
