"""__ex_table: where to resume when an instruction faults (arch/x86/mm/extable.c)."""

from .table import Entry, Pointer, Table

PLAIN_FIXUP = bytes(8) + (1).to_bytes(4, "little")  # an entry of EX_TYPE_DEFAULT


class Exceptions(Table):
    name = "__ex_table"
    strides = (12,)
    target_pointer = Pointer(4)
    branches_to_target = True

    def is_valid(self) -> bool:
        fixups_in_code = self.program.in_code(self.targets, inclusive=True).all()
        return len(self.live) == len(self.rows) and bool(fixups_in_code)


def only_resumes(entry: Entry) -> bool:
    """Whether the handler does nothing but jump to the fixup."""
    return entry.raw[8:] == PLAIN_FIXUP[8:]


def handler_register(entry: Entry) -> int:
    """The number of the register that the handler may write. Unused, it reads as %rax."""
    return entry.raw[9] & 15
