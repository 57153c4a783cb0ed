"""__mcount_loc: calls to __fentry__, which become no-ops while booting (ftrace_init)."""

from ..x86 import NOPS
from .fixed_forms import FixedFormTable
from .table import Pointer


class FtraceSites(FixedFormTable):
    name = "__mcount_loc"
    bounds = ("__start_mcount_loc", "__stop_mcount_loc")
    strides = (8,)
    site_pointer = Pointer(0, relative=False)
    longest_site = 5
    pins = "ftrace expects this call at the start of its function"
    constant_forms = (NOPS[5],)
    cause = "ftrace site"
