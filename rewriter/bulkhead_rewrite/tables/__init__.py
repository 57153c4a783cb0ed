"""The kernel's tables that name text, one to a file."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from ..program.program import Program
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


@dataclass(frozen=True, eq=False)
class Tables:
    all: tuple[Table, ...]
    orc: Orc | None

    @classmethod
    def read(cls, program: Program) -> "Tables":
        tables = tuple(table for kind in KINDS for table in kind.find(program))
        return cls(tables, next(Orc.find(program), None))

    def of(self, kind: type[Kind]) -> list[Kind]:
        return [table for table in self.all if isinstance(table, kind)]

    @cached_property
    def call_sites(self) -> CallSites | None:
        return next(iter(self.of(CallSites)), None)
