"""Audit files and directories."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from . import engine, inputs, parallel
from .containers import Unwrapped
from .errors import InputError
from .findings import Settings
from .results import AuditResult, FileAudit, Skipped
from .settings import choose


def audit(
    *paths: str | os.PathLike[str],
    profiles: Sequence[str] = ("default",),
    only: Sequence[str] = (),
    kernel: str | os.PathLike[str] | None = None,
    builtin_allow: bool = True,
    allow: str | os.PathLike[str] | None = None,
    baseline: str | os.PathLike[str] | None = None,
    excerpts: bool = False,
    jobs: int | None = None,
    progress: parallel.Progress | None = None,
) -> AuditResult:
    """Find every privileged sequence in the given kernels, modules and directories.

    A file that cannot be scanned does not stop the others: it is listed in the result's `errors`.
    Raises InputError if a path does not exist, a name is unknown or nothing could be scanned.
    """
    if not paths:
        raise InputError("nothing to audit; give a file or a directory")
    settings = choose(profiles, only, builtin_allow=builtin_allow, kernel=kernel, excerpts=excerpts)
    acceptance = _acceptance(allow, baseline)
    found = [inputs.find(path) for path in dict.fromkeys(os.fspath(path) for path in paths)]
    sources = {source for each in found for source in each.sources}

    files: dict[str, FileAudit] = {}
    skipped = {entry for each in found for entry in each.skipped}
    errors: dict[str, Skipped] = {}
    work = partial(_audit_file, settings=settings)
    with closing(parallel.each(work, list(sources), jobs, progress)) as outcomes:
        for source, outcome in outcomes:
            for path in source.paths:
                if isinstance(outcome, FileAudit):
                    files[path] = replace(outcome, path=path)
                    skipped.update(Skipped(path, gap) for gap in outcome.scan.gaps)
                elif isinstance(outcome, Skipped):
                    skipped.add(replace(outcome, path=path))
                elif isinstance(outcome, InputError):
                    errors[path] = Skipped(path, outcome.problem)

    for each in _without_code(found, examined=files.keys() | errors.keys()):
        errors[each.root.path] = Skipped(each.root.path, each.nothing_found().problem)
    if not files:
        first = min(errors.values())
        raise InputError(first.reason, first.path)
    result = AuditResult(
        inputs=tuple(each.root.path for each in found),
        profiles=tuple(settings.patterns.profiles),
        patterns=tuple(settings.patterns.names),
        files=tuple(files[path] for path in sorted(files)),
        skipped=tuple(sorted(skipped)),
        errors=tuple(sorted(errors.values())),
        builtin_allow=builtin_allow,
        kernel=settings.kernel.release if settings.kernel else None,
    )
    return acceptance(result)


def _acceptance(
    allow: str | os.PathLike[str] | None, baseline: str | os.PathLike[str] | None
) -> Callable[[AuditResult], AuditResult]:
    if allow is None and baseline is None:
        return lambda result: result
    from .acceptance import Acceptance

    return Acceptance.read(allow, baseline).apply


def _audit_file(source: inputs.Source, settings: Settings) -> FileAudit | Skipped | None:
    def scan(data: bytes, code: Unwrapped) -> FileAudit:
        sha256 = hashlib.sha256(data).hexdigest()
        result = engine.audit_elf(code.elf, settings)
        return FileAudit(source.path, sha256, code.format, code.signed, result)

    return inputs.examine(source, scan)


def _without_code(found: Iterable[inputs.Input], examined: set[str]) -> list[inputs.Input]:
    return [each for each in found if examined.isdisjoint(source.path for source in each.sources)]
