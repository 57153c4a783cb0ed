"""Choosing faults among the instructions that a workload runs."""

import random
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

from iced_x86 import Code, Decoder, Mnemonic, OpKind, Register

from bulkhead_rewrite.confine.checks.insert import insert_checks
from bulkhead_rewrite.confine.module import LinkedModule
from bulkhead_rewrite.formats.elf import Place
from bulkhead_verify.vm.modules import ModuleTree
from support.kernels import companion

KINDS = ("longer copy", "wrong displacement", "dropped check")
_COPIERS = ("memcpy", "memmove", "memset", "strncpy", "skb_copy_bits", "_copy_from_user")
_BOUNDS = (Mnemonic.JA, Mnemonic.JAE, Mnemonic.JB, Mnemonic.JBE, Mnemonic.JG, Mnemonic.JL)
_LOOK_AHEAD = 8


@dataclass(frozen=True)
class Fault:
    kind: str
    module: str
    place: str
    offset: int  # in .text
    old: bytes
    new: bytes

    @cached_property
    def changes_under_checks(self) -> list["Fault"]:
        """The bytes that differ if the checks are inserted after the fault; none if code moves."""
        linked = _linked(self.module)
        start = linked.file.find(".text").offset + self.offset
        faulty = linked.file.data[:start] + self.new + linked.file.data[start + len(self.new) :]
        (old, old_relas), (new, new_relas) = map(_checked_text, (linked.file.data, faulty))
        if len(old) != len(new) or old_relas != new_relas:
            return []
        return [
            replace(self, offset=at, old=old[at : at + 1], new=new[at : at + 1])
            for at in range(len(old))
            if old[at] != new[at]
        ]


@cache
def _linked(module: str) -> LinkedModule:
    return LinkedModule(ModuleTree(companion.original_modules()).paths[module].read_bytes())


@lru_cache(maxsize=16)
def _checked_text(data: bytes) -> tuple[bytes, list]:
    checked = LinkedModule(insert_checks(LinkedModule(data)).data)
    text = checked.file.find(".text")
    return checked.file.content(text), list(checked.relocations(text))


def possible(module: str, executed: set[int], seed: int, is_far: bool) -> Iterator[Fault]:
    """`executed` has the offsets in .text of the instructions that ran.

    A wrong displacement is off by up to 8 KiB, or with `is_far` by at least that.
    """
    linked = _linked(module)
    text = linked.file.find(".text")
    code, chance = linked.file.content(text), random.Random(f"{seed} {module}")
    relocated = {rela.offset: linked.symbols[rela.symbol].name for rela in linked.relocations(text)}
    for offset in sorted(executed & set(range(len(code)))):
        decoder = Decoder(64, code[offset : offset + 15 * _LOOK_AHEAD], ip=offset)
        first = decoder.decode()
        fields, old = decoder.get_constant_offsets(first), code[offset : first.next_ip]
        if not relocated.keys().isdisjoint(range(offset, first.next_ip)):
            continue
        if _sets_length(first, list(decoder)[:_LOOK_AHEAD], relocated):
            kind, new = KINDS[0], _longer(first, old, chance)
        elif _is_store(first) and fields.displacement_size in ((4,) if is_far else (1, 4)):
            at, size = fields.displacement_offset, fields.displacement_size
            error = (8 << 10 if is_far else 8) << chance.randrange(5 if size == 1 else 11)
            value = int.from_bytes(old[at : at + size], "little") ^ error
            kind, new = KINDS[1], old[:at] + value.to_bytes(size, "little") + old[at + size :]
        elif first.mnemonic in _BOUNDS and {first.next_ip, first.near_branch_target} <= executed:
            kind, new = KINDS[2], _dropped(first, old)
        else:
            continue
        function, within = linked.locate(Place(text.index, offset))
        if new:
            yield Fault(kind, module, f"{function}+{within:#x}", offset, old, new)


def _is_store(instruction) -> bool:
    is_memory = instruction.op_count and instruction.op0_kind == OpKind.MEMORY
    is_store = instruction.mnemonic in (Mnemonic.MOV, Mnemonic.ADD, Mnemonic.OR, Mnemonic.AND)
    return (
        bool(is_memory) and is_store and instruction.memory_base not in (Register.RSP, Register.RIP)
    )


def _sets_length(first, following, relocated) -> bool:
    """Whether it loads the length for a copy that comes soon, with no branch in between."""
    if first.mnemonic not in (Mnemonic.MOV, Mnemonic.MOVSXD) or first.op0_kind != OpKind.REGISTER:
        return False
    for each in following:
        if each.has_rep_prefix and each.is_string_instruction:
            return first.op0_register in (Register.ECX, Register.RCX)
        if each.op_count and each.op0_kind == OpKind.NEAR_BRANCH64:
            is_copy = relocated.get(each.next_ip - 4) in _COPIERS
            return is_copy and first.op0_register in (Register.EDX, Register.RDX)
    return False


def _longer(instruction, old: bytes, chance: random.Random) -> bytes | None:
    if instruction.code == Code.MOV_R32_IMM32:
        length = instruction.immediate(1) + (16 << chance.randrange(9))
        return old[:-4] + struct.pack("<I", length) if length < 1 << 31 else None
    # `mov %REG, %rdx` has room only for `lea 120(%REG), %edx`.
    if instruction.op1_kind != OpKind.REGISTER or len(old) != 3 or old[0] & 4 or old[1] != 0x89:
        return None
    source, target = old[2] >> 3 & 7, old[2] & 7
    return bytes([0x8D, 0x40 | target << 3 | source, 120]) if source != 4 else None


def _dropped(branch, old: bytes) -> bytes:
    """A check that leaves forwards is never taken, and one that ends a loop always repeats it."""
    if branch.near_branch_target > branch.ip:
        return b"\x90" * len(old)
    return b"\xeb" + old[1:] if len(old) == 2 else b"\x90\xe9" + old[2:]


def in_order(faults: list[Fault], seed: int) -> list[Fault]:
    """Shuffled, with the kinds taking turns for as long as each lasts."""
    chance = random.Random(seed)
    by_kind = [[it for it in faults if it.kind == kind] for kind in KINDS]
    ranked = [pair for each in by_kind for pair in enumerate(chance.sample(each, len(each)))]
    return [fault for _, fault in sorted(ranked, key=lambda pair: pair[0])]
