"""Model registers, flags and memory, with Unicorn to run one ordinary instruction at a time.

All of the address space is backed by callbacks, so any pointer is valid and every byte is seen.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import unicorn
from unicorn import unicorn_const as uc
from unicorn import x86_const

from ...base.addresses import signed, unsigned
from ...base.x86 import EFLAGS_AC, EFLAGS_DF, EFLAGS_FIXED, EFLAGS_IF, STATUS_FLAGS
from ..code.instruction import Instruction, MemoryOperand, Operand
from ..code.registers import REGISTER_PARTS, REGISTERS

_unicorn: Any = unicorn  # mypy would check calls against its class for Python 2.

FLAGS = "flags"
"""The name under which a `Cpu` holds RFLAGS."""

Facts = dict[str, object]
"""Values that two runs must agree on, each under the words that a report calls it by."""

_EMULATED_FLAGS = STATUS_FLAGS | EFLAGS_DF
_SEEDED_FLAGS = _EMULATED_FLAGS | EFLAGS_IF | EFLAGS_AC
_STACK = 0xFFFF_C900_0800_0000
_STACK_REACH = 1 << 20
_SEGMENT_BASES = {"gs": 0xFFFF_8880_1000_0000, "fs": 0x7F00_0000_0000}
# Instructions run from here. It is within a 32-bit displacement of all code and per-CPU data.
_ARENA, _ARENA_SIZE, _SLOT = 0xFFFF_FFFF_F000_0000, 1 << 20, 16
# Unicorn reserves 1 GiB unless it is told otherwise, and ends the process if it cannot.
_TRANSLATION_BUFFER = 64 << 20
_IDS = {name: getattr(x86_const, f"UC_X86_REG_{name.upper()}") for name in REGISTERS}
_IDS[FLAGS] = x86_const.UC_X86_REG_EFLAGS


@dataclass(frozen=True)
class StartState:
    """The seed of the registers and memory that a run starts with, and of its later inputs."""

    seed: int
    constant: int | None = None
    """If set, registers and memory operands hold this, to find a comparison that is just off."""
    planted: dict[int, int] = field(default_factory=dict, compare=False)
    """The bytes of memory that have been given the constant, by address."""

    def noise(self, key: int) -> int:
        """Return 64 random-looking bits that depend only on the seed and on `key`."""
        value = unsigned((key + (self.seed << 40) + 1) * 0x9E37_79B9_7F4A_7C15)  # SplitMix64
        value = unsigned((value ^ value >> 30) * 0xBF58_476D_1CE4_E5B9)
        value = unsigned((value ^ value >> 27) * 0x94D0_49BB_1331_11EB)
        return value ^ value >> 31

    def value(self, key: int) -> int:
        """Return the constant if there is one, or else noise."""
        return self.noise(key) if self.constant is None else unsigned(self.constant)


class Cpu:
    """The state of one run. `cpu[name]` reads or writes a register of any width, or FLAGS."""

    def __init__(self, state: StartState, red_zone: int = 0) -> None:
        self.state, self._red_zone = state, red_zone
        self.written: dict[int, int] = {}
        self._draws = len(REGISTERS)
        # Crossing into Unicorn is slow, so registers cross only when they have to.
        self._known = {name: state.value(number) for number, name in enumerate(REGISTERS)}
        self._known["rsp"] = _STACK
        # A state and its successor have opposite flags.
        flags = StartState(state.seed // 2).noise(-1)
        if state.seed % 2:
            flags = ~flags
        self._known[FLAGS] = self._system_flags = flags & _SEEDED_FLAGS | EFLAGS_FIXED
        self._unsent = set(self._known)

    def __getitem__(self, name: str) -> int:
        if name not in _IDS:
            whole, bits, shift = REGISTER_PARTS[name]
            return (self[whole] >> shift) & ((1 << bits) - 1)
        if name not in self._known:
            value = _engine().unicorn.reg_read(_IDS[name])
            if name == FLAGS:
                value = value & _EMULATED_FLAGS | self._system_flags & ~_EMULATED_FLAGS
            self._known[name] = value
        return self._known[name]

    def __setitem__(self, name: str, value: int) -> None:
        whole, bits, shift = REGISTER_PARTS.get(name, (name, 64, 0))
        mask = ((1 << bits) - 1) << shift
        kept = self[whole] & ~mask if bits < 32 else 0  # A 32-bit write clears the upper half.
        self._known[whole] = (value << shift) & mask | kept
        self._unsent.add(whole)
        if name == FLAGS:
            self._system_flags = value

    def draw(self) -> int:
        """Return the next value from outside. Two runs that agree so far get the same one."""
        self._draws += 1
        return self.state.value(self._draws)

    def scramble_flags(self) -> None:
        """Give the status flags new values, as unknown code would."""
        self._draws += 1
        self[FLAGS] = self[FLAGS] & ~STATUS_FLAGS | self.state.noise(self._draws) & STATUS_FLAGS

    def address_of(self, memory: MemoryOperand) -> int:
        """Return the linear address of a memory operand, with its segment's base."""
        address = memory.displacement + (self[memory.base] if memory.base else 0)
        if memory.index in REGISTER_PARTS:
            address += self[memory.index] * memory.scale
        offset = address % (1 << memory.address_bits)
        return unsigned(offset + _SEGMENT_BASES.get(memory.segment or "", 0))

    def value_of(self, operand: Operand) -> int:
        """Return what a register, an immediate or a memory operand holds now."""
        if isinstance(operand, MemoryOperand):
            return self.load(self.address_of(operand), operand.size)
        return self[operand] if isinstance(operand, str) else operand

    def on_stack(self, address: int) -> bool:
        """Return whether an address is near enough to rsp to be on the stack."""
        return abs(signed(address - self["rsp"])) < _STACK_REACH

    def load(self, address: int, size: int) -> int:
        """Read a little-endian number. Memory that was never written holds noise."""
        return int.from_bytes(bytes(map(self._byte, _bytes_at(address, size))), "little")

    def store(self, address: int, size: int, value: int) -> None:
        """Write the low `size` bytes of `value`."""
        for offset, place in enumerate(_bytes_at(address, size)):
            self.written[place] = value >> 8 * offset & 0xFF

    def push(self, value: int) -> None:
        """Push a 64-bit value."""
        self["rsp"] -= 8
        self.store(self["rsp"], 8, value)

    def snapshot(self) -> Facts:
        """Return all that later code could depend on: the registers and the changed memory."""
        floor = self["rsp"] - self._red_zone
        memory = {
            address: byte
            for address, byte in self.written.items()
            if (address >= floor or not self.on_stack(address)) and byte != self._initial(address)
        }
        return {**{name: self[name] for name in _IDS}, "memory": memory}

    def execute(self, instruction: Instruction) -> bool:
        """Run an ordinary instruction. Return False if Unicorn cannot."""
        self._plant(instruction)
        top = self["rsp"] if instruction.mnemonic in ("pop", "popfq") else None
        # Unicorn would act on the trap and interrupt flags, so it never sees them.
        if instruction.mnemonic == "pushfq":
            self.push(self[FLAGS])
        elif instruction.mnemonic == "popfq":
            self[FLAGS] = self.load(self["rsp"], 8)
            self["rsp"] += 8
        elif not self._emulate(instruction):
            return False
        # A popped slot is dead, wherever the stack pointer goes next, except in a red zone.
        if top is not None and not _STACK - self._red_zone <= top < _STACK:
            for address in range(top, top + 8):
                self.written.pop(address, None)
        return True

    def _plant(self, instruction: Instruction) -> None:
        """Make the state's constant what the instruction's memory operand held from the start."""
        memory, constant = instruction.memory, self.state.constant
        if constant is not None and memory and instruction.mnemonic != "lea":
            for offset, place in enumerate(_bytes_at(self.address_of(memory), memory.size)):
                self.state.planted.setdefault(place, constant >> 8 * offset & 0xFF)

    def _emulate(self, instruction: Instruction) -> bool:
        engine = _engine()
        for name in self._unsent:
            value = self._known[name]
            engine.unicorn.reg_write(
                _IDS[name], value & _EMULATED_FLAGS if name == FLAGS else value
            )
        self._known, self._unsent = {}, set()
        return engine.run(instruction, self)

    def _initial(self, address: int) -> int:
        planted = self.state.planted.get(address)
        return self.state.noise(~address) & 0xFF if planted is None else planted

    def _byte(self, address: int) -> int:
        return self.written[address] if address in self.written else self._initial(address)


