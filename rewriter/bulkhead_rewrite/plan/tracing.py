"""Following values through a routine, to see what it does with the addresses of code."""

import re
from collections import Counter
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count, takewhile

from iced_x86 import (
    Code,
    Decoder,
    FlowControl,
    Instruction,
    InstructionInfoFactory,
    MemorySizeExt,
    Mnemonic,
    OpAccess,
    OpKind,
    Register,
    RegisterExt,
)

from ..base.access import WRITES
from ..base.cells import signed
from ..load.relocs import NOWHERE
from ..scan.listing import ends_flow, is_branch
from .routines import Routines, is_filler
from .values import COMPUTED, FOREIGN, ZERO, Knowledge, Value, Values, exactly

# A register, or a slot of the stack frame as its base register and displacement.
Place = int | tuple[int, int]
State = dict[Place, Value]  # what is missing is FOREIGN

_TOP: Place = (Register.RSP, 0)
ARGUMENTS = (Register.RDI, Register.RSI, Register.RDX, Register.RCX, Register.R8, Register.R9)
_CLOBBERED = (*ARGUMENTS, Register.RAX, Register.R10, Register.R11)
_READS = (OpAccess.READ, OpAccess.COND_READ, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)
_MOVES = (Mnemonic.MOV, Mnemonic.MOVSXD, Mnemonic.MOVSX, Mnemonic.MOVZX)
_CHOICES = frozenset(value for name, value in vars(Mnemonic).items() if name.startswith("CMOV"))
_THROUGH_GOT = (9, 41, 42)  # R_X86_64_GOTPCREL, GOTPCRELX and REX_GOTPCRELX
_THUNK = re.compile(r"__(?:x86_indirect_\w*?thunk|llvm_\w*?(?:retpoline|thunk))(?:_(r\w+))?$")
_VISITS_BEFORE_WIDENING = 8
_WIDEST_MASK = 63


@dataclass
class Trace:
    """What one routine does with addresses of code."""

    landings: set[int] = field(default_factory=set)  # where its indirect branches provably lead
    sums: set[int] = field(default_factory=set)  # that it computes, for whatever purpose
    # Those to which it adds an unknown multiple of a stride, each with that stride.
    bases: set[tuple[int, int]] = field(default_factory=set)
    jump_bases: set[int] = field(default_factory=set)  # from which an unproved branch counts
    escapes: set[int] = field(default_factory=set)  # that it stores or passes on
    reads: set[range] = field(default_factory=set)  # bytes that it reads or writes
    indexed: set[int] = field(default_factory=set)  # from which it reads at an unknown offset
    tables: set[range] = field(default_factory=set)  # of addresses, which it is known to read
    # The targets that are neither known nor counted from known code.
    unproved_jumps: set[Value] = field(default_factory=set)
    unproved_calls: set[Value] = field(default_factory=set)


def thunk_operand(name: str) -> Place | None:
    """Return where a retpoline of this name takes its target from, or None if it is none."""
    if not (thunk := _THUNK.match(name)):
        return None
    return getattr(Register, thunk[1].upper(), None) if thunk[1] else _TOP


