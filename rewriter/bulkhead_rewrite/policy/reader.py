"""Reading NAME.policy. Whatever is wrong raises one InputError with the line and a remedy."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..base import user_text
from ..base.user_text import Line
from ..errors import InputError
from . import model, targets
from .model import (
    FORMAT,
    SUFFIX,
    VERSION,
    WHOLE,
    Clause,
    GateRule,
    MemberRule,
    NameRule,
    Policy,
    Remarks,
    WriteRule,
)

NOTE = "#:"
USAGE = {
    FORMAT: "VERSION",
    "module": "NAME",
    "sha256": "HASH",
    "group": "NAME",
    "action": "log|kill|halt",
    "sealed": "yes|no",
    "enforce": "checks|keys",
    "entry": "FUNCTION",
    "exit": "IMPORT",
    "inline": "IMPORT",
    "call": "FUNCTION",
    "call-member": "STRUCTURE.MEMBER",
    "link": "lists",
    "admit": "MODULE",
    "free": "TARGET",
    "write": "TARGET, then TYPE.FIELD, OFFSET LENGTH or all",
    "stack-words": "COUNT",
    "range": "ARGUMENT [TYPE] MIN MAX",
    "writes": "ARGUMENT LENGTH",
    "writes-sized": "ARGUMENT LENGTH_ARGUMENT",
    "frees": "ARGUMENT",
    "take": "ARGUMENT",
    "give": "ARGUMENT",
    "lend": "ARGUMENT LENGTH|rest [OFFSET [OFFSET]]",
}
_SETTINGS = (FORMAT, "module", "sha256", "group", "action", "sealed", "enforce")
_OPERANDS = {
    **{"write": (2, 3, 4), "call-member": (1, 2)},
    **{"range": (3, 4), "writes": (2,), "writes-sized": (2,), "lend": (2, 3, 4)},
}
_NAMED = ("inline", "call", "free", "link", "admit")
_DERIVED = ("call", "call-member", "free", "link", "admit", "write", "lend")
_CLAUSES = {
    "entry": ("stack-words", "range", "take", "lend"),
    "exit": ("stack-words", "range", "writes", "writes-sized", "frees", "give"),
}
_NAME = r"[\w-]{1,55}"
_MEMBER = re.compile(rf"{targets.MEMBER.pattern}(?: [0-9a-f]{{10}})?", re.ASCII)
_COMMENT = re.compile(r"(?:^|\s)(#.*)")  # within a word, # numbers a duplicate name


def load(path: str | os.PathLike[str]) -> Policy:
    """Read one policy file, with its comments."""
    return parse(os.fspath(path), user_text.read(path))


def parse(path: str, text: str) -> Policy:
    """Return the policy that a file at `path` would hold if its content were `text`."""
    reader = _Reader(path)
    for line, remarks in _statements(path, text):
        if line.text:
            reader.read(line, remarks)
        else:
            reader.remarks[""] = remarks
    return reader.policy()


def load_all(path: str | os.PathLike[str]) -> dict[str, Policy]:
    """Read one policy file, or each NAME.policy in a directory, and index them by module."""
    found: dict[str, Policy] = {}
    for policy in map(load, files_of(path)):
        if (first := found.setdefault(policy.module, policy)) is not policy:
            problem = f"{first.path} is for {policy.module} too; remove one"
            raise InputError(problem, policy.path)
    return found


def files_of(path: str | os.PathLike[str]) -> list[Path]:
    """List the files that `load_all` reads for a path."""
    return sorted(Path(path).glob(model.IN_DIRECTORY)) if os.path.isdir(path) else [Path(path)]


def number(line: Line, word: str, allowed: range, what: str) -> int:
    """Parse a decimal or hexadecimal number in `allowed`. An error calls the number `what`."""
    is_number = re.fullmatch(r"-?(?:0x[0-9a-f]{1,16}|[0-9]{1,20})", word, re.IGNORECASE)
    if not is_number or (value := int(word, 16 if "x" in word.lower() else 10)) not in allowed:
        raise line.error(f"{word!r} is no {what}; give a number from {allowed[0]} to {allowed[-1]}")
    return value


def _statements(path: str, content: str) -> Iterator[tuple[Line, Remarks]]:
    """Yield each statement with its comments, and last an empty one for the closing comments."""
    above: list[str] = []
    for at, text in enumerate(content.split("\n"), 1):
        statement, comment, *_ = (*_COMMENT.split(text.strip(), maxsplit=1), "")
        comment = "" if comment.startswith(NOTE) else comment
        if statement:
            yield Line(path, at, statement.strip()), Remarks(at, tuple(above), comment)
            above = []
        elif comment:
            above.append(comment)
    yield Line(path, 0, ""), Remarks(above=tuple(above))


class _Reader:
    """Collects the statements of one file into a policy."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.settings: dict[str, str] = {}
        self.remarks: dict[str, Remarks] = {}
        self.gates: dict[str, dict[str, GateRule]] = {"entry": {}, "exit": {}}
        self.named: dict[str, dict[str, NameRule]] = {keyword: {} for keyword in _NAMED}
        self.members: dict[str, MemberRule] = {}
        self.writes: list[WriteRule] = []
        self.latest: tuple[str, str] | None = None  # the gate that a clause would belong to

    def policy(self) -> Policy:
        if FORMAT not in self.settings:
            raise InputError(f"it is empty; begin it with `{FORMAT} {VERSION}`", self.path)
        name = self.settings.get("module", Path(self.path).stem)
        if not re.fullmatch(_NAME, name, re.ASCII):
            raise InputError("it names no module; add a line `module NAME`", self.path)
        policy = Policy(
            model.module_name(name),
            self.settings.get("sha256"),
            self.settings.get("group"),
            self.settings.get("action", Policy.action),
            self.settings.get("sealed") == "yes",
            entries=self.gates["entry"],
            exits=self.gates["exit"],
            inline=self.named["inline"],
            calls=self.named["call"],
            frees=self.named["free"],
            writes=tuple(self.writes),
            path=self.path,
            remarks=self.remarks,
            members=self.members,
            links=self.named["link"],
            admits=self.named["admit"],
            enforce=self.settings.get("enforce", model.KEYS),
        )
        if policy.sealed and policy.is_checked:
            line = Line(self.path, self.remarks["enforce"].line, "")
            raise line.error("only a key can seal a module; write `enforce keys`, or `sealed no`")
        return policy

    def read(self, line: Line, remarks: Remarks) -> None:
        first, *words = line.text.split()
        if not self.settings and first.casefold().replace("_", "-") != FORMAT:
            if first == "bulkhead-policy":
                raise line.error(f"this is a compiled policy; give the NAME{SUFFIX} files")
            raise line.error(f"this is not a policy; one begins with `{FORMAT} {VERSION}`")
        keyword = line.keyword(first, USAGE, "rule")
        origin = ""
        if keyword in _DERIVED and len(words) > 2 and words[-2].casefold() == "by":
            *words, _, origin = words
        if len(words) not in _OPERANDS.get(keyword, (1,)):
            raise _misspelt(line, keyword)
        if any(keyword in clauses for clauses in _CLAUSES.values()):
            self._clause(line, keyword, words, remarks, origin)
            return
        self.latest = None
        if keyword in _SETTINGS:
            if earlier := self.remarks.get(keyword):
                raise line.error(f"{keyword} is already set on line {earlier.line}; remove one")
            self.settings[keyword] = _setting(line, keyword, words[0])
            self.remarks[keyword] = remarks
        elif keyword == "write":
            self.writes.append(replace(_write(line, words), remarks=remarks, origin=origin))
        elif keyword == "call-member":
            if not _MEMBER.fullmatch(" ".join(words)):
                raise _misspelt(line, keyword)
            rule = MemberRule(words[0], "".join(words[1:]), remarks=remarks, origin=origin)
            self.members.setdefault(rule.name, rule)
        elif keyword in _DERIVED:  # harmless twice, as after a merge of two branches
            name = _granted_name(line, keyword, words[0])
            self.named[keyword].setdefault(name, NameRule(name, remarks=remarks, origin=origin))
        else:
            self._name(line, keyword, words[0], remarks)

    def _name(self, line: Line, keyword: str, name: str, remarks: Remarks) -> None:
        _check_function(line, name, may_have_module=False)
        if keyword == "entry":
            earlier: GateRule | NameRule | None = self.gates["entry"].get(name)
        else:
            earlier = self.gates["exit"].get(name) or self.named["inline"].get(name)
        if earlier:
            raise line.error(f"{name} is already on line {earlier.remarks.line}; remove one")
        if keyword == "inline":
            self.named[keyword][name] = NameRule(name, remarks=remarks)
        else:
            self.gates[keyword][name] = GateRule(name, remarks=remarks)
            self.latest = keyword, name

    def _clause(
        self, line: Line, keyword: str, words: list[str], remarks: Remarks, origin: str
    ) -> None:
        if not self.latest or keyword not in _CLAUSES[self.latest[0]]:
            homes = " or ".join(kind for kind, known in _CLAUSES.items() if keyword in known)
            raise line.error(f"{keyword} belongs to an {homes}; put it right below one")
        kind, name = self.latest
        gate = self.gates[kind][name]
        if keyword == "stack-words":
            if gate.stack_words is not None:
                raise line.error(f"{name} has stack-words already; remove one")
            count = number(line, words[0], range(model.MOST_STACK_WORDS + 1), "count of words")
            above = (*gate.remarks.above, *remarks.above, *filter(None, [remarks.beside]))
            gate = replace(gate, stack_words=count, remarks=replace(gate.remarks, above=above))
        else:
            clause = replace(_clause(line, kind, keyword, words), remarks=remarks, origin=origin)
            gate = replace(gate, clauses=(*gate.clauses, clause))
        self.gates[kind][name] = gate


