"""Confining one module: check it against its policy, add the stubs, and rewrite the result."""

from dataclasses import replace
from functools import partial

from .. import engine
from ..emit import note
from ..errors import InputError
from ..formats.elf import Elf
from ..load.monitor import Unusable, wants_monitor
from ..load.settings import Settings
from ..load.target_kernel import imports_of
from ..results.findings import Confinement, Rewrite
from . import gate_table, stubs
from .boundary import Boundary, boundary_of
from .checks import calls
from .checks.insert import insert_checks
from .crossings import find_crossings
from .identity import module_hash
from .module import LinkedModule
from .rules import BoundaryRules
from .transform import check_linked, transform

# Paddings to try before the stubs. Each step changes both low bytes of a displacement.
_PADDINGS = tuple(step * 17 * stubs.ENTRY_SIZE for step in range(32))
_NAMES_SHOWN = 3


def confine_elf(data: bytes, rules: BoundaryRules, settings: Settings) -> Rewrite:
    """Confine and rewrite a module's ELF file, or raise InputError that says why not.

    The kernel relies on the shape of the entry stubs. If removing a sequence would change one, all
    stubs move up and the rewrite runs again.
    """
    _check_eligible(data, settings)
    module = LinkedModule(data)
    crossings = find_crossings(module)
    if module.file.find(note.SECTION):  # a rewrite may have split an address that needs a stub
        raise InputError("it is already rewritten; confine the module as it was built")
    boundary = boundary_of(module, crossings)
    sha256 = module_hash(data)
    _check_policy(sha256, boundary, rules)

    inline = tuple(name for name in boundary.imports if name in rules.inline)
    entries, exits = len(boundary.entries), len(boundary.imports) - len(inline)
    summary = Confinement(module.name, sha256, entries, exits, inline, boundary.indirect_calls)
    direct, version = set(inline), gate_table.KEYED
    if rules.is_checked:
        check_linked(module.file)
        checked = insert_checks(module)
        module, summary = LinkedModule(checked.data), replace(summary, checks=checked.stores)
        crossings, version = find_crossings(module), gate_table.CHECKED
        direct |= {name for name in crossings.calls if name.startswith(calls.PREFIX)}
    annotate = partial(
        note.add_note, settings=settings, edits=(), gates={}, policy=summary, original=data
    )
    for padding in _PADDINGS:
        confined = transform(module, crossings, direct, annotate, padding, version)
        rewrite = engine.rewrite_elf(confined, settings)
        is_refused = any(r.finding.section == stubs.SECTION for r in rewrite.refusals)
        if not is_refused and _entries_keep_shape(rewrite.output, padding, entries):
            _check_no_new_imports(confined, rewrite.output)
            return replace(rewrite, confinement=summary)
    raise InputError(
        "cannot be confined: wherever its stubs go, one holds a sequence; choose a smaller profile"
    )


def _check_eligible(data: bytes, settings: Settings) -> None:
    try:
        if not wants_monitor(Elf(data)):
            raise InputError(
                "not built for the monitor (its vermagic lacks bulkhead=1), so it cannot be "
                "confined; build it against the companion kernel"
            )
    except Unusable as error:
        raise InputError(str(error)) from None
    for finding in engine.scan_elf(data, settings).report.findings:
        if finding.kind == "intended" and finding.pattern not in settings.patterns.ungated:
            raise InputError(
                f"cannot be confined: {finding.symbol} executes {finding.pattern}, whose call to "
                "the monitor would leave the compartment by no gate; load it unconfined"
            )


def _check_policy(sha256: str, boundary: Boundary, rules: BoundaryRules) -> None:
    remedy = "update it with `policy generate`"
    if rules.sha256 is None:
        raise InputError(f"{rules.path} is bound to no build of {rules.module}; {remedy}")
    if rules.sha256 != sha256:
        raise InputError(f"{rules.path} is for another build of {rules.module}; {remedy}")
    entries, imports = set(rules.entries), {*rules.exits, *rules.inline}
    missing = [f"entry {entry.name}" for entry in boundary.entries if entry.name not in entries]
    missing += [f"exit {name}" for name in boundary.imports if name not in imports]
    if missing:
        rest = f" and {len(missing) - _NAMES_SHOWN} more" if len(missing) > _NAMES_SHOWN else ""
        raise InputError(f"{rules.path} lacks {', '.join(missing[:_NAMES_SHOWN])}{rest}; {remedy}")


def _entries_keep_shape(output: bytes, start: int, count: int) -> bool:
    file = Elf(output)
    section = file.find(stubs.SECTION)
    assert section
    code, size = file.content(section), stubs.ENTRY_SIZE
    starts = range(start, start + count * size, size)
    return all(stubs.keeps_shape(code[offset : offset + size]) for offset in starts)


def _check_no_new_imports(confined: bytes, output: bytes) -> None:
    added = set(imports_of(Elf(output)).values()) - set(imports_of(Elf(confined)).values())
    if added:
        raise InputError(f"cannot be confined: its rewrite calls {min(added)} by no gate")
