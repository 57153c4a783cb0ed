"""runtime_ptr_*, runtime_shift_*: immediates filled in at boot (asm/runtime-const.h)."""

from .table import Table


class RuntimeConstants(Table):
    name = "runtime_*"
    pins = "the kernel writes a run-time constant into this instruction"

    @classmethod
    def is_named(cls, section_name: str) -> bool:
        return section_name.startswith(("runtime_ptr_", "runtime_shift_"))
