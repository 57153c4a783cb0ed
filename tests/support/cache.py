"""Directories that are filled once, however many test processes ask for them."""

import fcntl
import shutil
from contextlib import contextmanager
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
BUILD = CHECKOUT / "build"


def filled(directory: Path, fill) -> Path:
    """Return `directory`, first calling `fill(directory)` unless an earlier call finished.

    It is filled under its final name because build trees record their own path.
    """
    directory.parent.mkdir(parents=True, exist_ok=True)
    done = directory.with_name(directory.name + ".done")
    with locked(directory.with_name(directory.name + ".lock")):
        if not (done.exists() and directory.is_dir()):
            done.unlink(missing_ok=True)
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            fill(directory)
            done.touch()
    return directory


@contextmanager
def locked(path: Path):
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
