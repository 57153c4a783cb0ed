"""The verdicts as text, and as an exit status."""

from collections import Counter

from bulkhead_verify.check.verdict import Verdict

SAME, DIFFERENT, INCOMPLETE = range(3)


def exit_status(verdicts: list[Verdict]) -> int:
    if any(verdict.error for verdict in verdicts):
        return INCOMPLETE
    return DIFFERENT if any(verdict.differences for verdict in verdicts) else SAME


def lines(verdicts: list[Verdict]) -> list[str]:
    differences = [f"  {v.path}: {difference}" for v in verdicts for difference in v.differences]
    errors = sum(verdict.error is not None for verdict in verdicts)
    skipped = sum(verdict.skipped for verdict in verdicts)
    headline = {
        SAME: "SAME: no difference in behaviour was found",
        DIFFERENT: f"DIFFERENT: {_count(len(differences), 'difference')}",
        INCOMPLETE: f"INCOMPLETE: {_count(errors, 'file')} could not be compared",
    }
    text = [headline[exit_status(verdicts)], *differences, ""]
    text.append(
        f"Compared {_count(len(verdicts) - skipped - errors, 'file')}: "
        f"{_count(sum(v.edits for v in verdicts), 'way')} into edited code, "
        f"{_count(sum(v.runs for v in verdicts), 'run')} against the original, "
        f"{_count(sum(v.gates for v in verdicts), 'gate')}."
    )
    if identical := sum(verdict.is_identical for verdict in verdicts):
        text.append(f"Unchanged, and only searched for sequences: {_count(identical, 'file')}.")
    if skipped:
        text.append(f"Unchanged, and not kernel code: {_count(skipped, 'file')}.")
    if exit_status(verdicts) == SAME:
        left = sum((verdict.sequences_left for verdict in verdicts), Counter[str]())
        text.append(f"Sequences left: {left.total():,}")
        text += [f"  {count:>7,}  {reason}" for reason, count in sorted(left.items())]
    return text


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
