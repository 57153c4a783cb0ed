"""Boot, load the modules, run the workload, and audit what is then executable."""

import re
from contextlib import suppress

from ..errors import LostGuest, SetupError, StepFailed
from ..vm import host
from ..vm.guest import TIMEOUT_SECONDS, boot
from ..vm.initramfs import Initramfs
from ..vm.machine import Machine
from . import companion, workload
from .audit.findings import StaticAudit, audit_snapshot
from .memory.snapshot import capture
from .results import Boot, BootTest, LiveAudit, MonitorStatus, Step
from .subject import Subject

_OOPS = re.compile(r".*: [0-9a-f]{4} \[#\d+\]")  # as in "Oops: 0002 [#1] SMP"
_WARN = re.compile(r"WARNING: (CPU: |\S+:\d+ at )|BUG: |unchecked MSR access")


def memory_for(subject: Subject) -> int:
    """Return the MiB for a guest that holds each module in the archive, as a file and loaded."""
    return Machine().memory_mib + (3 * sum(len(module.elf) for module in subject.modules) >> 20)


def cpu_for(subject: Subject) -> str:
    """Return the default CPU model, which has PKS if the kernel has the PKS monitor."""
    if not subject.monitor:
        return Machine().cpu
    return (
        companion.INTEL_CPU_WITH_PKS if subject.monitor.boots_on_intel else companion.CPU_WITH_PKS
    )


def boot_test(
    subject: Subject,
    static: StaticAudit,
    machine: Machine,
    *,
    boots: int = 1,
    run_workload: bool = True,
    timeout: float = TIMEOUT_SECONDS,
    work: workload.UserWork | None = None,
) -> BootTest:
    """Boot the subject `boots` times. A guest that fails is a result, not an exception."""
    initramfs, work = _initramfs_for(subject), work or workload.UserWork()
    work.add_to(initramfs)
    return BootTest(
        str(subject.kernel),
        machine.cpu,
        machine.command_line,
        static.profiles,
        static.builtin_allow,
        static.gaps,
        tuple(
            _boot_once(subject, static, machine, initramfs, run_workload, work, timeout)
            for _ in range(boots)
        ),
    )


def _initramfs_for(subject: Subject) -> Initramfs:
    initramfs = Initramfs()
    initramfs.add_unpacked(subject.modules, subject.tree.built_in)
    if subject.policy:
        initramfs.add_policy(subject.policy)
    if "minix" in subject.tree.built_in or any(m.name == "minix" for m in subject.modules):
        # Debian's busybox has no mkfs.minix. If the host has none either, the workload says so.
        with suppress(SetupError):
            initramfs.add_program(host.program("mkfs.minix"))
    return initramfs


def _boot_once(
    subject: Subject,
    static: StaticAudit,
    machine: Machine,
    initramfs: Initramfs,
    run_workload: bool,
    work: workload.UserWork,
    timeout: float,
) -> Boot:
    modules: list[Step] = []
    steps: list[Step] = []
    complaints: list[str] = []
    audit: LiveAudit | None = None
    monitor: MonitorStatus | None = None
    try:
        with boot(
            subject.kernel, initramfs, machine, qemu_options=work.qemu_options, timeout=timeout
        ) as guest:
            monitor = companion.status(guest) if subject.monitor else None
            modules += workload.load(guest, subject.modules, timeout)
            if run_workload:
                steps += workload.smoke(guest, timeout, monitor is not None and monitor.is_on)
            steps += work.run(guest, timeout)
            snapshot = capture(guest.monitor, address_spaces=monitor is not None)
            audit = audit_snapshot(guest, subject, snapshot, static)
            monitor = companion.status(guest) if subject.monitor else None
            complaints = guest.log().warnings()
        failure = next((f"the kernel oopsed: {c}" for c in complaints if _OOPS.match(c)), None)
    except (LostGuest, StepFailed) as error:
        failure = str(error)
    warnings = tuple(filter(_WARN.match, complaints))
    return Boot(tuple(modules), tuple(steps), warnings, audit, failure, monitor, tuple(complaints))
