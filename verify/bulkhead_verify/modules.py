"""Modules by name, with what each needs loaded first.

Dependencies come from the modules themselves, since a tree that was unpacked from a package or
has just been rewritten may have no modules.dep.
"""

import gzip
import lzma
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from bulkhead_verify.errors import SetupError

_FILE_NAME = re.compile(r"(.+)\.ko(\.gz|\.xz|\.zst)?")

# The .modinfo string that modpost writes, which `retpoline=`, `intree=` or `name=` follows.
_DEPENDS = re.compile(rb"depends=([\w,-]*)\0+[a-z_]+=")


@dataclass(frozen=True)
class Module:
    name: str
    elf: bytes
    depends: tuple[str, ...]

    @classmethod
    def read(cls, path: Path) -> "Module":
        elf = _decompressed(path)
        found = _DEPENDS.search(elf)
        depends = found[1].decode().split(",") if found else []
        return cls(module_name(path), elf, tuple(_canonical(name) for name in depends if name))


class ModuleTree:
    """The modules under some directories. A later directory overrides an earlier one."""

    def __init__(self, *directories: Path) -> None:
        self.paths = {
            module_name(path): path
            for directory in directories
            for path in sorted(directory.rglob("*.ko*"))
            if _FILE_NAME.fullmatch(path.name)
        }
        self.built_in = {
            module_name(Path(line))
            for directory in directories
            for listing in directory.glob("modules.builtin")
            for line in listing.read_text().split()
        }

    def with_dependencies(self, names: Iterable[str]) -> list[Module]:
        """The named modules and all that they need, in load order. Built-in ones are left out."""
        ordered: list[Module] = []
        seen = set(self.built_in)

        def visit(name: str) -> None:
            if name in seen:
                return
            seen.add(name)
            if name not in self.paths:
                raise SetupError(f"module {name} is neither in the module tree nor built in")
            module = Module.read(self.paths[name])
            for dependency in module.depends:
                visit(dependency)
            ordered.append(module)

        for name in names:
            visit(_canonical(name))
        return ordered


def module_name(path: Path) -> str:
    """The name that the kernel knows a module file by."""
    return _canonical(path.name.partition(".ko")[0])


def _canonical(name: str) -> str:
    return name.replace("-", "_")


def _decompressed(path: Path) -> bytes:
    stored = path.read_bytes()
    match path.suffix:
        case ".gz":
            return gzip.decompress(stored)
        case ".xz":
            return lzma.decompress(stored)
        case ".zst":
            import zstandard

            return zstandard.ZstdDecompressor().decompressobj().decompress(stored)
        case _:
            return stored
