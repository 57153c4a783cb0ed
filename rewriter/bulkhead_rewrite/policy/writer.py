"""Writing NAME.policy: sorted, so that a change makes a small diff, and with its comments kept."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..base import named_files
from ..base.limits import LARGEST_TEXT
from ..errors import InputError, file_errors
from ..files.outputs import Output
from ..reports.layout import printable
from . import imports
from .model import FORMAT, GateRule, MemberRule, NameRule, Policy, Remarks, Rule
from .reader import NOTE, load, parse

INDENT = "    "


def as_text(policy: Policy) -> str:
    """Return the content of a policy's file, which `reader.load` reads back unchanged."""
    paragraphs = [
        _settings(policy),
        _gates("entry", policy.entries),
        _gates("exit", policy.exits),
        _named("inline", policy.inline),
        _named("call", policy.calls),
        _members(policy.members),
        (line for write in _sorted(policy).writes for line in _rule(str(write), write)),
        _named("free", policy.frees),
        _named("link", policy.links),
        _named("admit", policy.admits),
        policy.remarks.get("", Remarks()).above,
    ]
    return "\n\n".join(filter(None, map("\n".join, paragraphs))) + "\n"


def save(policies: Iterable[Policy], others: Mapping[str, str] | None = None) -> None:
    """Write each policy to its `path`, and the texts of `others` to theirs, either all or none.

    An unchanged file keeps its date.
    """
    texts = dict(others or {})
    for policy in policies:
        texts[policy.path] = as_text(policy)
        _check_reads_back(policy, texts[policy.path])
    with Output() as output:
        for path, text in texts.items():
            data = text.encode()
            with file_errors(path, "write"):
                if not os.path.isfile(path) or named_files.read(path, LARGEST_TEXT) != data:
                    Path(output.staging_name(path)).write_bytes(data)
        output.commit()


def check_replaceable(policy: Policy, source: Policy | None) -> None:
    """Refuse to write `policy` over rules that it was not made from."""
    if not os.path.exists(policy.path) or (source and os.path.samefile(source.path, policy.path)):
        return
    old = load(policy.path)
    # What `--from` once bound may be bound again; the stored policy is then the one that counts.
    if not old.sha256 or (not source and _is_edited(old)):
        problem = "its rules would be lost; keep them with --from, or remove the file"
        raise InputError(problem, policy.path)


def _check_reads_back(policy: Policy, text: str) -> None:
    """Guard against any name from a module that would turn into a rule, or into another name."""
    try:
        is_same = parse(policy.path, text) == _sorted(policy)
    except InputError:
        is_same = False
    if not is_same:
        problem = f"not written, since a name in {policy.module} would change its rules"
        raise InputError(f"{problem}; build the module again", policy.path)


def _sorted(policy: Policy) -> Policy:
    writes = sorted(policy.writes, key=lambda w: (w.target, w.field, w.offset, w.length))
    return replace(policy, writes=tuple(writes))


def _is_edited(policy: Policy) -> bool:
    """Tell whether a bound policy holds anything that `policy generate` would not write."""
    # Deriving chooses between `kill` and `log` by itself.
    usual_actions = (Policy.action, "log") if policy.is_derived else (Policy.action,)
    is_chosen = "enforce" in policy.remarks and policy.is_checked != policy.is_derived
    policy, is_inline = policy.as_chosen(), partial(imports.is_inline, is_checked=policy.is_checked)
    return bool(
        (policy.action not in usual_actions or policy.sealed or is_chosen)
        or (policy.calls or policy.writes or policy.frees)
        or (policy.members or policy.links or policy.admits)
        or any(gate.clauses for gate in policy.entries.values())
        or any(map(is_inline, policy.exits))
        or not all(map(is_inline, policy.inline))
        or any(
            [c.subject for c in gate.clauses] != [c.subject for c in imports.clauses(name, None)]
            for name, gate in policy.exits.items()
        )
    )


def _settings(policy: Policy) -> Iterator[str]:
    settings = {
        FORMAT: (str(policy.version), None),
        "module": (policy.module, Path(policy.path).stem),
        "sha256": (policy.sha256, None),
        "group": (policy.group, None),
        "action": (policy.action, Policy.action),
        "sealed": ("yes" if policy.sealed else "no", "no"),
    }
    for keyword, (value, default) in settings.items():
        # A stored policy says only what somebody chose.
        if value and (policy.sha256 or value != default or keyword in policy.remarks):
            yield from _lines(f"{keyword} {value}", policy.remarks.get(keyword, Remarks()))
    # Format 1 lacks this setting, and means keys.
    if policy.is_checked or "enforce" in policy.remarks:
        yield from _lines(f"enforce {policy.enforce}", policy.remarks.get("enforce", Remarks()))


def _gates(keyword: str, gates: Mapping[str, GateRule]) -> Iterator[str]:
    for name, gate in sorted(gates.items()):
        yield from _lines(f"{keyword} {name}", gate.remarks)
        if gate.stack_words is not None:
            yield f"{INDENT}stack-words {gate.stack_words}"
        for clause in gate.clauses:
            yield from (INDENT + line for line in _rule(str(clause), clause))


def _named(keyword: str, rules: Mapping[str, NameRule]) -> Iterator[str]:
    for name, rule in sorted(rules.items()):
        yield from _rule(f"{keyword} {name}", rule)


def _members(rules: Mapping[str, MemberRule]) -> Iterator[str]:
    for name, rule in sorted(rules.items()):
        yield from _rule(f"call-member {name} {rule.class_name}".rstrip(), rule)


def _rule(text: str, rule: Rule) -> Iterator[str]:
    return _lines(f"{text} by {rule.origin}" if rule.origin else text, rule.remarks)


def _lines(text: str, remarks: Remarks) -> Iterator[str]:
    yield from remarks.above
    yield f"{text}  {remarks.beside}".rstrip()
    yield from (f"{INDENT}{NOTE} {printable(note)}" for note in remarks.notes)
