"""Instruction boundaries, found by decoding forwards from the nearest place known to be one."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from iced_x86 import Decoder, FlowControl, Instruction, OpKind

from ..base.cells import Addresses, signed, unsigned
from ..base.x86 import LONGEST_INSTRUCTION, traps
from ..load.binary import Binary, Region
from ..load.tables import Tables
from ..load.tables.alternatives import Alternatives

# No instruction is this long, so decoding is in step after such a run whatever came before.
_RESYNC = traps(LONGEST_INSTRUCTION + 1)
_ENDS_FLOW = (FlowControl.UNCONDITIONAL_BRANCH, FlowControl.INDIRECT_BRANCH, FlowControl.RETURN)
_PREFIXES = bytes.fromhex("f0f2f32e363e2664656667") + bytes(range(0x40, 0x50))
_FAR_JUMP, _FAR_JUMP_SIZE = b"\xea", 7
# -fsanitize=function puts this signature and a type hash before each function.
_SANITIZER_SIGNATURE, SANITIZER_PREFIX_SIZE = bytes.fromhex("feca05c1"), 8


def has_sanitizer_prefix(binary: Binary, function: int) -> bool:
    """Tell whether the data of -fsanitize=function precedes an address."""
    return binary.read(function - SANITIZER_PREFIX_SIZE, 4) == _SANITIZER_SIGNATURE


def ends_flow(instruction: Instruction) -> bool:
    """Tell whether control never passes from an instruction to the one after it."""
    return instruction.flow_control in _ENDS_FLOW


def is_branch(instruction: Instruction) -> bool:
    """Tell whether an instruction is a direct call or jump, conditional or not."""
    return bool(instruction.op_count) and instruction.op0_kind == OpKind.NEAR_BRANCH64


def prefix_length(code: bytes) -> int:
    """Count the legacy and REX prefixes with which some code starts."""
    return len(code) - len(code.lstrip(_PREFIXES))


@dataclass(frozen=True, eq=False)
class Block:
    """The code between two known boundaries: usually one function and its padding."""

    start: int
    end: int
    instructions: list[Instruction]
    starts: list[int]

    def index_of(self, address: int) -> int:
        """Return the index of the instruction that holds an address."""
        return bisect_right(self.starts, address) - 1

    @cached_property
    def decodes_cleanly(self) -> bool:
        """Whether every instruction is valid, and the last ends where the block does."""
        ends_in_step = self.starts[-1] + self.instructions[-1].len == self.end
        return ends_in_step and all(self.instructions)  # an invalid instruction is false


class Listing:
    """The original code of a binary, decoded one block at a time as it is asked for."""

    def __init__(self, binary: Binary, tables: Tables) -> None:
        self.binary = binary
        self._tables = tables
        self._blocks: list[Block] = []
        self._block_starts: list[int] = []

    def block_at(self, address: int) -> Block:
        """Return the block that holds an address, decoding it if need be."""
        index = bisect_right(self._block_starts, address)
        if index and address < self._blocks[index - 1].end:
            return self._blocks[index - 1]
        block = self._decode(*self._bounds(self.binary.region_at(address), address))
        index = bisect_right(self._block_starts, block.start)
        self._blocks.insert(index, block)
        self._block_starts.insert(index, block.start)
        return block

    def instruction_at(self, address: int) -> tuple[int, Instruction]:
        """Return the start of the instruction that holds a byte, and the instruction."""
        block = self.block_at(address)
        index = block.index_of(address)
        return block.starts[index], block.instructions[index]

    def is_opcode(self, address: int) -> bool:
        """Tell whether a byte is an instruction's opcode, or a prefix before the opcode."""
        start, instruction = self.instruction_at(address)
        opcode = start + prefix_length(self.binary.read(start, instruction.len))
        return address <= opcode and not instruction.is_invalid

    @cached_property
    def _anchors(self) -> Addresses:
        parts = [self.binary.symbols.addresses]
        for table in self._tables.of(Alternatives):
            parts.append(table.targets[table.sizes > 0])
        if not self.binary.is_kernel_code:
            named = parts[0][self.binary.in_code(parts[0])].tolist()
            prefixed = [address for address in named if has_sanitizer_prefix(self.binary, address)]
            parts.append(np.array(prefixed, np.int64) - SANITIZER_PREFIX_SIZE)
        if not len(self.binary.symbols) and self._tables.orc:
            orc = self._tables.orc
            parts.append(orc.sites[orc.states == orc.function_entry_state])
        return np.sort(np.concatenate(parts), kind="stable")

    def _bounds(self, region: Region, address: int) -> tuple[int, int]:
        anchors = self._anchors.data
        index = bisect_right(anchors, address)
        start = max([region.start, *anchors[max(index - 1, 0) : index]])
        end = min([region.end, *anchors[index : index + 1]])
        data, shift = self.binary.elf.data, region.section.offset - region.start
        # The room between functions can be megabytes of int3; decode none of it needlessly.
        run = data.rfind(_RESYNC, start + shift, address + shift)
        if run >= 0:
            start = run + len(_RESYNC) - shift
        run = data.find(_RESYNC, max(start, address - len(_RESYNC) + 1) + shift, end + shift)
        if run >= 0:
            end = run + len(_RESYNC) - shift
        return start, end

    def _decode(self, start: int, end: int) -> Block:
        instructions = list(Decoder(64, self.binary.read(start, end - start), ip=unsigned(start)))
        if self.binary.is_image and not all(instructions):
            instructions = self._past_far_jump(instructions, end)
        starts = list(accumulate(map(len, instructions), initial=start))[:-1]
        if instructions[-1].is_invalid:  # it may only be cut short
            code = self.binary.read(starts[-1], LONGEST_INSTRUCTION)
            instructions[-1] = Decoder(64, code, ip=unsigned(starts[-1])).decode()
        return Block(start, end, instructions, starts)

    def _past_far_jump(self, instructions: list[Instruction], end: int) -> list[Instruction]:
        """Step over the jump by which 32-bit start-up code enters long mode.

        It is invalid in 64-bit code. KASLR changes its operand, which would otherwise be decoded,
        and so decide where the next instructions seem to start.
        """
        index, jump = next(each for each in enumerate(instructions) if each[1].is_invalid)
        at = signed(jump.ip)
        if self.binary.read(at, 1) != _FAR_JUMP or at + _FAR_JUMP_SIZE > end:
            return instructions
        jump.len, at = _FAR_JUMP_SIZE, at + _FAR_JUMP_SIZE
        rest = Decoder(64, self.binary.read(at, end - at), ip=unsigned(at))
        return [*instructions[: index + 1], *rest]
