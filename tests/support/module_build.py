"""Build an external module against one of Debian's kernels."""

import shutil
from pathlib import Path

from support import apt, kbuild
from support.distro import Kernel


def build(kernel: Kernel, source: Path, directory: Path) -> Path:
    """Build a copy of `source` in the new `directory`, and return its one .ko."""
    package = f"linux-headers-{kernel.release}"
    root = apt.unpack(package, *apt.dependencies(package, "linux-(?:headers|kbuild)-"))
    # The package's own Makefile includes this one by the path that it has when installed.
    (makefile,) = root.glob("usr/src/linux-headers-*-common/Makefile")
    shutil.copytree(source, directory)
    kbuild.make(
        root / "usr/src" / package,
        f"--file={makefile}",
        f"M={directory}",
        "CONFIG_DEBUG_INFO_BTF_MODULES=",  # Would need pahole.
        "modules",
    )
    (module,) = directory.glob("*.ko")
    return module
