"""Deriving policies for a set of modules, with the facts that their rules rest on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..confine.checks.insert import why_uncheckable
from ..confine.module import LinkedModule
from ..errors import file_errors
from . import coverage, homes, imports, targets
from .analysis.types import WORD, Pointee, Slot, Types
from .coverage import Coverage
from .facts import SLOTS_PER_ROW, Facts
from .generate import generate
from .grants import Grants
from .kernel import Kernel
from .loans import Loans
from .model import CHECKS, KEYS, TYPE, Policy, Remarks
from .modules import ModuleFile
from .survey import Survey, survey_all


@dataclass(frozen=True)
class Derived:
    """Bound policies, and for each module how well its policy is known to fit."""

    policies: list[Policy]
    facts: Facts
    coverage: dict[str, Coverage]
    interfaces: dict[str, list[str]]
    chosen_in: dict[str, str]  # the stored policy that states a module's action
    cautions: list[str]  # about the stored policies
    overruled: dict[str, str]  # how a module is held and why, if that is not what was asked for


def derive(
    modules: Mapping[str, ModuleFile],
    stored: Mapping[str, Policy],
    kernel: Kernel,
    directory: str,
    action: str | None = None,
    enforce: str | None = None,
) -> Derived:
    """Bind a policy to each module, and add what its interfaces and its code call for.

    The action is the one that a stored policy states, or `action`, or what coverage supports.
    Likewise checks hold a module, unless it or `enforce` says otherwise or they cannot.
    """
    for module in modules.values():
        module.require_built_for(kernel.image)
    used = [policy for name, policy in stored.items() if name in modules]
    for policy in used:
        _require_known_types(policy)
    surveys = survey_all(modules, kernel.types)
    chosen, overruled = {}, {}
    for name, module in modules.items():
        chosen[name] = policy = stored.get(name, Policy(name)).as_chosen()
        if "enforce" in policy.remarks:
            if enforce not in (None, policy.enforce):
                overruled[name] = f"held by {policy.enforce}, as {policy.path} says"
        elif enforce == KEYS:
            # Without the line, deriving again would choose checks.
            chosen[name] = replace(policy, remarks={**policy.remarks, "enforce": Remarks()})
        elif (policy.sealed or not enforce) and (why := _why_keyed(module, policy)):
            overruled[name] = f"held by a key, which is far slower than checks, since {why}"
        else:
            chosen[name] = replace(policy, enforce=CHECKS)
    policies = [
        _with_rules(policy, surveys[policy.module], kernel)
        for policy in generate(modules, chosen, kernel.types.btf, directory)
    ]
    facts = _facts(policies, surveys, kernel)
    covered = {it.module: coverage.measure(it, surveys[it.module], facts) for it in policies}
    for number, policy in enumerate(policies):
        if "action" not in policy.remarks:
            policies[number] = replace(policy, action=action or covered[policy.module].action)
    names = {name: [it.name for it in each.interfaces] for name, each in surveys.items()}
    chosen_in = {it.module: it.path for it in used if "action" in it.remarks}
    cautions = [
        f"{policy.path}:{rule.remarks.line}: caution: {text}"
        for policy in used
        for rule, text in kernel.unknown_rules(policy)
    ]
    return Derived(policies, facts, covered, names, chosen_in, cautions, overruled)


def _why_keyed(module: ModuleFile, policy: Policy) -> str | None:
    if policy.sealed:
        return "it is sealed"
    for name in sorted(policy.inline):
        if not imports.is_inline(name) and not imports.is_inline(name, is_checked=True):
            return f"its policy makes {name} inline"
    with file_errors(module.path):
        return why_uncheckable(LinkedModule(module.file.data))


def _require_known_types(policy: Policy) -> None:
    for rule, target in policy.granted:
        if target.startswith(TYPE) and not homes.has_home(target.removeprefix(TYPE)):
            problem = f"patterns/types.toml does not say where {target} lies"
            raise policy.error(rule, f"{problem}; correct it, or name a cache or an allocator")


def _with_rules(policy: Policy, survey: Survey, kernel: Kernel) -> Policy:
    loans, entries = Loans(survey), {}
    for name, gate in policy.entries.items():
        lent = (clause for clause in loans.of(name) if clause not in gate.clauses)
        entries[name] = replace(gate, clauses=(*gate.clauses, *lent))
    members = {
        name: replace(rule, class_name=_class_of(name, survey.types, policy))
        for name, rule in policy.members.items()
    }
    return Grants(survey, kernel).added_to(replace(policy, entries=entries, members=members))


def _class_of(member: str, types: Types, policy: Policy) -> str:
    for slot in types.slots(member.partition(".")[0]):
        if slot.name == member and slot.pointee.kind == "function":
            return slot.pointee.name
    problem = f"{member} is no pointer to a function; correct or remove the rule"
    raise policy.error(policy.members[member], problem)


def _facts(policies: Sequence[Policy], surveys: Mapping[str, Survey], kernel: Kernel) -> Facts:
    facts = Facts()
    for policy in policies:
        survey = surveys[policy.module]
        named = {*policy.frees, *(write.target for write in policy.writes)}
        for name in (it.removeprefix(TYPE) for it in named if it.startswith(TYPE)):
            found = (it for it in homes.homes_of(name, survey.types) if kernel.has(it.target))
            facts.homes.setdefault(name, set()).update(found)
            facts.tables.setdefault(name, set()).update(_tables(name, survey.types))
        for entry in policy.entries:
            # The kernel knows a function by its name alone, without a clone's suffix.
            name = f"{policy.module}:{entry.partition('#')[0].partition('.')[0]}"
            facts.functions |= {(name, each.class_name) for each in survey.prototypes(entry)}

    used = {rule.class_name for policy in policies for rule in policy.members.values()}
    imported = {name for each in surveys.values() for name in each.addressed_imports}
    for names in (*kernel.callbacks, *map(kernel.aliases, filter(kernel.is_function, imported))):
        classes = {it.class_name for name in names for it in kernel.types.functions(name)} & used
        if not any(map(targets.why_not_called, names)):
            plain = [it for it in names if "." not in it and targets.FUNCTION.fullmatch(it)]
            facts.functions |= {(name, each) for name in plain for each in classes}
    return facts


def _tables(structure: str, types: Types) -> Iterator[tuple[int, int, int]]:
    """Yield a row of facts for each of a structure's pointers to an ops table."""
    for offset, slots in types.slots_by_offset(structure).items():
        others = {slot.pointee for slot in slots if slot.pointee.kind != "function"}
        if len(others) == 1 and not any(slot.is_overlaid for slot in slots):
            words = _operations(others.pop(), types)
            for first in sorted({word // SLOTS_PER_ROW * SLOTS_PER_ROW for word in words}):
                row = (word - first for word in words if 0 <= word - first < SLOTS_PER_ROW)
                yield offset, first, sum(1 << bit for bit in row)


def _operations(table: Pointee, types: Types) -> list[int]:
    """Return which words of an ops table hold functions, or nothing if this is no such table."""

    def is_function(slot: Slot) -> bool:
        return slot.pointee.kind == "function" and not slot.is_overlaid

    slots = types.slots_by_offset(table.name) if table.kind == "struct" else {}
    words = [offset // WORD for offset, each in slots.items() if all(map(is_function, each))]
    is_table = table.name.endswith(("_ops", "_operations")) or 2 * len(words) > len(slots)
    return [word for word in words if word < 256] if is_table else []
