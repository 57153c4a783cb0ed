"""Find the fields of an unconfined module through which control leaves it or enters it."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...base.elf import R_X86_64_PC32, SHN_UNDEF, STT_FUNC, Section, st_type
from ...base.gate_convention import RETURN_THUNK
from ..code.instruction import Instruction, Kind
from ..code.listing import Listing
from ..load.binary import Binary, LoadedSection
from ..load.placement import symbol_values
from ..load.relocs import RELATIVE, checked_relocs
from ..tables.layouts import is_table
from ..verdict import Unsound

RETPOLINE = "__x86_indirect_thunk_"
"""The start of a retpoline's name, which its register completes."""

_BRANCHES = (Kind.CALL, Kind.JUMP, Kind.BRANCH)
_NEVER_FOLLOWED = (
    "_error_injection_whitelist",
    "_kprobe_blacklist",
    "__patchable_function_entries",
)
# The opcode and ModRM byte of an indirect call or jump, and those of a RIP-relative lea.
_MAYBE_INDIRECT = re.compile(rb"\xff(?=[\x10-\x2f\x50-\x6f\x90-\xaf\xd0-\xef])")
_MAYBE_LEA = re.compile(rb"\x8d(?=[\x05\x0d\x15\x1d\x25\x2d\x35\x3d])")


class Crossing(NamedTuple):
    """A field that must lead to a stub instead."""

    section: int
    offset: int
    type: int
    """The type of its relocation."""
    bias: int
    """How far the field lies before the address that it counts from."""
    name: str
    """The function whose address it holds, or the import that it branches to."""
    symbol: int
    branch: int | None = None
    """The address of the instruction, if that is a branch."""


class Boundary:
    """The crossings of one module. Raises Unsound for one that no stub could stand in for."""

    def __init__(self, binary: Binary) -> None:
        self._binary, self._elf, self._listing = binary, binary.elf, Listing(binary)
        self._values: list[int] = symbol_values(binary.elf, binary.placement).tolist()
        self._functions = self._named_functions()
        self.crossings = [c for table in binary.elf.reloc_sections for c in self._relocated(table)]
        relocated = {(crossing.section, crossing.offset) for crossing in self.crossings}
        for section in binary.code:
            self._refuse_bare_branches(section)
            self.crossings += [
                c for c in self._assembled(section) if (c.section, c.offset) not in relocated
            ]

    def _named_functions(self) -> dict[int, tuple[str, int]]:
        """Return the gate's name and the first symbol of each function, by its address."""
        found: dict[int, tuple[str, int]] = {}
        uses: Counter[str] = Counter()
        for index in np.flatnonzero(st_type(self._elf.symbols["info"]) == STT_FUNC).tolist():
            name, address = self._elf.symbol_names[index], self._values[index]
            if address not in found and self._binary.code_at(address) and ".cold" not in name:
                uses[name] += 1
                found[address] = (name if uses[name] == 1 else f"{name}#{uses[name]}", index)
        return found

    def _relocated(self, table: Section) -> Iterator[Crossing]:
        section = self._binary.by_index[table.info]
        if is_table(section.name) or section.name in _NEVER_FOLLOWED:
            return
        for offset, kind, symbol, addend in checked_relocs(self._elf, table).tolist():
            field, target, bias = section.start + offset, self._values[symbol] + addend, 0
            is_import = self._elf.symbols["section"][symbol] == SHN_UNDEF
            if not section.header.is_code:
                if self._binary.code_at(target) and target not in self._functions:
                    raise self._ungated(field, "a pointer into a function")
            elif is_import or self._binary.code_at(self._values[symbol]):
                instruction = self._listing.holding(field)
                if instruction is None:
                    raise self._ungated(field, "a relocation in no instruction")
                bias, name = (instruction.end - field) * (kind in RELATIVE), self._name(symbol)
                if instruction.kind in _BRANCHES and is_import and name != RETURN_THUNK:
                    if addend + bias:
                        raise self._ungated(field, "a branch into the middle of an import")
                    at = instruction.address
                    yield Crossing(section.index, offset, kind, bias, name, symbol, at)
                if not _takes_address(instruction, field):
                    continue
            if function := self._functions.get(target + bias):
                yield Crossing(section.index, offset, kind, bias, *function)

    def _assembled(self, section: LoadedSection) -> Iterator[Crossing]:
        """Yield the addresses that the assembler has filled in. `lea 0(%rip)` is no function's."""
        for lea in self._holding(section, _MAYBE_LEA):
            function = self._functions.get(lea.referent or 0) if lea.referent != lea.end else None
            if lea.mnemonic == "lea" and lea.relative_field and function:
                field = lea.address + lea.relative_field.offset
                offset, bias = field - section.start, lea.end - field
                yield Crossing(section.index, offset, R_X86_64_PC32, bias, *function)

    def _refuse_bare_branches(self, section: LoadedSection) -> None:
        for instruction in self._holding(section, _MAYBE_INDIRECT):
            is_far = instruction.mnemonic in ("lcall", "ljmp")
            if is_far or (instruction.kind in _BRANCHES and instruction.target is None):
                raise self._ungated(instruction.address, "an indirect branch")

    def _holding(self, section: LoadedSection, opcode: re.Pattern[bytes]) -> Iterator[Instruction]:
        for found in opcode.finditer(section.data):
            address = section.start + found.start()
            instruction = self._listing.holding(address)
            if instruction and instruction.address + instruction.opcode_offset == address:
                yield instruction

    def _name(self, symbol: int) -> str:
        return self._elf.symbol_names[symbol]

    def _ungated(self, address: int, what: str) -> Unsound:
        return Unsound(self._binary.place(address), f"the original has {what}, which no gate takes")


def _takes_address(instruction: Instruction, field: int) -> bool:
    """Return whether a field is a value, and not a place that is accessed or branched to."""
    if instruction.kind in _BRANCHES:
        return False
    if instruction.mnemonic == "lea" or instruction.memory is None:
        return True
    # An immediate is an instruction's last field, and the displacement then lies before it.
    has_immediate = any(isinstance(operand, int) for operand in instruction.operands)
    return has_immediate and field + 4 == instruction.end
