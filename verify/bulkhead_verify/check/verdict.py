"""What a comparison finds."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Difference:
    place: str
    problem: str

    def __str__(self) -> str:
        return f"{self.place}: {self.problem}"


class Unsound(Exception):
    """The kernel would reject or mangle this. In a rewritten file, that is a difference."""

    def __init__(self, place: str, problem: str) -> None:
        super().__init__(place, problem)
        self.difference = Difference(place, problem)


@dataclass
class Verdict:
    """On one pair of files."""

    path: str
    differences: list[Difference] = field(default_factory=list)
    error: str | None = None
    unknown_layout: str | None = None
    """The table that is the reason for the error."""
    skipped: bool = False
    """The two are the same, and are not kernel code."""
    is_identical: bool = False
    """Nothing changed, so there was only the search for sequences to do."""
    edits: int = 0
    runs: int = 0
    gates: int = 0
    is_gated: bool = False
    """The file has gates, or its note says that it was rewritten with them."""
    ungated: list[Difference] = field(default_factory=list)
    """Intended instructions that are left. They are differences only where gates were asked for."""
    types: dict[int, int] = field(default_factory=dict)
    """Each kCFI type's hash in the original and in the rewrite."""
    sequences_left: Counter[str] = field(default_factory=Counter)
    """By the reason that each may stay."""
