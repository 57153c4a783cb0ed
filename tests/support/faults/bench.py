"""A guest that goes back to a snapshot for each fault."""

import re
import time
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bulkhead_verify.vm import host
from support.faults import snapshots
from support.faults.debugger import BREAKPOINT, WATCHPOINT, Debugger
from support.faults.planting import Fault
from support.kernels import companion
from support.process import run

# The modules that get faults, and the function of workloads.sh that uses each.
WORKLOADS = {
    **dict.fromkeys(("minix", "brd"), "small_files"),
    **dict.fromkeys(("vfat", "fat", "loop"), "long_names"),
    **dict.fromkeys(("ipv6", "nf_tables"), "packets"),
    **dict.fromkeys(("sch_htb", "sch_fq_codel"), "queues"),
}
_OTHERS = "crc32c_generic nls_cp437 nls_ascii nls_iso8859_1 dummy"
_MODULE_AREA = "0xffffffffc0000000+0x4000000"
_STORE = 0  # enum bulkhead_violation
_PATIENCE = 6  # times the workload's own


@dataclass(frozen=True)
class Effect:
    is_noticed: bool  # the policy's checks saw a violation
    has_changed_outside: bool  # the first store outside the module's rights changed memory
    has_survived: bool  # the machine neither panicked nor hung


class Bench:
    def __init__(self, guest, directory: Path, is_checked: bool) -> None:
        self._is_checked = is_checked
        self._guest, self._directory, self._qemu = guest, directory, guest.monitor
        guest.check(f"load {_OTHERS} {' '.join(WORKLOADS)}; . /workloads.sh; prepare")
        texts = guest.check(
            f"for m in {' '.join(WORKLOADS)}; do cat /sys/module/$m/sections/.text; done"
        )
        self._texts = dict(zip(WORKLOADS, (int(it, 16) for it in texts.split()), strict=True))
        listing = map(str.split, run("nm", companion.vmlinux()).splitlines())
        self._symbols = {name: int(address, 16) for address, _, name in listing}
        snapshots.save(self._qemu, directory)
        self._debugger = Debugger(directory / "gdb")
        self._seconds = dict.fromkeys(WORKLOADS.values(), 60.0)
        for work in self._seconds:
            start = time.monotonic()
            self._restore()
            assert self._run(work) == (Effect(False, False, True), True), work
            self._seconds[work] = _PATIENCE * (time.monotonic() - start) + 2

    def _restore(self) -> None:
        snapshots.load(self._qemu)
        self._guest._channel.setblocking(False)
        with suppress(BlockingIOError):
            self._guest._channel.recv(1 << 20)

    def executed(self, module: str) -> set[int]:
        """The offsets in .text that the module's workload runs, by QEMU's log of translations."""
        log = self._directory / f"{module}.log"
        self._restore()
        self._qemu._ask(f"logfile {log}")
        self._qemu._ask("log in_asm")
        self._run(WORKLOADS[module])
        self._qemu._ask("log none")
        found = re.findall(
            r"^0x(f{8}\w{8}):(?:  \w\w(?: \w\w)*) +[a-z]{2,}\b(?<! \w\w)", log.read_text(), re.M
        )
        return {int(address, 16) - self._texts[module] for address in found}

    def _changes(self, fault: Fault) -> dict[int, Fault]:
        changes = fault.changes_under_checks if self._is_checked else [fault]
        return {self._texts[fault.module] + it.offset: it for it in changes}

    def can_plant(self, fault: Fault) -> bool:
        """Not where the rewriter or the kernel has changed the instruction."""
        self._restore()
        changes = self._changes(fault).items()
        return bool(changes) and all(
            self._debugger.read(at, len(it.old)) == it.old for at, it in changes
        )

    def effect_of(self, fault: Fault) -> Effect:
        self._restore()
        for address, change in self._changes(fault).items():
            self._debugger.write(address, change.new)
        return self._run(WORKLOADS[fault.module])[0]

    def _run(self, work: str) -> tuple[Effect, bool]:
        """Also tells whether the work succeeded. The guest is stopped before and after."""
        debugger, seconds = self._debugger, self._seconds[work]
        stops = {
            self._symbols[it]: it for it in ("panic", "bulkhead_violation", "bulkhead_stop_task")
        }
        for address in stops:
            debugger.mark(BREAKPOINT, address)
        script = f". /workloads.sh; attempt {work} {seconds:.0f}"
        self._guest._channel.send(b"." + b64encode(script.encode()) + b"\n")
        watched, is_noticed, has_changed, reply = None, False, False, b""
        deadline = time.monotonic() + 2 * seconds + 5
        debugger.resume()
        while True:
            with suppress(BlockingIOError):
                reply += self._guest._channel.recv(1 << 16)
            if not debugger.has_more(0.01):
                if reply.endswith(b"\n") or time.monotonic() > deadline:
                    debugger.interrupt()
                    break
                continue
            stop, registers = debugger.reply(), debugger.registers()
            place = "watchpoint" if "watch:" in stop else stops.get(registers["rip"])
            if watched and place in ("watchpoint", "bulkhead_stop_task", "panic"):
                address, before = watched
                has_changed = debugger.read(address, len(before)) != before
                if has_changed or place != "watchpoint":
                    debugger.mark(WATCHPOINT, address, len(before), is_on=False)
                    watched = None
            if place == "panic":
                break
            if place != "watchpoint":
                debugger.mark(BREAKPOINT, registers["rip"], is_on=False)
            if place == "bulkhead_violation":
                is_noticed, address = True, registers["rdx"]
                before = debugger.read(address, min(registers["rcx"], 256) or 1)
                if registers["rsi"] & 0xFFFFFFFF == _STORE and before:
                    debugger.mark(WATCHPOINT, address, len(before))
                    watched = address, before
            debugger.resume()
        if watched:
            debugger.mark(WATCHPOINT, watched[0], len(watched[1]), is_on=False)
        for address in stops:
            debugger.mark(BREAKPOINT, address, is_on=False)
        said = b64decode(reply.partition(b" ")[2]) if reply.endswith(b"\n") else b""
        return Effect(is_noticed, has_changed, b"alive" in said), b"worked" in said


@contextmanager
def started(mode: str, enforce: str, directory: Path) -> Iterator[Bench]:
    """`mode` is an action for every module, or "unconfined"."""
    directory.mkdir()
    modules = [*WORKLOADS, *_OTHERS.split()]
    if mode == "unconfined":
        kernel = {"tree": companion.unconfined_modules(), "policy": None}
    else:
        kernel = companion.held_by(enforce)
        kernel["policy"] = kernel["policy"].read_text().replace(" kill ", f" {mode} ").encode()
    options = "-gdb", f"unix:{directory}/gdb,server,nowait", "-dfilter", _MODULE_AREA
    options += "-action", "shutdown=pause"
    with companion.boot(
        "nokaslr loglevel=1 panic=0",
        modules=modules,
        files={"/workloads.sh": Path(__file__).with_name("workloads.sh")},
        programs=map(host.program, ("ip", "tc", "nft", "mkfs.minix")),
        cpus=1,
        memory_mib=192,
        qemu_options=options,
        **kernel,
    ) as guest:
        yield Bench(guest, directory, enforce == "checks" and mode != "unconfined")
