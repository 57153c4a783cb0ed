"""Binding a policy to a module: its boundary and hash, and whatever a stored policy adds."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from ..confine.boundary import Boundary, EntryFunction, find_boundary
from ..confine.identity import module_hash
from ..errors import InputError, file_errors
from ..formats import elf
from ..formats.btf import Btf
from . import callbacks, fields, imports
from .groups import groups
from .model import (
    IN_DIRECTORY,
    MOST_STACK_WORDS,
    REGISTER_ARGUMENTS,
    SUFFIX,
    Clause,
    GateRule,
    NameRule,
    Policy,
    WriteRule,
)
from .modules import ModuleFile
from .prototypes import Prototype, prototype

# Copying a word too many costs little, and one too few gives the function a wrong argument.
UNKNOWN_STACK_WORDS = 8
_MOST_PLACES = 4
_UNKNOWN = "BTF has no prototype"
_AMBIGUOUS = "several functions have this name, and BTF does not tell them apart"
_HOW = {"export": "exported", "init": "runs at load", "exit": "runs at unload"}


def generate(
    modules: Mapping[str, ModuleFile],
    stored: Mapping[str, Policy],
    base: Btf | None,
    directory: str,
) -> list[Policy]:
    """Return a bound policy for each module, with a `path` in `directory`. Nothing is written."""
    policies, exporters = [], {name: it for it in modules.values() for name in it.exports}
    described = cache(lambda name: modules[name].btf(base))

    def types_of(export: str) -> Btf | None:
        return described(exporters[export].name) if export in exporters else base

    for name, group in groups(modules).items():
        module, earlier = modules[name], stored.get(name, Policy(name))
        module.require_unconfined()
        if earlier.is_derived:
            problem = (
                "its rules were derived from a kernel; add --kernel IMAGE to derive them again"
            )
            raise InputError(problem, earlier.path)
        with file_errors(module.path):
            bound = bind(module, described(name), earlier, types_of)
        path = os.path.join(directory, _file_name(earlier))
        if (other := Path(path).stem) in modules and other != name:
            problem = f"it is for {name}, but named after {other}; rename it, or correct `module`"
            raise InputError(problem, earlier.path)
        policies.append(replace(bound, group=earlier.group or group, path=path))
    return policies


def _file_name(stored: Policy) -> str:
    """Keep a stored policy's file name if `load_all` finds it, so that `-o` can replace it."""
    path = Path(stored.path)
    return path.name if path.match(IN_DIRECTORY) else stored.module + SUFFIX


def bind_write(write: WriteRule, types: Btf, policy: Policy) -> WriteRule:
    """Give a grant that names a field the offset and the length that the field has in `types`."""
    # A derived grant may be on a type that only the kernel's BTF has. The hash vouches for it.
    if not write.field or (write.origin and write.length):
        return write
    if not (field := fields.by_name(types, write.field)):
        problem = f"the BTF of {policy.module} has no {write.field}; correct or remove the rule"
        raise policy.error(write, problem)
    return replace(write, offset=field.offset, length=field.end - field.offset)


def bind(
    module: ModuleFile,
    types: Btf,
    stored: Policy,
    types_of: Callable[[str], Btf | None] = lambda export: None,
) -> Policy:
    """Bind a stored policy to one build: add its hash and gates, and turn names into numbers.

    `types_of` gives the BTF of whatever exports an import.
    """
    boundary = find_boundary(module.file.data)
    _check_nothing_is_lost(stored, boundary, types)
    members = callbacks.members(module.file, boundary, types)
    aliases, namesakes = module.aliases, _namesakes(module.file)
    entries = {}
    for entry in boundary.entries:
        function = entry.name.partition("#")[0]
        names = [function, *aliases.get(function, ())]
        name = next((name for name in names if types.prototypes(name)), function)
        found = [prototype(types, function, each) for each in types.prototypes(name)]
        # pahole describes one function of each name, and does not say which.
        is_ambiguous = namesakes[name] > max(len(found), 1)
        entries[entry.name] = _entry(entry, found, is_ambiguous, members, stored)
    inline = {
        name: stored.inline.get(name, NameRule(name))
        for name in boundary.imports
        if _is_inline(name, stored)
    }
    exits = {name: _exit(name, types, stored) for name in boundary.imports if name not in inline}
    if stored.is_checked:
        exits = {name: _with_words(gate, types_of(name)) for name, gate in exits.items()}
    return replace(
        stored,
        sha256=module_hash(module.file.data),
        entries=entries,
        exits=exits,
        inline=inline,
        writes=tuple(dict.fromkeys(bind_write(write, types, stored) for write in stored.writes)),
    )


def _is_inline(name: str, stored: Policy) -> bool:
    """A stored rule decides, unless the table chose it for the other way of enforcing."""
    is_usual = imports.is_inline(name, stored.is_checked)
    if name not in stored.inline:
        return is_usual and name not in stored.exits
    if imports.is_inline(name, not stored.is_checked):
        return is_usual
    imports.require_inline(stored, name)
    return True


