"""Linux's own tests give the same results with the monitor as without."""

import hashlib
import re
import shutil
from collections import Counter
from contextlib import contextmanager
from functools import reduce
from operator import and_, or_
from pathlib import Path

import pytest

from support.cache import BUILD, filled
from support.inputs.specimens import put
from support.installed import COMMAND
from support.kernels import companion, kbuild, selftests
from support.pks import health
from support.system import server

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

SAMPLE = ("x86:test_vsyscall_64", "x86:fsgsbase_restore_32", "mm:mkdirty", "mm:madv_populate")
TRIES = 4
# By a regular expression for "TEST VERDICT: NAME".
EXCEPTIONS = {
    r"mm:hugevm (not )?ok: (Test|virtual_address_range)$": (
        "It reads a byte in each GiB of the address space. That takes more page tables than the "
        "pool has, so it is killed."
    ),
    "mm:thp SKIP: $": "split_huge_page_test runs out of time on both kernels, at another step.",
    "seccomp:seccomp_benchmark ": "It compares times, which are noise under emulation.",
    "cgroup:test_stress.sh (ok|SKIP):": "It repeats test_core for a set time, so counts vary.",
}


@contextmanager
def workbench(directory, is_stock: bool = False):
    if is_stock:
        (tree,) = (companion.stock() / "lib/modules").iterdir()
        kernel = {"tree": tree, "image": companion.stock() / "bzImage"}
    else:
        kernel = {"tree": companion.unconfined_modules()}
    options = {"policy": None, "memory_mib": 2048, "command_line": "loglevel=3"}
    with server.workbench(
        directory, {selftests.PLACE: selftests.installed()}, **options, **kernel
    ) as bench:
        yield bench


def run_each(bench, names, place: Path) -> None:
    """Leave what each test prints in a file of its name."""
    place.mkdir(parents=True, exist_ok=True)
    for name in names:
        output = bench.run(selftests.commands()[name], selftests.PATIENCE + 60).output
        (place / name).write_text(output)


def outcomes(place: Path) -> Counter[str]:
    return Counter(
        f"{file.name} {line}"
        for file in place.iterdir()
        for line in selftests.verdicts(file.read_text())
    )


def names_in(suite: str) -> list[str]:
    return [name for name in selftests.commands() if name.startswith(f"{suite}:")]


def stock_outcomes(directory: Path, suite: str) -> Counter[str]:
    """They take long, and so are kept for as long as the kernel is the same."""

    def fill(place):
        with workbench(directory, is_stock=True) as bench:
            run_each(bench, names_in(suite), place)

    digest = hashlib.sha256((companion.stock() / "bzImage").read_bytes()).hexdigest()[:16]
    return outcomes(filled(BUILD / "selftests-on-stock" / digest / suite, fill))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("selftests")


def test_a_sample_passes(directory, tmp_path):
    with workbench(directory) as bench:
        run_each(bench, SAMPLE, tmp_path)
        found = outcomes(tmp_path)
        assert {line.split()[0] for line in found if " ok: " in line} == set(SAMPLE)
        assert [line for line in found if " not ok: " in line] == []
        health.assert_sound(bench.guest)


def agree(name: str, ours: list[Counter[str]], stock: list[Counter[str]]) -> bool:
    """They differ if one kernel gives a verdict in every run, and the other in none."""
    different = (
        line
        for one, other in ((ours, stock), (stock, ours))
        for line in reduce(and_, one) - reduce(or_, other)
        if line.startswith(f"{name} ")
    )
    return all(any(re.match(excepted, it) for excepted in EXCEPTIONS) for it in different)


def still_different(directory: Path, names, ours: Counter[str], stock: Counter[str], place: Path):
    """Some tests race a short sleep, on either kernel. Run those again that differ."""
    runs = {False: [ours], True: [stock]}
    for number in range(TRIES):
        names = [name for name in names if not agree(name, *runs.values())]
        print(f"After {number + 1} runs these differ: {names}")
        if not names or number == TRIES - 1:
            break
        for is_stock, results in runs.items():
            with workbench(directory, is_stock) as bench:
                run_each(bench, names, place / f"{number}-{is_stock}")
            results.append(outcomes(place / f"{number}-{is_stock}"))
    return names


@pytest.mark.accept
@pytest.mark.parametrize("suite", selftests.SUITES)
def test_a_suite_gives_the_same_results(directory, suite, tmp_path):
    stock = stock_outcomes(directory, suite)
    with workbench(directory) as bench:
        run_each(bench, names_in(suite), tmp_path / "first")
        health.assert_sound(bench.guest)
    ours = outcomes(tmp_path / "first")
    print(suite, Counter(line.split(":")[1].partition(" ")[2] for line in ours.elements()))

    assert any(" ok: " in line for line in ours)
    assert still_different(directory, names_in(suite), ours, stock, tmp_path) == []


def run_test_bpf(kernel: Path, directory: Path) -> list[str]:
    """It is built apart, or whoever loads all of the kernel's modules would run it."""
    objects = kernel / "objects"
    put(directory / "Kbuild", b"obj-m := test_bpf.o\n")
    shutil.copy(objects / "source/lib/test_bpf.c", directory)
    for target in ("modules", "modules_install"):
        places = f"M={directory}", f"INSTALL_MOD_PATH={directory}", f"BULKHEAD_REWRITE={COMMAND}"
        kbuild.make(objects, *places, target)
    (module,) = directory.glob("lib/**/*.ko")
    options = {"files": {"/test_bpf.ko": module}, "image": kernel / "bzImage", "policy": None}
    with companion.boot("loglevel=3", **options) as guest:
        guest.check("insmod /test_bpf.ko", 3 * selftests.PATIENCE)
        if kernel != companion.stock():
            health.assert_sound(guest)
        return re.findall(r"Summary: .*", str(guest.log()))


@pytest.mark.accept
def test_test_bpf_gives_the_same_results(tmp_path):
    stock = run_test_bpf(companion.stock(), tmp_path / "stock")
    ours = run_test_bpf(companion.objects().parent, tmp_path / "ours")
    print(ours)
    assert ours == stock and len(stock) == 3
