"""Debian packages, downloaded and unpacked under build/ but never installed."""

import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path

from support.cache import BUILD, filled
from support.process import run


def dependencies(package: str, pattern: str, options: Sequence[str] = ()) -> list[str]:
    """The direct dependencies of `package` whose names start with the regular expression."""
    plain = {"LC_ALL": "C", "PATH": "/usr/bin"}
    listing = run("apt-cache", *options, "depends", package, env=plain)
    found = re.findall(rf"Depends: ({pattern}\S*)", listing)
    if not found:
        raise RuntimeError(f"{package} does not depend on {pattern}*; try `apt-get update`")
    return found


def unpack(*packages: str, options: Sequence[str] = ()) -> Path:
    """The root of a tree that holds the files of all `packages`, named after the first."""

    def download(root):
        run("apt-get", *options, "-o", "Acquire::Retries=3", "download", *packages, cwd=root)
        for archive in root.glob("*.deb"):
            run("dpkg-deb", "--extract", archive, root)
            archive.unlink()

    return filled(BUILD / "debian" / packages[0], download)


def foreign(architecture: str) -> list[str]:
    """Options that show apt another architecture's packages, and leave the machine as it is."""
    # The archive drops old kernels, so lists are good for a day.
    state = BUILD / "apt" / f"{architecture}-{date.today()}"
    settings = {
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state / "cache",
        "Acquire::Languages": "none",
    }
    options = [word for name, value in settings.items() for word in ("-o", f"{name}={value}")]

    def update(_):
        (state / "lists/partial").mkdir(parents=True)
        (state / "cache/archives/partial").mkdir(parents=True)
        (state / "status").touch()
        run("apt-get", *options, "-o", "Acquire::Retries=3", "update")

    filled(state, update)
    return options
