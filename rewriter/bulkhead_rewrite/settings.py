"""Turning a caller's choices into the engine's settings."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from . import patterns
from .containers import unwrap
from .errors import InputError
from .findings import Settings
from .program.host import Host
from .program.load import load


def choose(
    profiles: Sequence[str],
    only: Sequence[str] = (),
    *,
    gates: bool = True,
    builtin_allow: bool = True,
    kernel: str | os.PathLike[str] | None = None,
    excerpts: bool = False,
    modules: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    known: patterns.Catalog | None = None,
    may_fail: Callable[[str], bool] | None = None,
) -> Settings:
    selected = patterns.select(profiles, only, known)
    host = None if kernel is None else _host(Path(kernel))
    if modules is None:
        return Settings(selected, gates, builtin_allow, host, excerpts)
    if not host:
        raise InputError("--modules needs --kernel, whose loader lays them out; give both")
    from .module_tree import exports_of_directory

    exports = exports_of_directory(os.fspath(modules), host, jobs, may_fail)
    return Settings(selected, gates, builtin_allow, host, excerpts, exports)


def _host(path: Path) -> Host:
    try:
        return Host(load(unwrap(path.read_bytes()).elf))
    except OSError as error:
        raise InputError(
            f"{error.strerror}; give --kernel a vmlinux or bzImage", str(path)
        ) from None
    except InputError as error:
        raise error.within(str(path)) from None
