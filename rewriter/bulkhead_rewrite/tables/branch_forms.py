"""Tables whose sites the kernel points at one of a few foreseeable places."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ..cells import ANY, Addresses
from .table import Entry, Form, Table, row_of

if TYPE_CHECKING:
    from ..draft import Draft
    from ..patterns import PatternSet


class BranchTable(Table):
    """A site is a branch with a 32-bit displacement, which may be redirected or replaced.

    `destinations` works on arrays, so that one description serves the bulk search and the
    check of a single edit.
    """

    longest_site = 6
    replacements: ClassVar[tuple[bytes, ...]] = ()  # constant code that may stand at any site
    cause: ClassVar[str]

    def destinations(self, targets: Addresses, draft: Draft) -> Iterator[tuple[str, Addresses]]:
        """Where branches that now lead to `targets` may be sent instead, with the cause."""
        yield from ()

    def site_size(self, entry: Entry, draft: Draft) -> int:
        return 5 if draft.read(entry.site, 1) in (b"\xe8", b"\xe9") else 6

    def forms(self, entry: Entry, draft: Draft) -> Iterator[Form]:
        end = entry.site + self.site_size(entry, draft)
        for cause, targets in self.destinations(np.array([draft.rel32_target(end - 4)]), draft):
            cells = self.program.placement.distance(end, int(targets[0]))
            yield Form(end - 4, cells, cause, entry=entry)
        for code in self.replacements:
            yield Form(entry.site, code, self.cause, entry=entry)

    def suspects(self, draft: Draft, patterns: PatternSet) -> Addresses:
        sites = self.sites[self.live]
        opcodes = self.program.gather(sites, 0, 1)[:, 0]
        ends = sites + np.where((opcodes == 0xE8) | (opcodes == 0xE9), 5, 6)
        # Only a sequence that is under way can run into a site; the exact matcher decides.
        found = [self._suspect(patterns, self.live, opcodes[:, None], row_of(ANY))]
        found += [self._suspect(patterns, self.live, row_of(*code)) for code in self.replacements]
        for _, targets in self.destinations(self.program.rel32_targets(ends - 4), draft):
            cells = self.program.placement.distances(ends, targets)
            found.append(self.live[patterns.suspect_rows(cells)])
        return np.concatenate(found)
