"""The state of the checkout's source, by which a kept result is known to be stale."""

import hashlib
import subprocess
from collections.abc import Sequence

from support.cache import CHECKOUT

REWRITER = ("rewriter", "patterns", "gate-stubs", "pyproject.toml")
TOOL = (*REWRITER, "verify")


def digest(parts: Sequence[str]) -> str:
    """Of the content, so that an uncommitted edit counts and a change to the docs does not."""
    whole = hashlib.sha256()
    for part in parts:
        for path in sorted([CHECKOUT / part, *(CHECKOUT / part).rglob("*")]):
            if path.is_file() and "__pycache__" not in path.parts:
                whole.update(bytes(path.relative_to(CHECKOUT)))
                whole.update(hashlib.sha256(path.read_bytes()).digest())
    return whole.hexdigest()


def revision() -> str:
    """The commit, with `+` if the tool differs from it."""
    commit = _git("rev-parse", "--short", "HEAD") or "unknown"
    return commit + "+" * bool(_git("status", "--porcelain", "--", *TOOL))


def _git(*words: str) -> str:
    command = ["git", "--no-optional-locks", *words]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True).stdout.strip()
