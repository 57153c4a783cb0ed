"""Recognise the companion kernel's PKS monitor, and read the status that it reports."""

from dataclasses import dataclass, replace

from ..base import kallsyms
from ..base.addresses import unsigned
from ..errors import BadInput, StepFailed
from ..vm.guest import Guest
from .results import MonitorStatus

CPU_WITH_PKS = "max"
INTEL_CPU_WITH_PKS = "max,vendor=GenuineIntel"
MOST_SEQUENCES = 12
"""The monitor's text may hold no more sequences than this."""

_SYSFS = "/sys/kernel/bulkhead"
_VERMAGIC = b" bulkhead=1 "


@dataclass(frozen=True)
class MonitorLayout:
    """The virtual addresses of the PKS monitor's text and data."""

    text: range
    data: range
    boots_on_intel: bool = False
    """The first companion kernel reads the operand of VERW from text, and so panics there."""

    @classmethod
    def read(cls, rodata: bytes, address: int) -> "MonitorLayout | None":
        """Find the layout in an image's .rodata, so that the guest has no say in it.

        The result is None if the kernel has no monitor.
        """
        if _VERMAGIC not in rodata:
            return None
        symbols = dict(zip(*kallsyms.read(rodata, address), strict=True))

        def bounds(part: str) -> range:
            names = f"__bulkhead_{part}_start", f"__bulkhead_{part}_end"
            if missing := [name for name in names if name not in symbols]:
                raise BadInput(f"has a monitor but no {missing[0]}; build with CONFIG_KALLSYMS_ALL")
            start, end = (unsigned(symbols[name]) for name in names)
            return range(start, end)

        operand = unsigned(symbols.get("x86_verw_sel", 0))
        return cls(bounds("text"), bounds("data"), operand >= unsigned(symbols.get("_etext", 1)))

    def slid(self, by: int) -> "MonitorLayout":
        """Return the layout once KASLR has moved the kernel by `by` bytes."""
        text, data = (range(part.start + by, part.stop + by) for part in (self.text, self.data))
        return replace(self, text=text, data=data)


def status(guest: Guest) -> MonitorStatus:
    """Ask the guest's sysfs for the monitor's state, its count of violations and its log."""
    lines = guest.check(f"cat {_SYSFS}/status").splitlines()
    fields = {name: value for name, _, value in (line.partition(": ") for line in lines)}
    if "state" not in fields or not fields.get("violations", "").isdecimal():
        raise StepFailed(f"{_SYSFS}/status lacks a state or a count of violations")
    log = guest.check(f"cat {_SYSFS}/log").splitlines()
    return MonitorStatus(fields["state"], int(fields["violations"]), tuple(log))
