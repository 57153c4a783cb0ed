"""The reasons to leave code alone. Where a check is unsure, it forbids the edit."""

import fnmatch
import re
from bisect import bisect_right
from collections.abc import Container
from functools import cached_property
from typing import NamedTuple

from iced_x86 import Code, FlowControl, Instruction, Mnemonic, OpKind, Register, RegisterExt

from ..base.cells import signed
from ..formats import elf
from ..load.draft import Draft
from ..load.monitor import MARK
from ..load.orphans import in_orphan
from ..load.tables.alternatives import REPLACEMENTS
from ..load.tables.kcfi import PREAMBLE
from ..load.tables.orc import UNDEFINED
from ..load.tables.returns import Returns
from ..load.type_hashes import TypeHashes
from ..patterns.catalog import load_data
from ..scan.gates import monitor_writes
from ..scan.listing import Block, Listing, ends_flow
from .embedded_data import PatchableEntries, function_prefix, in_tls_call
from .ops import Impossible
from .targets import Targets
from .units import Unit

# These depend on their address or on the instruction beside them, or have no 32-bit form.
_IMMOVABLE_NAMES = """
    STI HLT MWAIT MWAITX IRET IRETD IRETQ RETF SYSCALL SYSENTER SYSRET SYSRETQ SYSEXIT SYSEXITQ
    ERETS ERETU SWAPGS VERW INT INT1 INT3 ENDBR32 ENDBR64 XBEGIN LOOP LOOPE LOOPNE JRCXZ JECXZ
    VMLAUNCH VMRESUME VMRUN LSS LFS LGS UD0 UD1
"""
_IMMOVABLE = frozenset(getattr(Mnemonic, name) for name in _IMMOVABLE_NAMES.split())
_CALLS = (FlowControl.CALL, FlowControl.INDIRECT_CALL)
_UNTHUNKED = (FlowControl.RETURN, FlowControl.INDIRECT_BRANCH)


class _Fragile(NamedTuple):
    """A rule of patterns/fragile.toml."""

    symbols: re.Pattern[str]
    exceptions: list[str]
    ranges: list[tuple[int, int]]
    allows: set[str]  # "veneers", "exits" or both
    reason: str