def _with_words(gate: GateRule, types: Btf | None) -> GateRule:
    """Say how many words an exit's gate must copy, where no key switch hides the cost of 32."""
    described = types.prototypes(gate.name) if types else []
    found = [prototype(types, gate.name, each) for each in described if types]
    if found:
        words = max(MOST_STACK_WORDS if it.is_variadic else it.stack_words for it in found)
    elif imports.has_only_registers(gate.name):
        words = 0
    else:
        return gate if gate.stack_words is not None else replace(gate, stack_words=MOST_STACK_WORDS)
    return replace(gate, stack_words=min(words, MOST_STACK_WORDS) or None)


def _check_nothing_is_lost(stored: Policy, boundary: Boundary, types: Btf) -> None:
    """A check must not vanish just because its function was renamed or misspelt."""
    entries = {entry.name for entry in boundary.entries}
    lost = [gate for name, gate in stored.entries.items() if name not in entries and gate.clauses]
    lost += [
        gate
        for name, gate in stored.exits.items()
        if name not in boundary.imports and set(gate.clauses) - set(imports.clauses(name, types))
    ]
    if lost:
        problem = f"{stored.module} has no gate {lost[0].name}; move its clauses or remove them"
        raise stored.error(lost[0], problem)


def _namesakes(file: elf.Elf) -> Counter[str]:
    (functions,) = (elf.st_type(file.symbols["info"]) == elf.STT_FUNC).nonzero()
    return Counter(map(file.symbol_name, functions.tolist()))


def _entry(
    entry: EntryFunction,
    found: list[Prototype],
    is_ambiguous: bool,
    members: Mapping[tuple[str, int], str],
    stored: Policy,
) -> GateRule:
    gate = stored.entries.get(entry.name, GateRule(entry.name))
    certain = [] if is_ambiguous else found
    unknown = UNKNOWN_STACK_WORDS if gate.stack_words is None and not certain else 0
    words = max(gate.stack_words or 0, unknown, *(each.stack_words for each in found))
    if words > MOST_STACK_WORDS:
        raise InputError(
            f"{entry.name} takes {words} words on the stack, and a gate copies at most "
            f"{MOST_STACK_WORDS}; leave this module unconfined"
        )
    places = list(dict.fromkeys(_places(entry, members)))
    if len(places) > _MOST_PLACES:
        places[_MOST_PLACES - 1 :] = [f"and {len(places) - _MOST_PLACES + 1} more"]
    texts = sorted({each.text for each in certain}) or [_AMBIGUOUS if is_ambiguous else _UNKNOWN]
    return replace(
        gate,
        clauses=tuple(_entry_clause(clause, certain, texts[0], stored) for clause in gate.clauses),
        stack_words=words if words or not certain else None,
        remarks=replace(gate.remarks, notes=(*texts, *places)),
    )


def _places(entry: EntryFunction, members: Mapping[tuple[str, int], str]) -> Iterator[str]:
    for use in entry.uses:
        if use.how == "code":
            yield f"handed out by {use.symbol}"
        elif use.how != "data":
            yield _HOW[use.how]
        elif member := members.get((use.symbol, use.offset)):
            yield f"{member} in {use.symbol}"
        else:
            yield f"in {use.symbol}+{use.offset}"


def _entry_clause(clause: Clause, found: list[Prototype], known: str, stored: Policy) -> Clause:
    """Bind a clause to a register and a type. `known` describes the prototype in messages."""
    is_stacked = isinstance(clause.argument, int) and clause.argument >= REGISTER_ARGUMENTS
    if clause.origin or is_stacked:
        return clause
    needs_type = clause.kind == "range" and not clause.type
    matches = {
        argument
        for each in found
        for argument in each.arguments
        if clause.argument in (argument.name, argument.register)
    }
    if len(matches) != 1:
        if isinstance(clause.argument, int):
            if found and all(clause.argument >= each.registers for each in found):
                problem = f"there is no argument {clause.argument} ({known}); count from 0"
                raise stored.error(clause, problem)
            if not needs_type:
                return clause
        problem = f"cannot tell argument {clause.argument} ({known}); give its number and type"
        raise stored.error(clause, problem)
    (argument,) = matches
    if argument.register is None or (needs_type and not argument.integer):
        problem = f"{argument.name} is no integer or pointer in a register; remove the clause"
        raise stored.error(clause, problem)
    # The gate compares as many bits as the type has, whatever the others hold.
    if clause.type and argument.integer and clause.type[1:] != argument.integer[1:]:
        problem = (
            f"{argument.name} is a {argument.integer}, not a {clause.type}; leave the type out"
        )
        raise stored.error(clause, problem)
    bound = replace(
        clause,
        argument=argument.register,
        type=argument.integer if needs_type else clause.type,
        remarks=replace(clause.remarks, notes=(argument.name,)),
    )
    if not bound.fits:
        raise stored.error(clause, f"{argument.name} is a {bound.type}; keep the range within it")
    return bound


def _exit(name: str, types: Btf, stored: Policy) -> GateRule:
    gate = stored.exits.get(name, GateRule(name))
    settled = {clause.subject for clause in gate.clauses}
    added = (clause for clause in imports.clauses(name, types) if clause.subject not in settled)
    return replace(gate, clauses=(*gate.clauses, *added))
