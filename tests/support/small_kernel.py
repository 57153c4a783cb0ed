"""A small kernel built from Debian's source, for the tests that need a build tree."""

import hashlib
import shutil
from contextlib import contextmanager
from pathlib import Path

from support import apt, kbuild
from support.cache import BUILD, filled, locked
from support.process import run

SOURCE = "linux-source-6.1"
FRAGMENT = Path(__file__).with_suffix(".config")


def vmlinux() -> Path:
    """The kernel as linked, with symbols and relocations. Shared: copy before changing it."""
    return _built() / "vmlinux.pristine"


def bzimage() -> Path:
    """The same kernel, packed, with an EFI stub. Shared too."""
    return _built() / "bzImage.pristine"


def headers() -> Path:
    """The build's output directory, to build external modules against. Change nothing in it."""
    return _built()


def release() -> str:
    return (_built() / "include/config/kernel.release").read_text().strip()


def build_module(source: Path, directory: Path) -> Path:
    """Build a copy of `source` in the new `directory`, and return its one .ko, unsigned."""
    shutil.copytree(source, directory)
    kbuild.make(_built(), f"M={directory}", "modules")
    (module,) = directory.glob("*.ko")
    return module


def signing_key() -> Path:
    """The private key and certificate that the build made, and that the kernel trusts."""
    return _built() / "certs/signing_key.pem"


@contextmanager
def build_tree():
    """The build's output directory for the caller alone, its vmlinux as the linker left it.

    A copy would not do: Kbuild rebuilds everything in a tree that has moved.
    """
    tree = _built()
    with locked(tree / "in-use"):
        shutil.copy(tree / "vmlinux.pristine", tree / "vmlinux")
        yield tree


def _built() -> Path:
    def compile_into(tree):
        kbuild.make(_source(), f"O={tree}", "tinyconfig")
        _apply_fragment(tree)
        kbuild.make(tree, "modules")
        kbuild.make(tree, "bzImage")
        shutil.copy(tree / "arch/x86/boot/bzImage", tree / "bzImage.pristine")
        shutil.copy(tree / "vmlinux", tree / "vmlinux.pristine")

    digest = hashlib.sha256(FRAGMENT.read_bytes()).hexdigest()[:12]
    return filled(BUILD / "small-kernel" / digest, compile_into)


def _source() -> Path:
    def extract(tree):
        archive = apt.unpack(SOURCE) / "usr/src" / f"{SOURCE}.tar.xz"
        run("tar", "-I", "xz -T0", "-xf", archive, "-C", tree, "--strip-components=1")

    return filled(BUILD / "small-kernel" / "source", extract)


def _apply_fragment(tree: Path) -> None:
    config = tree / ".config"
    run(_source() / "scripts/kconfig/merge_config.sh", "-m", config, FRAGMENT, cwd=tree)
    kbuild.make(tree, "olddefconfig")
    # Kconfig drops an option without a word when its dependencies are not met.
    wanted = {line for line in FRAGMENT.read_text().splitlines() if line.startswith("CONFIG_")}
    if dropped := wanted - set(config.read_text().splitlines()):
        raise RuntimeError(f"{FRAGMENT.name}: Kconfig dropped {', '.join(sorted(dropped))}")
