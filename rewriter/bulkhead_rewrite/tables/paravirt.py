""".parainstructions: calls through pv_ops that become direct calls (apply_paravirt, until 6.7).

Later kernels list these sites as alternatives, which share `native_target`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..cells import Addresses
from ..program.fixups import NOWHERE
from ..program.program import Program
from ..x86 import CALL, nops
from .table import Entry, Form, Pointer, Table

if TYPE_CHECKING:
    from ..draft import Draft
    from ..sieve import Sieve

_CALL_THROUGH_MEMORY = b"\xff\x15"
_LENGTH = 9


class Paravirt(Table):
    name = ".parainstructions"
    strides = (16,)
    site_pointer = Pointer(0, relative=False)
    longest_site = 16
    has_spans = may_fall_through = True
    constant_forms = (bytes([CALL]), *map(nops, range(longest_site + 1)))

    def is_valid(self) -> bool:
        lengths = self.rows[self.live, _LENGTH]
        return super().is_valid() and bool(((lengths >= 5) & (lengths <= self.longest_site)).all())

    def site_size(self, entry: Entry, draft: Draft) -> int:
        return entry.raw[_LENGTH]

    def forms(self, entry: Entry, draft: Draft) -> Iterator[Form]:
        size = self.site_size(entry, draft)
        distance = self.program.placement.distance(entry.site + 5, native_target(entry.site, draft))
        yield Form(entry.site, [CALL, *distance, *nops(size - 5)], "paravirt call", entry=entry)
        yield Form(entry.site, nops(size), "paravirt no-op", entry=entry)

    def _suspect_fields(self, draft: Draft, sieve: Sieve) -> list[int]:
        sites = self.sites.take(self.live)
        return self._suspect_branches(
            sieve, self.live, sites + 5, native_targets(sites, self.program)
        )


def native_target(site: int, draft: Draft) -> int:
    """The function that a `call *pv_ops+n(%rip)` reaches unless a hypervisor replaces it."""
    kernel = draft.program.kernel
    if not kernel or draft.read(site, 2) != _CALL_THROUGH_MEMORY:
        return NOWHERE
    slot = draft.rel32_target(site + 2)
    return int.from_bytes(kernel.read(slot, 8), "little", signed=True) if slot < 0 else NOWHERE


def native_targets(sites: Addresses, program: Program) -> Addresses:
    """The same for many sites of a program that is unchanged."""
    if not program.kernel:
        return np.full(len(sites), NOWHERE)
    slots = program.rel32_targets(sites + 2)
    is_call = (program.gather(sites, 0, 2) == list(_CALL_THROUGH_MEMORY)).all(axis=1)
    return np.where(is_call & (slots < 0), program.kernel.integers_at(slots, 8), NOWHERE)
