"""Which of the arithmetic flags an instruction reads and sets, as far as the checks care."""

import re

from ..code.instruction import Instruction

CARRY, OTHERS = 1, 2
ALL = CARRY | OTHERS

_CONDITION = re.compile(r"(?:j|set|cmov|loop)(n?[abceglopsz]e?|po)")
_READS = {
    **dict.fromkeys(("adc", "sbb", "rcl", "rcr", "cmc", "adcx"), CARRY),
    **dict.fromkeys(("pushfq", "pushf", "lahf"), ALL),
    "adox": OTHERS,
}
_SETS = {
    **dict.fromkeys(("add", "sub", "cmp", "neg", "xadd", "cmpxchg", "imul", "mul"), ALL),
    **dict.fromkeys(("and", "or", "xor", "test", "popfq", "call", "ret", "ud2", "int3"), ALL),
    **dict.fromkeys(("bt", "bts", "btr", "btc"), CARRY),
    **dict.fromkeys(("inc", "dec"), OTHERS),
}


def read_by(it: Instruction) -> int:
    """Return the flags whose values the instruction depends on."""
    if not (found := _CONDITION.fullmatch(it.mnemonic)):
        return _READS.get(it.mnemonic, 0)
    return {"b": CARRY, "ae": CARRY, "a": ALL, "be": ALL}.get(found[1], OTHERS)


def set_by(it: Instruction) -> int:
    """Return flags whose old values nothing can read after the instruction."""
    count = it.operands[-1] if it.mnemonic in ("shl", "shr", "sar") else None
    return ALL if isinstance(count, int) and count & 31 else _SETS.get(it.mnemonic, 0)
