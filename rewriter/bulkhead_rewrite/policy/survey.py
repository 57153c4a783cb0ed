"""Everything that can be read off one module: its types, its sites and its interfaces."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from ..confine.boundary import boundary_of
from ..confine.crossings import REGISTERS, RETURN_THUNK, find_crossings
from ..confine.module import LinkedModule
from ..errors import file_errors
from ..formats import elf
from ..formats.elf import Section
from . import callbacks, homes, interfaces, targets
from .analysis.flow import Analysis, Knowledge, analyse
from .analysis.types import Function, Types
from .analysis.values import Kind, Value
from .interfaces import Interface
from .modules import ModuleFile


class Survey:
    """A module, seen together with the kernel's types and with the modules that it imports from."""

    def __init__(
        self, module: ModuleFile, kernel: Types | None, exporters: Mapping[str, "Survey"]
    ) -> None:
        module.require_unconfined()
        self.module, self.exporters = module, exporters
        self.types = Types(module.btf(kernel.btf if kernel else None), kernel)
        with file_errors(module.path):
            self.linked = LinkedModule(module.file.data)
            self._crossings = find_crossings(self.linked)
            self.boundary = boundary_of(self.linked, self._crossings)

    def imported(self, name: str) -> Sequence[Function]:
        """Return the prototype of an import, if its exporter is at hand."""
        types = self.exporters[name].types if name in self.exporters else self.types.kernel
        return types.functions(name) if types else ()

    def maker_of(self, pointer: Value) -> str | None:
        """Name the module whose exported function allocates what a pointer leads to."""
        if pointer.kind is not Kind.STRUCTURE or pointer.is_own:
            return None
        is_tail = pointer.offset >= self.types.size(pointer.name)
        if homes.has_home(pointer.name) and not (is_tail and homes.has_private_tail(pointer.name)):
            return None
        return self._makers.get(pointer.name)

    @cached_property
    def _makers(self) -> dict[str, str]:
        return {
            function.result.name: self.exporters[name].module.name
            for name in sorted(self.module.imports & self.exporters.keys())
            for function in self.imported(name)
            if function.result and function.result.name in self.exporters[name]._made
        }

    @cached_property
    def _made(self) -> set[str]:
        """The structures that the module allocates, or has an import allocate for it."""
        allocators = (name for name in self.module.imports if "alloc" in name)
        results = (each.result for name in allocators for each in self.imported(name))
        typed = {it.name for it in results if it and homes.has_private_tail(it.name)}
        return typed | self.analysis.allocated

    @property
    def registered_tables(self) -> set[str]:
        """The structures that others register with the module, and the tables that those name."""
        names = (name for name in self.module.exports if "register" in name)
        slots = [it for name in names for each in self.prototypes(name) for it in each.arguments]
        given = {it.pointee.name for it in slots if it.pointee.kind == "struct"}
        given = {name for name in given if not homes.has_home(name)}
        named = (slot.pointee for name in given for slot in self.types.slots(name))
        return given | {it.name for it in named if it.kind == "struct" and it.name.endswith("_ops")}

    def prototypes(self, entry: str) -> Sequence[Function]:
        """Return the prototypes that an entry may have. It may be known by an alias."""
        function = entry.partition("#")[0]
        names = function, *self.module.aliases.get(function, ())
        return next(filter(None, map(self.types.functions, names)), ())

    @cached_property
    def addressed_imports(self) -> set[str]:
        """The imports, variables included, that are named other than by a call."""
        calls = {branch.field for each in self._crossings.calls.values() for branch in each}
        linked = self.linked
        return {
            linked.symbols[rela.symbol].name
            for section in linked.file.sections
            if section.is_allocated and section.name != ".static_call_sites"
            for rela in linked.relocations(section)
            if linked.symbols[rela.symbol].is_import and (section.index, rela.offset) not in calls
        } - {RETURN_THUNK, *(f"__x86_indirect_thunk_{name}" for name in REGISTERS)}

    @cached_property
    def analysis(self) -> Analysis:
        hints, embedded = homes.member_hints(self.types), homes.listed("embedded")
        knowledge = Knowledge(self.types, self.imported, homes.variables(), hints, embedded)
        with file_errors(self.module.path):
            return analyse(self.linked, self.boundary, knowledge)

    @cached_property
    def _tables(self) -> dict[str, str]:
        """The structure that each static table of callbacks is, by its symbol."""
        members = callbacks.members(self.module.file, self.boundary, self.types.btf)
        return {symbol: member.partition(".")[0] for (symbol, _), member in members.items()}

    def _objects_in(self, is_wanted: Callable[[Section], bool]) -> set[str]:
        wanted = {section.index for section in filter(is_wanted, self.module.file.sections)}
        objects = (each for each in self.linked.symbols if each.type == elf.STT_OBJECT)
        return {each.name for each in objects if each.place.section in wanted}

    @property
    def writable_tables(self) -> set[str]:
        """The structures of which the module has a table that is not const."""
        writable = self._objects_in(lambda section: bool(section.flags & elf.SHF_WRITE))
        return {structure for symbol, structure in self._tables.items() if symbol in writable}

    @property
    def set_once(self) -> list[str]:
        """The variables that are read-only after init. They lie on pages of the core's."""
        names = self._objects_in(lambda section: section.name == ".data..ro_after_init")
        return sorted(filter(targets.FUNCTION.fullmatch, {it.partition(".")[0] for it in names}))

    @cached_property
    def interfaces(self) -> list[Interface]:
        functions = [
            *(each for entry in self.boundary.entries for each in self.prototypes(entry.name)),
            *(each for name in self.boundary.imports for each in self.imported(name)),
        ]
        pointees = [slot.pointee for each in functions for slot in each.arguments]
        pointees += (each.result for each in functions if each.result)
        stores = (site.pointer for site in self.analysis.sites if site.deed == "store")
        return interfaces.chosen(
            self.module.imports,
            set(self._tables.values()),
            {pointee.name for pointee in pointees},
            {name for it in stores for name in (it.name, it.origin)},
        )


def survey_all(modules: Mapping[str, ModuleFile], kernel: Types | None) -> dict[str, Survey]:
    """Survey modules that may import from one another."""
    exporters: dict[str, Survey] = {}
    surveys = {name: Survey(module, kernel, exporters) for name, module in modules.items()}
    exporters |= {name: each for each in surveys.values() for name in each.module.exports}
    return surveys