def _setting(line: Line, keyword: str, word: str) -> str:
    if keyword == FORMAT:
        # Format 2 only adds to format 1, and a slip is more likely meant for the older.
        version = VERSION if word.isdecimal() and word.lstrip("0") not in ("", "1") else 1
        line.check_version(word, version, f"{FORMAT} {version}")
    elif keyword == "sha256":
        if not re.fullmatch(r"[0-9a-fA-F]{64}", word):
            raise line.error("this is not a SHA-256 hash; run `policy generate` again")
        return word.lower()
    elif keyword in ("action", "sealed", "enforce"):
        return line.keyword(word, USAGE[keyword].split("|"), "value")
    elif not re.fullmatch(_NAME, word, re.ASCII):
        raise line.error(f"{word!r} is not a name; use up to 55 letters, digits, _ and -")
    return word


def _clause(line: Line, gate_kind: str, kind: str, words: list[str]) -> Clause:
    def position(word: str) -> int:
        stacked = model.MOST_STACK_WORDS if kind == "lend" else 0
        return number(line, word, range(model.REGISTER_ARGUMENTS + stacked), "argument")

    first, *rest = words
    # Only the module's own functions have prototypes in its BTF.
    is_name = gate_kind == "entry" and first.isascii() and first.isidentifier()
    argument = first if is_name else position(first)
    if kind == "writes":
        return Clause(kind, argument, (number(line, rest[0], range(1, WHOLE), "length"),))
    if kind == "lend":
        length, *hops = rest
        size = 0 if length.casefold() == "rest" else number(line, length, range(1, WHOLE), "length")
        offsets = (number(line, hop, range(WHOLE), "offset") for hop in hops)
        return Clause(kind, argument, (size, *offsets))
    if kind != "range":
        return Clause(kind, argument, tuple(map(position, rest)))
    integer = line.keyword(rest.pop(0), model.INTEGERS, "type") if len(rest) == 3 else ""
    if not integer and gate_kind == "exit":
        raise line.error("an exit's range needs a type; write range ARGUMENT TYPE MIN MAX")
    allowed = model.INTEGERS.get(integer, range(-(1 << 63), 1 << 64))
    low, high = (number(line, word, allowed, integer or "limit") for word in rest)
    if low > high:
        raise line.error(f"no value lies from {low} to {high}; put the smaller first")
    return Clause(kind, argument, (low, high), integer)


