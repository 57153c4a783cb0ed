"""Group the stores whose checks a module may skip once one span has passed.

That is sound only while their base register keeps its value, and nothing else leads to them.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..code.instruction import Instruction, MemoryOperand
from ..code.registers import REGISTER_PARTS
from .checks import Linked, Wanted

_LONGEST = 4096
_WRITES_NO_REGISTER = re.compile(r"cmp|test|bt|nop|j(?!mp|[er]cxz)[a-z]+")
_WRITES_ITS_FIRST = re.compile(
    r"mov(abs|zx|sx|sxd)?|lea|bswap|ad[dc]|s[ub]b|inc|dec|and|x?or|neg|not|sh[lr]|sar|ro[lr]"
    r"|bt[sr]|set[a-z]{1,3}|cmov[a-z]+"
)


class Store(NamedTuple):
    """An instruction of a straight line, with its check if that may be skipped."""

    linked: Linked
    check: Wanted | None
    is_label: bool
    is_patched: bool


def _bytes_of(store: Store) -> range | None:
    check = store.check
    if not check or not check.address or check.name not in ("1", "2", "4", "8", "word"):
        return None
    displacement, immediate = store.linked.operand_relocs()
    if displacement or check.address.index or check.address.base in (None, "rsp"):
        return None
    if isinstance(check.value, int) and (immediate or check.value < 0):
        return None
    return range(check.address.displacement, check.address.displacement + check.address.size)


def _keeps(it: Instruction, base: str | None) -> bool:
    if _WRITES_NO_REGISTER.fullmatch(it.mnemonic):
        return True
    first = REGISTER_PARTS.get(str(it.operands[0])) if it.operands else None
    return bool(_WRITES_ITS_FIRST.fullmatch(it.mnemonic)) and (not first or first.whole != base)


def spans(stores: Mapping[int, Store]) -> Iterator[tuple[Wanted, list[int]]]:
    """Yield the check of each span of one section, and the offsets of its stores."""
    last = -1
    for first, leader in stores.items():
        if first <= last or not (covered := _bytes_of(leader)):
            continue
        assert leader.check and leader.check.address
        base, offset = leader.check.address.base, first
        members: list[int] = []
        while (store := stores.get(offset)) and _keeps(store.linked.instruction, base):
            if store.is_patched or (store.is_label and offset != first):
                break
            memory = store.linked.instruction.memory
            if memory and memory.base == base and (own := _bytes_of(store)):
                both = range(min(covered.start, own.start), max(covered.stop, own.stop))
                if len(both) <= _LONGEST:
                    covered, members = both, [*members, offset]
            offset = store.linked.instruction.end
        if len(members) > 1:
            start = MemoryOperand(None, base, None, 1, covered.start, len(covered), 64)
            yield Wanted("span", start, len(covered)), members
            last = members[-1]
