"""The part of a policy that shapes a confined module."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class BoundaryRules:
    """The build that a policy is bound to, and the names that may cross the module's boundary.

    Grants are left out, so that editing them neither changes the module nor misses the cache.
    """

    module: str
    sha256: str | None
    entries: tuple[str, ...]
    exits: tuple[str, ...]
    inline: tuple[str, ...]
    is_checked: bool = False
    path: str = field(default="", repr=False)  # only for messages; the cache's key is the repr
