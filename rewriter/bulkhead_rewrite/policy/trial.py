"""A run of the user's workload in QEMU, with the kernel in learning mode."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bulkhead_verify.errors import LostGuest, VerifyError
from bulkhead_verify.live import boot_test, companion
from bulkhead_verify.live.subject import Subject
from bulkhead_verify.live.workload import UserWork
from bulkhead_verify.vm import guest, host
from bulkhead_verify.vm.initramfs import Initramfs
from bulkhead_verify.vm.machine import Machine

from ..base import named_files, user_text
from ..errors import InputError, file_errors

Work = UserWork
LEARNED = "/sys/kernel/bulkhead/learned"
_TROUBLE = re.compile(r"(?:bulkhead: violation|BUG: |Kernel panic|general protection)[^\r\n]*")
_UNTIL = "nothing is learned until it passes"


@dataclass(frozen=True)
class LearningRun:
    """What to boot and which workloads to run, as the options of `policy learn` give it."""

    kernel: str
    modules: Sequence[str]
    policy: str
    work: UserWork
    append: str
    memory_mib: int | None
    timeout: float


@dataclass(frozen=True)
class LearningResult:
    """What the kernel noted during a run, as the text that `learned.read` parses."""

    learned: str
    violations: tuple[str, ...]  # what even a learning kernel does not allow


def run(trial: LearningRun) -> LearningResult:
    """Boot the kernel and run each workload. Raises InputError unless all of them succeed."""
    try:
        directories = list(map(Path, trial.modules))
        subject = Subject.read(Path(trial.kernel), directories, policy=Path(trial.policy))
        machine = Machine(boot_test.cpu_for(subject), command_line=f"bulkhead.learn {trial.append}")
        machine = replace(machine, memory_mib=trial.memory_mib or boot_test.memory_for(subject))
        initramfs, devices = _initramfs(trial, subject), trial.work.qemu_options
        with guest.boot(
            subject.kernel, initramfs, machine, qemu_options=devices, timeout=trial.timeout
        ) as running:
            if "learning" not in (state := companion.status(running).state):
                problem = f"it is {state}, not learning; give a kernel with compartments"
                raise InputError(problem, trial.kernel)
            for path, script in trial.work.scripts.items():
                _run_script(running, path, script, trial.timeout)
            return LearningResult(running.check(f"cat {LEARNED}"), companion.status(running).log)
    except VerifyError as error:
        raise InputError(_summary(error, str(error))) from None


def read_work(
    scripts: Sequence[str],
    programs: Sequence[str],
    files: Mapping[str, str],
    qemu_options: Sequence[str],
) -> UserWork:
    """Read what the user gives a guest. `files` are by their path there."""
    found, contents = [], {}
    for program in programs:
        with file_errors(program):
            if "/" in program:
                with named_files.opened(program):
                    found.append(Path(program))
            else:
                found.append(_installed(program))
    for inside, path in files.items():
        with file_errors(path):
            contents[inside] = named_files.read(path, pipe=True)
    return UserWork({path: user_text.read(path) for path in scripts}, found, contents, qemu_options)


def _installed(program: str) -> Path:
    try:
        return host.program(program)
    except VerifyError as error:
        raise InputError(str(error)) from None


def _initramfs(trial: LearningRun, subject: Subject) -> Initramfs:
    initramfs = Initramfs()
    initramfs.add_unpacked(subject.modules, subject.tree.built_in)
    initramfs.add_policy(subject.policy or b"")
    trial.work.add_to(initramfs)
    return initramfs


def _run_script(running: guest.Guest, path: str, script: str, timeout: float) -> None:
    try:
        result = running.run(script, timeout)
    except LostGuest as error:
        raise InputError(f"{_summary(error, running.console())}; {_UNTIL}", path) from None
    if result.status:
        said = [*result.output.strip().splitlines()[-3:], *_TROUBLE.findall(running.console())[:1]]
        problem = f"it exited with {result.status} ({'; '.join(said) or 'no output'}); {_UNTIL}"
        raise InputError(problem, path)


def _summary(error: VerifyError, console: str) -> str:
    """Put an error on one line with the kernel's first complaint, which usually caused it."""
    first = str(error).partition("\n")[0]
    return f"{first} ({found[0]})" if (found := _TROUBLE.search(console)) else first
