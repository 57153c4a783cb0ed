"""Writing a finished draft back as an ELF file."""

from collections.abc import Sequence

from ..draft import PAGE, Draft
from ..formats.elf_writer import ElfWriter
from ..plan.editor import Change
from ..x86 import INT3
from .relocations import Relocations, kaslr_list
from .symbols import write_symbols
from .tables import write_tables
from .unwind import write_unwind


def emit(draft: Draft, changes: Sequence[Change]) -> bytes:
    writer = ElfWriter(draft.program.elf)
    relocations = Relocations(draft.program, writer)
    _write_code(draft, writer)
    relocations.follow_code(draft)
    write_tables(draft, writer, relocations)
    write_unwind(draft, writer, relocations)
    relocations.finish()
    write_symbols(draft, changes, writer)
    return writer.finish() + kaslr_list(draft)


def _write_code(draft: Draft, writer: ElfWriter) -> None:
    for region, end in draft.ends.items():
        pages = sorted(start for start in draft.pages if region.start - PAGE < start < end)
        if not pages:
            continue
        content = writer.content(region.section)
        content += bytes([INT3]) * (end - region.end)
        for page in pages:
            low, high = max(page, region.start), min(page + PAGE, end)
            content[low - region.start : high - region.start] = draft.pages[page][
                low - page : high - page
            ]
