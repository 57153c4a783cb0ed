"""The companion kernel: what `make kernel` produces, and guests that run it.

The first use in a test run builds it. If BULKHEAD_KERNEL names a directory, that is used as it is:

    mkdir DIR && cp -a build/kernel/{bzImage,vmlinux,lib,unrewritten,policies,policy} DIR
"""

import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from bulkhead_verify.vm import guest
from bulkhead_verify.vm.initramfs import Initramfs
from bulkhead_verify.vm.machine import Machine
from bulkhead_verify.vm.modules import Module, ModuleTree
from support.cache import BUILD, CHECKOUT, filled, locked
from support.installed import COMMAND
from support.kernels import kbuild, qemu
from support.process import run

BUILD_SCRIPT = CHECKOUT / "kernel-config/build.sh"
UNCONFINED = CHECKOUT / "kernel-config/config/unconfined"
# Only Intel makes PKS. QEMU's model of this CPU leaves it out.
CPU_WITHOUT_PKS = "SapphireRapids"
CPU = f"{CPU_WITHOUT_PKS},+pks"


def outputs() -> Path:
    """The directory that holds all of the below. Shared: copy a file before changing it."""
    if given := os.environ.get("BULKHEAD_KERNEL"):
        if not Path(given, "bzImage").is_file():
            raise RuntimeError(f"BULKHEAD_KERNEL: {given} has no bzImage; copy build/kernel's")
        return Path(given).resolve()
    if failure := _build(BUILD / "kernel"):
        raise RuntimeError(failure)
    return BUILD / "kernel"


@cache
def stock() -> Path:
    """Holds bzImage and lib/modules of the same configuration, built without the patches."""
    run(BUILD_SCRIPT, "--stock", BUILD / "kernel-stock")
    return BUILD / "kernel-stock"


def bzimage() -> Path:
    return outputs() / "bzImage"


def modules() -> Path:
    """lib/modules/VERSION, rewritten and signed. All but UNCONFINED are confined."""
    (directory,) = (outputs() / "lib/modules").iterdir()
    return directory


def vmlinux() -> Path:
    """The kernel in the bzImage, with symbols."""
    return outputs() / "vmlinux"


def original_vmlinux() -> Path:
    """The same as the linker left it."""
    return outputs() / "unrewritten/vmlinux"


def original_modules() -> Path:
    """The modules as linked, laid out like modules() / "kernel". NAME.btf stands for DWARF."""
    return outputs() / "unrewritten/modules"


def _of_this_build(kind: str) -> Path:
    digest = hashlib.sha256()
    for path in (vmlinux(), policy(), *sorted(original_modules().rglob("*.ko"))):
        digest.update(path.read_bytes())
    return BUILD / kind / digest.hexdigest()[:16]


def _install(tree: Path, *options: str | Path) -> None:
    shutil.copytree(original_modules(), tree)
    run(COMMAND, "rewrite", tree, "--in-place", "--unsigned", "--kernel", vmlinux(), *options)
    for module in tree.rglob("*.ko"):
        sign(module)


def unconfined_modules() -> Path:
    """The same rewritten and signed, with none confined. For `boot(tree=..., policy=None)`."""
    return filled(_of_this_build("unconfined"), lambda it: _install(it / "kernel")) / "kernel"


def keyed() -> dict[str, Path]:
    """The arguments with which `boot` has keys hold the kernel's modules, in place of checks."""

    def fill(directory: Path) -> None:
        bound, tree = directory / "policies", directory / "kernel"
        left_out = ",".join(sorted(set(module_names()) - set(confinable_names())))
        options = (
            "--kernel",
            vmlinux(),
            "--action",
            "kill",
            "--enforce",
            "keys",
            "--exclude",
            left_out,
        )
        run(COMMAND, "policy", "generate", original_modules(), "-o", bound, *options)
        _install(tree, "--policy", bound)
        run(COMMAND, "policy", "compile", bound, "--modules", tree, "-o", directory / "policy")

    directory = filled(_of_this_build("keyed"), fill)
    return {"tree": directory / "kernel", "policy": directory / "policy"}


