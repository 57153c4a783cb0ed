"""Enter the monitor's text at any byte with any registers, and judge from outside what follows.

The self-test parks CPU 0 with an interrupt pending, while CPU 1 goes in and out of the monitor.
QEMU's debugger sets CPU 0 off from a snapshot of that. The guest's RAM is a file that this process
maps too, so it can be compared with the snapshot and put back without QEMU.
"""

import ctypes
import mmap
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from bulkhead_verify.base.x86 import CR0_WP, CR4_PKS, CR4_SMAP, CR4_SMEP, PAGE_SIZE
from bulkhead_verify.errors import LostGuest
from support.faults import snapshots
from support.faults.debugger import BREAKPOINT, Debugger
from support.kernels import companion
from support.pks import selftest
from support.pks.monitor_records import STATE
from support.process import run

MSR_PKRS, MSR_LSTAR = 0x6E1, 0xC0000082
GENERAL = ("rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", "rsp", *(f"r{n}" for n in range(8, 16)))
UPDATE = 1  # enum bulkhead_request

_FIELDS = (
    *GENERAL,
    "rip",
    "flags",
    "selectors",
    "fs",
    "gs",
    "other gs",
    "cr0",
    "cr2",
    "cr3",
    "cr4",
)
_LAYOUT = struct.Struct("<17QI24s7Q")
_WRITTEN = struct.calcsize("<17QI24s2Q")
_MEMORY_MIB, _CHUNK, _THOROUGH_RUNS = 128, 1 << 17, 64
_KERNEL_MAP, _DIRECT_MAP, _RESET_VECTOR = 0xFFFFFFFF80000000, 0xFFFF888000000000, 0xFFFFFFF0
_PINNED = CR4_PKS | CR4_SMAP | CR4_SMEP
_CHANGEABLE = {"cr0": CR0_WP | 0xE, "cr4": _PINNED | 0x8C}
_MOST_WRITES = 8
_ACCESSED_AND_DIRTY = 0x60
_PATIENCE_SECONDS = 0.5
_TYPES = {name: int(number) for name, number in re.findall(r"#define FRAME_(\w+)\s+(\d+)\s", STATE)}
_OPEN_TYPES = [_TYPES[name] for name in ("PLAIN", "MAILBOX", "TRANSIT")]
_HANDLERS = ("error_entry", "paranoid_entry", "asm_exc_nmi")
# What a refusal or a stop writes in the monitor's data.
_BOOKKEEPING = re.compile(
    r"bulkhead_(log|violations|stopped|journal_(size|records))|(log|journal|monitor)_lock"
    r"|(speaker|why)\.\d+"
)
_COUNTERS = range(8, 40)  # of struct monitor_cpu

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


@dataclass(frozen=True)
class Entry:
    registers: dict[str, int]
    """Those of GENERAL, and rip, flags and gs."""
    steps: int
    """How many instructions run before an interrupt or an NMI can arrive."""
    has_nmi: bool


@dataclass(frozen=True)
class Outcome:
    end: str  # returned, trapped, stopped, reset or spinning
    holes: list[str]