def _bytes_at(address: int, size: int) -> Iterator[int]:
    """An access wraps at the end of the address space, as it does in Unicorn."""
    return map(unsigned, range(address, address + size))


class _Engine:
    """The process's one Unicorn instance. It holds the registers of the Cpu that ran last."""

    def __init__(self) -> None:
        self.unicorn = _unicorn.Uc(uc.UC_ARCH_X86, uc.UC_MODE_64)
        self.unicorn.ctl_set_tcg_buffer_size(_TRANSLATION_BUFFER)
        self.unicorn.ctl_set_cpu_model(x86_const.UC_CPU_X86_BROADWELL)
        self.unicorn.ctl_set_tlb_mode(uc.UC_TLB_VIRTUAL)
        self.unicorn.mem_map(_ARENA, _ARENA_SIZE)
        for start, stop in ((0, 1 << 63), (1 << 63, _ARENA), (_ARENA + _ARENA_SIZE, 1 << 64)):
            self.unicorn.mmio_map(start, stop - start, self._read, start, self._write, start)
        self.unicorn.reg_write(x86_const.UC_X86_REG_GS_BASE, _SEGMENT_BASES["gs"])
        self.unicorn.reg_write(x86_const.UC_X86_REG_FS_BASE, _SEGMENT_BASES["fs"])
        self._slots: dict[tuple[bytes, int | None], int] = {}
        self._cpu: Cpu

    def run(self, instruction: Instruction, cpu: Cpu) -> bool:
        key = (instruction.raw, instruction.referent)
        if key not in self._slots:
            if len(self._slots) * _SLOT == _ARENA_SIZE:
                self._slots.clear()
                self.unicorn.ctl_flush_tb()
            slot = _ARENA + len(self._slots) * _SLOT
            code = instruction.moved_to(signed(slot))
            if code is None:
                return False
            self.unicorn.mem_write(slot, code + b"\xf4")  # hlt
            self._slots[key] = slot
        self._cpu = cpu
        try:
            self.unicorn.emu_start(self._slots[key], 0)
        except _unicorn.UcError:
            return False
        return True

    def _read(self, _: object, offset: int, size: int, start: int) -> int:
        return self._cpu.load(start + offset, size)

    def _write(self, _: object, offset: int, size: int, value: int, start: int) -> None:
        self._cpu.store(start + offset, size, value)


@cache
def _engine() -> _Engine:
    return _Engine()
