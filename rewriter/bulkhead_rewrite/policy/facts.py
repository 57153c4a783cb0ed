"""kernel.facts: what one build of the kernel is like, as far as rules by type and by member ask.

It lies beside the bound policies, so that compiling them needs no BTF.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..base import user_text
from . import targets
from .homes import ANYWHERE, Home
from .model import TYPE, WHOLE, Policy, WriteRule
from .reader import number

FILE = "kernel.facts"
FORMAT, VERSION = "bulkhead-facts", 1
SLOTS_PER_ROW = 64
_AGAIN = "run `policy generate --kernel` again"


@dataclass
class Facts:
    """The homes of structures, their pointers to ops tables, and the classes of functions."""

    homes: dict[str, set[Home]] = field(default_factory=dict)
    # Each is the pointer's offset, a first word of the table, and a bit for each slot from there.
    tables: dict[str, set[tuple[int, int, int]]] = field(default_factory=dict)
    functions: set[tuple[str, str]] = field(default_factory=set)

    def as_text(self) -> str:
        lines = [
            *(
                f"home {name} {it.target} {it.offset}"
                for name, each in self.homes.items()
                for it in each
            ),
            *(
                f"table {name} {a} {b} {c}"
                for name, each in self.tables.items()
                for a, b, c in each
            ),
            *(f"function {name} {class_name}" for name, class_name in self.functions),
        ]
        return "\n".join([f"{FORMAT} {VERSION}", *sorted(lines), ""])

    def read(self, path: str) -> None:
        """Add the facts of a file."""
        head, *lines = user_text.lines(path) or [user_text.Line(path, 1, "")]
        if head.text.split()[:-1] != [FORMAT]:
            raise head.error(f"this is no file of facts; {_AGAIN}")
        head.check_version(head.text.split()[-1], VERSION, f"{FORMAT} {VERSION}")
        for line in lines:
            match line.text.split():
                case ["home", name, target, offset] if targets.TARGET.fullmatch(target):
                    place = number(line, offset, range(ANYWHERE, WHOLE), "offset")
                    self.homes.setdefault(name, set()).add(Home(target, place))
                case ["table", name, offset, first, slots]:
                    row = (
                        number(line, offset, range(WHOLE), "offset"),
                        number(line, first, range(256), "slot"),
                        number(line, slots, range(1 << SLOTS_PER_ROW), "set of slots"),
                    )
                    self.tables.setdefault(name, set()).add(row)
                case ["function", name, kind] if (
                    targets.FUNCTION.fullmatch(name) and kind.isascii()
                ):
                    self.functions.add((name, kind))
                case _:
                    raise line.error(f"cannot read this fact; {_AGAIN}")

    def placed(self, write: WriteRule) -> Iterator[WriteRule]:
        """Yield the grants that the kernel understands: for a structure, one in each home."""
        if not write.target.startswith(TYPE):
            yield write
        for target, offset in self._homes(write.target):
            start, end = offset + write.offset, min(offset + write.end, WHOLE)
            if offset == ANYWHERE or not targets.has_offsets(target):
                start, end = 0, WHOLE
            yield WriteRule(target, start, end - start, remarks=write.remarks, origin=write.origin)

    def freed(self, target: str) -> list[str]:
        """Return the targets whose objects a `free` rule stands for."""
        if not target.startswith(TYPE):
            return [target]
        found = (home.target for home in self._homes(target) if home.offset <= 0)
        return [it for it in found if it.startswith(("slab:", "kmalloc:", "vmalloc:", "alloc_"))]

    def checked_tables(self, write: WriteRule) -> Iterator[tuple[str, int, int, int]]:
        """Yield each pointer to an ops table that a grant by type reaches, with its row."""
        for place, first, slots in self.tables.get(write.target.removeprefix(TYPE), ()):
            for target, offset in self._homes(write.target):
                if write.offset <= place < write.end and offset != ANYWHERE:
                    yield target, offset + place, first, slots

    def require_for(self, policy: Policy) -> None:
        """Refuse a rule that would silently grant nothing."""
        for member in policy.members.values():
            if not member.class_name or not self.functions:
                raise policy.error(member, f"{member.name} needs the {FILE} beside it; {_AGAIN}")
        for rule, target in policy.granted:
            if target.startswith(TYPE) and not self._homes(target):
                problem = f"no {FILE} beside it says where {target} lies"
                raise policy.error(rule, f"{problem}; name a cache or an allocator, or {_AGAIN}")

    def _homes(self, target: str) -> list[Home]:
        is_type = target.startswith(TYPE)
        return sorted(self.homes.get(target.removeprefix(TYPE), ())) if is_type else []


def beside(policies: Iterable[Policy]) -> Facts:
    """Read the facts in the directories of some policies."""
    facts = Facts()
    for path in sorted({os.path.join(os.path.dirname(it.path), FILE) for it in policies}):
        if os.path.exists(path):
            facts.read(path)
    return facts
