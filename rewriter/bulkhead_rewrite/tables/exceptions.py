"""__ex_table: where to resume when an instruction faults (arch/x86/mm/extable.c)."""

from .table import Entry, Pointer, Table


class Exceptions(Table):
    name = "__ex_table"
    strides = (12,)
    target_pointer = Pointer(4)
    branches_to_target = True

    def is_valid(self) -> bool:
        fixups_in_code = self.program.in_code(self.targets, inclusive=True).all()
        return len(self.live) == len(self.rows) and bool(fixups_in_code)


def handler_register(entry: Entry) -> int:
    """The number of the register that the handler may write. Unused, it reads as %rax."""
    return entry.raw[9] & 15
