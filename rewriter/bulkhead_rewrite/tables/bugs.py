"""__bug_table: which ud2 is a WARN or a BUG (lib/bug.c)."""

from .table import Table

_TRAP_OPCODES = b"\x0f\x67\xd6"  # ud2, and the ud1 and udb of later kernels


class Bugs(Table):
    name = "__bug_table"
    strides = (12, 8, 16)  # 8 without CONFIG_DEBUG_BUGVERBOSE; 16 with a format string

    def is_valid(self) -> bool:
        opcodes = self.program.bytes_at(self.sites).tobytes()
        return len(self.live) == len(self.rows) and not opcodes.strip(_TRAP_OPCODES)
