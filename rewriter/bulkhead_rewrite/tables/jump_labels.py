"""__jump_table: static keys, each a no-op or a jump of the same size (__jump_label_patch)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..cells import Addresses, Cells, little_endian
from ..x86 import JMP, JMP_SHORT, NOPS
from .table import Entry, Form, Pointer, Table, row_of

if TYPE_CHECKING:
    from ..draft import Draft
    from ..patterns import PatternSet

_SHORT_OPCODES = (JMP_SHORT, NOPS[2][0])
_LONG_OPCODES = (JMP, NOPS[5][0])


class JumpLabels(Table):
    name = "__jump_table"
    bounds = ("__start___jump_table", "__stop___jump_table")
    strides = (16,)
    target_pointer = Pointer(4)
    longest_site = 5
    branches_to_target = may_fall_through = True

    def is_valid(self) -> bool:
        opcodes = self.program.gather(self.sites[self.live], 0, 1)
        return super().is_valid() and bool(np.isin(opcodes, _SHORT_OPCODES + _LONG_OPCODES).all())

    def site_size(self, entry: Entry, draft: Draft) -> int:
        return 2 if draft.read(entry.site, 1)[0] in _SHORT_OPCODES else 5

    def forms(self, entry: Entry, draft: Draft) -> Iterator[Form]:
        size = self.site_size(entry, draft)
        if size == 2:
            jump: Cells = [JMP_SHORT, *little_endian(entry.target - entry.site - 2, 1)]
        else:
            jump = [JMP, *self.program.placement.distance(entry.site + 5, entry.target)]
        yield Form(entry.site, jump, "static key, jumping", entry=entry)
        yield Form(entry.site, NOPS[size], "static key, falling through", entry=entry)

    def suspects(self, draft: Draft, patterns: PatternSet) -> Addresses:
        is_short = np.isin(self.program.gather(self.sites[self.live], 0, 1)[:, 0], _SHORT_OPCODES)
        found = []
        for rows, opcode, size in (
            (self.live[is_short], JMP_SHORT, 2),
            (self.live[~is_short], JMP, 5),
        ):
            distances = self.program.placement.distances(
                self.sites[rows] + size, self.targets[rows]
            )
            found.append(self._suspect(patterns, rows, row_of(opcode), distances[:, : size - 1]))
            found.append(self._suspect(patterns, rows, row_of(*NOPS[size])))
        return np.concatenate(found)