def _write(line: Line, words: list[str]) -> WriteRule:
    target, *rest = words
    _check_target(line, target)
    if len(rest) == 1 and rest[0].casefold() == "all":
        return WriteRule(target, 0, WHOLE)
    if not targets.has_offsets(target):
        raise line.error(f"{target} has no fields or offsets; write `write {target} all`")
    field = rest.pop(0) if len(rest) != 2 else ""
    if field and not model.FIELD.fullmatch(field):
        raise _misspelt(line, "write")
    if not rest:
        return WriteRule(target, field=field)
    offset = number(line, rest[0], range(WHOLE), "offset")
    length = number(line, rest[1], range(1, WHOLE - offset + 1), "length")
    return WriteRule(target, offset, length, field)


def _granted_name(line: Line, keyword: str, word: str) -> str:
    if keyword == "link":
        return line.keyword(word, ["lists"], "value")
    if keyword == "admit":
        return model.module_name(_setting(line, keyword, word))
    if keyword == "free":
        _check_target(line, word)
    elif word not in targets.UNTYPED_CODE:
        _check_function(line, word, may_have_module=True)
    return word


def _check_function(line: Line, name: str, may_have_module: bool) -> None:
    if not targets.FUNCTION.fullmatch(name) or (":" in name and not may_have_module):
        raise line.error(f"{name!r} is not a symbol; give the name of a function")


def _check_target(line: Line, target: str) -> None:
    if not targets.TARGET.fullmatch(target):
        raise line.error(f"{target!r} is not a target; use {targets.FORMS}")
    if not targets.is_one_name(target):
        raise line.error(f"{target!r} would match no cache; give one whole name, without quotes")


def _misspelt(line: Line, keyword: str) -> InputError:
    return line.error(f"cannot read this rule; write {keyword} {USAGE[keyword]}")
