"""Edits to the replacement of an alternative, which runs only where the kernel copies it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from iced_x86 import Decoder

from ..cells import signed, unsigned
from ..scan.matcher import Hit
from ..tables.alternatives import (
    Alternatives,
    replacement_end,
    replacement_size,
    with_replacement_size,
)
from ..tables.table import Entry
from ..x86 import JMP_SIZE, traps
from .editor import Attempt, Change, Editor, Range
from .ops import Impossible, Op, jump, size_of, trap, vacate
from .units import Unit


def replacement_edits(editor: Editor, hit: Hit) -> Iterator[Attempt]:
    entries = [form.entry for form in hit.forms if form.entry and form.source is not None]
    if editor.obstacles.is_replacement(hit.start):
        tables = editor.draft.tables.of(Alternatives)
        entries = [e for table in tables for e in table.users_of(hit.start, hit.end, editor.draft)]
        yield from (partial(_store_elsewhere, editor, entry) for entry in entries)
    yield from (partial(_outline, editor, entry) for entry in entries)


def _store_elsewhere(editor: Editor, entry: Entry) -> None:
    """For a sequence that exists only where the replacement is stored. This costs no time."""
    unit = _replacement(editor, entry)
    op = editor.lowering.verbatim(unit)
    if (
        any(field.target is not None and not field.fixup for field in op.fields)
        and not editor.program.is_image
    ):
        raise Impossible()
    undefined = replace(op, states=((0, 0),))
    _install(editor, entry, "relocate", [undefined, trap(0)], 0, replacement_size(entry))


def _outline(editor: Editor, entry: Entry) -> None:
    """The replacement becomes a jump to a trampoline that does its work and returns to the site."""
    table, draft = entry.table, editor.draft
    assert isinstance(table, Alternatives)
    site_end = entry.site + table.site_size(entry, draft)
    if table.is_direct_call(entry):
        raise Impossible()
    if site_end - entry.site < JMP_SIZE:
        raise Impossible("the alternative's site is too short for a jump")
    editor.obstacles.check_not_fragile(entry.site)
    for other in draft.entries_over(entry.site, site_end):
        if other.table.name in ("__ex_table", "__bug_table"):
            raise Impossible(
                f"an entry of {other.table.name} serves both the alternative and its site"
            )
    whole, body = _replacement(editor, entry), []
    for instruction in whole.instructions:
        start = signed(instruction.ip)
        unit = editor.unit_at(start)
        editor.obstacles.check_instruction(instruction)
        runs_at = entry.site + start - whole.start
        ops, _ = editor.lowering.lower(replace(unit, runs_at=runs_at))
        body += [_leaving(op, whole, site_end) for op in ops]
    state = draft.unwind.state_at(site_end)
    body = editor.lowering.separate([*body, jump(site_end, state), trap(state)])
    # The kernel adjusts a replacement that is one jump, in every version.
    stored = Op(
        bytes([0xE9]) + (-JMP_SIZE - size_of(body)).to_bytes(4, "little", signed=True), ((0, 0),)
    )
    _install(editor, entry, "outline", [*body, stored, trap(0)], size_of(body), JMP_SIZE)


def _leaving(op: Op, replacement: Unit, site_end: int) -> Op:
    """An op whose branches to the end of the replacement lead to the end of the site."""
    fields = []
    for field in op.fields:
        if (
            field.target is not None
            and not field.fixup
            and replacement.start <= field.target <= replacement.end
        ):
            if field.target != replacement.end:
                raise Impossible("the alternative branches within itself")
            field = replace(field, target=site_end)
        fields.append(field)
    return replace(op, fields=tuple(fields))


def _replacement(editor: Editor, entry: Entry) -> Unit:
    draft, start, end = editor.draft, entry.target, replacement_end(entry)
    assert isinstance(entry.table, Alternatives)
    if not editor.obstacles.is_replacement(start) or entry.table.users_of(start, end, draft) != [
        entry
    ]:
        raise Impossible("the alternative's replacement is shared, or has been edited already")
    instructions = tuple(Decoder(64, draft.read(start, end - start), ip=unsigned(start)))
    unit = Unit(start, end, instructions, tuple(draft.entries_over(start, end)), is_span=True)
    editor.obstacles.check_untouched(unit)
    if any(fixup.is_livepatch(editor.program.elf) for fixup in draft.fixups_over(start, end)):
        raise Impossible("a livepatch relocation cannot follow it to another section")
    return unit


def _install(
    editor: Editor, entry: Entry, strategy: str, ops: list[Op], offset: int, size: int
) -> None:
    """Put `ops` in the room, with the entry's new replacement at `offset` in them."""
    draft, start, end = editor.draft, entry.target, replacement_end(entry)
    site = (entry.site, entry.site + entry.table.site_size(entry, draft))
    vacate(draft, start, end, traps(end - start))

    def link(address: int) -> list[Range]:
        draft.update(entry, target=address + offset, raw=with_replacement_size(entry, size))
        return [(start, end), site]

    added = editor.add_code(entry.site, ops, link)
    if strategy == "outline":  # its jump back relies on the site staying where it is
        editor.obstacles.claim(*site)
    editor.record(Change(strategy, start, end, (added,), site=entry.site))
