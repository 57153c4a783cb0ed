"""The companion kernel: what `make kernel` produces, and guests that run it.

The first use in a test run builds it. If BULKHEAD_KERNEL names a directory, that is used as it is:

    mkdir DIR && cp -a build/kernel/{bzImage,vmlinux,lib,unrewritten} DIR
"""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from bulkhead_verify import guest
from bulkhead_verify.initramfs import Initramfs
from bulkhead_verify.machine import Machine
from bulkhead_verify.modules import Module, ModuleTree
from support import kbuild
from support.cache import BUILD, CHECKOUT, locked
from support.installed import COMMAND
from support.process import run

BUILD_SCRIPT = CHECKOUT / "kernel-config/build.sh"


def outputs() -> Path:
    """The directory that holds all of the below. Shared: copy a file before changing it."""
    if given := os.environ.get("BULKHEAD_KERNEL"):
        if not Path(given, "bzImage").is_file():
            raise RuntimeError(f"BULKHEAD_KERNEL: {given} has no bzImage; copy build/kernel's")
        return Path(given).resolve()
    if failure := _build(BUILD / "kernel"):
        raise RuntimeError(failure)
    return BUILD / "kernel"


def bzimage() -> Path:
    return outputs() / "bzImage"


def modules() -> Path:
    """lib/modules/VERSION, rewritten and signed."""
    (directory,) = (outputs() / "lib/modules").iterdir()
    return directory


def vmlinux() -> Path:
    """The kernel in the bzImage, with symbols."""
    return outputs() / "vmlinux"


def original_vmlinux() -> Path:
    """The same as the linker left it."""
    return outputs() / "unrewritten/vmlinux"


def original_modules() -> Path:
    """The modules as the linker left them, laid out like modules() / "kernel"."""
    return outputs() / "unrewritten/modules"


def objects() -> Path:
    """Kbuild's output directory. Change nothing in it. A copy of the outputs shares it."""
    return (modules() / "build").resolve()


def make_external(directory: Path, *arguments: str) -> str:
    """Run Kbuild on the external module in `directory`, once no kernel build is under way."""
    tree = objects()
    with (tree.parent / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        return kbuild.make(tree, f"M={directory}", f"BULKHEAD_REWRITE={COMMAND}", *arguments)


def build_module(source: Path, directory: Path) -> Path:
    """Build a copy of `source` in the new `directory`. Return its one .ko, as it was linked."""
    shutil.copytree(source, directory)
    make_external(directory, "modules")
    (module,) = directory.glob("*.ko")
    return module


def module_names() -> list[str]:
    return sorted(ModuleTree(modules()).paths)


@contextmanager
def boot(
    command_line: str = "",
    *,
    modules: Iterable[str | Path] = (),
    files: Mapping[str, bytes | Path] | None = None,
    programs: Iterable[Path] = (),
    cpu: str = "max",
    cpus: int = 2,
    memory_mib: int = Machine.memory_mib,
    qemu_options: Sequence[str] = (),
    timeout: float = guest.TIMEOUT_SECONDS,
) -> Iterator[guest.Guest]:
    """Boot with KASLR, and load nothing yet.

    `modules` are names from the kernel's tree, or paths of other .ko files. Each is stored as
    /modules/NAME.ko with all that it depends on, and `guest.check("load NAME")` loads them.
    `files` are by their path in the guest. `programs` go to /bin, with their libraries.
    """
    initramfs = Initramfs()
    _add_modules(initramfs, list(modules))
    for path, content in (files or {}).items():
        initramfs.add_file(path, content.read_bytes() if isinstance(content, Path) else content)
    for program in programs:
        initramfs.add_program(program)
    machine = Machine(cpu, cpus, memory_mib, command_line)
    with guest.boot(
        bzimage(), initramfs, machine, qemu_options=qemu_options, timeout=timeout
    ) as running:
        yield running


def status(running: guest.Guest) -> dict[str, str]:
    """The lines of /sys/kernel/bulkhead/status."""
    lines = running.check("cat /sys/kernel/bulkhead/status").splitlines()
    return {name: value for name, _, value in (line.partition(": ") for line in lines)}


def _add_modules(initramfs: Initramfs, wanted: Sequence[str | Path]) -> None:
    tree = ModuleTree(modules())
    external = {Module.read(path).name: path for path in wanted if isinstance(path, Path)}
    tree.paths |= external
    initramfs.add_modules(tree, [*(name for name in wanted if isinstance(name, str)), *external])


@cache
def _build(directory: Path) -> str:
    """Why the build failed, or nothing. The first process of a test run tells the others."""
    directory.mkdir(parents=True, exist_ok=True)
    this_run, record = os.environ.get("PYTEST_XDIST_TESTRUNUID"), directory / "test-run"
    with locked(record.with_suffix(".lock")):
        last_run, _, failure = (record.read_text() if record.exists() else "").partition("\n")
        if last_run != this_run:
            try:
                run(BUILD_SCRIPT, directory, env=os.environ | {"BULKHEAD_REWRITE": str(COMMAND)})
                failure = ""
            except RuntimeError as error:
                failure = str(error)
            record.write_text(f"{this_run or ''}\n{failure}")
    return failure
