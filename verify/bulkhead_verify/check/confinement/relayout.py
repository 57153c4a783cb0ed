"""Lay the original's code out anew, with the checks that a module held by checks must have."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...base.elf import SHT_RELA, STT_FUNC, Elf, Section, st_type
from .. import tables
from ..code.decoder import decode
from ..code.instruction import Kind
from ..verdict import Unsound
from . import checks, flags
from .checks import Inserted, Linked, Wanted
from .spans import Store, spans
from .stubs import Reloc

Place = tuple[int, int]
"""A section's index, and an offset."""

ENTRY_SIZES = {tables.EXCEPTIONS: 12, tables.STATIC_KEYS: 16}
"""The second field of each entry of these tables leads back into the code."""

_BRANCHES = (Kind.CALL, Kind.JUMP, Kind.BRANCH)
_REPLACEMENTS = ".altinstr_replacement"
_LONGEST, _ALIGNMENT = 15, 16
_NOP5 = bytes.fromhex("0f1f440000")


@dataclass
class Line:
    """An old instruction. `start`, `body` and `at` are the new offsets of its three parts."""

    linked: Linked
    code: bytes
    on_entry: Inserted = field(default_factory=Inserted)
    check: Inserted = field(default_factory=Inserted)
    start: int = 0
    body: int = 0
    at: int = 0

    @property
    def end(self) -> int:
        return self.at + len(self.code)

    @property
    def is_branch(self) -> bool:
        return self.linked.instruction.kind in _BRANCHES


