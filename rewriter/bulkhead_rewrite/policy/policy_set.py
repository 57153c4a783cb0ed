"""The policies that `rewrite --policy` names, and which module each is for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from ..confine.rules import BoundaryRules
from ..errors import InputError
from ..formats import elf
from ..formats.elf import Elf
from ..formats.modinfo import modinfo
from . import imports
from .model import Policy
from .reader import load_all


@dataclass(frozen=True)
class PolicySet:
    """One policy file or a directory of them, reduced to what confining needs."""

    path: str
    is_directory: bool
    by_module: Mapping[str, BoundaryRules]

    @classmethod
    def read(cls, path: str) -> "PolicySet":
        """Parse every policy in full, so that an error in a grant is reported too."""
        by_module = {name: _boundary_rules(policy) for name, policy in load_all(path).items()}
        return cls(path, os.path.isdir(path), by_module)

    def rules_for(self, data: bytes) -> BoundaryRules | None:
        """Return the rules for an ELF file, or None unless it is a module that has a policy."""
        file = Elf(data)
        name = modinfo(file).get("name", "") if file.type == elf.ET_REL else ""
        return self.by_module.get(name)

    def unused(self) -> InputError:
        """Return the error for a run that confined nothing, which must not pass for a success."""
        if self.is_directory:
            problem = f"no policy in {self.path} is for it; make one with `policy generate`"
        else:
            (name,) = self.by_module
            problem = f"{self.path} is for the module {name}, which is not here; give that module"
        return InputError(problem)


def _boundary_rules(policy: Policy) -> BoundaryRules:
    for name in policy.inline:
        imports.require_inline(policy, name)
    return BoundaryRules(
        module=policy.module,
        sha256=policy.sha256,
        entries=tuple(sorted(policy.entries)),
        exits=tuple(sorted(policy.exits)),
        inline=tuple(sorted(policy.inline)),
        is_checked=policy.is_checked,
        path=policy.path,
    )
