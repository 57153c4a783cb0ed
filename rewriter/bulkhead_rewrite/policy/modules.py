"""The module files that policies are about, and their BTF."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..base import named_files
from ..confine import gate_table
from ..confine.identity import unpacked
from ..errors import InputError, file_errors
from ..files.inputs import find
from ..formats import btf, elf
from ..formats.btf import Btf
from ..formats.elf import Elf
from ..formats.modinfo import modinfo
from ..load.target_kernel import TargetKernel
from .model import module_name

_SUFFIX = re.compile(r"\.ko(\.gz|\.xz|\.zst)?$")


@dataclass(frozen=True)
class ModuleFile:
    """A module on disk, as linked or as confined."""

    path: str
    file: Elf  # without compression and signature
    described: Btf | None = None  # types that were made for it just now

    @classmethod
    def read(cls, path: str) -> "ModuleFile":
        """Read a .ko file, which may be compressed and signed."""
        with file_errors(path):
            file = Elf(unpacked(named_files.read(path)))
            if file.type != elf.ET_REL or not file.find(".modinfo"):
                raise InputError("not a kernel module; give a .ko file or a directory of them")
        return cls(path, file)

    @cached_property
    def name(self) -> str:
        """The name in .modinfo or else that of the file, as the kernel spells it."""
        in_path = _SUFFIX.sub("", os.path.basename(self.path))
        name = module_name(modinfo(self.file).get("name", in_path))
        if not re.fullmatch(r"\w{1,55}", name, re.ASCII):  # it becomes the name of a file
            raise InputError(f"{name!r} is no name for a module; build it again", self.path)
        return name

    @property
    def depends(self) -> list[str]:
        """The modules from which this one imports directly."""
        names = modinfo(self.file).get("depends", "").split(",")
        return [module_name(name) for name in names if name]

    @property
    def is_confined(self) -> bool:
        return self.file.find(gate_table.SECTION) is not None

    @cached_property
    def imports(self) -> frozenset[str]:
        """The names of the module's undefined symbols."""
        (undefined,) = (self.file.symbols["shndx"] == elf.SHN_UNDEF).nonzero()
        return frozenset(map(self.file.symbol_name, undefined.tolist())) - {""}

    @cached_property
    def exports(self) -> frozenset[str]:
        """The names that the module exports to other modules."""
        return frozenset(
            name.decode() for name in re.findall(rb"\0__ksymtab_(\w+)", self.file.symbol_names)
        )

    @cached_property
    def aliases(self) -> dict[str, list[str]]:
        """All names at each function's address. BTF knows init_module by another name."""
        by_place: dict[elf.Place, list[str]] = {}
        for symbol in self.file.all_symbols():
            if symbol.type == elf.STT_FUNC:
                by_place.setdefault(symbol.place, []).append(symbol.name)
        return {name: names for names in by_place.values() for name in names}

    def btf(self, base: Btf | None) -> Btf:
        """Read the module's types from its .BTF section, or else from NAME.btf beside it."""
        if self.described:
            return self.described
        if section := self.file.find(".BTF"):
            with file_errors(self.path):
                return Btf(self.file.content(section), base)
        if os.path.exists(self._btf_beside):
            return read_btf(self._btf_beside, base)
        remedy = "run" if self.file.find(".debug_info") else "build it with CFLAGS_MODULE=-g, run"
        raise InputError(f"it has no BTF; {remedy} `pahole -J` on it and try again", self.path)

    @property
    def _btf_beside(self) -> str:
        return _SUFFIX.sub("", self.path) + ".btf"

    def with_btf(self) -> "ModuleFile":
        """Return the module with types, which pahole makes from its DWARF if need be."""
        has_btf = self.file.find(".BTF") or os.path.exists(self._btf_beside)
        if has_btf:
            return self
        self.require_unconfined()
        if not self.file.find(".debug_info"):
            raise InputError("it has no BTF or DWARF; build it with CFLAGS_MODULE=-g", self.path)
        if not (pahole := shutil.which("pahole")):
            raise InputError("it has no BTF; install pahole, which makes that", self.path)
        with tempfile.TemporaryDirectory() as scratch, file_errors(self.path):
            module, types = Path(scratch, "module.ko"), Path(scratch, "module.btf")
            module.write_bytes(self.file.data)
            done = subprocess.run(
                [pahole, f"--btf_encode_detached={types}", module], capture_output=True
            )
            if done.returncode or not types.exists():
                raise InputError("pahole cannot read its DWARF; build it again with -g")
            return replace(self, described=Btf(types.read_bytes()))

    def require_built_for(self, kernel: TargetKernel) -> None:
        """Raise InputError for a module of another release, whose types the kernel's are not."""
        with file_errors(self.path):
            kernel.check_release(self.file)

    def require_unconfined(self) -> None:
        """Raise InputError for a confined module, whose boundary can no longer be found."""
        if self.is_confined:
            raise InputError("it is confined already; give the module as it was linked", self.path)


def read_all(paths: Iterable[str], may_override: bool = True) -> dict[str, ModuleFile]:
    """Read module files and directories of them, by name. A later path may override an earlier."""
    modules: dict[str, ModuleFile] = {}
    for path in paths:
        found = {} if may_override else modules
        listing = find(path)
        files = [s.path for s in listing.sources if _SUFFIX.search(s.path) or s.path == path]
        if not files:
            raise InputError("holds no module; give a .ko file", path)
        for module in map(ModuleFile.read, files):
            if (first := found.setdefault(module.name, module)) is not module:
                raise InputError(f"{first.path} is {module.name} too; give one", module.path)
        modules |= found
    return dict(sorted(modules.items()))


def read_btf(path: str, base: Btf | None = None) -> Btf:
    """Read a bare BTF file such as /sys/kernel/btf/vmlinux, or an ELF file's .BTF section."""
    with file_errors(path):
        data = named_files.read(path, pipe=True)
        if data.startswith(elf.MAGIC) and (section := (file := Elf(data)).find(".BTF")):
            data = file.content(section)
        if not data.startswith(btf.MAGIC):
            raise InputError("holds no BTF; give a file that pahole has made or added to")
        return Btf(data, base)