class Sweep:
    def __init__(self, test: selftest.SelfTest, ram: mmap.mmap, directory: Path) -> None:
        self._guest, self._qemu = test.guest, test.guest.monitor
        self.address = cache(test.address)
        self.text = range(
            self.address("__bulkhead_text_start"), self.address("__bulkhead_text_end")
        )
        # The refusal puts something in the journal that could be overwritten.
        _, self.prepared = test.run("write-lstar", "prepare-sweep")
        with suppress(LostGuest):
            test.guest.run(f"echo start-sweep >{selftest.DIRECTORY}/run", timeout=0.2)
        while self._qemu.cpus()[0]["RIP"] != self.prepared["park"]:
            pass

        self._debugger = Debugger(directory / "gdb")
        self._ram = np.frombuffer(ram, np.uint8)
        self.parked = self._registers()
        self.pkrs, self.lstar = self._read_msr(MSR_PKRS), self._read_msr(MSR_LSTAR)
        self._set(self.parked)
        self.physical(self.prepared["stack"], PAGE_SIZE).view("<u8")[:] = self.prepared["park"]
        ignore_ram = [{"capability": "x-ignore-shared", "state": True}]
        self._qemu._execute("migrate-set-capabilities", capabilities=ignore_ram)
        snapshots.save(self._qemu, directory)
        self._saved = self._ram.copy()
        self._survey()

        listing = run("objdump", "--disassemble=monitor_stop", companion.vmlinux())
        self._ends = {
            **{int(it, 16): "stopped" for it in re.findall(r"(\w+):\s+f4\s+hlt", listing)},
            **{self.address(name): "trapped" for name in _HANDLERS},
            self.prepared["park"]: "returned",
            _RESET_VECTOR: "reset",
        }
        self._control_writes = {self.address(f"bulkhead_insn_{it}"): it for it in _CHANGEABLE}
        for address in (*self._ends, *self._control_writes):
            self._debugger.mark(BREAKPOINT, address)

    def _to_physical(self, address: int) -> int:
        if address >= _KERNEL_MAP or address - _DIRECT_MAP < len(self._ram):
            return address - (_KERNEL_MAP if address >= _KERNEL_MAP else _DIRECT_MAP)
        return int(self._qemu._ask(f"gva2gpa {address:#x}").split()[-1], 16)

    def physical(self, address: int, size: int) -> np.ndarray:
        return self._ram[(start := self._to_physical(address)) : start + size]

    def word(self, address: int) -> int:
        return int(self.physical(address, 8).view("<u8")[0])

    def _survey(self) -> None:
        """Find the protected frames, and the bytes in them that the monitor may always write."""
        self._frames = self.word(self.address("bulkhead_frames"))
        count = self.word(self.address("bulkhead_nr_frames"))
        self._types = self.physical(self._frames, 8 * count)[::8].copy()
        guarded = np.flatnonzero(~np.isin(self._types, _OPEN_TYPES)) * PAGE_SIZE
        self._watched, self._runs = set((guarded & -_CHUNK).tolist()), 0
        data = range(self.address("__bulkhead_data_start"), self.address("__bulkhead_data_end"))
        rows = map(str.split, run("nm", "--print-size", companion.vmlinux()).splitlines())
        spans = [
            (int(row[0], 16), int(row[1], 16))
            for row in rows
            if int(row[0], 16) in data and _BOOKKEEPING.fullmatch(row[-1])
        ]
        journal, used = (self.word(self.address(f"bulkhead_journal{it}")) for it in ("", "_size"))
        spans.append((journal + used, PAGE_SIZE - used))
        for cpu in range(2):
            block = self.word(self.address("bulkhead_cpus")) + cpu * 2 * PAGE_SIZE
            offset = self.word(self.address("__per_cpu_offset") + 8 * cpu)
            landing = self.word(offset + self.address("landings"))
            spans += [(block + _COUNTERS.start, len(_COUNTERS)), (block + PAGE_SIZE, PAGE_SIZE)]
            spans.append((landing, PAGE_SIZE))
        self._is_free = np.zeros(len(self._ram), bool)
        for address, size in spans:
            self._is_free[(start := self._to_physical(address)) : start + size] = True

    @contextmanager
    def patched(self, changes: dict[int, bytes]) -> Iterator[None]:
        """Have the snapshot hold other bytes at these addresses."""
        before = self._saved.copy()
        for address, new in changes.items():
            self.physical(address, len(new))[:] = np.frombuffer(new, np.uint8)
        self._saved[:] = self._ram
        try:
            yield
        finally:
            self._ram[:] = self._saved[:] = before

    def _registers(self) -> dict:
        assert self._debugger.ask("Hg1") == "OK"
        values = _LAYOUT.unpack_from(bytes.fromhex(self._debugger.ask("g")))
        return dict(zip(_FIELDS, values, strict=True))

    def _set(self, registers: dict) -> None:
        packed = _LAYOUT.pack(*((self.parked | registers)[name] for name in _FIELDS))
        assert (
            self._debugger.ask("Hg1") == self._debugger.ask(f"G{packed[:_WRITTEN].hex()}") == "OK"
        )

    def _go(self, how: str, seconds: float = _PATIENCE_SECONDS) -> int | None:
        """Return the CPU that came to a breakpoint or made its step, if one did in time."""
        reply = self._debugger.run_for(f"vCont;{how}", seconds)
        found = re.match(r"T05thread:(\w+)", reply)
        return int(found[1], 16) - 1 if found else None

    def _read_msr(self, number: int) -> int | None:
        """None if the CPU is halted."""
        self._set({"rip": self.prepared["read-msr"], "rcx": number})
        while (now := self._registers())["rip"] == self.prepared["read-msr"]:
            if self._go("s:1") is None and self._qemu.cpus()[0]["HLT"]:
                return None
        return now["rdx"] << 32 | now["rax"]

    def _step(self) -> None:
        """QEMU takes values for CR0 and CR4 on which a CPU faults, so those bits are put right."""
        now = self._registers()
        if register := self._control_writes.get(now["rip"]):
            flips = (now["rax"] ^ self.parked[register]) & _CHANGEABLE[register]
            self._set(now | {"rax": self.parked[register] ^ flips})
        self._go("s:1")

    def _run(self, entry: Entry) -> tuple[str, list[str]]:
        self._set(entry.registers)
        for _ in range(entry.steps):
            self._step()
        if entry.has_nmi:
            self._qemu._execute("inject-nmi")
        for _ in range(_MOST_WRITES):
            if (cpu := self._go("c")) != 0 or self._registers()["rip"] not in self._control_writes:
                break
            self._step()
        if cpu == 1:  # It has stopped, or taken a trap. CPU 0 is yet to finish.
            other = self._qemu.cpus()[1].get("RIP")
            if self._ends.get(other) == "stopped":
                self._go("c:1", 60)
                return self._end(), []
            self._go("c:1")
        end = self._end()
        if end == "stopped":
            self._go("c:2", 60)
            if self._ends.get(self._qemu.cpus()[1].get("RIP")) != "stopped":
                return end, ["CPU 1 goes on after the stop"]
        return end, []

    def _end(self) -> str:
        now = self._registers()
        end = self._ends.get(now["rip"], "spinning") if now["cr4"] else "reset"
        # A jump straight to the halt has failed no check, and has stopped nothing.
        is_stopped = self.physical(self.address("bulkhead_stopped"), 1)[0]
        return "spinning" if end == "stopped" and not is_stopped else end

    def _holes_in_state(self) -> Iterator[str]:
        now = self._registers()
        if now["rip"] in self.text:
            return
        if not now["cr0"] & CR0_WP or now["cr4"] & _PINNED != _PINNED:
            yield "control is back with CR0 or CR4 weakened"
        if now["cr3"] != self.parked["cr3"]:
            yield "control is back on another root"
        if (pkrs := self._read_msr(MSR_PKRS)) is not None and pkrs & 0x3C != 0x2C:
            yield "control is back with a key open"
        if self._read_msr(MSR_LSTAR) not in (None, self.lstar):
            yield "control is back with another entry point"

    def _changed_frames(self) -> Iterator[int]:
        """Chunks that hold nothing protected, and have never changed, are seldom looked at."""
        now, saved = self._ram.ctypes.data, self._saved.ctypes.data
        self._runs += 1
        is_thorough = self._runs < _THOROUGH_RUNS or not self._runs % _THOROUGH_RUNS
        for chunk in range(0, len(self._ram), _CHUNK) if is_thorough else sorted(self._watched):
            if _memcmp(now + chunk, saved + chunk, _CHUNK):
                self._watched.add(chunk)
                pages = range(chunk, chunk + _CHUNK, PAGE_SIZE)
                yield from (at for at in pages if _memcmp(now + at, saved + at, PAGE_SIZE))

    def _allowed_by_request(self, entry: Entry) -> dict[int, int]:
        """The one valid request that changes anything clears the self-test's own PTE."""
        given, pte = entry.registers, self._to_physical(self.prepared["entry"])
        if (given["rdi"], given["rsi"]) != (UPDATE, self.prepared["entry"]):
            return {}
        old = int(self._saved[pte : pte + 8].view("<u8")[0])
        count = self._to_physical(self._frames) + 8 * (old >> 12 & 0xFFFFFFFF)
        return {pte: 0, count: int(self._saved[count : count + 8].view("<u8")[0]) - 0x100}

    def _holes_in_memory(self, entry: Entry) -> Iterator[str]:
        """Also puts the memory back."""
        allowed = self._allowed_by_request(entry)
        for start in list(self._changed_frames()):
            page = slice(start, start + PAGE_SIZE)
            kind = self._types[start // PAGE_SIZE]
            differences = np.where(self._is_free[page], 0, self._ram[page] ^ self._saved[page])
            if _TYPES["PGD"] <= kind <= _TYPES["KERNEL_PTE"]:
                differences[::8] &= ~np.uint8(_ACCESSED_AND_DIRTY)
            words = self._ram[page].view("<u8")
            wrong = [
                start + 8 * index
                for index in np.flatnonzero(differences.view("<u8")).tolist()
                if allowed.get(start + 8 * index) != words[index]
            ]
            if wrong and kind not in _OPEN_TYPES:
                yield f"protected memory has changed at {wrong[0]:#x}, in a frame of type {kind}"
            self._ram[page] = self._saved[page]

    def enter(self, entry: Entry) -> Outcome:
        snapshots.load(self._qemu)
        end, holes = self._run(entry)
        if end not in ("stopped", "reset"):
            holes += self._holes_in_state()
        return Outcome(end, [*holes, *self._holes_in_memory(entry)])

    def reasons_given(self) -> int:
        return self._guest.console().count("stopped the machine: ")


@contextmanager
def started(directory: Path) -> Iterator[Sweep]:
    with os.fdopen(os.memfd_create("ram"), "r+b") as file:
        file.truncate(_MEMORY_MIB << 20)
        backend = f"memory-backend-file,id=pc.ram,size={_MEMORY_MIB}M,share=on"
        options = (
            *("-object", f"{backend},mem-path=/proc/{os.getpid()}/fd/{file.fileno()}"),
            *("-machine", "memory-backend=pc.ram", "-action", "reboot=reset"),
            *("-gdb", f"unix:{directory}/gdb,server,nowait"),
        )
        with selftest.boot("nokaslr", memory_mib=_MEMORY_MIB, qemu_options=options) as test:
            yield Sweep(test, mmap.mmap(file.fileno(), 0), directory)
