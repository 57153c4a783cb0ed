"""How much shared memory a policy lets its module write."""

from .locked import merged
from .model import WHOLE, Policy


def describe(policy: Policy) -> str:
    """Sum the grants up in words. A grant is for every object of its kind, so kinds are counted."""
    writes = merged(policy.writes)
    whole = sorted({write.target for write in writes if write.end >= WHOLE})
    parts = [write for write in writes if write.target not in whole]
    kinds = len({write.target for write in parts})
    phrases = []
    if parts:
        objects = "1 kind" if kinds == 1 else f"{kinds} kinds"
        phrases.append(f"{sum(it.length for it in parts):,} bytes in {objects} of shared object")
    if whole:
        phrases.append(f"all or the rest of {', '.join(whole)}")
    return f"it can write {', and '.join(phrases) or 'no shared memory but what it is lent'}"
