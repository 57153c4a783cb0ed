"""How many of a module's stores, frees and indirect calls its policy is known to allow.

The analysis knows types and not objects. So a site counts as covered if the policy allows it in
an object of its type, or if that type is the module's own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from . import homes
from .analysis.flow import CONSTANT_TABLE, Site
from .analysis.values import ARGUMENT, Kind, Value
from .facts import Facts
from .grants import CURRENT_TASK
from .loans import Loans
from .locked import merged
from .model import WHOLE, Policy, WriteRule
from .survey import Survey

# The share from which a violation is more likely to be a bug than a gap in the policy. This is a
# judgement; docs/companion/interfaces.md says what it has been tried on.
ENOUGH_TO_KILL = 0.9
VECTOR_STORE = "writes with a vector instruction, which works only on its own memory"
_LINKS = ("list_head", "hlist_node", "hlist_head", "hlist_nulls_node", "hlist_nulls_head")


class OpenSite(NamedTuple):
    """A site that no rule is known to cover."""

    place: str
    what: str


@dataclass(frozen=True)
class Coverage:
    """The number of a module's sites, and those of them that are open."""

    sites: int
    open: tuple[OpenSite, ...]

    @property
    def share(self) -> float:
        return 1 - len(self.open) / self.sites if self.sites else 1

    @property
    def action(self) -> str:
        """The strictest action that this coverage supports."""
        return "kill" if self.share >= ENOUGH_TO_KILL and not self.edits_credentials else "log"

    @property
    def edits_credentials(self) -> bool:
        """Whether it has a store that no policy may allow."""
        return any(site.what.startswith("writes cred.") for site in self.open)

    @property
    def has_vector_stores(self) -> bool:
        return any(site.what == VECTOR_STORE for site in self.open)

    def __str__(self) -> str:
        covered = self.sites - len(self.open)
        percent = 100 * covered // self.sites if self.sites else 100
        return f"{covered} of {self.sites} sites ({percent}%) are known to be covered"


def measure(policy: Policy, survey: Survey, facts: Facts) -> Coverage:
    """Hold each site of a module against its bound policy."""
    judge, sites = _Judge(policy, survey, facts), survey.analysis.sites
    return Coverage(len(sites), tuple(judge.open_among(sites)))


class _Judge:
    def __init__(self, policy: Policy, survey: Survey, facts: Facts) -> None:
        self._policy, self._survey, self._types = policy, survey, survey.types
        self._granted: dict[str, list[WriteRule]] = {}
        for write in merged(it for rule in policy.writes for it in facts.placed(rule)):
            self._granted.setdefault(write.target, []).append(write)
        self._freed = {target for name in policy.frees for target in facts.freed(name)}
        self._classes = {rule.class_name for rule in policy.members.values()}
        loans = Loans(survey)
        has_loans = all(
            clause in gate.clauses
            for name, gate in policy.entries.items()
            for clause in loans.of(name)
        )
        self._lent = {*loans.lent, ARGUMENT} - {""} if has_loans else set()

    def open_among(self, sites: tuple[Site, ...]) -> Iterator[OpenSite]:
        for site in sites:
            if not self._is_covered(site):
                function, offset = self._survey.linked.locate(site.place)
                yield OpenSite(f"{function}+{offset:#x}", self._describe(site))

    def _is_covered(self, site: Site) -> bool:
        pointer = site.pointer
        if pointer.is_own:
            return True
        if site.is_vector:
            return False
        if site.deed == "call":
            if pointer.kind is Kind.FUNCTION:
                return pointer.name in self._classes
            return pointer.kind is Kind.SYMBOL or pointer.origin == CONSTANT_TABLE
        if pointer.kind is Kind.STRUCTURE and self._is_its_own(pointer):
            return True
        if site.deed == "free":
            return any(target in self._freed for target, _ in self._places(pointer))
        return self._may_write(pointer, site.size or 1)

    def _is_its_own(self, pointer: Value) -> bool:
        name = pointer.name
        if homes.has_home(name):
            return homes.has_private_tail(name) and pointer.offset >= self._types.size(name)
        return name in self._survey.analysis.allocated or self._types.is_private(name)

    def _may_write(self, pointer: Value, size: int) -> bool:
        is_structure = pointer.kind is Kind.STRUCTURE
        is_link = is_structure and pointer.name in _LINKS and pointer.offset in (0, 8)
        if is_link or (not is_structure and pointer.origin.partition(".")[0] in _LINKS):
            return bool(self._policy.links)
        if pointer.offset >= 0 and (pointer.name if is_structure else pointer.origin) in self._lent:
            return True
        return any(
            grant.length == WHOLE or grant.covers(WriteRule(target, offset + pointer.offset, size))
            for target, offset in self._places(pointer)
            for grant in self._granted.get(target, ())
        )

    def _places(self, pointer: Value) -> list[homes.Home]:
        if pointer.kind is Kind.SYMBOL:
            return [homes.Home(it, 0) for it in self._granted if it.endswith(f":{pointer.name}")]
        if pointer.kind is not Kind.STRUCTURE:
            return []
        current = [homes.Home(CURRENT_TASK, 0)] if pointer.name == "task_struct" else []
        return [*current, *homes.homes_of(pointer.name, self._types)]

    def _describe(self, site: Site) -> str:
        pointer = site.pointer
        verb = {"store": "writes", "free": "frees", "call": "calls"}[site.deed]
        if site.is_vector:
            return VECTOR_STORE
        if pointer.kind is Kind.SYMBOL:
            return f"{verb} {pointer.name}"
        if pointer.kind is Kind.STRUCTURE and site.deed != "call":
            end = pointer.offset + (site.size or 1)
            found = self._types.covering(pointer.name, pointer.offset, end)
            if found and site.deed == "store" and pointer.offset >= 0:
                return f"{verb} {found[0].path}"
            return f"{verb} {pointer.name}{pointer.offset:+}".removesuffix("+0")
        if "." in pointer.origin:
            return f"{verb} what {pointer.origin} points to"
        return f"{verb} what an untyped pointer leads to"
