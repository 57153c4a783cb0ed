"""Debian packages, downloaded and unpacked under build/ but never installed."""

import re
from collections.abc import Sequence
from datetime import date
from functools import cache
from pathlib import Path

from support.cache import BUILD, filled
from support.process import run

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
DEBIAN_12 = ("bookworm", "bookworm-security")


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
    return filled(BUILD / "debian" / packages[0], lambda root: extract(root, packages, options))


def extract(root: Path, packages: Sequence[str], options: Sequence[str] = ()) -> None:
    for archive in _download(root, packages, options):
        run("dpkg-deb", "--extract", archive, root)
        archive.unlink()


def one_file(package: str, member: str, options: Sequence[str] = ()) -> Path:
    """One file of a package that is too large to unpack whole. `member` is its installed path."""

    def take(root):
        (archive,) = _download(root, [package], options)
        # tar stops at the file, and so spares unpacking what follows it.
        script = 'dpkg-deb --fsys-tarfile "$1" | tar --extract --occurrence "$2"'
        run("sh", "-c", script, "sh", archive, f".{member}", cwd=root)
        archive.unlink()

    name = f"{package}-{Path(member).name}"
    return filled(BUILD / "debian-files" / name, take) / member.lstrip("/")


def _download(root: Path, packages: Sequence[str], options: Sequence[str]) -> list[Path]:
    run("apt-get", *options, "-o", "Acquire::Retries=3", "download", *packages, cwd=root)
    return list(root.glob("*.deb"))


def upstream_source(package: str, suite: str, directory: Path) -> Path:
    """Download the tarball from which a package was built, which lacks Debian's patches."""
    options = _private_state(f"{suite}-sources", {}, [suite], kinds=("deb", "deb-src"))
    download = "-o", "Acquire::Retries=3", "source", "--tar-only", "--download-only", package
    run("apt-get", *options, *download, cwd=directory)
    (archive,) = directory.glob("*.orig.tar.*z")
    return archive


def foreign(architecture: str) -> list[str]:
    """Options that show apt another architecture's packages, and leave the machine as it is."""
    return _private_state(architecture, _only(architecture))


def debian_12(architecture: str = "amd64") -> list[str]:
    """Options that show apt Debian 12 with its security updates, whatever this machine runs."""
    return _private_state(f"debian-12-{architecture}", _only(architecture), DEBIAN_12)


def _only(architecture: str) -> dict[str, str]:
    return {"APT::Architecture": architecture, "APT::Architectures": architecture}


def suite(name: str) -> list[str]:
    """Options that show apt one suite, such as `trixie-security`, on the machine's own mirror."""
    return _private_state(name, {}, [name])


def source_line(name: str, kind: str = "deb") -> str:
    return f"{kind} [signed-by={KEYRING}] {mirror(name)} {name} main\n"


@cache
def mirror(name: str) -> str:
    """Where this machine would get that suite."""
    label = "Debian-Security" if name.endswith("-security") else "Debian"
    return run("apt-get", "indextargets", "--format=$(REPO_URI)", f"Label: {label}").split()[0]


def versions(options: Sequence[str], pattern: str) -> dict[str, str]:
    """The newest version of each package whose whole name matches the regular expression."""
    names = run("apt-cache", *options, "pkgnames").split()
    wanted = [name for name in names if re.fullmatch(pattern, name)]
    records = run("apt-cache", *options, "--no-all-versions", "show", *wanted) if wanted else ""
    return dict(re.findall(r"^Package: (\S+)$(?:\n.+)*?\nVersion: (\S+)$", records, re.MULTILINE))


def _private_state(
    name: str, settings: dict, suites: Sequence[str] = (), kinds: Sequence[str] = ("deb",)
) -> list[str]:
    # The archive drops old kernels, so lists are good for a day.
    state = BUILD / "apt" / f"{name}-{date.today()}"
    settings = settings | {
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state / "cache",
        "Dir::Cache::pkgcache": "pkgcache.bin",
        "Acquire::Languages": "none",
    }
    if suites:
        settings |= {"Dir::Etc::sourcelist": state / "sources.list", "Dir::Etc::sourceparts": "-"}
    options = [word for name, value in settings.items() for word in ("-o", f"{name}={value}")]

    def update(_):
        (state / "lists/partial").mkdir(parents=True)
        (state / "cache/archives/partial").mkdir(parents=True)
        (state / "status").touch()
        if suites:
            lines = (source_line(suite, kind) for suite in suites for kind in kinds)
            (state / "sources.list").write_text("".join(lines))
        run("apt-get", *options, "-o", "Acquire::Retries=3", "update")

    filled(state, update)
    return options
