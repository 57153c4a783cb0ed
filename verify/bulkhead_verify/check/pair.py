"""Compare one rewritten file with its original. This file is the order of the checks."""

from typing import NamedTuple

from ..base.elf import Elf
from ..base.stored import Stored
from .behaviour import exceptions, speculation
from .behaviour.exploration import Exploration
from .behaviour.gates import Gate, monitor_gates
from .behaviour.run import Side
from .behaviour.standalone import standalone_gates
from .code.edits import Edits
from .code.text import Text
from .confinement import model, relinked, stubs
from .container import wrapping
from .inputs import FilePair, built_in_initramfs, reading
from .load import monitor
from .load.binary import Binary
from .load.placement import Placement, placements
from .load.symbols import Symbols
from .rescan.remaining import Rescan
from .rescan.request import Request
from .structure import (
    data,
    embedded_data,
    image_relocs,
    kcfi,
    listed_sites,
    livepatch,
    monitor_text,
    native_patches,
    sections,
    symtab,
    unwinding,
)
from .tables.orc import Unwind
from .tables.reader import Tables
from .verdict import Difference, UnknownLayout, Unsound, Verdict

_FIRST_SEED, _SECOND_SEED = 0, 100


class _CheckedCode(NamedTuple):
    """What the checks of one placement leave for the rescan."""

    edits: Edits
    standalone_gates: dict[int, Gate]
    monitor_gates_called: int


def compare(
    original: Stored, rewritten: Stored, request: Request, *, objects: bool = True
) -> Verdict:
    """Return the verdict on two files. Raise BadInput if either cannot be read as kernel code.

    Without `objects`, an object that is no module does not count as kernel code.
    """
    verdict = Verdict(str(rewritten))
    try:
        _check(FilePair(original, rewritten, objects=objects), request, verdict)
    except Unsound as unsound:
        verdict.differences.append(unsound.difference)
    except UnknownLayout as unknown:
        verdict.error = f"{original}: {unknown}; upgrade bulkhead-rewrite"
        verdict.unknown_layout = unknown.table
    verdict.differences = list(dict.fromkeys(verdict.differences))
    return verdict


def _check(pair: FilePair, request: Request, verdict: Verdict) -> None:
    """Add to the verdict as each check finishes, since any later one may raise Unsound."""
    verdict.is_identical = pair.is_identical
    if not pair.is_identical:
        _check_container(pair, verdict)
        if model.is_needed(pair.old, pair.new):
            _confine_original(pair, verdict)
        if unplaceable := list(sections.check_headers(pair.old, pair.new)):
            verdict.differences += unplaceable
            return
        _check_stored_structure(pair, verdict)

    first, *others = placements(pair.old, pair.new)
    code = _check_loaded(pair, first, _FIRST_SEED, verdict)
    verdict.entry_points = len(code.edits.entry_points)
    verdict.gates = len(code.standalone_gates) + code.monitor_gates_called
    if others and not pair.is_identical and not verdict.differences:
        _check_loaded_elsewhere(pair, others[0], verdict)

    if not verdict.differences:
        _rescan(pair, code, others, request, verdict)


def _check_container(pair: FilePair, verdict: Verdict) -> None:
    with reading(pair.rewritten):
        verdict.differences += wrapping.check(pair.old_unpacked, pair.new_unpacked, pair.new_stored)


def _confine_original(pair: FilePair, verdict: Verdict) -> None:
    """Put the verifier's own confinement of the original in the original's place."""
    with reading(pair.original, is_original=True):
        original, unwind = _loaded_alone(pair.old)
        if stubs.version_of(pair.new) == stubs.CHECKED:
            checked = relinked.with_checks(pair.old, unwind.registers.stack_pointer)
            original, unwind = _loaded_alone(checked)
    with reading(pair.rewritten):
        pair.old, verdict.inline_imports = model.confine(original, unwind, pair.new)


