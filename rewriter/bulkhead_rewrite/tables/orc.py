""".orc_unwind_ip and .orc_unwind: how to unwind from each address (arch/x86/kernel/unwind_orc.c).

The two tables run in parallel, and an entry lasts until the next one.
"""

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ..cells import Addresses, fits, signed, unsigned
from ..errors import InputError
from ..program.overlay import Journal, Overlay
from ..program.program import Region
from .table import Table

STATE_SIZE = 6
UNDEFINED = 0  # a state is its six bytes as a little-endian number
_FRAME_POINTER, _STACK_POINTER, _FRAME_POINTER_INDIRECT = 4, 5, 8  # ORC_REG_*


class OrcEntry(NamedTuple):
    address: int
    state: int
    row: int = -1


class Orc(Table):
    name = ".orc_unwind_ip"

    def is_valid(self) -> bool:
        states = self.program.region_named(".orc_unwind")
        if not states or states.section.size != len(self.rows) * STATE_SIZE:
            raise InputError(".orc_unwind does not match .orc_unwind_ip; get a fresh copy")
        self.states_region: Region = states
        return True

    @cached_property
    def states(self) -> Addresses:
        padded = np.zeros((len(self.rows), 8), np.uint8)
        padded[:, :STATE_SIZE] = self.program.bytes_of(self.states_region).reshape(-1, STATE_SIZE)
        return padded.view("<i8")[:, 0]

    @cached_property
    def function_entry_state(self) -> int | None:
        """The state just after a call. Its type field is numbered differently from 6.4 on."""
        states = self.states[self.states & 0xFF_FFFF_FFFF == _STACK_POINTER << 32 | 8]
        values, counts = np.unique(states, return_counts=True)
        return int(values[counts.argmax()]) if len(values) else None


class Unwind:
    """The ORC entries of a draft. Without ORC tables every state is undefined and stays so."""

    def __init__(self, table: Orc | None, journal: Journal) -> None:
        self.table = table
        self._journal = journal

    @cached_property
    def entries(self) -> Overlay[OrcEntry]:
        table = self.table
        assert table
        return Overlay(
            table.sites,
            lambda row: OrcEntry(int(table.sites[row]), int(table.states[row]), row),
            attrgetter("address"),
            self._journal,
        )

    def state_at(self, address: int) -> int:
        if not self.table:
            return UNDEFINED
        found = self.entries.last_at_or_before(address)
        placement = self.table.program.placement
        if not found or not placement.is_fixed(address, found[0].address):
            return UNDEFINED
        # The kernel sorts an undefined entry before a real one at the same address.
        return max(found, key=lambda entry: entry.state != UNDEFINED).state

    def changes(self, start: int, end: int) -> list[int]:
        """The addresses after `start` at which the state changes."""
        entries = self.entries.between(start + 1, end) if self.table else ()
        return sorted({entry.address for entry in entries})

    def assign(self, start: int, end: int, states: Sequence[tuple[int, int]]) -> None:
        """Give a range new states, from each listed address on. What follows keeps its own."""
        if not self.table:
            return
        following = self.state_at(end)
        for entry in self.entries.between(start, end):
            self.entries.remove(entry)
        current = self.state_at(start)
        for address, state in states:
            if state != current:
                self.entries.add(OrcEntry(address, state))
                current = state
        if following != current and not self.entries.between(end, end + 1):
            self.entries.add(OrcEntry(end, following))


def allows_pushes(state: int) -> bool:
    """Whether the stack is known to be usable, and the unwinder can be told about a push."""
    bases = (_STACK_POINTER, _FRAME_POINTER, _FRAME_POINTER_INDIRECT)
    return state >> 32 & 15 in bases and fits(signed(state, 2) + 256, 2)


def after_pushing(state: int, depth: int) -> int:
    if state >> 32 & 15 != _STACK_POINTER:
        return state
    return state & ~0xFFFF | unsigned(signed(state, 2) + depth, 2)
