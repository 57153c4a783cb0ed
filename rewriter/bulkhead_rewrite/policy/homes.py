"""Where the objects of each structure lie, as patterns/types.toml says."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from ..patterns.catalog import load_data
from . import fields
from .analysis.types import Types

ANYWHERE = -1


class Home(NamedTuple):
    """A target in whose objects a structure lies at an offset, or else ANYWHERE."""

    target: str
    offset: int


@cache
def _entries() -> dict[str, dict[str, Any]]:
    listed = load_data("types.toml")["types"]
    return {name: entry for entry in listed for name in entry["names"].split()}


def _words(structure: str, key: str) -> list[str]:
    return str(_entries().get(structure, {}).get(key, "")).split()


def listed(key: str) -> frozenset[str]:
    """Return one of the table's plain lists of structures."""
    return frozenset(load_data("types.toml")[key].split())


def has_home(structure: str) -> bool:
    return structure in _entries()


def lies_anywhere(structure: str) -> bool:
    """Tell whether a structure has no fixed offset in its homes, and so is granted with them."""
    return "anywhere_in" in _entries().get(structure, {})


def has_private_tail(structure: str) -> bool:
    """Tell whether the bytes after a structure belong to the module for which it was made."""
    return bool(_entries().get(structure, {}).get("private_tail"))


def homes_of(structure: str, types: Types) -> Iterator[Home]:
    """Yield each place of a structure, including those within other structures."""
    yield from (Home(target, 0) for target in _words(structure, "at"))
    yield from (Home(target, ANYWHERE) for target in _words(structure, "anywhere_in"))
    for path in _words(structure, "inside"):
        if field := types.field(path):
            for target, offset in homes_of(fields.structure_of(path), types):
                yield Home(target, offset if offset == ANYWHERE else offset + field.offset)


def may_grant(structure: str, start: int, end: int, types: Types) -> bool:
    """Tell whether a module's own code may earn it these bytes of a structure."""
    if "only" not in _entries().get(structure, {}):
        return True
    allowed = (types.field(f"{structure}.{name}") for name in _words(structure, "only"))
    return any(field and field.offset <= start and end <= field.end for field in allowed)


@cache
def variables() -> dict[str, str]:
    """Return the structure that each static variable in the table is."""
    return {
        target.partition(":")[2]: structure
        for structure in _entries()
        for target in _words(structure, "at")
        if target.startswith(("data:", "percpu:"))
    }


def member_hints(types: Types) -> dict[str, str]:
    """Return what lies behind the members whose types do not say, by STRUCTURE+OFFSET."""
    hints = {}
    for name, larger in load_data("types.toml")["casts"].items():
        for slot in types.slots(larger):
            if slot.place >= types.size(name) and slot.pointee.kind == "struct":
                hints[f"{name}+{slot.place}"] = slot.pointee.name
    for path, behind in load_data("types.toml")["members"].items():
        if field := types.field(path):
            hints[f"{fields.structure_of(path)}+{field.offset}"] = behind
    return hints
