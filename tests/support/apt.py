"""Debian packages, downloaded and unpacked under build/ but never installed."""

import re
from pathlib import Path

from support.cache import BUILD, filled
from support.process import run


def dependencies(package: str, pattern: str) -> list[str]:
    """The direct dependencies of `package` whose names start with the regular expression."""
    listing = run("apt-cache", "depends", package, env={"LC_ALL": "C", "PATH": "/usr/bin"})
    found = re.findall(rf"Depends: ({pattern}\S*)", listing)
    if not found:
        raise RuntimeError(f"{package} does not depend on {pattern}*; try `apt-get update`")
    return found


def unpack(*packages: str) -> Path:
    """The root of a tree that holds the files of all `packages`, named after the first."""

    def download(root):
        run("apt-get", "-o", "Acquire::Retries=3", "download", *packages, cwd=root)
        for archive in root.glob("*.deb"):
            run("dpkg-deb", "--extract", archive, root)
            archive.unlink()

    return filled(BUILD / "debian" / packages[0], download)
