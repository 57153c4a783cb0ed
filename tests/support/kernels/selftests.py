"""Linux's own selftests, built from Debian's source, and what they report in a guest."""

import os
import re
import shutil
from pathlib import Path

from support.cache import BUILD, filled
from support.kernels import apt
from support.process import run

PACKAGE = "linux-source-6.12"
SUITES = ("mm", "x86", "seccomp", "cgroup", "futex", "exec", "timers")
PLACE = "/opt/selftests"
MOST_SECONDS = 150
"""A program that takes longer has failed."""
SLOW = {"soft_dirty": 900, "userfaultfd": 900}
"""These mostly change PTEs, and QEMU flushes its TLB at each write to PKRS."""
PATIENCE = 1800

_TAP = re.compile(
    r"^(?:# )*(ok|not ok) \d+ ?(.*?)(?: *# (SKIP|XFAIL|TIMEOUT).*| *# exit=.*)?$", re.M
)
_NUMBER = re.compile(r"0x[0-9a-f]+|\b[0-9a-f]{8,}\b|-?\d+(\.\d+)?")


def installed() -> Path:
    """What `make install` leaves, for PLACE."""

    def fill(directory):
        source = directory / "source"
        source.mkdir()
        archive = apt.unpack(PACKAGE) / f"usr/src/{PACKAGE}.tar.xz"
        leave_out = [f"--exclude={PACKAGE}/{name}" for name in ("drivers/*/*", "sound", "net")]
        run("tar", "-xf", archive, "-I", "xz -T0", *leave_out, "--strip-components=1", cwd=source)
        _mend_cgroup_tests(source / "tools/testing/selftests/cgroup")
        _shorten(source / "tools/testing/selftests/mm")
        make = "make", f"-j{os.cpu_count()}", "-C"
        environment = {"PATH": os.environ["PATH"]}
        run(*make, source, "headers", env=environment)
        targets = f"TARGETS={' '.join(SUITES)}", "FORCE_TARGETS=1"
        place = f"INSTALL_PATH={directory / 'installed'}"
        run(*make, source / "tools/testing/selftests", *targets, place, "install", env=environment)
        shutil.rmtree(source)

    return filled(BUILD / "selftests", fill) / "installed"


def _mend_cgroup_tests(directory: Path) -> None:
    """Some stable releases use names that only a later Linux defines."""
    header = (directory / "cgroup_util.h").read_text()
    for test, name, definition in (
        ("test_core.c", "CG_NAMED_NAME", '"selftest"\nstatic _Bool cg_test_v1_named;'),
        ("test_zswap.c", "BUF_SIZE", "4096"),
    ):
        text = (directory / test).read_text()
        if name in text and f"#define {name}" not in header + text:
            (directory / test).write_text(f"#define {name} {definition}\n{text}")


def _shorten(directory: Path) -> None:
    """Emulation clears a huge page slowly, and the script has no time limit for its programs."""
    for name, old, new in (
        ("hugetlb_fault_after_madv.c", "max = 10000;", "max = 200;"),
        ("run_vmtests.sh", '("$@" 2>&1)', '(timeout -k 5 $MOST_SECONDS "$@" 2>&1)'),
    ):
        (directory / name).write_text((directory / name).read_text().replace(old, new))


def commands() -> dict[str, str]:
    """By SUITE:NAME. The suite for mm is one script, so it goes by the script's categories."""
    listed = (installed() / "kselftest-list.txt").read_text().split()
    script = (installed() / "mm/run_vmtests.sh").read_text()
    categories = dict.fromkeys(re.findall(r'CATEGORY="(\w+)" run_test', script))
    return {
        **{
            f"mm:{name}": f"cd {PLACE}/mm; MOST_SECONDS={SLOW.get(name, MOST_SECONDS)} "
            f"./run_vmtests.sh -t {name}"
            for name in categories
        },
        **{
            name: f"{PLACE}/run_kselftest.sh --override-timeout {MOST_SECONDS} --test {name}"
            for name in listed
            if not name.startswith("mm:")
        },
    }


def verdicts(output: str) -> list[str]:
    """Every verdict, at any depth, with the numbers in its name left out."""
    return [
        f"{directive or verdict}: {_NUMBER.sub('N', name)}"
        for verdict, name, directive in _TAP.findall(output)
    ]
