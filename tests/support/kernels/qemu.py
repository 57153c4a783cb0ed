"""QEMU 10, which has x2APIC and real threads that a kernel can patch its text under."""

import re
import shlex
import shutil
from functools import cache
from pathlib import Path

from support.cache import BUILD, filled
from support.kernels import newer_suite
from support.process import run

NAME = "qemu-system-x86_64"
OLDEST = 10


@cache
def program() -> Path:
    """This machine's if it is new enough, or else Debian 13's. Its directory can go in PATH."""
    if int(re.search(r"version (\d+)", run(NAME, "--version"))[1]) >= OLDEST:
        return Path(shutil.which(NAME))

    def fill(directory):
        root = newer_suite.unpack("trixie", "qemu-system-x86")
        data = [word for part in ("qemu", "seabios") for word in ("-L", root / "usr/share" / part)]
        command = shlex.join(map(str, [root / "usr/bin" / NAME, *data]))
        modules = shlex.quote(str(root / "usr/lib/x86_64-linux-gnu/qemu"))
        (directory / NAME).write_text(f'#!/bin/sh\nQEMU_MODULE_DIR={modules} exec {command} "$@"\n')
        (directory / NAME).chmod(0o755)

    return filled(BUILD / f"qemu-{OLDEST}", fill) / NAME
