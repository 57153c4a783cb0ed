"""The ways in which an instruction uses an operand, as the decoder names them."""

from iced_x86 import OpAccess

WRITES = (OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)
