"""Parse the kernel's log, and find the warnings that one boot has and another lacks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

KERN_WARNING = 4
_LEVEL_MASK = 7  # The bits above the level hold the facility.

_LINE = re.compile(r"<(\d+)>(?:\[ *[\d.]+\] )?(.*)")

# Addresses, times, process ids and counts differ between any two boots.
_NUMBER = re.compile(r"0x[0-9a-f]+|\b[0-9a-f]{8,}\b|\d+")

# What follows the headline of a WARN or an oops: registers, taints and stale words on the stack.
_DUMP = re.compile(
    r"^Modules linked in:.*?^---\[ end trace \w+ \]---$\n?", re.DOTALL | re.MULTILINE
)

# These depend on how the host scheduled QEMU, not on the kernel or on what it runs.
_HOST_TIMING = (
    r"^hrtimer: interrupt took",
    r"^tsc: (Fast TSC calibration failed|Unable to calibrate against PIT|PIT calibration deviates)",
    r"^hpet: Lost \d+ RTC interrupts",
    r"^APIC calibration not consistent with PM-Timer",
    r"^clocksource: Long readout interval",
)
_USUALLY_EXPECTED = (
    # A changed module has lost its distributor's signature.
    r"module verification failed: signature and/or required key missing",
    # Emulation is slow.
    r"^sched: (RT throttling activated|DL replenish lagged)",
    r"^workqueue: .* hogged CPU",
    r"^htb: too many events!",
)


@dataclass(frozen=True)
class Message:
    """One line of the log, without its time stamp. A lower `level` is more severe."""

    level: int
    text: str


@dataclass(frozen=True)
class KernelLog:
    """The messages that a kernel has logged, oldest first."""

    messages: tuple[Message, ...]

    @classmethod
    def parse(cls, raw: str) -> "KernelLog":
        """Read the output of `dmesg -r`."""
        lines = filter(None, map(_LINE.match, raw.splitlines()))
        fields = (line.groups() for line in lines)
        return cls(tuple(Message(int(priority) & _LEVEL_MASK, text) for priority, text in fields))

    def __str__(self) -> str:
        return "\n".join(message.text for message in self.messages)

    def warnings(self) -> list[str]:
        """List every message of level `warning` or worse, a stack dump by its headline only."""
        texts = (message.text for message in self.messages if message.level <= KERN_WARNING)
        return _DUMP.sub("", "\n".join(texts)).splitlines()

    def warnings_beyond(
        self, baseline: "KernelLog", expected: Sequence[str] = _USUALLY_EXPECTED
    ) -> list[str]:
        """List the warnings that `baseline` lacks, ignoring numbers and the host's timing.

        Those that match a regular expression in `expected` are left out too.
        """
        known = {_NUMBER.sub("#", text) for text in baseline.warnings()}
        ignored = re.compile("|".join([*_HOST_TIMING, *expected]))
        return [
            text
            for text in self.warnings()
            if _NUMBER.sub("#", text) not in known and not ignored.search(text)
        ]
