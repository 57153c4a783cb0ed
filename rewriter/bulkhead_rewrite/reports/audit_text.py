"""The audit for a person: the verdict and what to do next, the findings, then the limits."""

from collections import Counter
from collections.abc import Collection, Sequence

from ..findings import Finding
from ..results import AuditResult, FileAudit
from . import phrases
from .layout import Cell, counted, paragraphs, shell_word, table

# Beyond this many findings in several files, the worst files say more than a list would.
LONGEST_LIST = 1000
WORST_FILES = 20

ORIGINS = {
    "file": "in the stored bytes",
    "relocated": "once relocated",
    "patched": "once the kernel patches itself",
    "embedded": "in code stored as data",
}


def render(result: AuditResult, fail_on: Collection[str]) -> str:
    return paragraphs(
        [
            _verdict(result, fail_on),
            _counts(result.findings),
            _next_step(result),
            phrases.what_stays(result.findings, result.builtin_allow),
            *_listing(result),
            phrases.not_scanned(result.errors + result.skipped),
            _blind_spots(result.files, result.kernel),
        ]
    )


def _verdict(result: AuditResult, fail_on: Collection[str]) -> list[str]:
    files = result.files
    subject = files[0].path if len(files) == 1 else counted(len(files), "file")
    if failing := result.failing(fail_on):
        statuses = " or ".join(sorted({finding.status for finding in failing}))
        verdict = f"{counted(len(failing), f'{statuses} finding')} in {subject}"
        verdict = f"INCOMPLETE, with {verdict}" if result.incomplete else f"FAILED: {verdict}"
    elif result.incomplete:
        verdict = f"INCOMPLETE: no open finding in {subject}, but not everything was scanned"
    else:
        verdict = f"CLEAN: no open finding in {subject}"
    return [verdict, f"Profile {', '.join(result.profiles)}: {', '.join(result.patterns)}"]


def _counts(findings: Sequence[Finding]) -> list[str]:
    if not findings:
        return []
    settled = sorted({finding.status for finding in findings} - {"open"})
    columns = ["unintended", "intended", *settled]

    def row(label: str, group: Sequence[Finding]) -> list[Cell]:
        tally = Counter(each.kind if each.status == "open" else each.status for each in group)
        return [label, *(tally[column] for column in columns)]

    rows = [
        row(pattern, [finding for finding in findings if finding.pattern == pattern])
        for pattern, _ in Counter(finding.pattern for finding in findings).most_common()
    ]
    origins = Counter(finding.origin for finding in findings)
    where = ", ".join(f"{n:,} {ORIGINS.get(origin, origin)}" for origin, n in origins.most_common())
    return [*table([["pattern", *columns], *rows, row("total", findings)]), f"  ({where})"]


def _next_step(result: AuditResult) -> list[str]:
    lines, signed = [], False
    for path in result.inputs:
        files = [file for file in result.files if _belongs(file.path, path) and _open(file)]
        if not files:
            continue
        command = f"  bulkhead-rewrite rewrite {shell_word(path)}"
        if result.profiles != ("default",):
            command += f" --profile {','.join(result.profiles)}"
        if any(file.signed for file in files):
            command += " --unsigned"
            signed = True
        lines.append(command)
    if signed:
        lines.append("To sign the result, give --sign-key KEY --sign-cert CERT for --unsigned.")
    if not result.builtin_allow:
        lines.append("It keeps what the built-in allow-list names.")
    return (
        ["To remove the hidden sequences and gate the intended ones:", *lines]
        if any(map(_open, result.files))
        else []
    )


def _belongs(path: str, root: str) -> bool:
    return path == root or path.startswith(root.rstrip("/") + "/")


def _open(file: FileAudit) -> Counter[str]:
    return Counter(finding.kind for finding in file.scan.findings if finding.status == "open")


def _hidden(file: FileAudit) -> int:
    return _open(file)["unintended"]


def _listing(result: AuditResult) -> list[list[str]]:
    files = [file for file in result.files if file.scan.findings]
    if len(files) <= 1 or len(result.findings) <= LONGEST_LIST:
        return [[f"{file.path}:", *table([*map(_row, file.scan.findings)])] for file in files]
    worst = sorted(files, key=lambda file: -_open(file).total())[:WORST_FILES]
    rows = [(_hidden(file), _open(file)["intended"], file.path) for file in worst]
    return [
        [
            f"{counted(len(files), 'file')} have findings. Those with the most:",
            *table([("unintended", "intended", "file"), *rows]),
            "To see each finding, audit one file or use --format json.",
        ]
    ]


def _row(finding: Finding) -> list[Cell]:
    notes = []
    if finding.origin != "file":
        notes.append(f"{finding.origin}: {finding.cause}" if finding.cause else finding.origin)
    if finding.lifetime != "resident":
        notes.append(finding.lifetime)
    if finding.status != "open":
        notes.append(f"{finding.status}: {finding.reason or finding.gate}")
    # Symbols vary too much in length for a column of their own.
    what = f"{finding.symbol}: {finding.instruction}" if finding.symbol else finding.instruction
    return [
        finding.pattern,
        finding.kind,
        phrases.position(finding.section, finding.offset),
        finding.bytes,
        f"{what}  [{'; '.join(notes)}]" if notes else what,
    ]


def _blind_spots(files: Sequence[FileAudit], kernel: str | None) -> list[str]:
    spots = [
        "later targets of static calls, and paravirt functions that a hypervisor installs",
        "code that ftrace, kprobes, livepatch and BPF generate",
        "branches to ITS thunks, which are allocated at run time",
    ]
    if any(file.scan.is_image for file in files):
        spots.append("runtime constants, which are patched into the code at boot")
    if unresolved := sum(file.scan.unresolved_fields for file in files):
        hint = "" if kernel else " (--kernel IMAGE checks the part that can be foreseen)"
        spots.append(
            f"{counted(unresolved, 'field')} whose value depends on the load address{hint}"
        )
    lines = ["No static audit can see:", *(f"  - {spot}" for spot in spots)]
    if any(file.format.startswith("bzImage") for file in files):
        lines.append("A bzImage's setup code and decompressor run before the kernel; not scanned.")
    return lines
