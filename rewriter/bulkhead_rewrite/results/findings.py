"""The values that the engine returns for one file."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, get_args

# These are plain strings at run time, since callers compare them and JSON stores them.
Architecture = Literal["x86-64", "arm64"]
Kind = Literal["intended", "unintended"]
Origin = Literal["file", "relocated", "patched", "embedded", "memory"]
Lifetime = Literal["resident", "init", "boot-patched"]
Status = Literal["open", "gate", "allowed"]
GateKind = Literal["standalone", "monitor"]
AllowedBy = Literal["allow-list", "baseline"]
GadgetEnd = Literal["return", "indirect", "trap", "none"]

GADGET_ENDS: tuple[GadgetEnd, ...] = get_args(GadgetEnd)  # from the worst

X86_64: Architecture = "x86-64"
ARM64: Architecture = "arm64"


@dataclass(frozen=True)
class Excerpt:
    """The disassembly around a finding and, after a rewrite, what took its place."""

    code: str
    strategy: str = ""
    new_code: str = ""


@dataclass(frozen=True)
class Gadget:
    """The worst that follows a sequence, and the instructions on the shortest path to it."""

    ends: GadgetEnd
    instructions: tuple[str, ...]

    @property
    def gives_control_back(self) -> bool:
        """Whether whoever jumped to the sequence can choose what runs after the path."""
        return self.ends in ("return", "indirect")


@dataclass(frozen=True)
class Finding:
    """One place where a privileged sequence starts. docs/use/reports.md describes the fields."""

    pattern: str
    kind: Kind
    origin: Origin
    lifetime: Lifetime
    status: Status
    section: str
    offset: int
    symbol: str
    instruction: str
    address: int | None = None
    bytes: str = ""
    cause: str | None = None
    reason: str | None = None
    gate: GateKind | None = None
    positional: bool = False
    allowed_by: AllowedBy | None = None  # None for the built-in allow-list
    baselined: bool = False
    note: str | None = None
    excerpt: Excerpt | None = None
    kind_guessed: bool | None = None  # True where nothing says what is code
    patches: tuple[str, ...] | None = None  # in an alternative's replacement: where that is copied
    gadget: Gadget | None = None  # only if the audit was asked for gadgets

    @property
    def category(self) -> str:
        """The heading that reports count the finding under: its kind if open, else its status."""
        return self.kind if self.status == "open" else self.status

    def fails(self, fail_on: Collection[str] = ()) -> bool:
        """Whether the finding fails an audit in which the statuses in `fail_on` fail too."""
        return (self.status == "open" or self.status in fail_on) and not self.baselined

    def as_json(self) -> dict[str, Any]:
        """Return the finding as reports store it: without its excerpt or any field that is None."""
        fields = {name: value for name, value in vars(self).items() if value is not None}
        fields.pop("excerpt", None)
        if self.gadget:
            fields["gadget"] = vars(self.gadget)
        if self.address is not None:
            # Kernel addresses exceed what JSON readers hold exactly in a number.
            fields["address"] = f"{self.address:#x}"
        return fields


@dataclass(frozen=True)
class Scan:
    """The findings in one binary, and the limits of the search for them."""

    findings: tuple[Finding, ...]
    gaps: tuple[str, ...] = ()  # what the file lacks, and so was not checked
    incomplete: bool = False  # a gap is too wide to call the file clean
    is_image: bool = False
    unresolved_fields: int = 0  # relocs whose value depends on the load address
    section_sizes: tuple[tuple[str, int], ...] = ()  # only with excerpts, and where findings lie
    architecture: Architecture = X86_64
    is_program: bool = False  # an executable or a library for user space
    initramfs: tuple[int, int] | None = None  # where in the unpacked image a built-in one lies
    release: str = ""  # of a module with findings: the kernel that it was built for

    @property
    def is_rewritable(self) -> bool:
        """Whether the file is x86-64 kernel code, the only kind that `rewrite` takes."""
        return self.architecture == X86_64 and not self.is_program


@dataclass(frozen=True)
class Edit:
    """One change: `size` bytes replaced at a place, and `added_bytes` of new code elsewhere."""

    strategy: str
    section: str
    offset: int
    size: int
    symbol: str
    added_bytes: int
    jumps: int = 0  # the most that one pass through the code gains, outside instruction gates


@dataclass(frozen=True)
class Refusal:
    """A finding that no edit could be shown to remove safely, and the cause."""

    finding: Finding
    cause: str


@dataclass(frozen=True)
class Confinement:
    """A summary of how a module was confined. docs/companion/confining.md describes the fields."""

    module: str
    module_sha256: str
    entries: int
    exits: int
    inline: tuple[str, ...]
    indirect_calls: int
    checks: int | None = None  # of stores; None if a key holds the module

    @property
    def fields(self) -> dict[str, object]:
        """The summary as the note and the report give it."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Rewrite:
    """The rewrite of one ELF file. `output` is fit to use only when there are no refusals."""

    output: bytes
    before: Scan
    after: Scan
    edits: tuple[Edit, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    confinement: Confinement | None = None
