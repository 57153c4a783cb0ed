"""The grants that a module earns by its interfaces and by its own stores, frees and calls."""

from collections.abc import Iterator
from dataclasses import replace

from . import fields, homes, targets
from .analysis.flow import Site
from .analysis.types import WORD, Types
from .analysis.values import CURRENT, Kind, Value
from .fields import Field
from .interfaces import Interface
from .kernel import Kernel
from .model import TYPE, WHOLE, MemberRule, NameRule, Policy, WriteRule
from .survey import Survey

BY_CODE = "code"
CURRENT_TASK, ANY_INODE = "task:current", "inode:any"


class Grants:
    """Collects a module's derived rules. Of two that say the same, the first keeps its origin."""

    def __init__(self, survey: Survey, kernel: Kernel) -> None:
        self._survey, self._kernel, self._types = survey, kernel, survey.types
        self._writes: dict[str, list[WriteRule]] = {}
        self._members: dict[str, MemberRule] = {}
        self._named: dict[str, dict[str, NameRule]] = {"call": {}, "free": {}, "admit": {}}
        for interface in survey.interfaces:
            self._add_interface(interface)
        for site in survey.analysis.sites:
            self._add_site(site)
        for function in sorted(survey.analysis.passed_on, key=lambda each: each.origin):
            self._add_member(function.origin, function.name, BY_CODE)
        for name in sorted(survey.addressed_imports):
            self._add_import(name)
        # Both kinds hold functions of others: the core fills the empty slots of a writable table.
        for structure in sorted(survey.writable_tables | survey.registered_tables):
            self._add_calls(f"{structure}.*", BY_CODE)
        if any(site.is_untyped_call for site in survey.analysis.sites):
            self._add_private_members()
        for name in survey.set_once:
            self._add_write(WriteRule(f"data:{survey.module.name}:{name}", 0, WHOLE), BY_CODE)
        if self._members:
            self._add_name("call", "unconfined:*", BY_CODE)

    def added_to(self, policy: Policy) -> Policy:
        """Return a policy with these rules, where it has none of its own that says the same."""
        placed = (rules for target, rules in self._writes.items() if self._has_place(target))
        writes = (write for rules in placed for write in rules if write not in policy.writes)
        frees = {name: rule for name, rule in self._named["free"].items() if self._has_place(name)}
        return replace(
            policy,
            writes=(*policy.writes, *writes),
            calls={**self._named["call"], **policy.calls},
            frees={**frees, **policy.frees},
            admits={**self._named["admit"], **policy.admits},
            members={**self._members, **policy.members},
            links={"lists": NameRule("lists", origin=BY_CODE), **policy.links},
        )

    def _has_place(self, target: str) -> bool:
        """A kernel's configuration may leave it with no object of a type."""
        found = homes.homes_of(target.removeprefix(TYPE), self._types)
        return not target.startswith(TYPE) or any(self._kernel.has(it.target) for it in found)

    def _add_name(self, keyword: str, name: str, origin: str) -> None:
        self._named[keyword].setdefault(name, NameRule(name, origin=origin))

    def _add_write(self, write: WriteRule, origin: str) -> None:
        others = self._writes.setdefault(write.target, [])
        if not targets.why_forbidden(write) and not any(it.covers(write) for it in others):
            others[:] = [it for it in others if not write.covers(it)]
            others.append(replace(write, origin=origin))

    def _add_member(self, name: str, class_name: str, origin: str) -> None:
        if name == "bpf_prog.bpf_func":
            self._add_name("call", "bpf:*", origin)
        if not targets.MEMBER.fullmatch(name):
            name = f"{self._survey.module.name}.{class_name}"
        self._members.setdefault(name, MemberRule(name, class_name, origin=origin))

    def _add_interface(self, interface: Interface) -> None:
        origin = interface.name
        for path in interface.fields:
            self._add_field(path, TYPE + fields.structure_of(path), origin)
        for name in interface.current:
            self._add_field(f"task_struct.{name}", CURRENT_TASK, origin)
        for name in interface.inodes:
            self._add_field(f"inode.{name}", ANY_INODE, origin)
        heaps = [f"heap:{name}" for name in interface.shares if name != self._survey.module.name]
        for target, _, path in (each.partition("=") for each in (*interface.memory, *heaps)):
            if self._kernel.has(target) and path:
                self._add_field(path, target, origin)
            elif self._kernel.has(target):
                self._add_write(WriteRule(target, 0, WHOLE), origin)
        for target in filter(self._kernel.has, (*interface.frees, *heaps)):
            self._add_name("free", target, origin)
        for name in interface.admits:
            if name != self._survey.module.name:
                self._add_name("admit", name, origin)
        for path in interface.calls:
            self._add_calls(path, origin)

    def _add_calls(self, path: str, origin: str) -> None:
        structure, _, member = path.partition(".")
        if not member:
            self._add_name("call", path, origin)
        for slot in self._types.slots(structure):
            if slot.pointee.kind == "function" and (member == "*" or slot.name == path):
                self._add_member(slot.name, slot.pointee.name, origin)

    def _add_private_members(self) -> None:
        """Other modules may have left their functions in the module's own structures."""
        for structure in self._types.private:
            for slot in self._types.slots(structure):
                if slot.pointee.kind == "function" and slot.name.startswith(f"{structure}."):
                    self._add_member(slot.name, slot.pointee.name, BY_CODE)

    def _add_field(self, path: str, target: str, origin: str) -> None:
        field = self._types.field(path)
        if homes.lies_anywhere(path):
            self._add_write(WriteRule(target, 0, WHOLE), origin)
        elif field:
            self._add_write(WriteRule(target, field.offset, field.end - field.offset, path), origin)
        if not field:
            return
        # Such a grant is for stores that the analysis misses, which may copy function pointers.
        for slot in self._types.slots(fields.structure_of(path)):
            if slot.pointee.kind == "function" and field.offset <= slot.place < field.end:
                self._add_member(slot.name, slot.pointee.name, origin)

    def _add_site(self, site: Site) -> None:
        pointer = site.pointer
        if site.deed == "call":
            if pointer.kind is Kind.FUNCTION:
                self._add_member(pointer.origin, pointer.name, BY_CODE)
        elif maker := self._survey.maker_of(pointer):
            if site.deed == "free":
                self._add_name("free", f"heap:{maker}", BY_CODE)
            else:
                self._add_write(WriteRule(f"heap:{maker}", 0, WHOLE), BY_CODE)
        elif pointer.kind is Kind.SYMBOL and site.deed == "store":
            self._add_variable(pointer, site.size)
        elif pointer.kind is Kind.STRUCTURE and not pointer.is_own and homes.has_home(pointer.name):
            if site.deed == "store":
                for write in needed_writes(pointer, site.size, self._types):
                    self._add_write(write, BY_CODE)
            elif not pointer.offset and homes.may_grant(pointer.name, 0, WHOLE, self._types):
                self._add_name("free", TYPE + pointer.name, BY_CODE)

    def _add_variable(self, pointer: Value, size: int) -> None:
        exporter = self._survey.exporters.get(pointer.name)
        theirs = exporter and f"data:{exporter.module.name}:{pointer.name}"
        target = theirs or self._kernel.variable(pointer.name)
        if target and targets.TARGET.fullmatch(target):
            is_exact = size and not pointer.is_indexed and 0 <= pointer.offset < WHOLE - size
            extent = (pointer.offset, size) if is_exact else (0, WHOLE)
            self._add_write(WriteRule(target, *extent), BY_CODE)

    def _add_import(self, name: str) -> None:
        """A module that takes the address of a function may leave that for others to call."""
        if self._kernel.is_function(name):
            if not targets.why_not_called(name) and targets.FUNCTION.fullmatch(name):
                self._add_name("call", name, BY_CODE)
        elif (exporter := self._survey.exporters.get(name)) and exporter.types.functions(name):
            self._add_name("call", f"{exporter.module.name}:{name}", BY_CODE)


