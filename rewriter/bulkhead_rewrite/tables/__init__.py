"""The kernel's tables that name text, one to a file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache
from typing import TypeVar

from ..formats import kallsyms
from ..program.program import Program, Region
from ..sieve import Sieve
from .alternatives import Alternatives
from .bugs import Bugs
from .call_depth import CallSites
from .endbr import SealedEndbr
from .exceptions import Exceptions
from .ftrace import FtraceSites
from .jump_labels import JumpLabels
from .kcfi import CfiChecks, CfiPreambles
from .locks import Locks
from .orc import Orc, state_layout
from .paravirt import Paravirt
from .retpolines import Retpolines
from .returns import Returns
from .runtime_constants import RuntimeConstants
from .static_calls import StaticCalls
from .strangers import is_plain_data, lists_sites
from .table import Table, UnknownLayout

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
    CfiChecks,
    CfiPreambles,
)

# Without the kernel that a module loads into, only these tables' forms have a field that is known.
_WITH_OWN_FIELDS = (JumpLabels, Alternatives, Paravirt, CallSites, CfiChecks)

Kind = TypeVar("Kind", bound=Table)


class Tables:
    """Each is read when first needed: most modules hold nothing that calls for all of theirs."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._regions: dict[type[Table], list[Region]] = {kind: [] for kind in KINDS}
        for region in program.regions:
            if kind := kind_named(region.section.name):
                self._regions[kind].append(region)
        self._unknown: dict[str, None] = {}
        self._is_alone = program.kernel is None
        self._first = self._read(_WITH_OWN_FIELDS if self._is_alone else KINDS)
        self.call_sites = next(iter(self.of(CallSites)), None)

    @cached_property
    def all(self) -> list[Table]:
        rest = [kind for kind in KINDS if self._is_alone and kind not in _WITH_OWN_FIELDS]
        tables = self._first + self._read(rest)
        return sorted(tables, key=lambda table: KINDS.index(type(table)))

    def of(self, kind: type[Kind]) -> list[Kind]:
        tables = self._first if kind in _WITH_OWN_FIELDS else self.all
        return [table for table in tables if isinstance(table, kind)]

    def worth_sieving(self, sieve: Sieve) -> list[Table]:
        """The others have no suspects, wherever their sites are."""
        return self._first if _constant_forms_are_inert(sieve) else self.all

    def _read(self, kinds: Sequence[type[Table]]) -> list[Table]:
        program = self._program
        kinds = [kind for kind in kinds if self._regions[kind] or program.is_image]
        if not kinds:
            return []
        # An image's entries hold addresses. An object's relocations are read in one go.
        regions = [region for kind in kinds for region in self._regions[kind]]
        pointers = program.relocations_of(*[] if program.is_image else regions)
        tables: list[Table] = []
        for kind in kinds:
            with self._noting_unknown():
                tables += kind.find(program, self._regions[kind], pointers)
        return tables

    @property
    def unknown(self) -> list[str]:
        """The names of the tables that we do not understand. They are left out of all else.

        A module's may look familiar, and so be named only once `all` has been read.
        """
        return sorted({*self._unknown_at_a_glance, *self._unknown})

    @cached_property
    def _unknown_at_a_glance(self) -> list[str]:
        program = self._program
        if self._is_alone:
            pairs = ((kind, r) for kind, regions in self._regions.items() for r in regions)
            self._read([kind for kind, r in pairs if not kind.looks_familiar(program, r)])
        if program.region_named(Orc.name):
            with self._noting_unknown():
                state_layout(program.elf)
        rodata = program.is_image and not len(program.symbols) and program.elf.find(".rodata")
        if rodata and kallsyms.is_present(program.elf.content(rodata)):
            self._unknown["kallsyms"] = None
        strangers = (r for r in program.regions if not is_known(r.section.name))
        return [r.section.name for r in strangers if lists_sites(program, r)]

    @contextmanager
    def _noting_unknown(self) -> Iterator[None]:
        try:
            yield
        except UnknownLayout as error:
            self._unknown[str(error)] = None

    @cached_property
    def orc(self) -> Orc | None:
        """The largest table by far, and one that an audit can do without."""
        program, region = self._program, self._program.region_named(Orc.name)
        if not region or self.unknown:
            return None
        pointers = program.relocations_of(*[] if program.is_image else [region])
        return next(Orc.find(program, [region], pointers))


@cache
def _constant_forms_are_inert(sieve: Sieve) -> bool:
    return all(kind.has_inert_constants(sieve) for kind in KINDS)


@lru_cache(maxsize=1024)
def kind_named(section_name: str) -> type[Table] | None:
    return next((kind for kind in KINDS if kind.is_named(section_name)), None)


@lru_cache(maxsize=1024)
def is_known(section_name: str) -> bool:
    return bool(kind_named(section_name)) or is_plain_data(section_name)