class Obstacles:
    """Decides which code an edit may touch. Each `check_` method raises Impossible with a cause."""

    def __init__(
        self,
        draft: Draft,
        listing: Listing,
        targets: Targets,
        type_hashes: TypeHashes,
        kept: Container[int],
    ) -> None:
        self.draft = draft
        self.binary = draft.binary
        self.listing = listing
        self.targets = targets
        self.type_hashes = type_hashes
        self._routines = targets.uses.routines
        self._patchable = PatchableEntries(self._routines)
        self._kept = kept  # the first bytes of sequences that are to stay where they are
        self._claimed: dict[int, bool] = {}
        self._stretches: dict[Block, list[int]] = {}
        self._reached_from: dict[tuple[Block, int], int] = {}

    def claim(self, start: int, end: int) -> None:
        """Keep later edits out of a range, since the listing no longer describes it."""
        for address in range(start, end):
            self.draft.set(self._claimed, address, True)

    def is_claimed(self, start: int, end: int) -> bool:
        """Tell whether an earlier edit or the monitor owns any byte of a range."""
        is_taken = not self._claimed.keys().isdisjoint(range(start, end))
        return is_taken or self._is_monitors(start, end)

    def _is_monitors(self, start: int, end: int) -> bool:
        return any(start < part.stop and part.start < end for part in self._monitors_parts)

    @cached_property
    def _monitors_parts(self) -> list[range]:
        """The bytes by which the monitor is recognised, and the room kept for it."""
        monitor = self.binary.monitor
        if not monitor:
            return []
        marks = (range(gate, gate + len(MARK)) for gate in monitor.gates.values())
        return [*monitor_writes(self.draft).values(), *marks, monitor.room, monitor.veneers]

    def is_replacement(self, address: int) -> bool:
        """Tell whether an address lies in the section of alternatives' replacements."""
        return self.binary.region_at(address).section.name == REPLACEMENTS

    def check_untouched(self, unit: Unit) -> None:
        """Raise if another edit, the monitor, a table or a reader needs the unit."""
        if self._is_monitors(unit.start, unit.end):
            raise Impossible("the monitor depends on these very bytes")
        if self.is_claimed(unit.start, unit.end):
            raise Impossible("an edit for another finding is in the way")
        if any(address in self._kept for address in range(unit.start, unit.end)):
            raise Impossible("an intended instruction that stays is in the way")
        if self.type_hashes.in_preamble(unit.start, unit.end):
            raise Impossible(PREAMBLE)
        if section := self.targets.unknown_section_naming(unit.start, unit.end):
            raise Impossible(f"section {section}, whose meaning is unknown, refers to it")
        if self._is_data(unit):
            raise Impossible("code reads these bytes as data")
        if self._patchable.overlap(unit.start, unit.end):
            raise Impossible("a tracer may overwrite this patchable function entry")
        if in_tls_call(self.draft, unit.start):
            raise Impossible("the linker may replace this access to a thread-local variable")

    def _is_data(self, unit: Unit) -> bool:
        prefix = function_prefix(self._routines, unit.start)
        in_prefix = unit.start < prefix.stop and prefix.start < unit.end
        return in_prefix or self.targets.uses.is_read(unit.start, unit.end)

    def check_editable(self, unit: Unit) -> None:
        """Raise unless the unit is certainly code, and nothing else depends on its bytes."""
        self.check_untouched(unit)
        block = self.listing.block_at(unit.start)
        if not block.decodes_cleanly or unit.end > block.end:
            raise Impossible("the code around it does not decode cleanly")
        if not self._is_reached(block, unit.start):
            raise Impossible("nothing is known to run it, so it may be data")
        around = () if unit.is_span else self.draft.entries_over(unit.start, unit.end)
        for entry in around:
            if entry.table.seals:
                raise Impossible(entry.table.seals)
        boundaries = {signed(instruction.ip) for instruction in unit.instructions}
        for entry in unit.entries:
            if entry.table.pins:
                raise Impossible(entry.table.pins)
            if entry.site not in boundaries and not entry.table.names_prefix:
                raise Impossible(f"an entry of {entry.table.name} points inside it")
        for _, source in self.targets.between(unit.start + 1, unit.end):
            if not (unit.is_span and unit.start <= source < unit.end):
                raise Impossible("something may branch into the middle of it")

    def check_veneer(self, unit: Unit) -> None:
        """Raise unless a branch may be sent through a veneer, while it stays in place."""
        self.check_editable(unit)
        self.check_not_fragile(unit.start, "veneers")

    def check_movable(self, unit: Unit) -> None:
        """Raise unless a unit can be edited, and would do the same at another address."""
        self.check_editable(unit)
        is_return = len(unit.entries) == 1 and unit.entries[0].table.marks_returns
        self.check_not_fragile(unit.start, "exits" if is_return else None)
        for instruction in unit.instructions:
            if not (unit.is_span and instruction.code == Code.INT3):
                self.check_instruction(instruction)
        self.targets.unwinding.check_movable(unit)
        if is_listed_site(self.targets, unit):
            raise Impossible("a table in the data names this instruction, and not to jump to it")
        block = self.listing.block_at(unit.start)
        index = block.index_of(unit.start)
        run_up = block.instructions[max(index - 2, 0) : index + 1]
        if index and _needs_shadow(*run_up[-2:]) and not _restores_interrupts(*run_up):
            raise Impossible("it runs in the interrupt shadow of the instruction before it")

    def check_instruction(self, instruction: Instruction) -> None:
        """Raise if an instruction depends on the address at which it runs."""
        # Whoever left a return bare among thunks had a reason, which may involve its address.
        bare = instruction.flow_control in _UNTHUNKED and self._has_thunks
        bare &= not self.binary.in_monitor(signed(instruction.ip))  # it can reach no thunk
        far = instruction.is_jmp_far_indirect or instruction.is_call_far_indirect
        end = signed(instruction.next_ip)
        if self._routines.reads_return_address(end - instruction.len, instruction):
            raise Impossible("the call only serves to read its own address")
        if bare or far or instruction.mnemonic in _IMMOVABLE or _loads_segment(instruction):
            raise Impossible("the instruction depends on where it runs")

    def check_surroundings(self, unit: Unit) -> None:
        """Raise unless the padding after a unit may hold a jump."""
        block = self.listing.block_at(unit.start)
        if not block.decodes_cleanly or not self._is_reached(block, unit.start):
            raise Impossible()
        if self.is_claimed(unit.start, unit.end):
            raise Impossible()  # its entries have moved, so whether it falls through is unknown
        self.check_not_fragile(unit.start)

    def is_dead(self, unit: Unit) -> bool:
        """Tell whether padding that nothing falls into is out of reach of every branch too."""
        return (
            unit.is_padding
            and not self.is_claimed(unit.start, unit.end)
            and not self.targets.between(unit.start, unit.end)
            and not self.targets.unknown_section_naming(unit.start, unit.end)
            and not self.draft.relocs_over(unit.start, unit.end)
            and not self.type_hashes.in_preamble(unit.start, unit.end)
            and not self._is_data(unit)
            and not self._patchable.overlap(unit.start, unit.end)
        )

    @cached_property
    def _has_thunks(self) -> bool:
        return bool(self.draft.tables.of(Returns))

    def _stretch_start(self, block: Block, index: int) -> int:
        """Return the first instruction from which control falls through to this one."""
        if block not in self._stretches:
            # The listing is of the original code, so ask where the sites were, not where they are.
            overlays = [o for table, o in self.draft.entries.items() if table.may_fall_through]
            self._stretches[block] = [0] + [
                following
                for following, instruction in enumerate(block.instructions, 1)
                if (_stops(instruction) or self._calls_over_data(block, following - 1))
                and not any(o.was_at(block.starts[following - 1]) for o in overlays)
            ]
        starts = self._stretches[block]
        return starts[bisect_right(starts, index) - 1]

    def _calls_over_data(self, block: Block, index: int) -> bool:
        call = block.starts[index], block.instructions[index]
        return not self.binary.is_kernel_code and self._routines.reads_return_address(*call)

    def _is_reached(self, block: Block, address: int) -> bool:
        if self.draft.unwind.state_at(address) != UNDEFINED or self.is_replacement(address):
            return True  # objtool followed the code there
        if in_orphan(self.draft, address):
            return True
        stretch = block, self._stretch_start(block, block.index_of(address))
        if address < self._reached_from.get(stretch, block.end):
            if not self._is_entered(*stretch, address):
                return False
            self._reached_from[stretch] = address
        return True

    def _is_entered(self, block: Block, index: int, address: int) -> bool:
        """Whether anything leads into the instructions from number `index` up to an address."""
        first, types = block.starts[index], self.binary.symbols.types_at(block.start)
        if elf.STT_OBJECT in types:
            return False
        if self.targets.branches_to(first, address + 1):
            return True
        if self.targets.uses.is_entered(first, address + 1):
            return True
        if first == block.start and (types or first == self.binary.region_at(first).start):
            return elf.STT_FUNC in types or not self.targets.is_operand(first)
        return any(
            self.targets.is_pointed_at(start) and not self.targets.is_operand(start)
            for start in block.starts[index : block.index_of(address) + 1]
        )

    def check_not_fragile(self, address: int, edit: str | None = None) -> None:
        """Raise with the `fragile_reason` for an address, if there is one."""
        if reason := self.fragile_reason(address, edit):
            raise Impossible(reason)

    def fragile_reason(self, address: int, edit: str | None = None) -> str | None:
        """Say why patterns/fragile.toml protects an address, if it does.

        `edit` names a sort of edit that some rules allow: "veneers" or "exits".
        """
        names = self.binary.source_names_for(address) if self._fragile else []
        for rule in self._fragile:
            if edit not in rule.allows and (
                any(low <= address <= high for low, high in rule.ranges)
                or any(rule.symbols.match(name) and name not in rule.exceptions for name in names)
            ):
                return rule.reason
        return None

    @cached_property
    def _fragile(self) -> list[_Fragile]:
        def resolved(pairs: list[list[str]]) -> list[tuple[int, int]]:
            bounds = (map(self.binary.kernel_symbol, pair) for pair in pairs)
            return [(low, high) for low, high in bounds if low and high]

        return [
            _Fragile(
                re.compile("|".join(map(fnmatch.translate, rule["symbols"])) or "(?!)"),
                rule.get("except", []),
                resolved(rule.get("ranges", [])),
                {edit for edit in ("veneers", "exits") if rule.get(edit)},
                rule["reason"],
            )
            for rule in (load_data("fragile.toml")["code"] if self.binary.is_image else ())
        ]


