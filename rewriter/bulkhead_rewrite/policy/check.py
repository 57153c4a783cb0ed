"""Reviewing a policy against its module."""

from collections.abc import Iterator
from typing import NamedTuple

from ..confine.identity import module_hash
from ..errors import InputError, file_errors
from ..formats import btf
from ..formats.btf import Btf
from . import imports, targets
from .generate import bind
from .model import WHOLE, Clause, GateRule, Policy, Remarks, Rule, WriteRule
from .modules import ModuleFile

_AGAIN = "run `policy generate --from` again"
_COARSE_BYTES = 256
_OPEN_TO_ALL = {
    "page:cache": "every cached file, programs included",
    "page:anon": "the memory of every process",
    "page:other": "every page that has no other name",
    "percpu:dynamic": "all per-CPU memory that the kernel allocated",
}


class Diagnostic(NamedTuple):
    """One remark about a policy. Line 0 stands for the whole file."""

    line: int
    is_problem: bool  # if not, it is a caution: allowed, but worth a look
    text: str


def check(policy: Policy, module: ModuleFile, base: Btf | None) -> list[Diagnostic]:
    """Return what is stale, forbidden or coarse in a policy, in order of line.

    `base` is the kernel's BTF. A module with split BTF needs it, and it tells which imports may
    write through a pointer.
    """
    types = module.btf(base)
    with file_errors(module.path):
        try:
            fresh = bind(module, types, policy)
        except InputError as error:
            if error.path != policy.path:
                raise
            place, _, text = error.problem.partition(": ")
            return [Diagnostic(int(place.removeprefix("line ")), True, text)]
        findings = [*_grants(fresh), *_imports(policy if policy.sha256 else fresh, types)]
        findings += _unknown_imports(fresh, base)
    if policy.sha256:
        findings += _staleness(policy, fresh, module)
    return sorted(findings)


def _problem(rule: Rule, text: str) -> Diagnostic:
    return Diagnostic(rule.remarks.line, True, text)


def _caution(rule: Rule, text: str) -> Diagnostic:
    return Diagnostic(rule.remarks.line, False, text)


def _staleness(policy: Policy, fresh: Policy, module: ModuleFile) -> Iterator[Diagnostic]:
    """Compare a bound policy with `fresh`, which is the same policy bound again."""
    if policy.sha256 != module_hash(module.file.data):
        line = policy.remarks.get("sha256", Remarks()).line
        yield Diagnostic(line, True, f"the hash is of another build of {module.name}; {_AGAIN}")
    for kind, listed, actual in (
        ("entry", {**policy.entries}, {**fresh.entries}),
        ("import", {**policy.exits, **policy.inline}, {**fresh.exits, **fresh.inline}),
    ):
        for name in actual.keys() - listed.keys():
            yield Diagnostic(0, True, f"the {kind} {name} is missing; {_AGAIN}")
        for name in listed.keys() - actual.keys():
            yield _problem(listed[name], f"the module has no {kind} {name}; {_AGAIN}")
    for name in policy.entries.keys() & fresh.entries.keys():
        gate, words = policy.entries[name], fresh.entries[name].stack_words or 0
        if (gate.stack_words or 0) < words:
            yield _problem(gate, f"{name} takes {words} words on the stack; {_AGAIN}")
        for clause in gate.clauses:
            if not clause.is_bound:
                yield _problem(clause, f"this clause is not bound yet; {_AGAIN}")
    for name in fresh.exits.keys() & policy.inline.keys() if policy.is_checked else ():
        yield _problem(policy.inline[name], f"no key would bound what {name} writes; {_AGAIN}")
    for write in set(policy.writes) - set(fresh.writes):
        yield _problem(write, f"{write.field} is not bound to where it lies; {_AGAIN}")


def _grants(policy: Policy) -> Iterator[Diagnostic]:
    yield from (_problem(rule, problem) for rule, problem in targets.forbidden_rules(policy))
    for write in policy.writes:
        # An interface's rules were reviewed with the table, and the policy's reach sums them up.
        is_reviewed = write.origin and not _is_core_variable(write)
        if not is_reviewed and not targets.why_forbidden(write) and (reach := _reach(write)):
            yield _caution(write, f"this grants {reach}")
    if policy.action == "log":
        line = policy.remarks.get("action", Remarks()).line
        yield Diagnostic(line, False, "with `action log`, a violation is noted and not stopped")


def _is_core_variable(write: WriteRule) -> bool:
    return write.target.startswith("data:") and not targets.owner(write.target, is_target=True)


def _reach(write: WriteRule) -> str | None:
    """Describe the memory that a coarse grant opens, or return None for a narrow grant."""
    if write.target.startswith("heap:"):
        return f"the whole heap of {write.target.removeprefix('heap:')}"
    if write.length == WHOLE:
        return _OPEN_TO_ALL.get(write.target, f"every byte of each {write.target}")
    if write.end == WHOLE:
        return f"each {write.target} from byte {write.offset} on"
    if write.length > _COARSE_BYTES:
        return f"{write.length} bytes of each {write.target}"
    if write.field and "." not in write.field:
        return f"a whole {write.field} in each {write.target}"
    return None


def _imports(policy: Policy, types: Btf) -> Iterator[Diagnostic]:
    for name, rule in policy.inline.items():
        if not imports.is_inline(name, policy.is_checked):
            text = f"{name} is not known to be a leaf routine; if it locks or sleeps, it will fault"
            yield _caution(rule, text)
    for name, gate in policy.exits.items():
        if name in targets.CHANGE_CREDENTIALS:
            yield _caution(gate, f"the module imports {name}: it changes credentials")
        for clause in imports.clauses(name, types):
            if not (own := [each for each in gate.clauses if each.subject == clause.subject]):
                yield _problem(gate, f"{name} can be used as a deputy; add `{clause}`")
            elif not any(_implies(each, clause) for each in own):
                yield _caution(own[0], f"for {name}, this may check less than `{clause}`")
        if imports.is_unbounded(name) and not gate.clauses and not policy.is_checked:
            yield _problem(gate, f"no clause can bound what {name} writes; make it `inline`")


def _implies(own: Clause, other: Clause) -> bool:
    """Tell whether the policy's `own` clause checks at least as much as `other`."""
    if (own.kind, own.type) != (other.kind, other.type):
        return False
    if own.kind == "range":
        return other.numbers[0] <= own.numbers[0] and own.numbers[1] <= other.numbers[1]
    return own.numbers >= other.numbers if own.kind == "writes" else own == other


def _unknown_imports(policy: Policy, base: Btf | None) -> Iterator[Diagnostic]:
    names = [
        name
        for name, gate in sorted(policy.exits.items())
        if not imports.is_listed(name) and _may_write(gate, base)
    ]
    if names:
        text = f"these imports have no clause, and may write through a pointer: {' '.join(names)}"
        yield Diagnostic(0, False, text)


def _may_write(gate: GateRule, base: Btf | None) -> bool:
    if gate.clauses:
        return False
    if not base or not (found := base.prototypes(gate.name)):
        return True
    return any(
        not number
        or (
            (each := base.resolved(number)).kind == btf.PTR and not base.is_const(each.size_or_type)
        )
        for prototype in found
        for _, number in base.parameters(prototype)
    )
