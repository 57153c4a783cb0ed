"""Following types through a module's code, to find out what each store and indirect call is for.

Types enter with a function's arguments, with what a callee returns, and with each pointer that is
loaded from a structure. Each pass starts with what inference.py has learned in the one before.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Literal, NamedTuple

from ...confine.boundary import Boundary
from ...confine.crossings import RETURN_THUNK
from ...confine.module import LinkedModule
from ...formats.elf import Place
from .. import imports
from . import steps
from .inference import Inference
from .steps import NONE, RAX, RCX, RDI, RDX, RSI, RSP, Effect, Memory, Step
from .types import WORD, Function, Pointee, Slot, Types
from .values import (
    ALLOCATED,
    ARGUMENT,
    CURRENT,
    OWN,
    UNKNOWN,
    Kind,
    Value,
    added,
    joined,
    pointer_to,
)

ARGUMENTS = (RDI, RSI, RDX, RCX, 8, 9)
CONSTANT_TABLE = "(constant)"  # the origin of what is loaded from the module's read-only data
_SCRATCH = (RAX, *ARGUMENTS, 10, 11)
_CURRENT_TASK = "pcpu_hot.current_task"
_MOST_PASSES = 3
_MOST_VISITS = 8  # of one block; what has not settled by then is an offset in a loop

_ABOVE_REGISTERS = 16

State = dict[int, Value]  # by register, and by the _key of a stack slot


class Site(NamedTuple):
    """A store, a free or an indirect call, made by the module itself or by an import for it."""

    place: Place
    deed: Literal["store", "free", "call"]
    pointer: Value
    size: int = 0  # 0 if it is not known
    is_vector: bool = False  # the kernel cannot make such a store for the module

    @property
    def is_untyped_call(self) -> bool:
        is_unknown = self.pointer.kind in (Kind.UNKNOWN, Kind.DATA)
        return self.deed == "call" and is_unknown and self.pointer.origin != CONSTANT_TABLE


@dataclass(frozen=True)
class Knowledge:
    """What the analysis is told, besides the module's code."""

    types: Types
    imported: Callable[[str], Sequence[Function]]
    variables: Mapping[str, str]  # the structure that an imported variable is
    members: Mapping[str, str]  # the structure behind a member whose type does not say, or "own"
    embedded: frozenset[str]  # structures that lie inside others, such as a list_head


@dataclass(frozen=True)
class Analysis:
    """All sites of a module, except the stores to a function's own frame."""

    sites: tuple[Site, ...]
    allocated: frozenset[str]  # structures that the module allocates for itself
    passed_on: frozenset[Value]  # function pointers of others that it stores somewhere


def analyse(module: LinkedModule, boundary: Boundary, knowledge: Knowledge) -> Analysis:
    """Find the sites of a module, on every path through each of its functions."""
    inference = Inference(knowledge.types, knowledge.embedded)
    flow = _Flow(module, boundary, knowledge, inference)
    for number in range(_MOST_PASSES):
        known = len(inference)
        flow.run()
        if number and len(inference) == known:
            break
    sites = tuple(site for _, site in sorted(flow.sites.items()))
    return Analysis(sites, frozenset(inference.allocated), frozenset(flow.passed_on))


def _number(place: Place) -> int:
    return (place.section << 32 | place.offset) << 3


