"""Load the modules and run the smoke workload, as far as the kernel supports it."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bulkhead_verify.guest import Guest, Result
from bulkhead_verify.live.results import Step
from bulkhead_verify.modules import Module

_TRACING = "/sys/kernel/tracing"
_KILLED = 128
# How the loader turns a file down, as opposed to an init function that misses its hardware.
_REJECTED = re.compile(r"invalid module format|[Kk]ey was rejected|key not available")


class Smoke(NamedTuple):
    command: str
    probe: str
    needs: str


SMOKE = (
    Smoke("processes", "true", "nothing"),
    Smoke("network", "[ -e /proc/net/tcp ]", "CONFIG_INET"),
    Smoke(
        "filesystem ext4 mke2fs",
        "[ -e /dev/loop0 ] && grep -qw ext4 /proc/filesystems && grep -qw crc32c /proc/crypto",
        "loop, ext4 and crc32c, built in or loaded",
    ),
    Smoke(
        "function-tracer", f"grep -qw function {_TRACING}/available_tracers", "the function tracer"
    ),
    Smoke("kprobe", f"[ -e {_TRACING}/kprobe_events ]", "CONFIG_KPROBE_EVENTS"),
    Smoke("static-key", "[ -e /proc/sys/kernel/sched_schedstats ]", "CONFIG_SCHEDSTATS"),
    Smoke("tracepoints", f"[ -e {_TRACING}/events/sched/sched_switch ]", "event tracing"),
    Smoke(
        "cpu-hotplug",
        "[ -e /sys/devices/system/cpu/cpu1/online ]",
        "CONFIG_HOTPLUG_CPU and a second CPU",
    ),
)


def load(guest: Guest, modules: Sequence[Module], timeout: float) -> Iterator[Step]:
    """Load each module. One may need an algorithm that comes later, so each gets a second try."""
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


def smoke(guest: Guest, timeout: float) -> Iterator[Step]:
    for command, probe, needs in SMOKE:
        name = command.split()[0]
        if guest.run(probe, timeout).status != 0:
            yield Step(name, "left-out", f"needs {needs}")
        elif (result := guest.run(f"/smoke/{command}", timeout)).status != 0:
            yield Step(name, "failed", _last_line(result))
        else:
            yield Step(name, "passed")


def _is_failure(result: Result) -> bool:
    return result.status > _KILLED or bool(_REJECTED.search(result.output))


def _last_line(result: Result) -> str:
    return result.output.strip().rpartition("\n")[2] or f"exit status {result.status}"
