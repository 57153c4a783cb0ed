"""The kernel's interfaces, from patterns/interfaces.toml, and which of them a module implements."""

from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from ..patterns.catalog import load_data


@dataclass(frozen=True)
class Interface:
    """One entry of the table, whose head explains the fields."""

    name: str
    reason: str
    imports: tuple[str, ...] = ()
    tables: tuple[str, ...] = ()
    handles: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    includes: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()
    current: tuple[str, ...] = ()
    inodes: tuple[str, ...] = ()
    memory: tuple[str, ...] = ()
    frees: tuple[str, ...] = ()
    calls: tuple[str, ...] = ()
    lends: tuple[str, ...] = ()
    shares: tuple[str, ...] = ()
    admits: tuple[str, ...] = ()


@cache
def known() -> dict[str, Interface]:
    """Return every interface, by name."""
    found = {}
    for entry in load_data("interfaces.toml")["interfaces"]:
        lists = {
            key: tuple(it.split()) for key, it in entry.items() if key not in ("name", "reason")
        }
        found[entry["name"]] = Interface(entry["name"], entry["reason"], **lists)
    return found


def chosen(
    imports: Collection[str],
    tables: Collection[str],
    handled: Collection[str],
    written: Collection[str],
) -> list[Interface]:
    """Return the interfaces that a module's imports, ops tables, types and stores point to."""
    waiting = [
        each.name
        for each in known().values()
        if any(name in tables for name in each.tables)
        or any(name in handled for name in each.handles)
        or any(name in written for name in each.writes)
        or any(fnmatchcase(name, pattern) for pattern in each.imports for name in imports)
    ]
    names: set[str] = set()
    while waiting:
        names.add(name := waiting.pop())
        waiting += set(known()[name].includes) - names
    return [each for each in known().values() if each.name in names]
