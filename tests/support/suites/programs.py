"""The programs of the suites, built from Debian's sources."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.cache import BUILD, filled
from support.kernels import apt, companion, kbuild
from support.process import run
from support.suites.cases import selftest_sources

# Debian has no package of xfstests, but these two carry copies of its exercisers.
EXERCISERS = {
    "fsx": ("diod", "tests/kern/fsx/fsx.c"),
    "fsstress": ("btrfs-progs", "tests/fsstress.c"),
}
_HELPERS = (
    "cmsg_sender ipv6_flowlabel ipv6_flowlabel_mgr psock_snd udpgso "
    "reuseaddr_ports_exhausted reuseport_addr_any nettest"
)


def exercisers() -> list[Path]:
    def fill(directory):
        for name, (package, member) in EXERCISERS.items():
            archive = apt.upstream_source(package, "bookworm", directory)
            (tree := directory / package).mkdir()
            run("tar", "-xf", archive, "--strip-components=1", "-C", tree)
            (tree / "config.h").touch()
            options = "-O2", "-w", "-static", "-D_GNU_SOURCE", "-std=gnu11", "-fpermissive", "-I."
            run("gcc", *options, member, "-o", directory / name, "-laio", "-luring", cwd=tree)
            archive.unlink()
            shutil.rmtree(tree)

    return [filled(BUILD / "exercisers", fill) / name for name in EXERCISERS]


def networking() -> Path:
    """The net selftests with their programs, for cases.PLACE."""

    def fill(directory):
        headers, sources = directory / "headers", selftest_sources()
        kbuild.make(companion.objects() / "source", f"O={headers}", "headers")
        tree = shutil.copytree(sources / "net", directory / "tree/net")
        listed = Path(__file__).with_name("networking.txt").read_text().split()
        names = [name for name in (*listed, *_HELPERS.split()) if (tree / f"{name}.c").exists()]
        includes = headers / "usr/include", sources, sources / "../../include"

        def build(name: str) -> None:
            options = "-O1", "-w", "-D_GNU_SOURCE=", *(f"-I{path}" for path in includes)
            run("gcc", *options, sources / f"net/{name}.c", "-o", tree / name, "-lcap", "-pthread")

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(build, names))
        shutil.rmtree(headers)

    return filled(BUILD / "net-selftests", fill) / "tree"