def needed_writes(pointer: Value, size: int, types: Types) -> Iterator[WriteRule]:
    """Yield the grants for a store into a structure that has a home, as far as any is allowed."""
    structure, start = pointer.name, pointer.offset
    end = start + (size or 1)
    if homes.lies_anywhere(structure):
        yield WriteRule(TYPE + structure, 0, WHOLE)
    if homes.lies_anywhere(structure) or not 0 <= start < end < WHOLE:
        return
    if start >= types.size(structure) and homes.has_private_tail(structure):
        return
    found = types.covering(structure, start, end)
    if not size and found and (outer := _outer_member(found[0], types)):
        found = [outer]
    is_task = structure == "task_struct"
    for path, offset, last in (*found, ("", start, end)):
        # A pointer to a task is nearly always current, whatever way it came.
        is_shared = not is_task or (pointer.origin != CURRENT and path == "task_struct.usage")
        if homes.may_grant(structure, offset, last, types):
            yield WriteRule(
                TYPE + structure if is_shared else CURRENT_TASK, offset, last - offset, path
            )


def _outer_member(field: Field, types: Types) -> Field | None:
    """A copy of unknown length that starts in a word, and not in an array, fills a structure."""
    outer = field.path.rpartition(".")[0]
    return types.field(outer) if field.end - field.offset <= WORD and "." in outer else None
