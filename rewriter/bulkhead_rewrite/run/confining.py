"""From linked modules to confined ones and their locked policy, in one output directory."""

import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from ..errors import InputError, file_errors
from ..files import outputs
from ..policy import facts, locked, writer
from ..policy.derive import Derived
from ..policy.model import Policy
from ..policy.modules import ModuleFile, read_all
from ..results.runs import RewriteResult

MODULES, POLICIES, LOCKED = "modules", "policies", "policy"
Rewrite = Callable[
    [Path, Path, Path], RewriteResult
]  # given the input, the output and the policies


def write(
    destination: str,
    linked: Mapping[str, ModuleFile],
    derived: Derived,
    rewrite: Rewrite,
    others: Mapping[str, Policy],
    tree: Mapping[str, ModuleFile],
) -> None:
    """Write the modules, their policies and the locked policy, either all or none.

    `others` are bound policies to lock as well, for modules in `tree`.
    """
    with outputs.Output() as output, tempfile.TemporaryDirectory() as scratch:
        root = Path(output.staging_name(destination))
        with file_errors(destination, "write"):
            (root / POLICIES).mkdir(parents=True)
            copies = {Path(scratch, f"{name}.ko"): module for name, module in linked.items()}
            for copy, module in copies.items():
                copy.write_bytes(module.file.data)
        policies = {
            it.module: replace(it, path=str(root / POLICIES / Path(it.path).name))
            for it in derived.policies
        }
        writer.save(policies.values(), {str(root / POLICIES / facts.FILE): derived.facts.as_text()})
        try:
            _require_written(rewrite(Path(scratch), root / MODULES, root / POLICIES))
            confined = {**tree, **read_all([str(root / MODULES)])}
            text = locked.compile_policies({**others, **policies}, confined)
        except InputError as error:
            known = {str(copy): module.path for copy, module in copies.items()}
            path = known.get(error.path or "", (error.path or "").replace(str(root), destination))
            raise InputError(error.problem, path or None) from None
        with file_errors(destination, "write"):
            (root / LOCKED).write_text(text)
            os.chmod(root / MODULES, root.stat().st_mode)
        output.commit()


def _require_written(result: RewriteResult) -> None:
    for failure in result.errors:
        raise InputError(failure.reason, failure.path)
    for file in result.files:
        if file.refusals:
            problem = "a sequence in it cannot be removed; run `rewrite` on it to see why"
            raise InputError(problem, file.path)
