"""One module's policy and its rules, as values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ..errors import InputError

FORMAT, VERSION = "policy-format", 2
SUFFIX = ".policy"
IN_DIRECTORY = f"[!.]*{SUFFIX}"  # the files of a directory that count
REGISTER_ARGUMENTS = 6
MOST_STACK_WORDS = 32
WHOLE = 1 << 30  # the length of `all`: more than any object has
CHECKS, KEYS = "checks", "keys"  # what holds a module to its policy
TYPE = "type:"  # begins a target that stands for every object of a structure
FIELD = re.compile(  # fields.py explains the forms
    r"(?P<type>[A-Za-z_]\w*)(?:\[(?P<index>\d{1,6})\])?"
    r"(?:(?P<after>\+)|(?P<first>(?:\.\w+)+)(?:\.(?P<last>(?:\.\w+)+))?)?",
    re.ASCII,
)
_NEW_NAME = re.compile(r"(?:type|task|inode|alloc_percpu):|page:(?!(?:cache|anon|other)$)|.*\*$")
INTEGERS = {
    f"{sign}{bits}": range(-(1 << bits - 1), 1 << bits - 1) if sign == "s" else range(1 << bits)
    for bits in (8, 16, 32, 64)
    for sign in "su"
}


@dataclass(frozen=True)
class Remarks:
    """A rule's line number and the comments around it, which play no part in comparing rules."""

    line: int = 0
    above: tuple[str, ...] = ()
    beside: str = ""
    notes: tuple[str, ...] = ()  # from `generate`, which writes them afresh each time


@dataclass(frozen=True)
class Rule:
    """A statement in a policy file. One that was derived has an `origin`, and is made afresh."""

    remarks: Remarks = field(default=Remarks(), compare=False, kw_only=True)
    origin: str = field(default="", compare=False, kw_only=True)


@dataclass(frozen=True)
class Clause(Rule):
    """A check of one argument at a gate. Binding turns names into numbers and fills in `type`."""

    kind: str
    argument: int | str
    numbers: tuple[int, ...] = ()
    type: str = ""

    @property
    def subject(self) -> tuple[str, int | str]:
        """What the clause checks. Clauses with one subject compete for the same argument."""
        return self.kind.removesuffix("-sized"), self.argument

    @property
    def is_bound(self) -> bool:
        """Whether the argument is a register number, and a range has its integer type."""
        return isinstance(self.argument, int) and (self.kind != "range" or bool(self.type))

    @property
    def fits(self) -> bool:
        """Whether the clause's numbers are all values of its integer type."""
        return not self.type or all(number in INTEGERS[self.type] for number in self.numbers)

    def __str__(self) -> str:
        words = [self.kind, self.argument, self.type, *self.numbers]
        if self.kind == "lend" and not self.numbers[0]:
            words[3] = "rest"
        return " ".join(str(word) for word in words if word != "")


@dataclass(frozen=True)
class GateRule(Rule):
    """An `entry` or `exit` rule, with the clauses that the switch gate checks."""

    name: str
    clauses: tuple[Clause, ...] = ()
    stack_words: int | None = None


@dataclass(frozen=True)
class NameRule(Rule):
    """An `inline`, `call`, `free`, `link` or `admit` rule, which holds only a name."""

    name: str


@dataclass(frozen=True)
class MemberRule(Rule):
    """Allows a call to any function that can stand in a member such as Qdisc_ops.enqueue."""

    name: str
    class_name: str = ""  # of the member's prototype, once the rule is bound


@dataclass(frozen=True)
class WriteRule(Rule):
    """A grant of some bytes in each object of a target.

    A grant that names a field has no length until it is bound to a module's BTF.
    """

    target: str
    offset: int = 0
    length: int = 0
    field: str = ""

    @property
    def end(self) -> int:
        return self.offset + self.length

    def covers(self, other: "WriteRule") -> bool:
        """Tell whether this grant includes every byte of another, which must not be empty."""
        return self.target == other.target and self.offset <= other.offset < other.end <= self.end

    def __str__(self) -> str:
        extent = (
            "all" if self.length == WHOLE and not self.field else f"{self.offset} {self.length}"
        )
        words = ("write", self.target, self.field, extent if self.length else "")
        return " ".join(word for word in words if word)


