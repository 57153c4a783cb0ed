"""What the analysis knows about the value in a register or a stack slot."""

from enum import Enum, auto
from typing import NamedTuple

from .types import Pointee


class Kind(Enum):
    """What a value is, and with that what its `name` means."""

    UNKNOWN = auto()
    NUMBER = auto()  # its offset is the number
    STACK = auto()  # in the running function's frame
    OWN = auto()  # the module's other memory; its name is that of the section, if there is one
    SYMBOL = auto()  # the imported variable or function of this name
    STRUCTURE = auto()  # in a structure of this name
    DATA = auto()  # in a buffer, of which only the origin is known
    FUNCTION = auto()  # a function of this class


# Origins other than the member from which a pointer was loaded.
ALLOCATED, ARGUMENT, CURRENT = "(own)", "(argument)", "(current)"


Source = int | str
"""What produced a value: an instruction, an argument, a member or a variable."""


class Value(NamedTuple):
    """A pointer, `offset` bytes into what `kind` and `name` describe."""

    kind: Kind
    name: str = ""
    offset: int = 0
    is_indexed: bool = False  # an unknown amount has been added
    origin: str = ""
    source: Source = 0
    element: Pointee | None = None  # what the pointers in a buffer lead to

    @property
    def is_own(self) -> bool:
        return self.kind in (Kind.STACK, Kind.OWN) or self.origin == ALLOCATED

    def moved(self, by: int, is_indexed: bool = False) -> "Value":
        """Return the value that results from adding a constant, and perhaps an index."""
        kind, name, offset, was_indexed, origin, source, element = self
        if kind is Kind.NUMBER and is_indexed:
            return UNKNOWN
        return Value(kind, name, offset + by, was_indexed or is_indexed, origin, source, element)


UNKNOWN = Value(Kind.UNKNOWN)
OWN = Value(Kind.OWN)
_KINDS = {"struct": Kind.STRUCTURE, "function": Kind.FUNCTION, "data": Kind.DATA}
# The module's own memory comes last, since the other path may need a rule.
_RANKS = {Kind.UNKNOWN: 1, Kind.DATA: 2, Kind.SYMBOL: 3, Kind.FUNCTION: 4, Kind.STRUCTURE: 4}
_LAST_ERROR = -4095


def pointer_to(pointee: Pointee, origin: str = "") -> Value:
    """Return a pointer to the start of an object of a type."""
    name = "" if pointee.kind == "data" else pointee.name
    return Value(_KINDS[pointee.kind], name, 0, False, origin, 0, pointee.element)


def added(left: Value, right: Value) -> Value:
    """Return the sum of two values, of which at most one is taken for a pointer."""
    if right.kind is Kind.NUMBER:
        return left.moved(right.offset)
    if left.kind is Kind.NUMBER or (left.kind is Kind.UNKNOWN and right.kind is not Kind.UNKNOWN):
        return right.moved(left.offset, left.kind is Kind.UNKNOWN)
    return left.moved(0, True)


def joined(old: Value, new: Value) -> Value:
    """Return what to assume where two paths meet.

    A register that is used after that has one type in C, so the path that knows more counts.
    Nothing is stored through NULL or an error.
    """
    if old == new or (new.kind is Kind.NUMBER and _is_no_address(new, old)):
        return old
    if Kind.NUMBER in (old.kind, new.kind):
        is_void = old.kind is Kind.NUMBER and _is_no_address(old, new)
        return new if is_void else UNKNOWN if old.kind is Kind.NUMBER else old
    if (old.kind, old.name) == (new.kind, new.name):
        return old._replace(
            is_indexed=old.is_indexed or new.is_indexed or old.offset != new.offset,
            origin=new.origin if old.is_own else old.origin,
            source=old.source or new.source,
        )
    if old.is_own and new.is_own:
        return old if old.kind is Kind.STRUCTURE else OWN
    best = max(old, new, key=lambda value: _RANKS.get(value.kind, 0))
    return best._replace(origin="") if best.is_own else best


def _is_no_address(number: Value, other: Value) -> bool:
    return other.kind is not Kind.NUMBER and _LAST_ERROR <= number.offset <= 0
