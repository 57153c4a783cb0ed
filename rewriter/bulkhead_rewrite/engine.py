"""Audit and rewrite one ELF file: load, scan, plan, emit, rescan."""

from dataclasses import dataclass

from .draft import Draft
from .errors import InputError
from .findings import Edit, Finding, Refusal, Rewrite, Scan, Settings
from .program.load import NO_SYMBOLS, load
from .program.program import Program
from .scan import real_mode
from .scan.describe import Describer
from .scan.listing import Listing
from .scan.matcher import Hit
from .scan.scanner import Scanner
from .tables import Tables

FINE_IBT = (
    "built with FineIBT (.cfi_sites), whose boot-time patching is not modelled; "
    "build without CONFIG_FINEIBT"
)
_NO_GATES_YET = "an intended instruction needs a gate, and there are none; pass --no-gates"
_EMBEDDED = "the real-mode trampoline is a separate image, which cannot be edited"
_UNFORESEEN = "the rescan of the output found it, although every edit checked out; report this"


@dataclass(frozen=True)
class Audit:
    """A scan, with what the planner needs to act on it."""

    scan: Scan
    hits: list[tuple[Hit, Finding]]
    scanner: Scanner
    listing: Listing


def audit_elf(data: bytes, settings: Settings) -> Scan:
    return audit(data, settings).scan


def rewrite_elf(data: bytes, settings: Settings) -> Rewrite:
    before = audit(data, settings)
    if not any(_must_go(finding, settings) for finding in before.scan.findings):
        return Rewrite(data, before.scan, before.scan)
    draft, program = before.scanner.draft, before.scanner.program
    if before.scan.incomplete:
        raise InputError(f"cannot be rewritten safely: {_blocking_gaps(program)[0]}")

    from .emit import emit
    from .plan.editor import Editor
    from .plan.planner import plan

    hits = [
        hit
        for hit, finding in before.hits
        if finding.status == "open" and finding.kind == "unintended"
    ]
    kept = {
        hit.source
        for hit, finding in before.hits
        if finding.status != "open" or finding.kind == "intended"
    }
    planned = plan(Editor(draft, settings.patterns, before.scanner, before.listing, kept), hits)
    output = emit(draft, planned.changes) if planned.changes else data
    after = audit_elf(output, settings)
    causes = {_place(program, address): cause for address, cause in planned.causes.items()}
    refusals = tuple(
        Refusal(finding, causes.get((finding.section, finding.offset)) or _default_cause(finding))
        for finding in after.findings
        if _must_go(finding, settings)
    )
    edits = tuple(
        Edit(
            change.strategy,
            *_place(program, change.start),
            change.end - change.start,
            program.describe(change.start),
            sum(end - start for start, end in change.added),
        )
        for change in sorted(planned.changes, key=lambda change: change.start)
    )
    return Rewrite(output, before.scan, after, edits, refusals)


def audit(data: bytes, settings: Settings) -> Audit:
    program = load(data)
    tables = Tables.read(program)
    draft, listing = Draft(program, tables), Listing(program, tables)
    scanner, describer = Scanner(draft, settings.patterns), Describer(draft, listing)
    hits = [(hit, describer.finding(hit)) for hit in scanner.all_hits()]
    findings = list({hit.start: finding for hit, finding in reversed(hits)}.values())
    gaps = [*program.gaps, *(gap for gap in _blocking_gaps(program) if gap not in program.gaps)]
    if program.is_image and real_mode.has_blob(program):
        findings += real_mode.findings(program, settings.patterns)
    elif program.is_image and len(program.symbols):
        gaps.append(real_mode.NOT_FOUND)
    scan = Scan(
        tuple(sorted(findings, key=lambda finding: (finding.section, finding.offset))),
        tuple(gaps),
        incomplete=bool(_blocking_gaps(program)),
        is_image=program.is_image,
        unresolved_fields=scanner.unresolved_fields(),
    )
    return Audit(scan, hits, scanner, listing)


def _blocking_gaps(program: Program) -> list[str]:
    gaps = [NO_SYMBOLS] if NO_SYMBOLS in program.gaps else []
    return [*gaps, FINE_IBT] if program.region_named(".cfi_sites") else gaps


def _must_go(finding: Finding, settings: Settings) -> bool:
    return finding.status == "open" and (settings.gates or finding.kind == "unintended")


def _default_cause(finding: Finding) -> str:
    if finding.kind == "intended":
        return _NO_GATES_YET
    return _EMBEDDED if finding.origin == "embedded" else _UNFORESEEN


def _place(program: Program, address: int) -> tuple[str, int]:
    region = program.region_at(address)
    return region.section.name, address - region.start