@dataclass(frozen=True)
class Policy:
    """All that one module may do.

    A bound policy has the `sha256` of one build and lists every gate. A stored policy has no hash,
    and lists only the gates for which a person chose something.
    """

    module: str
    sha256: str | None = None
    group: str | None = None
    action: str = "kill"
    sealed: bool = False
    entries: Mapping[str, GateRule] = field(default_factory=dict)
    exits: Mapping[str, GateRule] = field(default_factory=dict)
    inline: Mapping[str, NameRule] = field(default_factory=dict)
    calls: Mapping[str, NameRule] = field(default_factory=dict)
    frees: Mapping[str, NameRule] = field(default_factory=dict)
    writes: tuple[WriteRule, ...] = ()
    path: str = field(default="", compare=False)
    # By the keyword of a setting; under "", the comments that end the file.
    remarks: Mapping[str, Remarks] = field(default_factory=dict, compare=False)

    members: Mapping[str, MemberRule] = field(default_factory=dict)
    links: Mapping[str, NameRule] = field(default_factory=dict)
    admits: Mapping[str, NameRule] = field(default_factory=dict)
    enforce: str = KEYS

    @property
    def is_checked(self) -> bool:
        return self.enforce == CHECKS

    @property
    def rules(self) -> list[Rule]:
        """Every grant and every clause."""
        named = self.calls, self.frees, self.members, self.links, self.admits
        gates = *self.entries.values(), *self.exits.values()
        return [
            *(rule for rules in named for rule in rules.values()),
            *self.writes,
            *(clause for gate in gates for clause in gate.clauses),
        ]

    @property
    def granted(self) -> list[tuple[Rule, str]]:
        """Each `write` and `free` rule, with its target."""
        frees = ((rule, target) for target, rule in self.frees.items())
        return [*((write, write.target) for write in self.writes), *frees]

    @property
    def is_derived(self) -> bool:
        return any(rule.origin for rule in self.rules)

    @property
    def version(self) -> int:
        """The oldest format that can hold this policy, so that older programs can read it."""
        names = (*self.calls, *self.frees, *(write.target for write in self.writes))
        is_new = (
            (self.members or self.links or self.admits or self.is_derived)
            or (self.is_checked or "enforce" in self.remarks)
            or any(gate.stack_words is not None for gate in self.exits.values())
            or any(isinstance(rule, Clause) and rule.kind == "lend" for rule in self.rules)
            or any(map(_NEW_NAME.match, names))
        )
        return 2 if is_new else 1

    def as_chosen(self) -> "Policy":
        """Return the policy without its derived rules."""
        entries = {
            name: replace(gate, clauses=tuple(it for it in gate.clauses if not it.origin))
            for name, gate in self.entries.items()
        }
        return replace(
            self,
            entries=entries,
            writes=tuple(write for write in self.writes if not write.origin),
            calls=_chosen(self.calls),
            frees=_chosen(self.frees),
            members=_chosen(self.members),
            links=_chosen(self.links),
            admits=_chosen(self.admits),
        )

    def error(self, rule: Rule, problem: str) -> InputError:
        """Return an error that points at a rule's line in this policy's file."""
        return InputError(f"line {rule.remarks.line}: {problem}", self.path)


_Named = TypeVar("_Named", bound=Rule)


def _chosen(rules: Mapping[str, _Named]) -> dict[str, _Named]:
    return {name: rule for name, rule in rules.items() if not rule.origin}


def module_name(name: str) -> str:
    """Spell a module's name as the kernel does, with underscores for hyphens."""
    return name.replace("-", "_")
