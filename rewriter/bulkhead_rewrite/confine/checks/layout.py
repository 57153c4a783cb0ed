"""Where each instruction lies once the checks are in, and what it then has to be."""

import struct
from bisect import bisect_right
from dataclasses import dataclass

from ...base.cells import fits
from ...base.x86 import ESCAPE, JMP, JMP_SHORT, JMP_SHORT_SIZE, JMP_SIZE, NOP, NOPS
from ...formats import elf
from ...formats.elf import Place
from ..crossings import REL32_SIZE
from . import calls
from .calls import Call
from .code import Code, Step
from .needs import Needs
from .spans import find_spans

_FUNCTION_ALIGNMENT = 16
_JCC_SHORT_TO_NEAR = 0x10


@dataclass
class Spot:
    """An instruction, with all that goes in front of it.

    | padding | on_entry | check | the instruction |
              ^ start    ^ body  ^ at              ^ end
    """

    step: Step
    is_aligned: bool
    on_entry: Call | None
    check: Call | None
    code: bytes
    start: int = 0
    body: int = 0
    at: int = 0

    @property
    def end(self) -> int:
        return self.at + len(self.code)


class Layout:
    """The new offsets of a module's code. A short branch grows only if it has to."""

    def __init__(self, code: Code, needs: Needs) -> None:
        self._code = code
        starts = {it.place for it in code.module.symbols if it.type == elf.STT_FUNC}
        checks = {place: calls.assemble(check) for place, check in needs.checks.items()}
        for span in find_spans(code, needs.checks, needs.called):
            for place in span.members:
                first = span if place == span.members[0] else None
                checks[place] = calls.assemble_in_span(needs.checks[place], first)
        self.spots: dict[int, list[Spot]] = {section.index: [] for section in code.sections}
        for place, step in code.steps.items():
            if code.is_replacement(place) and place in needs.called:
                raise code.refusal(place, "is called inside an alternative")
            self.spots[place.section].append(
                Spot(
                    step,
                    place in starts and not place.offset % _FUNCTION_ALIGNMENT,
                    calls.assemble(calls.ON_ENTRY) if place in needs.called else None,
                    checks.get(place),
                    step.code,
                )
            )
        self._old = {n: [it.step.place.offset for it in each] for n, each in self.spots.items()}
        for spots in self.spots.values():
            _place(spots)
        while [spots for spots in self.spots.values() if self._widen(spots)]:
            pass

    def spot(self, place: Place) -> Spot:
        """Return the instruction that holds a place of the old code."""
        number = bisect_right(self._old[place.section], place.offset)
        return self.spots[place.section][max(number - 1, 0)]

    def moved(self, place: Place, part: str) -> int:
        """Return the new offset of a place. `part` is the member of Spot that a start becomes."""
        if not self.spots.get(place.section):
            return place.offset
        spot = self.spot(place)
        within = place.offset - spot.step.place.offset
        if within >= len(spot.step.code):
            return spot.end + within - len(spot.step.code)
        return spot.at + within if within else int(getattr(spot, part))

    def end_of(self, place: Place) -> int:
        """Return the new offset at which what used to end at `place` ends."""
        spot = self.spot(Place(place.section, place.offset - 1))
        return spot.end - (spot.step.end.offset - place.offset)

    def content(self, section: int) -> bytes:
        """Return a section's new bytes, with the distances that need no relocation filled in."""
        content = bytearray()
        for spot in self.spots[section]:
            content += bytes([NOP]) * (spot.start - len(content))
            for call in filter(None, (spot.on_entry, spot.check)):
                content += call.code
            content += self._adjusted(spot)
        return bytes(content)

    def _adjusted(self, spot: Spot) -> bytes:
        step, it = spot.step, spot.step.instruction
        if step.is_branch and not step.relas:
            is_short = len(spot.code) < JMP_SIZE
            target = Place(step.place.section, it.near_branch_target)
            distance = self.moved(target, branch_part(step)) - spot.end
            field = struct.pack("<b" if is_short else "<i", distance)
            return spot.code[: -len(field)] + field
        if it.is_ip_rel_memory_operand and step.displacement_at not in step.relas:
            assert step.displacement_at
            target = Place(step.place.section, it.ip_rel_memory_address)
            distance = 0 if target == step.end else self.moved(target, "start") - spot.end
            before, after = step.code[: step.displacement_at], step.code[step.displacement_at :]
            return before + struct.pack("<i", distance) + after[REL32_SIZE:]
        return spot.code

    def _widen(self, spots: list[Spot]) -> bool:
        """Give each short branch that no longer reaches its long form. Tell whether any did."""
        code, has_grown = self._code, False
        for spot in spots:
            step, it = spot.step, spot.step.instruction
            target = code.static_keys.get(step.place)
            if len(spot.code) >= JMP_SIZE or not (target or step.is_branch):
                continue
            target = target or Place(step.place.section, it.near_branch_target)
            if fits(self.moved(target, "body") - spot.end, 1):
                continue
            is_plain = len(step.code) == JMP_SHORT_SIZE and step.place not in code.patched
            if not is_plain or (step.is_branch and not (it.is_jmp_short or it.is_jcc_short)):
                raise code.refusal(step.place, "is a short branch that cannot grow")
            spot.code, has_grown = _long_form(step), True
        _place(spots)
        return has_grown


def branch_part(step: Step) -> str:
    """Return the member of Spot at which a branch arrives."""
    return "start" if step.instruction.is_call_near else "body"


def _place(spots: list[Spot]) -> None:
    offset = 0
    for spot in spots:
        spot.start = offset + (-offset % _FUNCTION_ALIGNMENT if spot.is_aligned else 0)
        spot.body = spot.start + (len(spot.on_entry.code) if spot.on_entry else 0)
        spot.at = spot.body + (len(spot.check.code) if spot.check else 0)
        offset = spot.end


def _long_form(step: Step) -> bytes:
    if not step.is_branch:
        return NOPS[JMP_SIZE]
    opcode = [JMP] if step.code[0] == JMP_SHORT else [ESCAPE, step.code[0] + _JCC_SHORT_TO_NEAR]
    return bytes(opcode) + bytes(REL32_SIZE)