class _Flow:
    def __init__(
        self, module: LinkedModule, boundary: Boundary, knowledge: Knowledge, inference: Inference
    ) -> None:
        self._module, self._known, self._types = module, knowledge, knowledge.types
        self._entries = {entry.name for entry in boundary.entries}
        self._hidden = steps.hidden_jumps(module)
        self._blocks: dict[Place, list[Step]] = {}
        self._after: dict[Place, Place] = {}
        self._split(steps.read_steps(module))
        self._inference = inference
        self._passed: dict[Place, list[Value]] = {}
        self._result: Pointee | None = None  # what the function that is being followed returns
        self._copy = UNKNOWN  # where the copy starts whose last word has just been stored
        self.sites: dict[tuple[Place, int], Site] = {}
        self.passed_on: set[Value] = set()

    def _split(self, sections: dict[int, list[Step]]) -> None:
        starts = {step.target for each in sections.values() for step in each if step.is_jump}
        starts |= {*self._module.functions, *self._hidden.values()}
        for section in sections.values():
            block: list[Step] = []
            for step in section:
                if not block or not block[-1].goes_on or step.place in starts:
                    if block and block[-1].goes_on and step.place not in self._module.functions:
                        self._after[block[0].place] = step.place
                    block = self._blocks[step.place] = []
                block.append(step)

    def run(self) -> None:
        """Go through every function once. A compiler puts callees first, so start at the end."""
        self.sites.clear()
        self.passed_on.clear()
        self._states: dict[Place, State] = {}
        for place, function in sorted(self._module.functions.items(), reverse=True):
            if ".cold" not in function.name:
                self._result = (found := self._prototype(function.name)) and found.result
                self._follow(place, self._on_entry(place, function.name))
        self._result = None
        for place in self._blocks:
            if place not in self._states:
                self._follow(place, {RSP: OWN})

    def _on_entry(self, place: Place, name: str) -> State:
        is_entry = name in self._entries
        passed = [] if is_entry else self._passed.get(place, [])
        state = dict(zip(ARGUMENTS, passed, strict=False))
        found = self._prototype(name)
        for slot in found.stacked if found else ():
            state[_key(WORD + WORD * slot.place)] = pointer_to(slot.pointee, ARGUMENT * is_entry)
        for slot in found.arguments if found else ():
            given = state.get(ARGUMENTS[slot.place], UNKNOWN)
            if is_entry or slot.pointee.kind != "data" or given.kind is Kind.UNKNOWN:
                origin = ARGUMENT if is_entry else ALLOCATED if given.is_own else given.origin
                origin = f"{name}.{slot.name}" if slot.pointee.kind == "function" else origin
                state[ARGUMENTS[slot.place]] = pointer_to(slot.pointee, origin)
        section = self._module.file.sections[place.section].name
        state[RDI] = self._inference.hosted(state.get(RDI, UNKNOWN), section, place.offset)
        for number, register in enumerate(ARGUMENTS):
            state[register] = self._inference.produced(
                state.get(register, UNKNOWN), _number(place) + number + 1
            )
        return state | {RSP: Value(Kind.STACK)}

    def _prototype(self, name: str) -> Function | None:
        """A clone such as NAME.isra.0 has other arguments than BTF says, and so has none here."""
        found = self._types.functions(name.partition("#")[0])
        return found[0] if len(found) == 1 and "." not in name else None

    def _follow(self, start: Place, state: State) -> None:
        waiting: list[Place] = []
        visits: dict[Place, int] = {}

        def reach(place: Place | None, new: State) -> None:
            if place not in self._blocks:
                return
            assert place
            if (old := self._states.get(place)) is not None:
                new = {key: joined(it, new.get(key, UNKNOWN)) for key, it in old.items()}
            if new != old:
                self._states[place] = dict(new)
                if place not in waiting and visits.get(place, 0) < _MOST_VISITS:
                    heappush(waiting, place)

        reach(start, state)
        while waiting:
            place = heappop(waiting)
            visits[place] = visits.get(place, 0) + 1
            state = dict(self._states[place])
            for step in self._blocks[place]:
                if step.place in self._hidden:
                    reach(self._hidden[step.place], state)
                if step.effect is not Effect.NOTHING:
                    self._perform(step, state)
                elif step.target:
                    reach(step.target, state)
                for register in step.clobbered:
                    state[register] = UNKNOWN
            reach(self._after.get(place), state)

    def _perform(self, step: Step, state: State) -> None:
        effect, old = step.effect, state.get(step.register, UNKNOWN)
        if effect is Effect.COPY:
            state[step.register] = self._source(step, state)
        elif effect is Effect.CALL:
            self._call(step, state)
        elif effect in (Effect.STORE, Effect.FILL):
            self._store(step, state)
        elif effect is Effect.ADDRESS and step.memory:
            state[step.register] = self._typed(_address(step.memory, state))
        elif effect is Effect.ADD:
            state[step.register] = added(old, self._source(step, state))
        elif effect is Effect.INDEX:
            state[step.register] = old.moved(0, True)
        elif effect is Effect.CHOOSE:
            state[step.register] = joined(old, self._source(step, state))
        elif effect is Effect.PUSH:
            value = self._source(step, state)
            state[RSP] = state.get(RSP, OWN).moved(-WORD)
            _spill(state, state[RSP], value)
        elif effect is Effect.POP:
            if step.register != NONE:
                state[step.register] = self._load(state.get(RSP, OWN), state, step.place)
            state[RSP] = state.get(RSP, OWN).moved(WORD)

    def _source(self, step: Step, state: State) -> Value:
        if isinstance(step.source, int):
            return state.get(step.source, UNKNOWN)
        if step.source is not None:
            return self._typed(step.source)
        assert step.memory
        return self._load(self._located(_address(step.memory, state)), state, step.place)

    def _located(self, address: Value) -> Value:
        return self._inference.widened(self._typed(address))

    def _typed(self, value: Value) -> Value:
        if value.kind is Kind.SYMBOL and (structure := self._known.variables.get(value.name)):
            return value._replace(kind=Kind.STRUCTURE, name=structure, origin="")
        return value

    def _load(self, at: Value, state: State, place: Place) -> Value:
        value = UNKNOWN
        if at.kind is Kind.STACK and not at.is_indexed:
            if (value := state.get(_key(at.offset), UNKNOWN)) != UNKNOWN:
                return value
        elif at.kind is Kind.STRUCTURE:
            value = self._member(at)
        elif at.element:
            value = pointer_to(at.element)
        elif at.kind is Kind.OWN and at.name.startswith(".rodata"):
            value = UNKNOWN._replace(origin=CONSTANT_TABLE)
        return self._inference.produced(value, self._holder(at) or _number(place))

    def _slot(self, at: Value) -> Slot | None:
        slots = self._types.slots_by_offset(at.name).get(at.offset, ())
        # Of a union's members, a structure says most.
        return max(slots, key=lambda each: each.pointee.kind != "data", default=None)

    def _member(self, at: Value) -> Value:
        hint, slot = self._known.members.get(f"{at.name}+{at.offset}"), self._slot(at)
        if hint == "own":
            return Value(Kind.DATA, origin=ALLOCATED)
        if hint:
            return Value(Kind.STRUCTURE, hint)
        if not slot:
            return UNKNOWN
        if slot.name in self._inference.own_members:
            return pointer_to(slot.pointee, ALLOCATED)
        return pointer_to(slot.pointee, CURRENT if slot.name == _CURRENT_TASK else slot.name)

    def _holder(self, at: Value) -> str:
        """Name a pointer that has no declared type, but the same one wherever it is read."""
        if at.kind in (Kind.OWN, Kind.SYMBOL):
            return f"{at.name}+{at.offset}" if at.name and not at.name.startswith(".rodata") else ""
        if at.kind in (Kind.UNKNOWN, Kind.DATA) and isinstance(at.source, int) and at.source:
            return "" if at.is_indexed else f"{at.source:#x}+{at.offset}"
        slot = self._slot(at) if at.kind is Kind.STRUCTURE else None
        is_hinted = self._known.members.get(f"{at.name}+{at.offset}", "own") != "own"
        return slot.name if slot and slot.pointee.name == "void" and not is_hinted else ""

    def _start_of_store(self, step: Step, state: State) -> Value:
        """GCC copies n bytes to p by a store at p + n - 8, and then `rep movs` from p + 8 aligned.

        Both are stores to what lies at p, and earn nothing in its neighbours.
        """
        if not (memory := step.memory):
            return UNKNOWN
        address = _address(memory, state)
        is_sum = NONE not in (memory.base, memory.indexer) and not memory.is_scaled
        if is_sum and memory.displacement == Value(Kind.NUMBER, offset=-step.size):
            self._copy = address.moved(step.size)
            return self._copy
        if step.effect is Effect.FILL:
            copy, self._copy = self._copy, UNKNOWN
            if copy.is_indexed and address.moved(-WORD, True) == copy:
                return copy
        return address

    def _store(self, step: Step, state: State) -> None:
        at = self._located(self._start_of_store(step, state))
        value, size = self._source(step, state), step.size
        if step.effect is Effect.FILL:
            size *= _constant(state.get(RCX, UNKNOWN))
        if at.kind is Kind.STACK or (step.memory and step.memory.base == RSP):
            _spill(state, at, value if size == WORD else UNKNOWN)
            return
        self.sites[step.place, 0] = Site(step.place, "store", at, size, step.is_vector)
        if value.kind is Kind.FUNCTION:
            self.passed_on.add(value._replace(source=0))
        slot = self._slot(at) if at.kind is Kind.STRUCTURE else None
        if slot and slot.pointee.kind == "function" and (field := self._types.field(slot.name)):
            self._inference.armed(at.moved(-field.offset), value)
        is_private = slot and self._types.is_private(slot.name.partition(".")[0])
        if slot and is_private and value.origin == ALLOCATED and slot.pointee.kind == "data":
            self._inference.own_members.add(slot.name)
        if holder := self._holder(at):
            self._inference.assigned(holder, value)
        elif slot:
            self._inference.used_as(value, slot.pointee)

    def _call(self, step: Step, state: State) -> None:
        arguments = [state.get(register, UNKNOWN) for register in ARGUMENTS]
        result, function = UNKNOWN, None
        if isinstance(step.source, int):
            self.sites[step.place, 0] = Site(step.place, "call", state.get(step.source, UNKNOWN))
        elif step.source and step.source.name == RETURN_THUNK:
            if self._result:
                self._inference.used_as(state.get(RAX, UNKNOWN), self._result)
        elif step.source:
            function = next(iter(self._known.imported(step.source.name)), None)
            self._import(step.place, step.source.name, arguments)
            if function and function.takes_callback:
                self._inference.armed(self._located(arguments[0]), arguments[1])
            if imports.returns_own(step.source.name):
                result = Value(Kind.DATA, origin=ALLOCATED)
        elif step.target in self._module.functions:
            assert step.target
            function = self._prototype(self._module.functions[step.target].name)
            self._pass(step.target, arguments)

        for slot in function.arguments if function else ():
            argument = arguments[slot.place]
            self._inference.used_as(argument, slot.pointee)
            if argument.kind is Kind.STACK and (filled := slot.pointee.element):
                _spill(state, argument, pointer_to(filled))
        if step.is_jump:
            return
        if function and function.result:
            result = pointer_to(function.result, result.origin)
        for register in _SCRATCH:
            state[register] = UNKNOWN
        state[RAX] = self._inference.produced(result, _number(step.place))

    def _pass(self, function: Place, arguments: list[Value]) -> None:
        given = [OWN if each.kind is Kind.STACK else each for each in arguments]
        earlier = self._passed.get(function, given)
        # What the first pass did not know must not spoil what the second does.
        self._passed[function] = [
            new if old.kind is Kind.UNKNOWN else joined(old, new)
            for old, new in zip(earlier, given, strict=True)
        ]

    def _import(self, place: Place, name: str, arguments: list[Value]) -> None:
        """What a gate checks for an import, or a leaf routine writes, counts as the module's."""
        for number, clause in enumerate(imports.clauses(name, self._types.btf)):
            pointer = arguments[int(clause.argument)]
            if pointer.kind in (Kind.STACK, Kind.NUMBER):
                self.sites.pop((place, number), None)
            elif clause.kind == "frees":
                self.sites[place, number] = Site(place, "free", self._located(pointer))
            elif clause.kind.startswith("writes"):
                (size,) = clause.numbers
                size = size if clause.kind == "writes" else _constant(arguments[size])
                self.sites[place, number] = Site(place, "store", self._located(pointer), size)


def _address(memory: Memory, state: State) -> Value:
    address = memory.displacement
    if memory.base != NONE:
        address = added(state.get(memory.base, UNKNOWN), address)
    if memory.indexer == NONE:
        return address
    if memory.is_scaled:
        return address.moved(0, True)
    return added(address, state.get(memory.indexer, UNKNOWN))


def _key(offset: int) -> int:
    """Return a stack slot's key in a State, which must not be the number of a register."""
    return offset if offset < 0 else _ABOVE_REGISTERS + offset


def _spill(state: State, at: Value, value: Value) -> None:
    if at.kind is Kind.STACK and not at.is_indexed:
        if value.kind is Kind.UNKNOWN and not value.source:
            state.pop(_key(at.offset), None)
        else:
            state[_key(at.offset)] = value


def _constant(value: Value) -> int:
    return max(value.offset, 0) if value.kind is Kind.NUMBER else 0
