"""Wording that the text reports share."""

from collections.abc import Sequence

from ..findings import Finding
from ..results import Skipped
from .layout import counted

PATHS_PER_REASON = 5


def position(section: str, offset: int) -> str:
    return f"{section}+{offset:#x}"


def site(finding: Finding) -> str:
    where = position(finding.section, finding.offset)
    return f"{finding.symbol} ({where})" if finding.symbol not in ("", where) else where


def not_scanned(skipped: Sequence[Skipped]) -> list[str]:
    paths_by_reason: dict[str, list[str]] = {}
    for entry in skipped:
        paths_by_reason.setdefault(entry.reason, []).append(entry.path)
    lines = []
    for reason, paths in paths_by_reason.items():
        lines += [f"  {path}: {reason}" for path in paths[:PATHS_PER_REASON]]
        if rest := paths[PATHS_PER_REASON:]:
            lines.append(f"  and {counted(len(rest), 'more file')} for the same reason")
    return ["Not scanned:", *lines] if lines else []
