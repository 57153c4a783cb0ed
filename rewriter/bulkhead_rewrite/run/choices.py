"""Turn a caller's options into the engine's settings."""

import os
from collections.abc import Callable, Sequence

from ..base import named_files
from ..base.limits import LARGEST_TOTAL
from ..errors import InputError
from ..files import inputs
from ..files.recognition import ArchiveKind
from ..load.loader import load_binary
from ..load.settings import Settings
from ..load.tables import Tables
from ..load.target_kernel import TargetKernel
from ..patterns import catalog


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
    known: catalog.Catalog | None = None,
    may_fail: Callable[[str], bool] | None = None,
) -> Settings:
    """Select the patterns, load the target kernel, and read the exports of the `modules` tree.

    `known` holds the user's own patterns. `may_fail` says, by path, which modules of the tree need
    not be readable.
    """
    selected = catalog.select(profiles, only, known)
    target_kernel = None if kernel is None else read_kernel(os.fspath(kernel))
    if modules is None:
        return Settings(selected, gates, builtin_allow, target_kernel, excerpts)
    if not target_kernel:
        raise InputError("--modules needs --kernel, whose loader lays them out; give both")
    from .module_tree import exports_of_directory

    exports = exports_of_directory(os.fspath(modules), target_kernel, jobs, may_fail)
    return Settings(selected, gates, builtin_allow, target_kernel, excerpts, exports)


def read_kernel(path: str) -> TargetKernel:
    """Load the image that --kernel names, which may lie in a package."""
    try:
        with named_files.opened(path, LARGEST_TOTAL):
            (source,) = inputs.find(path).sources
        kernel = TargetKernel(load_binary(_kernel_in(source)))
        unknown = Tables(kernel.binary).unknown
    except OSError as error:
        raise InputError(f"{error.strerror}; give --kernel a vmlinux or bzImage", path) from None
    except InputError as error:
        raise error.within(path) from None
    if unknown:
        # A module's own table may be too short to show a new layout, or the kernel may patch it
        # by a table that only in-tree modules are searched for.
        raise InputError(
            f"the layout of {', '.join(unknown)} in Linux {kernel.release} is not understood, so "
            "neither is what it does to its modules; upgrade bulkhead-rewrite",
            path,
        )
    return kernel


def _kernel_in(source: inputs.Source) -> bytes:
    found = inputs.examine(source, lambda _, code: code.elf)
    if isinstance(found, ArchiveKind):
        from ..files.archives.kernels import only_kernel

        return only_kernel(source, found)
    assert isinstance(found, bytes)  # a file that the user named is never passed over
    return found