def held_by(enforce: str) -> dict[str, Path]:
    """The same for either way."""
    return keyed() if enforce == "keys" else {"tree": modules(), "policy": policy()}


def policies() -> Path:
    """The policies that were derived for original_modules()."""
    return outputs() / "policies"


def policy() -> Path:
    """The same compiled, as the kernel reads them."""
    return outputs() / "policy"


def policy_for(names: Sequence[str], compiled: Path | None = None) -> bytes:
    """The part of a compiled policy that is for these modules."""
    header, *parts = re.split(r"^(?=module )", (compiled or policy()).read_text(), flags=re.M)
    return "".join([header, *(text for text in parts if text.split()[1] in names)]).encode()


def objects() -> Path:
    """Kbuild's output directory. Change nothing in it. A copy of the outputs shares it."""
    return (modules() / "build").resolve()


def make_external(directory: Path, *arguments: str) -> str:
    """Run Kbuild on the external module in `directory`, once no kernel build is under way."""
    tree = objects()
    with (tree.parent / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        return kbuild.make(tree, f"M={directory}", f"BULKHEAD_REWRITE={COMMAND}", *arguments)


def build_module(source: Path, directory: Path, *arguments: str) -> Path:
    """Build a copy of `source` in the new `directory`. Return its one .ko, as it was linked."""
    shutil.copytree(source, directory)
    make_external(directory, *arguments, "modules")
    (module,) = directory.glob("*.ko")
    return module


@dataclass(frozen=True)
class Confined:
    """For `boot(modules=confined.modules, policy=confined.policy)`."""

    modules: tuple[Path, ...]
    policies: Path  # bound, for these modules alone
    policy: Path  # compiled, for the kernel's own modules too


def confine(
    linked: Iterable[Path],
    directory: Path,
    stored: Path | Mapping[str, str] | None = None,
    derived: Sequence[str] = (),
    enforce: str = "keys",
    beside_keyed: bool = False,
) -> Confined:
    """Confine, rewrite and sign copies of some modules in the new `directory`.

    Each is from original_modules(), or from `build_module(..., "CFLAGS_MODULE=-g")`. `stored` is
    what `policy generate --from` takes, or the rules of each module by its name. The modules in
    `derived` get derived rules too. `enforce` holds for the modules whose rules are given by name,
    unless they are sealed. With `beside_keyed`, the compiled policy is for `keyed()`'s modules.
    """
    originals, bound, tree = (directory / name for name in ("linked", "policies", "modules"))
    originals.mkdir(parents=True)
    for module in linked:
        copy, types = originals / module.name, module.with_suffix(".btf")
        if types.exists():
            shutil.copy(types, originals)
        else:
            run("pahole", f"--btf_encode_detached={copy.with_suffix('.btf')}", module)
        run("strip", "--strip-debug", "-o", copy, module)
    if stored and isinstance(stored, Mapping):
        rules, stored = stored, directory / "stored"
        stored.mkdir()
        for name, text in rules.items():
            is_checked = enforce == "checks" and "sealed yes" not in text
            start = "policy-format 2\nenforce checks" if is_checked else "policy-format 1"
            (stored / f"{name}.policy").write_text(f"{start}\n{text}\n")
    keep = ("--from", stored) if stored else ()
    run(COMMAND, "policy", "generate", originals, "-o", bound, "--vmlinux-btf", vmlinux(), *keep)
    if derived:
        deriving = "--kernel", vmlinux(), "--action", "kill", "--enforce", enforce, *keep
        files = (originals / f"{name}.ko" for name in derived)
        run(COMMAND, "policy", "generate", *files, "-o", bound, *deriving)
    target = "--kernel", vmlinux(), "--modules", modules()
    run(COMMAND, "rewrite", originals, "-o", tree, "--unsigned", "--policy", bound, *target)
    confined = tuple(sorted(tree.glob("*.ko")))
    for module in confined:
        sign(module)
    others = keyed()["tree"] if beside_keyed else modules()
    theirs = others.with_name("policies") if beside_keyed else policies()
    both = (
        *([theirs] if any(theirs.iterdir()) else []),
        bound,
        "--modules",
        others,
        "--modules",
        tree,
    )
    run(COMMAND, "policy", "compile", *both, "-o", directory / "policy")
    return Confined(confined, bound, directory / "policy")


def sign(module: Path) -> None:
    key = objects() / "certs/signing_key"
    run(objects() / "scripts/sign-file", "sha256", f"{key}.pem", f"{key}.x509", module)


def module_names() -> list[str]:
    return sorted(ModuleTree(modules()).paths)


def confinable_names() -> list[str]:
    return sorted(set(module_names()) - set(UNCONFINED.read_text().splitlines()))


def machine(
    command_line: str = "",
    cpu: str = CPU,
    cpus: int = 2,
    memory_mib: int = Machine.memory_mib,
    has_threads: bool = True,
) -> Machine:
    emulator = str(qemu.program())
    return Machine(cpu, cpus, memory_mib, command_line, emulator, has_threads, has_detectors=True)


@contextmanager
def boot(
    command_line: str = "",
    *,
    modules: Iterable[str | Path] = (),
    files: Mapping[str, bytes | Path] | None = None,
    programs: Iterable[Path] = (),
    policy: bytes | Path | Literal["built"] | None = "built",
    tree: Path | None = None,
    image: Path | None = None,
    cpu: str = CPU,
    cpus: int = 2,
    memory_mib: int = Machine.memory_mib,
    qemu_options: Sequence[str] = (),
    timeout: float = guest.TIMEOUT_SECONDS,
) -> Iterator[guest.Guest]:
    """Boot with KASLR, and load nothing yet.

    `modules` are names from the kernel's tree, or paths of other .ko files. Each is stored as
    /modules/NAME.ko with all that it depends on, and `guest.check("load NAME")` loads them.
    `files` are by their path in the guest. `programs` go to /bin, with their libraries.
    `policy` is a compiled one, by default the build's. `tree` stands in for the kernel's modules,
    and `image` for its bzImage.
    """
    initramfs = Initramfs()
    _add_modules(initramfs, list(modules), tree)
    if policy is not None:
        compiled = outputs() / "policy" if policy == "built" else policy
        initramfs.add_policy(compiled.read_bytes() if isinstance(compiled, Path) else compiled)
    for path, content in (files or {}).items():
        initramfs.add_file(path, content.read_bytes() if isinstance(content, Path) else content)
    for program in programs:
        initramfs.add_program(program)
    # QEMU counts instructions only on one thread.
    guest_machine = machine(command_line, cpu, cpus, memory_mib, "-icount" not in qemu_options)
    with guest.boot(
        image or bzimage(), initramfs, guest_machine, qemu_options=qemu_options, timeout=timeout
    ) as running:
        yield running


def status(running: guest.Guest) -> dict[str, str]:
    """The lines of /sys/kernel/bulkhead/status."""
    lines = running.check("cat /sys/kernel/bulkhead/status").splitlines()
    return {name: value for name, _, value in (line.partition(": ") for line in lines)}


def wait_until(running: guest.Guest, condition: str) -> None:
    """For a shell condition that something in the background makes true."""
    running.check(
        f"""end=$(($(date +%s) + 60)); until {condition}; do
            [ $(date +%s) -lt $end ]; usleep 50000
        done"""
    )


def wait_for_init_sections(running: guest.Guest) -> None:
    """A work item frees them an RCU grace period after the load."""
    areas = "$(grep -c execmem_alloc /proc/vmallocinfo)"
    wait_until(running, f"before={areas}; usleep 400000; [ $before = {areas} ]")


def _add_modules(initramfs: Initramfs, wanted: Sequence[str | Path], other: Path | None) -> None:
    tree = ModuleTree(other or modules())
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
