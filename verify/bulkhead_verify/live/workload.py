"""Load the modules, and run the smoke workload and the user's own."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ..vm.guest import Guest, Result
from ..vm.initramfs import Initramfs
from ..vm.modules import Module
from .results import Outcome, Step

_TRACING = "/sys/kernel/tracing"
_KILLED = 128  # A shell reports death by a signal as a status above this.
_UNSUPPORTED = 77  # The step cannot run on this kernel, and its last line says why.
# How the loader turns a file down, as opposed to an init function that misses its hardware.
_REJECTED = re.compile(r"invalid module format|[Kk]ey was rejected|key not available")


class SmokeStep(NamedTuple):
    """A script under /smoke/, the shell test of whether it can run, and its needs in words."""

    command: str
    probe: str
    needs: str


@dataclass(frozen=True)
class UserWork:
    """The user's scripts by their names, and what they need in the guest."""

    scripts: Mapping[str, str] = field(default_factory=dict)
    programs: Sequence[Path] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    qemu_options: Sequence[str] = ()

    def add_to(self, initramfs: Initramfs) -> None:
        for program in self.programs:
            initramfs.add_program(program)
        for path, content in self.files.items():
            initramfs.add_file(path, content)

    def run(self, guest: Guest, timeout: float) -> Iterator[Step]:
        for name, script in self.scripts.items():
            result = guest.run(script, timeout)
            yield (
                Step(name, "failed", _last_line(result)) if result.status else Step(name, "passed")
            )


# Where neighbouring steps run the same script, the first that the kernel supports is chosen.
SMOKE = (
    SmokeStep("processes", "true", "nothing"),
    SmokeStep("network", "[ -e /proc/net/tcp ]", "CONFIG_INET"),
    SmokeStep(
        "filesystem ext4 mke2fs",
        "[ -e /dev/loop0 ] && grep -qw ext4 /proc/filesystems",
        "loop and ext4, built in or loaded",
    ),
    SmokeStep(
        "filesystem minix mkfs.minix -3",
        "[ -e /dev/loop0 ] && grep -qw minix /proc/filesystems && command -v mkfs.minix",
        "loop, minix and the host's mkfs.minix",
    ),
    SmokeStep(
        "function-tracer", f"grep -qw function {_TRACING}/available_tracers", "the function tracer"
    ),
    SmokeStep("kprobe", f"[ -e {_TRACING}/kprobe_events ]", "CONFIG_KPROBE_EVENTS"),
    SmokeStep("static-key", "[ -e /proc/sys/kernel/sched_schedstats ]", "CONFIG_SCHEDSTATS"),
    SmokeStep("tracepoints", f"[ -e {_TRACING}/events/sched/sched_switch ]", "event tracing"),
    SmokeStep(
        "cpu-hotplug",
        "[ -e /sys/devices/system/cpu/cpu1/online ]",
        "CONFIG_HOTPLUG_CPU and a second CPU",
    ),
)
# A kernel with the monitor has no tracer to make it patch itself.
_PREEMPTION = SmokeStep(
    "preemption",
    "[ -d /sys/kernel/debug/sched ] || mount -t debugfs debugfs /sys/kernel/debug\n"
    "[ -e /sys/kernel/debug/sched/preempt ]",
    "CONFIG_PREEMPT_DYNAMIC, CONFIG_SCHED_DEBUG and CONFIG_DEBUG_FS",
)
_CPUS_STAY = "the monitor keeps CPUs online, since the code that starts them is unmapped"


def load(guest: Guest, modules: Sequence[Module], timeout: float) -> Iterator[Step]:
    """Load each module, with a second try for one that may need an algorithm loaded later."""
    waiting = []
    for module in modules:
        result = guest.run(f"load {shlex.quote(module.name)}", timeout)
        if result.status == 0:
            yield Step(module.name, "passed")
        elif _is_failure(result):
            yield Step(module.name, "failed", _last_line(result))
        else:
            waiting.append(module.name)

    retried = {name: guest.run(f"load {shlex.quote(name)}", timeout) for name in waiting}
    log = str(guest.log()) if waiting else ""
    for name, result in retried.items():
        unresolved = re.search(
            rf"^{re.escape(name)}: (Unknown symbol|disagrees about).*", log, re.M
        )
        if result.status == 0:
            yield Step(name, "passed")
        elif unresolved:
            yield Step(name, "failed", unresolved[0])
        else:
            yield Step(name, "failed" if _is_failure(result) else "left-out", _last_line(result))


def smoke(guest: Guest, timeout: float, monitor_is_on: bool = False) -> Iterator[Step]:
    """Run each step of the workload, or report it as left out with what it needs."""
    steps = (*SMOKE, _PREEMPTION) if monitor_is_on else SMOKE
    for name, group in groupby(steps, lambda step: step.command.split()[0]):
        ways = list(group)
        way = next((way for way in ways if guest.run(way.probe, timeout).status == 0), None)
        if name == "cpu-hotplug" and monitor_is_on:
            yield Step(name, "left-out", _CPUS_STAY)
        elif way is None:
            yield Step(name, "left-out", f"needs {'; or '.join(way.needs for way in ways)}")
        elif (result := guest.run(f"/smoke/{way.command}", timeout)).status != 0:
            outcome: Outcome = "left-out" if result.status == _UNSUPPORTED else "failed"
            yield Step(name, outcome, _last_line(result))
        else:
            yield Step(name, "passed")


def _is_failure(result: Result) -> bool:
    return result.status > _KILLED or bool(_REJECTED.search(result.output))


def _last_line(result: Result) -> str:
    return result.output.strip().rpartition("\n")[2] or f"exit status {result.status}"