class Tracer:
    """Runs one routine on sets of values until nothing changes."""

    def __init__(self, routines: Routines, values: Values, routine: range) -> None:
        self._routines, self._values, self._routine = routines, values, routine
        self._binary, self._listing = routines.binary, routines.listing
        self._info = InstructionInfoFactory()
        self._trace = Trace()
        self._states: dict[int, State] = {}
        self._visits: Counter[int] = Counter()
        self._pending: list[int] = []
        self._frame = {Register.RSP, *[Register.RBP] * routines.has_frame_pointer(routine)}
        self._frame_is_shared = any(self._shares_frame(i) for _, i in routines.code_of(routine))

    def run(self) -> Trace:
        """Trace from the start, and then from whatever no known path has reached."""
        for start, instruction in self._routines.code_of(self._routine):
            if start not in self._states and not is_filler(instruction):
                self._flow(start, {})
            while self._pending:
                address = heappop(self._pending)
                found, instruction = self._listing.instruction_at(address)
                if found == address and not instruction.is_invalid:
                    self._step(address, instruction, dict(self._states[address]))
        return self._trace

    def _flow(self, address: int, state: State) -> None:
        if (old := self._states.get(address)) is not None:
            if old == state:
                return
            widen = self._visits[address] > _VISITS_BEFORE_WIDENING
            merged = dict(old)
            for place in {place for place, _ in old.items() ^ state.items()}:
                values = old.get(place, FOREIGN), state.get(place, FOREIGN)
                if (value := self._values.either(*values, widen)) != values[0]:
                    merged[place] = value
            if (state := merged) == old:
                return
        self._states[address] = state
        if address not in self._pending:
            self._visits[address] += 1
            heappush(self._pending, address)

    def _step(self, address: int, instruction: Instruction, state: State) -> None:
        end, flow = address + instruction.len, instruction.flow_control
        if is_branch(instruction):
            self._branch(address, instruction, state)
        elif flow in (FlowControl.INDIRECT_BRANCH, FlowControl.INDIRECT_CALL):
            target = self._read(address, instruction, 0, state)
            state.pop(instruction.op0_register, None)  # or it would seem to be passed on later
            self._transfer(target, state, is_call=flow == FlowControl.INDIRECT_CALL)
        elif flow == FlowControl.RETURN:
            self._return(state)
        else:
            self._execute(address, instruction, state)
        goes_on = not ends_flow(instruction) and instruction.code != Code.INT3
        if (
            goes_on
            and not self._routines.reads_return_address(address, instruction)
            and self._is_own(end, address)
        ):
            self._flow(end, state)

    def _is_own(self, target: int, source: int) -> bool:
        """Whether control stays in the routine, or in a part of it that lies elsewhere."""
        if target in self._routine:
            return True
        return self._binary.is_code(target) and (
            target in self._routines.around(source) or self._routines.is_outlying_part(target)
        )

    def _branch(self, address: int, instruction: Instruction, state: State) -> None:
        target, name = self._routines.destination(address, instruction)
        is_call = instruction.is_call_near
        if (place := thunk_operand(name)) is not None:
            self._transfer(state.pop(place, FOREIGN), state, is_call)
        elif name.endswith("_return_thunk"):
            self._return(state)
        elif is_call:
            if target in self._routine and target != self._routine.start:
                inner = dict(state)
                self._push(exactly(address + instruction.len), inner)
                self._flow(target, inner)
                for place in (_TOP, *ARGUMENTS):  # what the callee does with them is traced
                    state.pop(place, None)
            self._call(state)
        elif self._is_own(target, address):
            self._flow(target, dict(state))
        else:
            self._escape(*(state.get(register, FOREIGN) for register in ARGUMENTS))

    def _return(self, state: State) -> None:
        if _TOP in state:
            self._transfer(self._pop(state), state, is_call=False)
        else:
            self._escape(state.get(Register.RAX, FOREIGN))

    def _transfer(self, target: Value, state: State, is_call: bool) -> None:
        trace, code = self._trace, self._code_in(target)
        if target.is_exact and (code or not target.is_computed):
            trace.landings |= (landings := self._plausible(target))
            for landing in landings:
                if landing in self._routine or self._routines.is_outlying_part(landing):
                    self._flow(landing, dict(state))
        else:
            if target.knowledge is not Knowledge.OFFSET or code != target.numbers:
                (trace.unproved_calls if is_call else trace.unproved_jumps).add(target)
            trace.jump_bases |= code if target.is_computed else set()
            self._noted(target)
        if is_call:
            self._call(state)

    def _call(self, state: State) -> None:
        self._escape(*(state.get(register, FOREIGN) for register in ARGUMENTS))
        pushed = (state.get((Register.RSP, offset)) for offset in count(0, 8))
        self._escape(*filter(None, takewhile(bool, pushed)))  # further arguments
        for register in _CLOBBERED:
            state.pop(register, None)
        self._blur_frame(state)

    def _execute(self, address: int, instruction: Instruction, state: State) -> None:
        mnemonic = instruction.mnemonic
        if mnemonic == Mnemonic.NOP or instruction.flow_control == FlowControl.EXCEPTION:
            return  # their operands are not used
        if mnemonic == Mnemonic.PUSH and instruction.stack_pointer_increment == -8:
            self._escape(pushed := self._read(address, instruction, 0, state))
            self._push(pushed, state)
        elif instruction.code == Code.POP_R64:
            self._write(address, instruction, self._pop(state), state)
        elif (growth := _stack_growth(instruction)) is not None:
            _move_stack(state, growth)
        elif instruction.code == Code.CDQE:
            pass  # 32-bit values are kept with their sign
        elif (result := self._result(address, instruction, state)) is not None:
            self._write(address, instruction, result, state)
        else:
            self._execute_unknown(address, instruction, state)

    def _result(self, address: int, instruction: Instruction, state: State) -> Value | None:
        """Return what an instruction puts in its first operand, if it is of a familiar kind."""
        values, mnemonic = self._values, instruction.mnemonic

        def operand(number: int) -> Value:
            return self._read(address, instruction, number, state)

        if mnemonic in _MOVES:
            return operand(1)
        if mnemonic == Mnemonic.LEA:
            return self._noted(self._address(address, instruction, state))
        if mnemonic in _CHOICES:
            return values.either(operand(0), operand(1))
        if mnemonic == Mnemonic.ADD:
            return self._noted(values.sum(operand(0), operand(1)))
        if mnemonic in (Mnemonic.SUB, Mnemonic.XOR):
            if instruction.op0_register == instruction.op1_register != Register.NONE:
                return ZERO
            if mnemonic == Mnemonic.SUB:
                return self._noted(values.difference(operand(0), operand(1)))
        last = instruction.op_count - 1
        if mnemonic in (Mnemonic.SHL, Mnemonic.IMUL, Mnemonic.AND) and _is_immediate(
            instruction, last
        ):
            value, number = operand(last - 1), signed(instruction.immediate(last), 4)
            if mnemonic != Mnemonic.AND:
                return values.product(
                    value, 1 << number % 64 if mnemonic == Mnemonic.SHL else number
                )
            if 0 <= number <= _WIDEST_MASK:
                return exactly(*(n & number for n in range(number + 1)))
        return None

    def _execute_unknown(self, address: int, instruction: Instruction, state: State) -> None:
        info = self._info.info(instruction)
        kinds = [instruction.op_kind(number) for number in range(instruction.op_count)]
        inputs = [
            self._read(address, instruction, number, state)
            for number, kind in enumerate(kinds)
            if kind != OpKind.REGISTER or info.op_access(number) in _READS
        ]
        result = self._values.blurred(*inputs)
        for use in info.used_memory() if OpKind.MEMORY not in kinds else ():
            self._trace.indexed |= self._code_in(state.get(use.base, FOREIGN))  # string operations
        for number, kind in enumerate(kinds):
            if info.op_access(number) in WRITES:
                self._noted(result)
                if kind == OpKind.MEMORY:
                    self._write(address, instruction, result, state)
        for written in info.used_registers():
            if written.access in WRITES:
                self._set(RegisterExt.full_register(written.register), result, state)

    def _noted(self, value: Value) -> Value:
        """Record an address that arithmetic yields, since it may be branched to anywhere."""
        if value.is_computed and value.is_exact:
            self._trace.sums |= self._plausible(value)
        elif value.is_computed:
            self._trace.bases.update((base, value.stride) for base in self._code_in(value))
        return value

    def _plausible(self, value: Value) -> set[int]:
        """Among many candidates, those inside an instruction come from reading past a table."""
        code = self._code_in(value)
        if len(value.numbers) == 1:
            return code
        return {n for n in code if self._listing.instruction_at(n)[0] == n}

    def _code_in(self, value: Value) -> set[int]:
        return set(filter(self._binary.is_code, value.numbers))

    def _escape(self, *values: Value) -> None:
        for value in values:
            self._trace.escapes |= self._code_in(value)

    def _read(self, address: int, instruction: Instruction, number: int, state: State) -> Value:
        kind = instruction.op_kind(number)
        if kind == OpKind.REGISTER:
            register = instruction.op_register(number)
            is_whole = RegisterExt.is_gpr64(register) or RegisterExt.is_gpr32(register)
            if is_whole:
                return state.get(RegisterExt.full_register(register), FOREIGN)
            return COMPUTED if RegisterExt.is_gpr(register) else FOREIGN
        if _is_immediate(instruction, number):
            is_wide = kind == OpKind.IMMEDIATE64
            stored = exactly(signed(instruction.immediate(number), 8 if is_wide else 4))
            row = self._reloc_row(address, instruction, of_immediate=True)
            return stored if row is None else self._values.relocated(self._binary.relocs, row)
        if kind != OpKind.MEMORY:
            return COMPUTED
        size = MemorySizeExt.size(instruction.memory_size)
        if slot := self._slot(instruction):
            return state.get(slot, FOREIGN) if size in (4, 8) else COMPUTED
        row = self._reloc_row(address, instruction, of_immediate=False)
        if row is not None and (reloc := self._binary.relocs.at(row)).type in _THROUGH_GOT:
            return exactly(reloc.target - reloc.addend) if reloc.target != NOWHERE else FOREIGN
        place = self._accessed(address, instruction, state)
        is_signed = size >= 4 or instruction.mnemonic == Mnemonic.MOVSX
        value, tables = self._values.load(place, size, is_signed)
        self._trace.tables.update(tables)
        return value

    def _write(self, address: int, instruction: Instruction, value: Value, state: State) -> None:
        if instruction.op0_kind == OpKind.REGISTER:
            register = instruction.op0_register
            value = value if RegisterExt.size(register) >= 4 else COMPUTED
            self._set(RegisterExt.full_register(register), value, state)
            return
        slot = self._slot(instruction)
        if not slot or self._frame_is_shared:
            self._escape(value)
        if not slot:
            self._accessed(address, instruction, state)
            self._blur_frame(state)
            return
        (base, offset), size = slot, MemorySizeExt.size(instruction.memory_size)
        for other in state:
            if isinstance(other, tuple) and other[0] == base and -4 < other[1] - offset < size:
                state[other] = self._values.blurred(state[other])
        state[slot] = value if size in (4, 8) else self._values.blurred(value, is_computed=False)

    def _set(self, register: int, value: Value, state: State) -> None:
        if register in self._frame:
            for slot in [p for p in state if isinstance(p, tuple) and p[0] == register]:
                forgotten = state.pop(slot)
                if register == Register.RSP:  # unlike %rbp, it changes while the frame is in use
                    self._escape(forgotten)
        elif RegisterExt.is_gpr64(register):  # type: ignore[arg-type]
            state[register] = value
        else:
            self._escape(value)

    def _accessed(self, address: int, instruction: Instruction, state: State) -> Value:
        place = self._address(address, instruction, state)
        base, reached = state.get(instruction.memory_base, COMPUTED), place
        if not (place.is_exact or base.is_computed) and instruction.memory_index == Register.NONE:
            # A pointer that may lead to code is read at a known distance, as by a CFI check.
            distance = signed(instruction.memory_displacement)
            reached = exactly(*(n + distance for n in base.numbers)) if base.numbers else place
        if reached.is_exact:
            size = max(MemorySizeExt.size(instruction.memory_size), 1)
            self._trace.reads.update(range(n, n + size) for n in self._code_in(reached))
        else:
            self._trace.indexed |= self._code_in(place)
        return place

    def _address(self, address: int, instruction: Instruction, state: State) -> Value:
        values, relocs = self._values, self._binary.relocs
        if instruction.segment_prefix in (Register.FS, Register.GS):
            return COMPUTED
        row = self._reloc_row(address, instruction, of_immediate=False)
        if row is None:
            total = exactly(signed(instruction.memory_displacement))
        else:
            total = values.relocated(relocs, row)
        if instruction.is_ip_rel_memory_operand:
            if row is None or not total.is_exact:
                return total
            return exactly(*(n + address + instruction.len for n in total.numbers))
        for register, scale in (
            (instruction.memory_base, 1),
            (instruction.memory_index, instruction.memory_index_scale),
        ):
            if register != Register.NONE:
                part = state.get(RegisterExt.full_register(register), FOREIGN)
                total = values.sum(total, values.product(part, scale))
        return total

    def _reloc_row(self, address: int, instruction: Instruction, of_immediate: bool) -> int | None:
        """Return the row of the relocation that fills in an operand of an object."""
        rows = self._routines.reloc_rows(address, address + instruction.len)
        if not rows:
            return None
        decoder = Decoder(64, self._binary.read(address, instruction.len))
        offsets = decoder.get_constant_offsets(decoder.decode())
        offset = offsets.immediate_offset if of_immediate else offsets.displacement_offset
        return next((r for r in rows if self._binary.relocs.address[r] == address + offset), None)

    def _slot(self, instruction: Instruction) -> tuple[int, int] | None:
        if instruction.memory_base in self._frame and instruction.memory_index == Register.NONE:
            return instruction.memory_base, signed(instruction.memory_displacement)
        return None

    def _shares_frame(self, instruction: Instruction) -> bool:
        """Whether an instruction lets the frame be written other than by a slot's name."""
        if instruction.op0_register in self._frame:
            return False
        if instruction.memory_base in self._frame:
            return instruction.mnemonic == Mnemonic.LEA or not self._slot(instruction)
        return instruction.op1_register in self._frame

    def _blur_frame(self, state: State) -> None:
        for place, value in state.items() if self._frame_is_shared else ():
            if isinstance(place, tuple) and value.knowledge is not Knowledge.VAGUE:
                state[place] = self._values.blurred(value, is_computed=value.is_computed)

    def _push(self, value: Value, state: State) -> None:
        _move_stack(state, 8)
        state[_TOP] = value

    def _pop(self, state: State) -> Value:
        value = state.pop(_TOP, FOREIGN)
        _move_stack(state, -8)
        return value


def _stack_growth(instruction: Instruction) -> int | None:
    """Return by how much an instruction lowers %rsp, if it only adds a constant to it."""
    if instruction.op0_register != Register.RSP:
        return None
    if instruction.mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and _is_immediate(instruction, 1):
        return signed(instruction.immediate(1)) * (
            1 if instruction.mnemonic == Mnemonic.SUB else -1
        )
    address = instruction.memory_base, instruction.memory_index
    is_step = instruction.mnemonic == Mnemonic.LEA and address == (Register.RSP, Register.NONE)
    return -signed(instruction.memory_displacement) if is_step else None


def _move_stack(state: State, distance: int) -> None:
    slots = [p for p in state if isinstance(p, tuple) and p[0] == Register.RSP]
    moved = {(base, offset + distance): state.pop((base, offset)) for base, offset in slots}
    # A loop that only pushes or only pops must not make new slots for ever.
    state.update((slot, value) for slot, value in moved.items() if abs(slot[1]) < 512)


def _is_immediate(instruction: Instruction, number: int) -> bool:
    return OpKind.IMMEDIATE8 <= instruction.op_kind(number) <= OpKind.IMMEDIATE32TO64
