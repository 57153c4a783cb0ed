"""Finding every field of a module through which control can leave it or enter it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from iced_x86 import Code, Decoder, FlowControl, Instruction, Mnemonic, OpKind

from ..errors import InputError
from ..formats import elf
from ..formats.elf import Place, Rela, Section
from ..load.tables import kind_named
from ..load.tables.exceptions import Exceptions
from ..load.tables.jump_labels import JumpLabels
from ..load.tables.orc import Orc
from . import gate_table
from .module import LinkedModule

REL32_SIZE = 4
RETURN_THUNK = "__x86_return_thunk"
REGISTERS = tuple(f"r{n}" for n in ("ax", "cx", "dx", "bx", "sp", "bp", "si", "di", *range(8, 16)))

_THUNKS = {f"__x86_indirect_thunk_{name}": n for n, name in enumerate(REGISTERS) if name != "rsp"}
_RELATIVE = (elf.R_X86_64_PC32, elf.R_X86_64_PLT32)
_ABSOLUTE = (elf.R_X86_64_64, elf.R_X86_64_32, elf.R_X86_64_32S)
_INDIRECT = (FlowControl.INDIRECT_BRANCH, FlowControl.INDIRECT_CALL)
# These list code without leading to it, like the tables that `kind_named` knows.
_LISTS_OF_CODE = (
    Orc.name,
    "_error_injection_whitelist",
    "_kprobe_blacklist",
    "__patchable_function_entries",
)
# With these sections, the kernel writes branches that pass no gate, or expects what stubs lack.
_UNSUPPORTED = {
    ".static_call.text": "defines static calls, which the kernel would point past the gates",
    ".parainstructions": "has paravirt calls; build its kernel without CONFIG_PARAVIRT",
    "__mcount_loc": "has ftrace sites; build its kernel without CONFIG_FUNCTION_TRACER",
    ".ibt_endbr_seal": "needs endbr64 in its stubs; build its kernel without CONFIG_X86_KERNEL_IBT",
}


class Branch(NamedTuple):
    """A call or jump to an undefined symbol."""

    site: Place  # of the instruction
    field: Place
    symbol: int


class Reference(NamedTuple):
    """A field that holds the address of one of the module's functions."""

    field: Place
    function: Place
    type: int  # of the relocation that it has, or needs
    bias: int = 0  # from the field to the place that it counts from


@dataclass
class Crossings:
    """A module's branches to imports and retpolines, and the function addresses that it takes."""

    calls: dict[str, list[Branch]] = field(default_factory=dict)  # by import
    indirect: dict[int, list[Branch]] = field(default_factory=dict)  # by register number
    references: list[Reference] = field(default_factory=list)


def find_crossings(module: LinkedModule) -> Crossings:
    """Read all loaded sections. Raises InputError for a crossing that no stub can stand in for."""
    if module.file.find(gate_table.SECTION):
        raise InputError("it is already confined; give the module as it was built")
    found = Crossings()
    for section in module.file.sections:
        if not section.is_allocated or not section.stored_size:
            continue
        if section.name in _UNSUPPORTED:
            raise InputError(f"cannot be confined: it {_UNSUPPORTED[section.name]}")
        if section.is_code:
            _read_code(module, section, found)
        elif kind_named(section.name) or section.name in _LISTS_OF_CODE:
            _check_table(module, section)
        else:
            _read_data(module, section, found)
    return found


def _read_code(module: LinkedModule, section: Section, found: Crossings) -> None:
    waiting = sorted(module.relocations(section), reverse=True)
    for decoder, instruction in instructions(module, section):
        start, end = instruction.ip, instruction.next_ip
        site, relas = Place(section.index, start), []
        while waiting and waiting[-1].offset < end:
            relas.append(waiting.pop())
        if instruction.flow_control in _INDIRECT:
            raise module.refusal(site, "is a bare indirect branch; build it with retpolines")
        if instruction.op0_kind == OpKind.NEAR_BRANCH64:
            _read_branch(module, site, instruction, relas, found)
        elif relas or instruction.is_ip_rel_memory_operand:
            _read_operands(module, site, decoder, instruction, relas, found)


def instructions(module: LinkedModule, section: Section) -> Iterator[tuple[Decoder, Instruction]]:
    """Decode a section, starting afresh at each function."""
    code = module.file.content(section)
    starts = {offset for index, offset in module.functions if index == section.index}
    for start, end in pairwise(sorted({0, len(code)} | {s for s in starts if 0 < s < len(code)})):
        decoder = Decoder(64, code[start:end], ip=start)
        for instruction in decoder:
            if instruction.code == Code.INVALID:
                place = Place(section.index, instruction.ip)
                raise module.refusal(place, "is no instruction; move data out of the code")
            yield decoder, instruction


