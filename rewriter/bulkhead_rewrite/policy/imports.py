"""What patterns/imports.toml knows about the kernel's exported functions."""

from functools import cache
from typing import Any

from ..formats.btf import Btf
from ..patterns.catalog import load_data
from .model import Clause, Policy


def is_listed(name: str) -> bool:
    """Tell whether the table has an entry for an import, so that its effects are known."""
    return name in _entries() and not _entries()[name].get("unchecked")


def is_inline(name: str, is_checked: bool = False) -> bool:
    """Tell whether an import needs no gate.

    A key bounds what a leaf routine writes. Without one, the routine must write nothing for the
    module.
    """
    entry = _entries().get(name, {})
    if is_checked:
        return is_leaf(name) and not entry.get("clauses")
    return bool(entry.get("inline"))


def require_inline(policy: Policy, name: str) -> None:
    """Refuse an `inline` rule that would let an import write unchecked."""
    if policy.is_checked and not is_inline(name, is_checked=True):
        problem = f"no key would bound what {name} writes; make it an exit, or `enforce keys`"
        raise policy.error(policy.inline[name], problem)


def is_leaf(name: str) -> bool:
    """Tell whether an import may run on the stack of a module that is held by checks."""
    entry = _entries().get(name, {})
    return bool(entry.get("leaf", entry.get("inline") and not entry.get("unbounded")))


def has_only_registers(name: str) -> bool:
    """Tell whether an import that BTF does not describe is known to take nothing on the stack."""
    entry = _entries().get(name, {})
    return bool(entry.get("registers") or is_leaf(name))


def is_unbounded(name: str) -> bool:
    """Tell whether an import writes to an extent that no clause can describe."""
    return bool(_entries().get(name, {}).get("unbounded"))


def returns_own(name: str) -> bool:
    """Tell whether the kernel makes the memory that an import returns the module's own."""
    return bool(_entries().get(name, {}).get("allocates"))


def clauses(name: str, types: Btf | None) -> tuple[Clause, ...]:
    """Return the clauses that an import's exit gate needs, with sizes taken from `types`."""
    entry = _entries().get(name, {})
    newer = entry.get("newer")
    if newer and types and types.structure(newer["type"]):
        entry = newer
    return tuple(_clause(text, types) for text in entry.get("clauses", ()))


@cache
def _entries() -> dict[str, dict[str, Any]]:
    listed = load_data("imports.toml")["imports"]
    return {name: entry for entry in listed for name in entry["names"].split()}


def _clause(text: str, types: Btf | None) -> Clause:
    kind, argument, *words = text.split()
    integer = words.pop(0) if kind == "range" else ""
    return Clause(kind, int(argument), tuple(_number(word, types) for word in words), integer)


def _number(word: str, types: Btf | None) -> int:
    if not word.startswith("sizeof("):
        return int(word)
    # A module that only passes the pointer on may never have seen the type. The first byte
    # still says whose object it is.
    number = types.structure(word[len("sizeof(") : -1]) if types else None
    return types.size(number) if types and number else 1