def _loaded_alone(elf: Elf) -> tuple[Text, Unwind]:
    placement = placements(elf, elf)[0]
    binary = Binary(elf, placement, Symbols.of(elf, placement))
    text = Text(binary, Tables(binary))
    return text, Unwind(binary, text.tables)


def _check_stored_structure(pair: FilePair, verdict: Verdict) -> None:
    old, new = pair.old, pair.new
    with reading(pair.rewritten):
        verdict.differences += sections.check_unloaded(old, new)
        verdict.differences += sections.check_gaps(old, new)
        verdict.differences += symtab.check(old, new)
        verdict.differences += livepatch.check(old, new)
        if old.is_image:
            verdict.differences += image_relocs.check(old, new)


def _check_loaded(
    pair: FilePair, placement: Placement, seed: int, verdict: Verdict
) -> _CheckedCode:
    """Load both files in one placement, and check their structure and then their behaviour."""
    old, new = pair.load(placement)
    with reading(pair.original, is_original=True):
        old_unwind = Unwind(old.binary, old.tables)
        hashes = kcfi.TypeHashes.of(old, new)
    verdict.types = hashes.types
    if pair.is_identical:
        return _CheckedCode(Edits(old, new), standalone_gates(old, old_unwind), 0)
    new_unwind = Unwind(new.binary, new.tables)
    with reading(pair.original, is_original=True):
        old.call_frames.require_readable()

    # Two changes are not edits. Each is checked, and then made in the original as well.
    old, differences = hashes.adopt(old, new)
    verdict.differences += differences
    old, patch_filter = native_patches.adopt_filter(old, new, new_unwind)

    verdict.differences += data.check(old, new)
    edits = Edits(old, new)
    verdict.differences += unwinding.check_untouched(edits, old_unwind, new_unwind)
    verdict.differences += embedded_data.check(edits)
    verdict.differences += listed_sites.check(edits)
    verdict.differences += exceptions.check_untouched(edits)
    verdict.differences += stubs.check_shapes(old.binary, new.binary)
    verdict.differences += monitor_text.check_untouched(edits)

    standalone = standalone_gates(new, new_unwind, required_in=edits)
    old_side = Side(old, old_unwind, standalone_gates(old, old_unwind) | monitor_gates(old.binary))
    new_side = Side(new, new_unwind, standalone | monitor_gates(new.binary))
    exploration = Exploration(edits, old_side, new_side, seed, patch_filter)
    verdict.differences += exploration.differences()
    verdict.runs += exploration.runs
    # The monitor allows no wrmsr outside itself, and its kernel is built for that.
    if not monitor.is_present(old.binary):
        verdict.differences += speculation.check_gated(edits, exploration.gated_msr_writes)
    return _CheckedCode(edits, standalone, len(exploration.gates_gained - standalone.keys()))


def _check_loaded_elsewhere(pair: FilePair, placement: Placement, verdict: Verdict) -> None:
    """Check a second placement. The first was clean, so what differs here is a relocation."""
    try:
        _check_loaded(pair, placement, _SECOND_SEED, verdict)
    except Unsound as unsound:
        verdict.differences.append(unsound.difference)
    cause = "at another KASLR slide" if pair.old.is_image else "at another load address"
    verdict.differences = [
        Difference(d.place, f"{cause}, {d.problem}") for d in verdict.differences
    ]


def _rescan(
    pair: FilePair,
    code: _CheckedCode,
    others: list[Placement],
    request: Request,
    verdict: Verdict,
) -> None:
    def load_elsewhere() -> Text:
        _, new = pair.load(others[0])
        return new

    calls_monitor = code.monitor_gates_called > 0
    rescan = Rescan(code.edits, code.standalone_gates, calls_monitor, request, str(pair.original))
    verdict.differences += rescan.differences(load_elsewhere)
    verdict.built_in_initramfs = built_in_initramfs(code.edits.new.binary)
    verdict.unknown_profiles = rescan.unknown_profiles
    verdict.sequences_left = rescan.left
    verdict.is_gated, verdict.ungated = rescan.is_gated, rescan.ungated
