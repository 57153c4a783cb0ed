"""A module's instructions, and the ways in which the kernel's tables branch or patch them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from iced_x86 import Instruction, OpKind

from ...errors import InputError
from ...formats.elf import Place, Rela
from ...load.tables.alternatives import FLAGS, PLAIN, REPLACEMENTS, Alternatives
from ...load.tables.exceptions import Exceptions
from ...load.tables.jump_labels import JumpLabels
from ..crossings import REL32_SIZE, instructions
from ..module import LinkedModule

# The second field in each entry of these leads the kernel back into the code.
ENTRY_SIZES = {kind.name: kind.layouts[0].size for kind in (Exceptions, JumpLabels)}


class Uncheckable(InputError):
    """The module has code in front of which no check can go. A key can still confine it."""

    def __init__(self, why: str) -> None:
        super().__init__(f"cannot be checked: {why}; put `enforce keys` in its policy")
        self.why = why


@dataclass
class Step:
    """One instruction."""

    place: Place
    instruction: Instruction
    code: bytes
    displacement_at: int | None  # within the instruction, as is the next
    immediate_at: int | None
    relas: dict[int, Rela] = field(default_factory=dict)  # likewise

    @property
    def end(self) -> Place:
        return Place(self.place.section, self.instruction.next_ip)

    @property
    def is_branch(self) -> bool:
        return self.instruction.op0_kind == OpKind.NEAR_BRANCH64


class _Entry(NamedTuple):
    raw: bytes
    site: Place
    target: Place


class Code:
    """All code of one module, by the place of each instruction."""

    def __init__(self, module: LinkedModule) -> None:
        self.module = module
        self.sections = [s for s in module.file.sections if s.is_code and s.stored_size]
        self.steps = {step.place: step for step in self._decoded()}
        self.static_keys = {it.site: it.target for it in self._entries(JumpLabels.name)}
        # Each byte that the kernel may replace, with the start of its site.
        self.patched = {
            Place(entry.site.section, entry.site.offset + within): entry.site
            for entry in self._entries(Alternatives.name)
            for within in range(self._site_length(entry))
        }

    def _decoded(self) -> Iterator[Step]:
        for section in self.sections:
            content = self.module.file.content(section)
            waiting = sorted(self.module.relocations(section), reverse=True)
            for decoder, it in instructions(self.module, section):
                fields = decoder.get_constant_offsets(it)
                step = Step(
                    Place(section.index, it.ip),
                    it,
                    content[it.ip : it.next_ip],
                    fields.displacement_offset if fields.has_displacement else None,
                    fields.immediate_offset if fields.has_immediate else None,
                )
                while waiting and waiting[-1].offset < it.next_ip:
                    rela = waiting.pop()
                    step.relas[rela.offset - it.ip] = rela
                yield step

    def _entries(self, name: str) -> Iterator[_Entry]:
        """These tables start each entry with its site, and follow that with its target."""
        if not (table := self.module.file.find(name)):
            return
        content = self.module.file.content(table)
        places = {it.offset: self.module.target(it) for it in self.module.relocations(table)}
        has_flags = len(places) * FLAGS.size == 2 * len(content)
        size = ENTRY_SIZES.get(name, FLAGS.size if has_flags else PLAIN.size)
        for start in range(0, len(content), size):
            if places.get(start) not in self.steps or start + REL32_SIZE not in places:
                raise Uncheckable(f"{name}+{start:#x} is not understood")
            yield _Entry(content[start : start + size], places[start], places[start + REL32_SIZE])

    @staticmethod
    def _site_length(entry: _Entry) -> int:
        return (FLAGS if len(entry.raw) == FLAGS.size else PLAIN).get(entry.raw, "site_length")

    def is_replacement(self, place: Place) -> bool:
        """Tell whether this is code that the kernel copies to the site of an alternative."""
        return self.module.file.sections[place.section].name == REPLACEMENTS

    def destination(self, step: Step) -> Place | None:
        """Return where a direct branch leads, or None if that is an import."""
        if not step.relas:
            return Place(step.place.section, step.instruction.near_branch_target)
        target = self.module.target(next(iter(step.relas.values())), REL32_SIZE)
        return target if self.module.is_code(target) else None

    def labels(self) -> set[Place]:
        """Return each place at which a branch, a static key or an exception's fixup arrives."""
        branches = (self.destination(step) for step in self.steps.values() if step.is_branch)
        fixups = (entry.target for entry in self._entries(Exceptions.name))
        return {*filter(None, branches), *self.static_keys.values(), *fixups}

    def refusal(self, place: Place, problem: str) -> Uncheckable:
        name, offset = self.module.locate(place)
        return Uncheckable(f"{name}+{offset:#x} {problem}")
