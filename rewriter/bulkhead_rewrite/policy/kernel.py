"""What deriving a policy needs to know about the kernel that the modules will run on."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError, file_errors
from ..formats.btf import Btf
from ..load.target_kernel import TargetKernel
from .analysis.types import Types
from .model import Policy, Rule

_ALWAYS = ("page:cache", "page:anon", "data:__this_module")
_CLASSES = ("page:other", "percpu:dynamic")
_LEA = b"\x8d"
_RIP_RELATIVE_MASK, _RIP_RELATIVE = 0xC7, 0x05  # of a ModRM byte


class Kernel:
    """A kernel image with its BTF."""

    def __init__(self, path: str, image: TargetKernel) -> None:
        self.image, self._binary = image, image.binary
        with file_errors(path):
            if not (section := self._binary.elf.find(".BTF")):
                raise InputError("it has no BTF; build it with CONFIG_DEBUG_INFO_BTF")
            self.types = Types(Btf(self._binary.elf.content(section)))

    def variable(self, name: str) -> str | None:
        """Return the target that names an exported variable, or None if there is no such export."""
        if (address := self.image.exports.get(name)) is None:
            return None
        # An offset in the per-CPU area is small, and an address in the image is negative.
        return f"percpu:{name}" if address >= 0 else f"data:{name}"

    def is_function(self, export: str) -> bool:
        return self._binary.is_code(self.image.exports.get(export, 0))

    def aliases(self, export: str) -> list[str]:
        """Return all names of an exported function."""
        return self._binary.symbols.names_at(self.image.exports[export])

    def has(self, target: str) -> bool:
        """Tell whether this build has the function or the variable after which a target is named.

        The tables name what any version or configuration may have.
        """
        kind, _, name = target.partition(":")
        is_symbol = kind in ("kmalloc", "vmalloc", "alloc_percpu", "page", "data", "percpu")
        return not is_symbol or target in _ALWAYS or ":" in name or name in self._names

    def unknown_rules(self, policy: Policy) -> Iterator[tuple[Rule, str]]:
        """Yield each rule of the user's that names no symbol of this build, with a message."""
        named = [(rule, target, target) for rule, target in policy.granted]
        named += ((rule, name, f"data:{name}") for name, rule in policy.calls.items())
        for rule, name, target in named:
            if not rule.origin and target not in _CLASSES and not self.has(target):
                yield rule, f"this kernel has no {name}, so the rule allows nothing"

    @cached_property
    def _names(self) -> set[str]:
        symbols = self._binary.symbols
        found = (name for at in set(symbols.addresses.tolist()) for name in symbols.names_at(at))
        return {name.partition(".")[0] for name in found}

    @cached_property
    def callbacks(self) -> list[list[str]]:
        """All names of each function whose address the kernel takes, except to export it."""
        binary = self._binary
        text = binary.region_named(".text")
        starts = binary.symbols.addresses
        starts = starts[(text.start <= starts) & (starts < text.end)] if text else starts[:0]
        taken = [starts[np.isin(starts, values)] for values in self._possible_addresses()]
        return [binary.symbols.names_at(at) for at in np.unique(np.concatenate(taken)).tolist()]

    def _possible_addresses(self) -> list[NDArray[np.int64]]:
        found = []
        for region in self._binary.regions:
            content = self._binary.bytes_of(region)
            if not region.section.is_code:
                found.append(content[: len(content) // 8 * 8].view("<i8"))
                continue
            after = np.flatnonzero(content[:-6] == _LEA[0]) + 1
            fields = after[content[after] & _RIP_RELATIVE_MASK == _RIP_RELATIVE] + 1
            found.append(self._binary.rel32_targets(fields + region.start))
            # An immediate may start at any byte. Its last byte says whether it is in the image.
            last = np.flatnonzero(content[3:] & 0xF0 == 0x80)
            found.append(self._binary.integers_at(last + region.start, 4))
        return found
