"""Where a function's arguments lie, by the System V ABI."""

from dataclasses import dataclass

from ..formats import btf
from ..formats.btf import Btf, Type
from .model import REGISTER_ARGUMENTS

Signature = tuple[str, ...]
VARIADIC_WORDS = 16  # beyond the named ones; printk's heaviest callers stay below it


@dataclass(frozen=True)
class Argument:
    """A function's argument, with the number of its register or None if it is on the stack."""

    name: str
    register: int | None
    integer: str  # such as u32; empty if it is not one
    word: int  # where on the stack it is, if it has no register


@dataclass(frozen=True)
class Prototype:
    """A function's declaration in C, and the registers and stack words that its arguments take."""

    text: str
    arguments: tuple[Argument, ...]
    stack_words: int
    registers: int  # how many may hold an argument

    @property
    def is_variadic(self) -> bool:
        return self.text.endswith("...)")


def prototype(types: Btf, function: str, found: Type) -> Prototype:
    """Assign the arguments of the FUNC_PROTO `found` to registers and to the stack."""
    # A result too large for two registers is returned through a hidden first argument.
    used = 1 if types.size(found.size_or_type) > 16 else 0
    stack_words, arguments, spelled = 0, [], []
    for name, number in types.parameters(found):
        spelled.append(types.spelled(number, name) if number else "...")
        words = (types.size(number) + 7) // 8
        in_registers = 0 < words <= 2 and used + words <= REGISTER_ARGUMENTS
        register = used if in_registers else None
        arguments.append(Argument(name, register, _integer(types, number), stack_words))
        if in_registers:
            used += words
        else:
            stack_words += words if number else VARIADIC_WORDS
    text = types.spelled(found.size_or_type, f"{function}({', '.join(spelled) or 'void'})")
    registers = REGISTER_ARGUMENTS if "..." in spelled else used
    return Prototype(text, tuple(arguments), stack_words, registers)


def signature(types: Btf, found: Type) -> Signature:
    """Describe a prototype loosely enough to see through typedefs and forward declarations."""

    def shape(number: int) -> str:
        each = types.resolved(number)
        return f"{types.resolved(each.size_or_type).name}*" if each.kind == btf.PTR else each.name

    numbers = (found.size_or_type, *(each.type for each in types.parameters(found)))
    return tuple(map(shape, numbers))


def _integer(types: Btf, number: int) -> str:
    found, size = types.resolved(number), types.size(number)
    if found.kind not in (btf.INT, btf.ENUM, btf.ENUM64, btf.PTR) or size not in (1, 2, 4, 8):
        return ""
    return f"{'s' if found.is_signed else 'u'}{8 * size}"
