"""Adding the stubs and their table to a module, and pointing every crossing at its stub."""

from collections.abc import Callable, Collection, Mapping

from ..errors import InputError
from ..formats import elf
from ..formats.elf import Elf, Place
from ..formats.elf_editor import ElfEditor
from . import gate_table, site_tables, stubs
from .crossings import REL32_SIZE, Branch, Crossings
from .gate_table import GateKind, SwitchGate
from .module import LinkedModule
from .stubs import Stubs


def transform(
    module: LinkedModule,
    crossings: Crossings,
    inline: Collection[str],
    annotate: Callable[[ElfEditor], None],
    padding: int = 0,
    version: int = gate_table.KEYED,
) -> bytes:
    """Return the module's ELF file with a stub at every crossing. No instruction moves.

    Calls to the imports in `inline` stay direct. `padding` bytes, a multiple of the size of an
    entry stub, go before the stubs. `annotate` may add sections of its own.
    """
    if module.file.find(stubs.SECTION):
        raise InputError(f"cannot be confined: it has a section {stubs.SECTION}; rename that")
    check_linked(module.file)
    entries = sorted({module.functions[r.function] for r in crossings.references})
    exits = {name: sites for name, sites in sorted(crossings.calls.items()) if name not in inline}
    gates = {SwitchGate(GateKind.ENTRY, function.name): function.symbol for function in entries}
    gates |= {SwitchGate(GateKind.EXIT, name): sites[0].symbol for name, sites in exits.items()}
    code = stubs.assemble(gates, sorted(crossings.indirect), padding, version)

    editor = ElfEditor(module.file)
    stubs_symbol = _add_stubs(module, editor, gates, code, version)
    site_tables.list_returns(editor, code, stubs_symbol)
    site_tables.describe_frames(editor, code, stubs_symbol)

    for reference in crossings.references:
        stub = code.of_gate[SwitchGate(GateKind.ENTRY, module.functions[reference.function].name)]
        editor.relocate(reference.field, reference.type, stubs_symbol, stub - reference.bias)
        if module.is_code(reference.field):
            # The assembler may have filled the field in, and the module loader insists on zero.
            editor.write(reference.field, bytes(REL32_SIZE))
    gated = _stub_of_each_branch(exits, crossings.indirect, code)
    for branch, stub in gated.items():
        editor.relocate(branch.field, elf.R_X86_64_PLT32, stubs_symbol, stub - REL32_SIZE)

    ungated = {branch.site for name in inline for branch in crossings.calls.get(name, ())}
    site_tables.forget_branches(module, editor, {branch.site for branch in gated}, ungated)
    annotate(editor)
    editor.store_relocations(sort=True)
    return editor.finish()


def check_linked(file: Elf) -> None:
    """Refuse a file that names symbols in ways which renumbering them would leave behind."""
    for section in file.sections:
        is_split = len(file.relocation_sections.get(section.index, ())) > 1
        if is_split or section.type in (elf.SHT_GROUP, elf.SHT_SYMTAB_SHNDX):
            raise InputError(f"cannot be confined: {section.name} is not linked; use Kbuild")
        if section.type in (elf.SHT_REL, elf.SHT_CREL):
            raise InputError(f"cannot be confined: {section.name} is not RELA; strip that section")
    # Reading relocations checks them. Those of debug sections are renumbered too.
    file.relocations([section for section in file.sections if section.type == elf.SHT_RELA])


def _add_stubs(
    module: LinkedModule,
    editor: ElfEditor,
    gates: Mapping[SwitchGate, int],
    code: Stubs,
    version: int,
) -> int:
    """Add the stubs and the gate table, and return the index of the stubs' section symbol."""
    text = editor.add_section(
        stubs.SECTION, elf.SHT_PROGBITS, stubs.ENTRY_SIZE, elf.SHF_ALLOC | elf.SHF_EXECINSTR
    )
    table = editor.add_section(
        gate_table.SECTION, elf.SHT_PROGBITS, gate_table.ALIGNMENT, elf.SHF_ALLOC
    )
    editor.append(text, bytes(code.code))
    editor.append(table, gate_table.pack(list(gates), version))

    known = {symbol.name: index for index, symbol in enumerate(module.symbols) if symbol.is_import}
    known |= {section.name: editor.add_section_symbol(section) for section in (text, table)}
    for offset, type, target, addend in code.relocs:
        if isinstance(target, str):
            if target not in known:
                known[target] = editor.add_import(target)
            target = known[target]
        editor.relocate(Place(text.index, offset), type, target, addend)
    for name, offset, size in code.symbols:
        editor.add_symbol(name, elf.STB_LOCAL, elf.STT_FUNC, Place(text.index, offset), size)

    stubs_symbol = known[stubs.SECTION]
    for row, (gate, symbol) in enumerate(gates.items()):
        start = gate_table.row_offset(row)
        target_field = Place(table.index, start + gate_table.TARGET_FIELD)
        stub_field = Place(table.index, start + gate_table.STUB_FIELD)
        editor.relocate(target_field, elf.R_X86_64_64, symbol, 0)
        editor.relocate(stub_field, elf.R_X86_64_64, stubs_symbol, code.of_gate[gate])
    return stubs_symbol


def _stub_of_each_branch(
    exits: Mapping[str, list[Branch]], indirect: Mapping[int, list[Branch]], code: Stubs
) -> dict[Branch, int]:
    offsets: dict[Branch, int] = {}
    for name, branches in exits.items():
        offsets |= dict.fromkeys(branches, code.of_gate[SwitchGate(GateKind.EXIT, name)])
    for register, branches in indirect.items():
        offsets |= dict.fromkeys(branches, code.of_register[register])
    return offsets
