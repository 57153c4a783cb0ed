"""Turn the sequences in memory into findings, and compare them with the static audit."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ...base.catalog import Catalog
from ...base.monitor_writes import MARK_SIZE, OLD_WRITES, WRITES
from ...base.x86 import MAX_INSN_SIZE, PREFIXES
from ...vm.guest import Guest
from ..memory.snapshot import LiveSequence, Snapshot
from ..results import Finding, LiveAudit
from ..subject import Subject
from . import protection
from .places import REAL_MODE_BLOB, Place, Places

Prediction = Mapping[str, Any]
"""A finding of the static audit, as `audit --format json` gives it."""


class GateStub(NamedTuple):
    """The exact bytes of an instruction gate, by which it is recognised in memory."""

    code: bytes
    instruction: int
    """The offset of the privileged instruction in `code`."""


@dataclass(frozen=True)
class StaticAudit:
    """What the rewriter's audit of the files predicts. The caller runs that audit."""

    profiles: tuple[str, ...]
    builtin_allow: bool
    findings: Mapping[Path, Iterable[Prediction]]
    """The predictions for each of the subject's files."""
    gaps: tuple[str, ...]
    gates: tuple[GateStub, ...]
    catalog: Catalog = field(default_factory=Catalog)
    """The verifier's own reading of the pattern files, which gives `profiles` their meaning."""


def audit_snapshot(
    guest: Guest, subject: Subject, snapshot: Snapshot, static: StaticAudit
) -> LiveAudit:
    """Search a snapshot for sequences, and decide of each whether it may be there.

    The guest is asked only for names and load addresses.
    """
    places, predictions = Places(guest, subject, snapshot), _by_place(subject, static)
    patterns = static.catalog.select(static.profiles)
    located = [(found, places.of(found)) for found in snapshot.search(patterns)]
    unnamed = [
        found for found, at in located if at.area == "image" and not _is_named(predictions.get(at))
    ]
    places.fetch_image_symbols([found.address for found in unnamed])
    findings = [_finding(found, at, predictions.get(at), places, static) for found, at in located]
    protected = None
    if subject.monitor and snapshot.address_spaces:
        layout, is_on = (
            subject.monitor.slid(places.slide),
            protection.keys_are_on(snapshot.address_spaces),
        )
        findings = [
            beside_monitor(finding, found, layout.text, is_on)
            for finding, (found, _) in zip(findings, located, strict=True)
        ]
        protected = protection.audit(snapshot.address_spaces, layout.data, findings)
    files = [subject.kernel, *(subject.tree.paths[module.name] for module in subject.modules)]
    return LiveAudit(
        places.slide,
        snapshot.levels,
        snapshot.smep,
        snapshot.size,
        tuple(findings),
        protected,
        in_files=sum(1 for file in files for _ in static.findings[file]),
    )


def beside_monitor(finding: Finding, found: LiveSequence, text: range, is_on: bool) -> Finding:
    """Revise a finding for a kernel whose PKS monitor has its code at `text`.

    While the monitor is on, no sequence is excused except the monitor's own checked writes.
    """
    inside = found.address in text
    writes = (GateStub(code, MARK_SIZE) for code in (*OLD_WRITES, *WRITES))
    if inside and any(_is_in(write, found) for write in writes):
        finding = replace(finding, kind="intended", status="gate", gate="monitor", reason=None)
    elif is_on:
        finding = replace(finding, status="open", gate=None, reason=None)
    return replace(finding, in_monitor=inside)


def _by_place(subject: Subject, static: StaticAudit) -> dict[Place, Prediction]:
    """Index the predictions that should still be in memory by where they should be."""
    predictions = {}
    for found in static.findings[subject.kernel]:
        symbol, _, offset = (found["symbol"] or "").partition("+")
        if symbol == REAL_MODE_BLOB:
            predictions[Place("real-mode", offset=int(offset, 16))] = found
        else:
            predictions[Place("image", offset=int(found["address"], 16))] = found
    for module in subject.modules:
        for found in static.findings[subject.tree.paths[module.name]]:
            predictions[Place("module", module.name, found["section"], found["offset"])] = found
    # Sequences with any other lifetime are freed or patched away during boot.
    return {at: found for at, found in predictions.items() if found["lifetime"] == "resident"}


def _finding(
    found: LiveSequence,
    at: Place,
    prediction: Prediction | None,
    places: Places,
    static: StaticAudit,
) -> Finding:
    symbol, kind, reason = None, "unknown", None
    if prediction:
        symbol, kind = prediction["symbol"], prediction["kind"]
        if (prediction["status"], prediction["pattern"]) == ("allowed", found.pattern):
            reason = prediction["reason"]
    if not _is_named(prediction) and (nearest := places.symbol_before(found, at)):
        start, name = nearest
        symbol = f"{name}+{found.address - start:#x}"
        if at.area != "real-mode":  # That code mixes three CPU modes, so it is not decoded.
            kind = "intended" if _is_opcode(found, start) else "unintended"

    in_gate = any(_is_in(gate, found) for gate in static.gates)
    status: Literal["open", "gate", "allowed"] = "allowed" if reason else "open"
    if in_gate:
        kind, status = "intended", "gate"
    return Finding(
        pattern=found.pattern,
        kind=kind,
        status=status,
        predicted=prediction is not None,
        area=at.area,
        owner=at.owner,
        symbol=symbol,
        address=found.address,
        physical=found.physical,
        bytes=found.code.hex(" "),
        reason=reason,
        gate="standalone" if in_gate else None,
    )


def _is_named(prediction: Prediction | None) -> bool:
    """Return whether a prediction names a symbol. In a stripped file it names only a section."""
    return prediction is not None and not (prediction["symbol"] or ".").startswith(".")


def _is_in(gate: GateStub, found: LiveSequence) -> bool:
    start = found.address - gate.instruction
    return found.code_range.read(start, start + len(gate.code)) == gate.code


def _is_opcode(found: LiveSequence, symbol: int) -> bool:
    """Return whether decoding from the symbol comes upon the sequence as an instruction."""
    import capstone

    decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    decoder.skipdata = True
    start = max(symbol, found.code_range.start)
    code = found.code_range.read(start, found.address + MAX_INSN_SIZE)
    last = max(at for at, *_ in decoder.disasm_lite(code, start) if at <= found.address)
    return not found.code_range.read(last, found.address).strip(PREFIXES)
