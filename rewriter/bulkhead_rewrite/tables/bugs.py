"""__bug_table: which ud2 is a WARN or a BUG (lib/bug.c)."""

import numpy as np

from .table import Table

_TRAP_OPCODES = (0x0F, 0x67, 0xD6)  # ud2, and the ud1 and udb of later kernels


class Bugs(Table):
    name = "__bug_table"
    strides = (12, 8, 16)  # 8 without CONFIG_DEBUG_BUGVERBOSE; 16 with a format string

    def is_valid(self) -> bool:
        opcodes = self.program.gather(self.sites[self.live], 0, 1)
        return len(self.live) == len(self.rows) and bool(np.isin(opcodes, _TRAP_OPCODES).all())
