"""__mcount_loc: calls to __fentry__, which become no-ops while booting (ftrace_init)."""

from functools import cached_property

from ..formats.elf import SHN_UNDEF
from ..x86 import CALL, NOPS
from .fixed_forms import FixedFormTable
from .layout import Layout, absolute

HOOK = "__fentry__"


class FtraceSites(FixedFormTable):
    name = "__mcount_loc"
    bounds = ("__start_mcount_loc", "__stop_mcount_loc")
    layouts = (Layout("sites", (absolute("site", "the call"),)),)
    longest_site = 5
    pins = "ftrace expects this call at the start of its function"
    constant_forms = (NOPS[5],)
    cause = "ftrace site"

    @cached_property
    def is_genuine(self) -> bool:
        """Whether every site calls the hook. At the first that does not, ftrace gives up."""
        program, fields = self.program, self.sites[self.live] + 1
        if (program.bytes_at(fields - 1) != CALL).any():
            return False
        if program.is_image:
            return bool((program.rel32_targets(fields) == program.kernel_symbol(HOOK)).all())
        if not program.fixups:
            return False
        rows, is_relocated = program.fixups.find(fields)
        records, file = program.fixups.records[rows], program.elf
        is_call = is_relocated & program.fixups.relative[rows] & (records["addend"] == -4)
        return bool(is_call.all()) and all(
            (file.symbol_name(index), file.symbols["shndx"][index]) == (HOOK, SHN_UNDEF)
            for index in set(records["symbol"].tolist())
        )
