"""Tables whose sites the kernel points at one of a few foreseeable places."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ..cells import Addresses
from ..x86 import CALL
from .table import Entry, Form, Table

if TYPE_CHECKING:
    from ..draft import Draft
    from ..sieve import Sieve


class BranchTable(Table):
    """A site is a branch with a 32-bit displacement, which may be redirected or replaced.

    `destinations` works on arrays, so that one description serves the bulk search and the
    check of a single edit.
    """

    longest_site = 6
    cause: ClassVar[str]

    @property
    def has_destinations(self) -> bool:
        return self.program.kernel is not None

    def destinations(self, targets: Addresses, draft: Draft) -> Iterator[tuple[str, Addresses]]:
        """Where branches that now lead to `targets` may be sent instead, with the cause."""
        yield from ()

    def destinations_of(self, target: int, draft: Draft) -> list[tuple[str, int]]:
        if target not in self._destinations:
            found = self.destinations(np.array([target]), draft)
            self._destinations[target] = [(cause, targets.item()) for cause, targets in found]
        return self._destinations[target]

    @cached_property
    def _destinations(self) -> dict[int, list[tuple[str, int]]]:
        return {}

    def site_size(self, entry: Entry, draft: Draft) -> int:
        return 5 if draft.read(entry.site, 1) in (b"\xe8", b"\xe9") else 6

    def forms(self, entry: Entry, draft: Draft) -> Iterator[Form]:
        end = entry.site + self.site_size(entry, draft)
        for cause, target in self.destinations_of(draft.rel32_target(end - 4), draft):
            yield Form(end - 4, self.program.placement.distance(end, target), cause, entry=entry)
        for code in self.constant_forms:
            yield Form(entry.site, code, self.cause, entry=entry)

    def _suspect_fields(self, draft: Draft, sieve: Sieve) -> list[int]:
        if not self.has_destinations:
            return []
        sites = self.sites.take(self.live)
        is_long = self.program.bytes_at(sites) | 1 != CALL | 1  # neither call nor jump
        fields = sites + 1 + is_long
        # A field follows an opcode, unless the table is wrong about its sites.
        opcodes = self.program.bytes_at(fields - 1).tobytes()
        if any(byte in opcodes for byte in sieve.patterns.first_bytes):
            return self._suspect_forms(draft, sieve, self.live.tolist())
        found = []
        for _, targets in self.destinations(self.program.rel32_targets(fields), draft):
            found += self._suspect_branches(sieve, self.live, fields + 4, targets)
        return found
