"""The locked policy that the kernel reads at boot. docs/companion/policies.md has the format."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from ..confine.gate_table import GateKind, is_checked, read_gates
from ..emit import note
from ..errors import InputError, file_errors
from . import facts, imports, targets
from .facts import Facts
from .model import NameRule, Policy, WriteRule
from .modules import ModuleFile

FORMAT = "bulkhead-policy"
_BIND = "run `policy generate --from` to bind it"


def compile_policies(policies: Mapping[str, Policy], modules: Mapping[str, ModuleFile]) -> str:
    """Return the text for /etc/bulkhead/policy, from bound policies and the confined modules."""
    for name, module in modules.items():
        if module.is_confined and name not in policies:
            raise InputError("it is confined and would not load; add its policy", module.path)
    numbers: dict[str, int] = {}
    known = facts.beside(policies.values())
    used = {rule.class_name for each in policies.values() for rule in each.members.values()}
    # A kernel that knows only version 1 can go on reading what needs no more.
    lines = [f"{FORMAT} {max((each.version for each in policies.values()), default=1)}"]
    lines += (f"function {name} {kind}" for name, kind in sorted(known.functions) if kind in used)
    for name, policy in sorted(policies.items()):
        if not policy.sha256:
            raise InputError(f"it has no sha256; {_BIND}", policy.path)
        if name not in modules:
            raise InputError(f"--modules has no {name}; add it, or remove this file", policy.path)
        group = numbers.setdefault(policy.group or name, len(numbers) + 1)
        digest = hashlib.sha256(modules[name].file.data).hexdigest()
        lines.append(f"module {name} {digest} {group} {policy.action} {policy.sealed:d}")
        lines += _gates(policy, modules[name])
        _check_build(policy, modules[name])
        lines += _grants(policy, known)
    return "\n".join(lines) + "\n"


def merged(writes: Iterable[WriteRule]) -> list[WriteRule]:
    """Return the grants sorted, with ranges that touch or overlap joined into one."""
    result: list[WriteRule] = []
    for target, offset, length in sorted((w.target, w.offset, w.length) for w in writes):
        end = offset + length
        if result and result[-1].target == target and offset <= result[-1].end:
            last = result.pop()
            offset, end = last.offset, max(end, last.end)
        result.append(WriteRule(target, offset, end - offset))
    return result


def _gates(policy: Policy, module: ModuleFile) -> Iterator[str]:
    with file_errors(module.path):
        rows = read_gates(module.file.data)
    if rows is None:
        raise InputError("it is not confined; give what `rewrite --policy` wrote", module.path)
    if is_checked(module.file) != policy.is_checked:
        problem = (
            f"{module.path} was not confined with `enforce {policy.enforce}`; confine it again"
        )
        raise InputError(problem, policy.path)
    for kind, name in rows:
        keyword = kind.name.lower()
        if not (gate := (policy.entries if kind == GateKind.ENTRY else policy.exits).get(name)):
            problem = f"it lacks the {keyword} {name}; confine {module.path} again with it"
            raise InputError(problem, policy.path)
        if kind == GateKind.EXIT and not policy.is_checked:
            yield f"exit {name}"
        elif kind == GateKind.EXIT and imports.is_leaf(name):
            yield f"exit {name} leaf"
        else:
            yield f"{keyword} {name} {gate.stack_words or 0}"
        for clause in sorted(gate.clauses, key=lambda each: each.kind == "lend"):
            if not clause.is_bound:
                raise policy.error(clause, f"this clause needs the module's BTF; {_BIND}")
            yield str(clause).replace("rest", "0")
    present = set(rows)
    for kind, gates in ((GateKind.ENTRY, policy.entries), (GateKind.EXIT, policy.exits)):
        for name, gate in gates.items():
            if gate.clauses and (kind, name) not in present:
                problem = f"{module.path} has no gate to check {name} at; confine it again"
                raise policy.error(gate, problem)


def _check_build(policy: Policy, module: ModuleFile) -> None:
    """Refuse a policy for another build, whose offsets would grant other fields in this one."""
    with file_errors(module.path):
        if not (build := note.confined_build(module.file)):
            raise InputError(f"{note.SECTION} does not say which build it is; confine it again")
    if build != policy.sha256:
        problem = f"it is for another build than {module.path}; bind and confine the same one"
        raise InputError(problem, policy.path)


def _grants(policy: Policy, known: Facts) -> Iterator[str]:
    for write in policy.writes:
        if not write.length:
            raise policy.error(write, f"{write.field} has no offset yet; {_BIND}")
    known.require_for(policy)
    placed = replace(
        policy,
        writes=tuple(each for write in policy.writes for each in known.placed(write)),
        frees={
            target: NameRule(target, remarks=rule.remarks, origin=rule.origin)
            for name, rule in policy.frees.items()
            for target in known.freed(name)
        },
    )
    for rule, problem in targets.forbidden_rules(placed):
        raise policy.error(rule, problem)
    classes = {rule.class_name for rule in policy.members.values()}
    tables = {row for write in policy.writes for row in known.checked_tables(write)}
    yield from (f"call {name}" for name in sorted(policy.calls))
    yield from (f"call-class {name}" for name in sorted(classes))
    yield from (f"write {w.target} {w.offset} {w.length}" for w in merged(placed.writes))
    yield from (f"table {' '.join(map(str, row))}" for row in sorted(tables))
    yield from (f"free {name}" for name in sorted(placed.frees))
    yield from (f"link {name}" for name in policy.links)
    yield from (f"admit {name}" for name in sorted(policy.admits))
