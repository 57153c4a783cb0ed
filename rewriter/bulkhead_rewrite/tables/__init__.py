"""The kernel's tables that name text, one to a file."""

from functools import cached_property, lru_cache
from typing import TypeVar

from ..program.program import Program, Region
from .alternatives import Alternatives
from .bugs import Bugs
from .call_depth import CallSites
from .endbr import SealedEndbr
from .exceptions import Exceptions
from .ftrace import FtraceSites
from .jump_labels import JumpLabels
from .locks import Locks
from .orc import Orc
from .paravirt import Paravirt
from .retpolines import Retpolines
from .returns import Returns
from .runtime_constants import RuntimeConstants
from .static_calls import StaticCalls
from .table import Table

KINDS: tuple[type[Table], ...] = (
    Exceptions,
    Bugs,
    JumpLabels,
    StaticCalls,
    Alternatives,
    Paravirt,
    Retpolines,
    Returns,
    CallSites,
    SealedEndbr,
    Locks,
    FtraceSites,
    RuntimeConstants,
)

Kind = TypeVar("Kind", bound=Table)


class Tables:
    def __init__(self, program: Program) -> None:
        self._program = program
        named: dict[type[Table], list[Region]] = {kind: [] for kind in KINDS}
        for region in program.regions:
            if kind := kind_named(region.section.name):
                named[kind].append(region)
        # An image's entries hold addresses. An object's relocations are read in one go.
        regions = [] if program.is_image else [r for found in named.values() for r in found]
        pointers = program.relocations_of(*regions)
        self.all = [
            table
            for kind, found in named.items()
            if found or program.is_image
            for table in kind.find(program, found, pointers)
        ]
        self.call_sites = next(iter(self.of(CallSites)), None)

    def of(self, kind: type[Kind]) -> list[Kind]:
        return [table for table in self.all if isinstance(table, kind)]

    @cached_property
    def orc(self) -> Orc | None:
        """The largest table by far, and one that an audit can do without."""
        program, region = self._program, self._program.region_named(Orc.name)
        if not region:
            return None
        pointers = program.relocations_of(*[] if program.is_image else [region])
        return next(Orc.find(program, [region], pointers))


@lru_cache(maxsize=1024)
def kind_named(section_name: str) -> type[Table] | None:
    return next((kind for kind in KINDS if kind.is_named(section_name)), None)
