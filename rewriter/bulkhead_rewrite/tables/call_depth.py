""".call_sites: calls that call-depth tracking sends through the callee's padding (patch_call).

The kernel fills that padding with an instruction that counts the call in a per-CPU variable.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ..cells import OPAQUE, Addresses, Cells, byte_columns, little_endian, sliding
from ..program.fixups import NOWHERE
from ..x86 import CALL, NOP
from .branch_forms import BranchTable
from .layout import site_list
from .table import Form, row_of

if TYPE_CHECKING:
    from ..draft import Draft
    from ..sieve import Sieve

# skl_call_thunk_template: `sarq $5, %gs:call_depth`, RIP-relative since 6.9 and absolute before.
_TEMPLATE = re.compile(rb"\x65\x48\xc1(?:\x3d|\x3c\x25)....\x05", re.DOTALL)
_RELATIVE_SIZE = 9
PADDING_CAUSE = "call-depth accounting in the padding before a function"

# The kernel leaves calls to these alone (skip_addr).
UNCOUNTED = (
    "error_entry",
    "paranoid_entry",
    "xen_error_entry",
    "__switch_to_asm",
    "ret_from_fork",
    "soft_restart_cpu",
    "__fentry__",
    "relocate_kernel",
)


class CallSites(BranchTable):
    name = ".call_sites"
    layouts = site_list("the call")
    cause = "call with call-depth tracking"
    has_destinations = True

    @cached_property
    def _template(self) -> tuple[int, bytes] | None:
        rodata = self.program.is_image and self.program.region_named(".rodata")
        if not rodata:
            return None
        offset = rodata.section.offset
        match = _TEMPLATE.search(self.program.elf.data, offset, offset + rodata.section.size)
        return (rodata.start + match.start() - offset, match[0]) if match else None

    @cached_property
    def padding_size(self) -> int:
        return len(self._template[1]) if self._template else _RELATIVE_SIZE

    @cached_property
    def uncounted(self) -> list[int]:
        names = UNCOUNTED if self.program.kernel else ()
        return [address for address in map(self.program.kernel_symbol, names) if address]

    def destinations(self, targets: Addresses, draft: Draft) -> Iterator[tuple[str, Addresses]]:
        yield self.cause, self.counted(targets)

    def counted(self, callees: Addresses) -> Addresses:
        """Where calls lead once they are counted."""
        is_counted = callees != NOWHERE
        for address in self.uncounted:
            is_counted &= callees != address
        return np.where(is_counted, callees - self.padding_size, callees)

    def padding_form(self, callee: int, draft: Draft) -> Form | None:
        """What the padding before `callee` holds once a counted call leads there."""
        start = callee - self.padding_size
        if not self._template or callee in self.uncounted:
            return None
        if draft.read(start, self.padding_size) != bytes([NOP]) * self.padding_size:
            return None
        template = self._template[1]
        cells: Cells = template
        if len(template) == _RELATIVE_SIZE:
            field = little_endian(self._counter - callee, 4)
            moving = sliding(field, -1) if self._counter_stays else field
            cells = [*template[:4], *moving, *template[8:]]
        return Form(start, cells, PADDING_CAUSE)

    @cached_property
    def _counter(self) -> int:
        assert self._template
        address, code = self._template
        return address + len(code) + int.from_bytes(code[-5:-1], "little", signed=True)

    @property
    def _counter_stays(self) -> bool:
        """Until 6.14 per-CPU addresses count from zero. Later ones slide with the code."""
        return self._counter >= 0

    @cached_property
    def callees(self) -> Addresses:
        """For each live row, the function that it calls."""
        sites = self.sites[self.live]
        is_call = self.program.bytes_at(sites) == CALL
        return np.where(is_call, self.program.rel32_targets(sites + 1), NOWHERE)

    def suspect_paddings(self, callees: Addresses, sieve: Sieve) -> Addresses:
        """Those of `callees` whose padding may hold a sequence at some slide."""
        if not self._template or not len(callees):
            return callees[:0]
        template = self._template[1]
        if len(template) != _RELATIVE_SIZE:
            return callees[:0] if sieve.is_inert(template) else callees
        if not sieve.is_inert((*template[:4], OPAQUE)) or not sieve.is_inert(template[8:]):
            return callees
        before, after = row_of(*template[:4]), row_of(*template[8:])
        if self._counter_stays:
            return callees[sieve.suspect_slides(before, self._counter - callees, -1, after)]
        return callees[np.unique(sieve.suspect_rows(byte_columns(self._counter - callees), after))]
