"""The monitor's C, built as a user program, keeps its invariants under hostile requests.

fuzzer/ has the machine that it runs on. As a control, each of some checks is cut out of the source.
"""

import os
import re
import shutil
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from support.cache import CHECKOUT
from support.process import run

HERE = Path(__file__).with_name("fuzzer")
X86 = CHECKOUT / "kernel-config/overlay/arch/x86"
SANITIZERS = {"memory": "address,undefined", "threads": "thread"}
OPTIONS = (
    *("-O1", "-g", "-no-pie", "-pthread", "-Wall", "-Werror", "-Wno-deprecated-declarations"),
    *("-D_GNU_SOURCE", "-fno-strict-aliasing", "-fno-strict-overflow", "-fno-sanitize-recover=all"),
)
ENVIRONMENT = {"ASAN_OPTIONS": "handle_segv=0:detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1"}
PAGE = 4096
# The offsets and sizes in module.s of what loading or patching may change.
FREE = ((0x21, 4), (0x30, 5), (0x40, 5), (0x50, 5), (0x70, 3), (0x80, 1), (0xFF0, 5))

# A file, the text of a check in it and what stands for that, and the finding that follows.
CUTS = {
    "executable": ("tables.c", "if (!(new & _PAGE_NX))", "if (false)", "is executable"),
    "first MiB": ("tables.c", "new &= ~(_PAGE_RW | _PAGE_DIRTY);", "new |= 0;", "is writable"),
    "flushes": ("tlb.c", "bulkhead_cpus[i].is_started &&", "false &&", "a TLB"),
    "roots": ("tables.c", "monitor_update_roots(entry);", "(void)0;", "is not its PGD"),
    "race for a root": ("roots.c", "\tlock(&cpu->root_lock);", "", "is not its PGD"),
    "signature": ("rsa.c", "return same_bytes(", "return true || same_bytes(", "nobody signed"),
    "module's code": ("modules.c", "if (*(u8 *)address !=", "if (0 && 0 !=", "nobody signed"),
    "sites": ("patch.c", "weakened(BULKHEAD_WEAK_SITES)", "true", "beside its sites"),
    "IOTLB": ("frames.c", "monitor_flush_devices(cpu);", "", "a device reaches"),
    "secrets": ("secrets.c", " && !leads_to_secrets(table)", "", "reaches the secret"),
}


def write_genuine_module(directory: Path) -> None:
    run("as", HERE / "module.s", "-o", directory / "file")
    parts = {}
    for section in (".text", ".static_call.text", ".init.text"):
        run("objcopy", "-O", "binary", f"--only-section={section}", "file", "part", cwd=directory)
        parts[section] = (directory / "part").read_bytes()
    core, init = parts[".text"] + parts[".static_call.text"], parts[".init.text"]
    is_free = bytearray(2 * PAGE)
    for offset, size in FREE:
        is_free[offset : offset + size] = b"\1" * size

    key = rsa.generate_private_key(65537, 1024)
    signature = key.sign((directory / "file").read_bytes(), padding.PKCS1v15(), hashes.SHA256())
    (directory / "signature").write_bytes(signature)
    (directory / "modulus").write_bytes(key.public_key().public_numbers().n.to_bytes(128, "little"))
    (directory / "text").write_bytes(core.ljust(PAGE, b"\0") + init.ljust(PAGE, b"\0"))
    (directory / "is_free").write_bytes(is_free)


def build(directory: Path, *options: str, cut: tuple[str, str, str] | None = None) -> None:
    source = directory / "bulkhead"
    for part in ("monitor", "shared"):
        shutil.copytree(X86 / "bulkhead" / part, source / part)
    (source / "monitor/sha256.c").unlink()  # It is the kernel's, compiled again.
    if cut:
        name, check, instead = cut
        text = (source / "monitor" / name).read_text()
        assert check in text
        if name == "roots.c":
            text = text.replace(check.replace("lock(", "unlock("), "")
        (source / "monitor" / name).write_text(text.replace(check, instead))

    # kernel.h stands for every header of the kernel's that this system does not have.
    texts = "".join(path.read_text() for path in source.glob("*/*.[ch]"))
    texts += (X86 / "include/asm/bulkhead_abi.h").read_text()
    for header in set(re.findall(r"#include <(.+)>", texts)) - {"asm/bulkhead_abi.h"}:
        if not Path("/usr/include", header).exists():
            (source / header).parent.mkdir(exist_ok=True)
            (source / header).touch()

    files = *source.glob("monitor/*.c"), *HERE.glob("*.c")
    headers = "-include", HERE / "kernel.h", "-I", source, "-I", X86 / "include"
    libraries = "-lcrypto", "-latomic"
    run("gcc", *OPTIONS, *options, *headers, *files, *libraries, "-o", directory / "fuzzer")
    write_genuine_module(directory)


def fuzz(directory: Path, seed: int, machines: int, seconds: int, status: int = 0) -> str:
    # The sanitizers of gcc 12 do not start if addresses are too random.
    command = "setarch", "-R", "./fuzzer", seed, machines, seconds
    return run(*command, cwd=directory, env=os.environ | ENVIRONMENT, status=status)


def request_numbers() -> set[int]:
    abi = (X86 / "include/asm/bulkhead_abi.h").read_text()
    listed = abi.partition("enum bulkhead_request {")[2].partition("};")[0]
    return {*range(len(re.findall(r"^\tBULKHEAD_\w+,", listed, re.MULTILINE))), 64, 65, 66, 67}


@pytest.mark.parametrize(
    ("sanitizer", "seed", "machines", "seconds"),
    [
        ("memory", 0, 24, 600),
        ("threads", 100, 12, 600),
        *(
            pytest.param(name, seed, 10**6, 1800, marks=pytest.mark.accept)
            for name, seed in (("memory", 10**6), ("threads", 2 * 10**6))
        ),
    ],
)
def test_no_request_breaks_an_invariant(tmp_path, sanitizer, seed, machines, seconds):
    build(tmp_path, f"-fsanitize={SANITIZERS[sanitizer]}")
    output = fuzz(tmp_path, seed, machines, seconds)
    print(output)
    counts = dict(line.split(": ") for line in output.splitlines())
    assert int(counts.pop("refused")) > 1000 * int(counts.pop("machines"))
    assert set(map(int, counts)) == request_numbers()


@pytest.mark.parametrize("name", CUTS)
def test_without_a_check_the_fuzzer_finds_the_hole(tmp_path, name):
    *cut, finding = CUTS[name]
    build(tmp_path, "-Wno-unused", cut=tuple(cut))
    assert finding in fuzz(tmp_path, 0, 10**6, 600, status=1)