class Relayout:
    """Every instruction of a module by its old place. Raises Unsound where no check can go."""

    def __init__(self, elf: Elf) -> None:
        self._elf = elf
        self.places: list[Place] = list(
            zip(elf.symbols["section"].tolist(), elf.symbols["value"].tolist(), strict=True)
        )
        """Of each symbol."""
        kinds = st_type(elf.symbols["info"]).tolist()
        named = zip(self.places, kinds, elf.symbol_names, strict=True)
        functions = [(place, name) for place, kind, name in named if kind == STT_FUNC]
        self._functions = {place for place, _ in functions}
        self.lines = {s.index: dict(self._decoded(s)) for s in elf.code if s.size}
        self._offsets = {index: list(lines) for index, lines in self.lines.items()}
        self._keys = {site: target for site, target, _ in self._entries(tables.STATIC_KEYS)}
        self._patched = {
            (index, start + within): start
            for (index, start), _, entry in self._entries(tables.ALTERNATIVES)
            for within in range(entry[-2])
        }
        first_names = dict(reversed(functions))
        self._add_checks({place for place, name in first_names.items() if ".cold" not in name})
        self._settle()

    def relocs_of(self, section: Section) -> list[Reloc]:
        """Return the relocations that apply to a section."""
        found = (self._elf.relocs(t) for t in self._elf.sections if _applies(t, section))
        return [Reloc(*row) for rows in found for row in rows.tolist() if row[1]]

    def target(self, reloc: Reloc, bias: int = 0) -> Place:
        """Return the old place that a relocation names."""
        index, value = self.places[int(reloc.target)]
        return index, value + reloc.addend + bias

    def moved(self, place: Place, part: str) -> int:
        """Return the new offset of a place. The start of an instruction becomes its `part`."""
        index, offset = place
        if index not in self.lines:
            return offset
        old = self._offsets[index][max(bisect_right(self._offsets[index], offset) - 1, 0)]
        line = self.lines[index][old]
        past = offset - line.linked.instruction.end
        if past >= 0:
            return line.end + past
        return int(getattr(line, part)) if offset == old else line.at + offset - old

    def end_of(self, place: Place) -> int:
        """Return where something that ended at a place now ends."""
        index, offset = place
        old = self._offsets[index][max(bisect_right(self._offsets[index], offset - 1) - 1, 0)]
        line = self.lines[index][old]
        return line.end + offset - line.linked.instruction.end

    def content(self, index: int) -> bytes:
        """Return the new bytes of a section of code."""
        data = bytearray()
        for line in self.lines[index].values():
            data += b"\x90" * (line.start - len(data)) + line.on_entry.code + line.check.code
            data += line.code
            it = line.linked.instruction
            if it.relative_field and it.relative_field.offset not in line.linked.relocs:
                assert it.referent is not None
                is_jump = it.kind in (Kind.JUMP, Kind.BRANCH)
                new = self.moved((index, it.referent), "body" if is_jump else "start")
                distance = new - line.end if line.is_branch or it.referent != it.end else 0
                offset, width = it.relative_field
                if line.code != it.raw:
                    offset, width = len(line.code) - 4, 4
                at = line.at + offset
                data[at : at + width] = distance.to_bytes(width, "little", signed=True)
        return bytes(data)

    def _decoded(self, section: Section) -> Iterator[tuple[int, Line]]:
        data, offset = self._elf.content(section), 0
        relocs = {reloc.offset: reloc for reloc in self.relocs_of(section)}
        while offset < len(data):
            if not (it := decode(data[offset : offset + _LONGEST], offset)):
                raise self._unsound((section.index, offset), "the original has no instruction here")
            inside = (relocs[at] for at in range(offset, it.end) if at in relocs)
            own = {r.offset - offset: r._replace(offset=r.offset - offset) for r in inside}
            yield offset, Line(Linked(it, own), it.raw)
            offset = it.end

    def _entries(self, name: str) -> Iterator[tuple[Place, Place, bytes]]:
        """Yield the site, the target and the bytes of each entry of a table."""
        if not (table := self._elf.find(name)) or not table.size:
            return
        places = {reloc.offset: self.target(reloc) for reloc in self.relocs_of(table)}
        size = ENTRY_SIZES.get(name) or max(2 * table.size // max(len(places), 1), 8)
        content = self._elf.content(table)
        for at in range(0, table.size, size):
            if at not in places or at + 4 not in places:
                raise Unsound(name, "an entry of the original names no code")
            yield places[at], places[at + 4], content[at : at + size]

    def _destination(self, index: int, line: Line) -> Place | None:
        """Return where a branch leads, or None if it leaves the module."""
        it, relocs = line.linked
        place = self.target(next(iter(relocs.values())), 4) if relocs else (index, it.target or 0)
        return place if place[0] in self.lines else None

    def _add_checks(self, called: set[Place]) -> None:
        skippable: dict[Place, Wanted] = {}
        for index, lines in self.lines.items():
            for offset, line in lines.items():
                place, it = (index, offset), line.linked.instruction
                if it.kind is Kind.CALL and (callee := self._destination(index, line)):
                    called.add(callee)
                    if self._are_flags_live((index, it.end), past_alternatives=True):
                        raise self._unsound(place, "a check would change the flags that it returns")
                try:
                    if check := self._wanted(index, line):
                        keeps_flags = self._are_flags_live(place)
                        line.check = checks.write(check, line.linked, keeps_flags)
                        skippable |= {} if keeps_flags else {place: check}
                        self._require_unpatched(place)
                except checks.NoCheckFits:
                    raise self._unsound(place, f"no check covers `{it.text}`") from None
        for index, offset in called:
            if not (entered := self.lines.get(index, {}).get(offset)):
                raise self._unsound((index, offset), "a function starts inside an instruction")
            self._require_unpatched((index, offset))
            entered.on_entry = checks.write(Wanted("in"), entered.linked, keeps_flags=False)
        self._add_spans(skippable, called)

    def _add_spans(self, skippable: dict[Place, Wanted], called: set[Place]) -> None:
        branches = [
            (n, it) for n, lines in self.lines.items() for it in lines.values() if it.is_branch
        ]
        labels = {
            *(self._destination(index, line) for index, line in branches),
            *(fixup for _, fixup, _ in self._entries(tables.EXCEPTIONS)),
            *(*self._keys.values(), *called),
        }
        for index, lines in self.lines.items():
            stores = {
                at: Store(
                    line.linked, skippable.get(place), place in labels, place in self._patched
                )
                for at, line in lines.items()
                for place in [(index, at)]
            }
            for span, members in spans(stores):
                for at in members:
                    first = span if at == members[0] else None
                    lines[at].check = checks.write_skippable(
                        skippable[index, at], lines[at].linked, first
                    )

    def _wanted(self, index: int, line: Line) -> Wanted | None:
        def target_of(reloc: Reloc) -> tuple[Section, int]:
            number, offset = self.target(reloc)
            return self._elf.sections[number if number < len(self._elf.sections) else 0], offset

        it = line.linked.instruction
        is_jump = it.kind in (Kind.JUMP, Kind.BRANCH)
        if it.mnemonic == "ret" or (is_jump and not self._destination(index, line)):
            return Wanted("return")
        if it.kind is Kind.RETURN:
            raise checks.NoCheckFits
        return checks.wanted(line.linked, target_of)

    def _require_unpatched(self, place: Place) -> None:
        index, offset = place
        is_copied = self._elf.sections[index].name == _REPLACEMENTS
        if is_copied or self._patched.get(place, offset) != offset:
            raise self._unsound(place, "it needs a check inside an alternative")

    def _are_flags_live(self, start: Place, past_alternatives: bool = False) -> bool:
        paths, seen = {(start, flags.ALL)}, set()
        while paths:
            place, unset = path = paths.pop()
            seen.add(path)
            index, offset = place
            if not (line := self.lines.get(index, {}).get(offset)):
                continue
            it = line.linked.instruction
            if flags.read_by(it) & unset or (place in self._patched and not past_alternatives):
                return True
            if unset := unset & ~flags.set_by(it):
                falls = it.kind is not Kind.JUMP or place in self._keys
                taken = self._destination(index, line) if line.is_branch else self._keys.get(place)
                following = filter(None, ((index, it.end) if falls else None, taken))
                paths |= {(each, unset) for each in following} - seen
        return False

    def _settle(self) -> None:
        """Place everything, and lengthen short branches until they all reach."""
        for index, lines in self.lines.items():
            is_final = False
            while not is_final:
                end = 0
                for offset, line in lines.items():
                    is_aligned = not offset % _ALIGNMENT and (index, offset) in self._functions
                    line.start = end + -end % _ALIGNMENT * is_aligned
                    line.body = line.start + len(line.on_entry.code)
                    line.at = line.body + len(line.check.code)
                    end = line.end
                too_short = [at for at, line in lines.items() if self._falls_short(index, at, line)]
                for offset in too_short:
                    lines[offset].code = self._lengthened((index, offset), lines[offset])
                is_final = not too_short

    def _falls_short(self, index: int, offset: int, line: Line) -> bool:
        if len(line.code) >= len(_NOP5):
            return False
        target = (
            self._destination(index, line) if line.is_branch else self._keys.get((index, offset))
        )
        return target is not None and not -128 <= self.moved(target, "body") - line.end < 128

    def _lengthened(self, place: Place, line: Line) -> bytes:
        opcode = line.code[0]
        if place not in self._patched and len(line.code) == 2:
            if not line.is_branch:
                return _NOP5
            if opcode == 0xEB or opcode >> 4 == 7:
                return bytes([0xE9] if opcode == 0xEB else [0x0F, opcode + 0x10]) + bytes(4)
        raise self._unsound(place, "this short branch cannot reach past the checks")

    def _unsound(self, place: Place, problem: str) -> Unsound:
        index, offset = place
        name = self._elf.sections[index].name if index < len(self._elf.sections) else "?"
        return Unsound(f"{name}+{offset:#x}", problem)


def _applies(table: Section, section: Section) -> bool:
    return table.type == SHT_RELA and table.info == section.index
