"""What lies behind the monitor's counters, read from outside a companion guest."""

import re

import numpy as np

from bulkhead_verify.vm.guest import Guest
from support.cache import CHECKOUT
from support.kernels import companion
from support.process import run

STATE = (CHECKOUT / "kernel-config/overlay/arch/x86/bulkhead/shared/state.h").read_text()
KERNEL_TABLE_TYPES = [int(n) for n in re.findall(r"#define FRAME_KERNEL_\w+\s+(\d+)", STATE)]
TOP_HALF = 0xFFFFFFFF << 32


class Records:
    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        listing = run("nm", "--print-size", companion.vmlinux())
        self._symbols = [line.split() for line in listing.splitlines()]
        self._slide = int(guest.check("grep -m 1 ' _text$' /proc/kallsyms").split()[0], 16)
        self._slide -= int(self._symbol("_text")[0], 16)
        code = re.search(r"(\w+)-\w+ : Kernel code", guest.check("cat /proc/iomem"))
        self._to_physical = int(code[1], 16) - self.address("_text")
        self.kernel_text = range(self.address("_text"), self.address("_etext"))

    def address(self, name: str) -> int:
        return int(self._symbol(name)[0], 16) + self._slide

    def modules(self) -> dict[str, range]:
        """The memory of each loaded module."""
        rows = map(str.split, self.guest.check("cat /proc/modules").splitlines())
        return {row[0]: range(int(row[5], 16), int(row[5], 16) + int(row[1])) for row in rows}

    def veneers(self) -> list[int]:
        """Where each veneer leads. There must be as many as the status says."""
        targets = [
            TOP_HALF | int(low) for low in np.frombuffer(self._read("veneer_targets"), "<u4") if low
        ]
        assert len(targets) == int(companion.status(self.guest)["veneers"])
        return targets

    def veneers_to_modules(self) -> list[int]:
        """A veneer lasts as long as its target, so the others are never freed."""
        return [target for target in self.veneers() if target not in self.kernel_text]

    def kernel_tables(self) -> int:
        """The page tables of the kernel's half, from the pool or from before it."""
        frames, direct_map, count = (
            int.from_bytes(self._read(f"bulkhead_{name}"), "little")
            for name in ("frames", "direct_map", "nr_frames")
        )
        words = self.guest.monitor.read_physical(frames - direct_map, 8 * count)
        return int(np.isin(np.frombuffer(words, np.uint8)[::8], KERNEL_TABLE_TYPES).sum())

    def _symbol(self, name: str) -> list[str]:
        (symbol,) = (symbol for symbol in self._symbols if symbol[-1] == name)
        return symbol

    def _read(self, name: str) -> bytes:
        size = int(self._symbol(name)[1], 16)
        return self.guest.monitor.read_physical(self.address(name) + self._to_physical, size)
