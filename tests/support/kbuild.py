"""Run the kernel's build system."""

import os
from pathlib import Path

from support.process import run


def make(directory: Path, *arguments: str) -> str:
    # The options of the `make test` that runs us must not reach Kbuild.
    environment = {name: value for name, value in os.environ.items() if "MAKE" not in name}
    jobs = f"-j{os.cpu_count()}"
    return run("nice", "make", jobs, "-C", directory, *arguments, env=environment)