def _read_branch(
    module: LinkedModule,
    site: Place,
    instruction: Instruction,
    relas: list[Rela],
    found: Crossings,
) -> None:
    if not relas:
        if instruction.near_branch_target > module.file.sections[site.section].size:
            raise module.refusal(site, "branches out of its section; get a fresh copy")
        return
    relocation, symbol = relas[0], module.symbols[relas[0].symbol]
    is_usual = len(relas) == 1 and relocation.type in _RELATIVE
    is_usual &= site.offset < relocation.offset == instruction.next_ip - REL32_SIZE
    if is_usual and module.is_code(symbol.place):
        return
    if not (is_usual and symbol.is_import and relocation.addend == -REL32_SIZE):
        raise module.refusal(site, "branches to neither its own code nor the start of an import")
    branch = Branch(site, Place(site.section, relocation.offset), relocation.symbol)
    if symbol.name in _THUNKS:
        found.indirect.setdefault(_THUNKS[symbol.name], []).append(branch)
    elif symbol.name.startswith("__x86_indirect_"):
        raise module.refusal(site, f"branches through {symbol.name}, which has no stub")
    elif symbol.name != RETURN_THUNK:
        found.calls.setdefault(symbol.name, []).append(branch)


def _read_operands(
    module: LinkedModule,
    site: Place,
    decoder: Decoder,
    instruction: Instruction,
    relas: list[Rela],
    found: Crossings,
) -> None:
    """Note the function addresses that an instruction takes, by relocation or relative to RIP."""
    offsets = decoder.get_constant_offsets(instruction)
    displacement = site.offset + offsets.displacement_offset if offsets.has_displacement else None
    immediate = site.offset + offsets.immediate_offset if offsets.has_immediate else None
    operands = []
    for relocation in relas:
        if relocation.offset not in (displacement, immediate):
            raise module.refusal(site, "has a relocation in its opcode; move data out of the code")
        bias = instruction.next_ip - relocation.offset if relocation.type in _RELATIVE else 0
        operands.append((relocation.offset, module.target(relocation, bias), relocation.type, bias))
    if instruction.is_ip_rel_memory_operand and all(r.offset != displacement for r in relas):
        assert displacement is not None
        target = Place(site.section, instruction.ip_rel_memory_address)
        if target.offset != instruction.next_ip:  # _THIS_IP_
            bias = instruction.next_ip - displacement
            operands.append((displacement, target, elf.R_X86_64_PC32, bias))
    for offset, target, kind, bias in operands:
        is_address = offset == immediate or instruction.mnemonic == Mnemonic.LEA
        if not is_address or not module.is_code(target):
            continue
        if _starts_function(module, target) and kind in _RELATIVE + _ABSOLUTE:
            found.references.append(Reference(Place(site.section, offset), target, kind, bias))
        elif not _is_label(module, target):
            raise module.refusal(site, "takes the address of code that is no function")


def _read_data(module: LinkedModule, section: Section, found: Crossings) -> None:
    for relocation in module.relocations(section):
        place, target = Place(section.index, relocation.offset), module.target(relocation)
        if not module.is_code(target):
            continue
        if not _starts_function(module, target):
            raise module.refusal(place, "points to code that is not the start of a function")
        found.references.append(Reference(place, target, relocation.type))


def _check_table(module: LinkedModule, section: Section) -> None:
    """Refuse an exception table or a jump table that would send the kernel out of the module."""
    if section.name not in (Exceptions.name, JumpLabels.name):
        return
    for relocation in module.relocations(section):
        is_key = section.name == JumpLabels.name and _is_jump_key(relocation.offset)
        if not is_key and not module.is_code(module.target(relocation)):
            place = Place(section.index, relocation.offset)
            raise module.refusal(place, "leads out of the module's code")


def _is_jump_key(offset: int) -> bool:
    """Tell whether an offset in the jump table lies in a `key` field, which names data."""
    (layout,) = JumpLabels.layouts
    key = layout.pointers["key"]
    return key.offset <= offset % layout.size < key.offset + key.size


def _starts_function(module: LinkedModule, place: Place) -> bool:
    """A .cold part has a function's symbol, but is entered only by its function's jumps."""
    return place in module.functions and ".cold" not in module.functions[place].name


def _is_label(module: LinkedModule, place: Place) -> bool:
    """Tell whether a place lies inside a function, as the address from _THIS_IP_ does."""
    symbol = module.covering(place)
    return symbol is not None and symbol.type == elf.STT_FUNC
