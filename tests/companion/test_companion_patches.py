"""The patches apply with `git am`, to Debian's source and to the Linux that it was made from."""

import hashlib
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.cache import BUILD, CHECKOUT, filled
from support.kernels import apt
from support.process import run

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

PACKAGE = "linux-source-6.12"
PATCHES = sorted((CHECKOUT / "kernel-config/patches").glob("*.patch"))
FILES = sorted({name for it in PATCHES for name in re.findall(r"\n--- a/(\S+)", it.read_text())})
GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@example.org")
EXTRACT = "tar -x -I 'xz -T0' --strip-components=1 --wildcards --no-wildcards-match-slash"


def patched_files(suite: str, is_upstream: bool) -> Path:
    options = apt.suite(suite)
    version = apt.versions(options, re.escape(PACKAGE))[PACKAGE]

    def extract(tree):
        if is_upstream:
            archive = apt.upstream_source(PACKAGE, suite, tree)
            script = f'{EXTRACT} -f {archive.name} "$@" && rm {archive.name}'
        else:
            run("apt-get", *options, "-o", "Acquire::Retries=3", "download", PACKAGE, cwd=tree)
            inner = f"dpkg-deb --fsys-tarfile *.deb | tar -xO ./usr/src/{PACKAGE}.tar.xz"
            script = f'{inner} | {EXTRACT} "$@" && rm *.deb'
        run("sh", "-c", script, "sh", *(f"*/{name}" for name in FILES), cwd=tree)

    digest = hashlib.sha256(" ".join(FILES).encode()).hexdigest()[:12]
    return filled(BUILD / "patched-files" / f"{version}-{is_upstream}-{digest}", extract)


@pytest.mark.parametrize(
    ("suite", "is_upstream"),
    [
        ("trixie-security", True),
        *(
            pytest.param(suite, False, marks=pytest.mark.accept)
            for suite in ("bookworm-security", "trixie", "trixie-security")
        ),
    ],
)
def test_git_am_makes_a_commit_of_each_patch(suite, is_upstream, tmp_path):
    tree = shutil.copytree(patched_files(suite, is_upstream), tmp_path / "linux")
    assert ("YAMA_SCOPE_RELATIONAL;" in (tree / "security/yama/yama_lsm.c").read_text()) == (
        is_upstream
    )
    for command in (["init"], ["add", "--all"], ["commit", "--message=Linux"]):
        run(*GIT, *command, cwd=tree)
    run(*GIT, "am", *PATCHES, cwd=tree, stdin=subprocess.DEVNULL)
    assert run("git", "rev-list", "--count", "HEAD", cwd=tree) == f"{1 + len(PATCHES)}\n"