def is_listed_site(targets: Targets, unit: Unit) -> bool:
    """Tell whether an object's data may list a unit as the place of a fault or of a call.

    An address inside a function that has no indirect jump is there to be compared with.
    """
    routines, is_call = targets.uses.routines, unit.instruction.flow_control in _CALLS
    if targets.binary.is_image:
        return False
    routine = routines.around(unit.start)
    places = [unit.start, *[unit.end] * is_call]
    return (
        any(a in routine[1:] and targets.pointers_into(a, a + 1) for a in places)
        and not targets.binary.symbols.names_at(unit.start)
        and not routines.is_outlying_part(unit.start)
        and not targets.uses.branches_indirectly(routine)
    )


def _stops(instruction: Instruction) -> bool:
    return ends_flow(instruction) or instruction.code == Code.INT3


def _loads_segment(instruction: Instruction) -> bool:
    names_register = instruction.op_count and instruction.op0_kind == OpKind.REGISTER
    return bool(names_register and RegisterExt.is_segment_register(instruction.op0_register))


def _restores_interrupts(*run_up: Instruction) -> bool:
    """local_irq_restore() branches over a lone sti. The compiler chose what follows that."""
    return (
        len(run_up) == 3
        and run_up[0].flow_control == FlowControl.CONDITIONAL_BRANCH
        and run_up[0].near_branch_target == run_up[2].ip
        and run_up[1].mnemonic == Mnemonic.STI
    )


def _needs_shadow(before: Instruction, instruction: Instruction) -> bool:
    """Of the segment loads only that of %ss delays interrupts, so that %rsp can follow it."""
    loads_ss = _loads_segment(before) and before.op0_register == Register.SS
    loads_rsp = RegisterExt.full_register(instruction.op0_register) == Register.RSP
    return before.mnemonic == Mnemonic.STI or (loads_ss and loads_rsp)
