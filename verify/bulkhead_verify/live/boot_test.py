"""Boot, load the modules, run the workload, and audit what is then executable."""

import re

from bulkhead_verify.errors import LostGuest, StepFailed
from bulkhead_verify.guest import TIMEOUT_SECONDS, boot
from bulkhead_verify.initramfs import Initramfs
from bulkhead_verify.live import memory, workload
from bulkhead_verify.live.judge import StaticAudit, judge
from bulkhead_verify.live.results import Boot, BootTest, LiveAudit, Step
from bulkhead_verify.live.subject import Subject
from bulkhead_verify.machine import Machine

_OOPS = re.compile(r".*: [0-9a-f]{4} \[#\d+\]")  # as in "Oops: 0002 [#1] SMP"
_WARN = re.compile(r"WARNING: (CPU: |\S+:\d+ at )|BUG: |unchecked MSR access")


def memory_for(subject: Subject) -> int:
    """MiB for a guest that holds each module thrice: in the archive, as a file, and loaded."""
    return Machine().memory_mib + (3 * sum(len(module.elf) for module in subject.modules) >> 20)


def boot_test(
    subject: Subject,
    static: StaticAudit,
    machine: Machine,
    *,
    boots: int = 1,
    run_workload: bool = True,
    timeout: float = TIMEOUT_SECONDS,
) -> BootTest:
    initramfs = Initramfs()
    initramfs.add_unpacked(subject.modules, subject.tree.built_in)
    return BootTest(
        str(subject.kernel),
        machine.cpu,
        machine.command_line,
        static.profiles,
        static.builtin_allow,
        static.gaps,
        tuple(
            _boot_once(subject, static, machine, initramfs, run_workload, timeout)
            for _ in range(boots)
        ),
    )


def _boot_once(
    subject: Subject,
    static: StaticAudit,
    machine: Machine,
    initramfs: Initramfs,
    run_workload: bool,
    timeout: float,
) -> Boot:
    modules: list[Step] = []
    steps: list[Step] = []
    complaints: list[str] = []
    audit: LiveAudit | None = None
    try:
        with boot(subject.kernel, initramfs, machine, timeout=timeout) as guest:
            modules += workload.load(guest, subject.modules, timeout)
            steps += workload.smoke(guest, timeout) if run_workload else ()
            audit = judge(guest, subject, memory.capture(guest.monitor), static)
            complaints = guest.log().warnings()
        failure = next((f"the kernel oopsed: {c}" for c in complaints if _OOPS.match(c)), None)
    except (LostGuest, StepFailed) as error:
        failure = str(error)
    return Boot(
        tuple(modules), tuple(steps), tuple(filter(_WARN.match, complaints)), audit, failure
    )
