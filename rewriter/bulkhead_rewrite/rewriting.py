"""Rewrite a file or a directory: unwrap, edit, wrap again, sign, and write only if all is well."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from . import engine, inputs, module_tree, outputs, parallel
from .containers import ArchiveKind, Unwrapped, unwrap
from .errors import InputError
from .extents import Data
from .findings import Settings
from .formats.elf import Elf
from .patterns import catalog
from .program.host import imports_of
from .program.linkage import Linkage, read_linkage
from .results import FileRewrite, RewriteResult, SignatureFate, Skipped
from .settings import choose

if TYPE_CHECKING:
    from .cache import Cache
    from .confine.terms import Policies, Terms
    from .signing import Signer

    StrPath = str | os.PathLike[str]
    _Stage = Callable[[inputs.Source, Data], None]

_PROGRAM = (
    "a program or library, which can only be audited: unlike a kernel's, its tables do not list "
    "every jump target, so no edit can be shown safe; change its source, or give a kernel or module"
)


def rewrite(
    path: StrPath,
    output: StrPath | None = None,
    *,
    in_place: bool = False,
    dry_run: bool = False,
    gates: bool = True,
    sign_key: StrPath | None = None,
    sign_cert: StrPath | None = None,
    sign_command: str | None = None,
    unsigned: bool = False,
    profiles: Sequence[str] = ("default",),
    kernel: StrPath | None = None,
    modules: StrPath | None = None,
    builtin_allow: bool = True,
    excerpts: bool = False,
    select: Callable[[str], bool] | None = None,
    cache: StrPath | None = None,
    cache_size: int | None = None,
    jobs: int | None = None,
    progress: parallel.Progress | None = None,
    policy: StrPath | None = None,
    pattern_files: Sequence[StrPath] = (),
) -> RewriteResult:
    """Remove the privileged sequences from a kernel, a module or a directory of them.

    The output, by default PATH.bulkhead, appears whole or not at all. Nothing is written if a site
    is refused, which the result tells, or if InputError is raised. `policy`, a file or a directory
    of them, confines the modules that it is for.
    """
    if in_place and output is not None:
        raise InputError("-o and --in-place exclude each other; give one")
    settings = choose(
        profiles,
        gates=gates,
        builtin_allow=builtin_allow,
        kernel=kernel,
        excerpts=excerpts,
        modules=modules,
        jobs=jobs,
        known=catalog(pattern_files),
    )
    job = _Job(settings, _signer(sign_key, sign_command, sign_cert, unsigned), unsigned, dry_run)
    if policy is not None:
        from .confine.terms import Policies

        job = replace(job, policies=Policies.read(os.fspath(policy)))
    found = inputs.find(os.fspath(path))
    if in_place and not dry_run and outputs.remove_leftovers(found):
        found = inputs.find(found.root.path)
    linkages = module_tree.own_linkages(found.sources, settings.kernel, modules is not None, jobs)
    if select:
        found = replace(found, sources=tuple(s for s in found.sources if any(map(select, s.paths))))
    if in_place:
        destination = found.root.path
    elif output is None:
        destination = outputs.default_destination(found.root.path)
    else:
        destination = os.fspath(output)

    with (
        _with_cache(job, cache, cache_size) as job,
        _output(found, destination, in_place, dry_run) as staging,
    ):
        tour = _Tour(job, jobs, progress, list(found.skipped))
        tour.visit_exporters_first(found.sources, linkages, staging.stage)
        if not tour.files:
            raise found.nothing_found()
        if job.policies and not any(file.confinement for file in tour.files):
            raise job.policies.unused().within(found.root.path)

        result = RewriteResult(
            input=found.root.path,
            output=destination,
            profiles=tuple(settings.patterns.profiles),
            gates=gates,
            dry_run=dry_run,
            files=tuple(sorted(tour.files, key=lambda file: file.path)),
            skipped=tuple(sorted(tour.skipped)),
            builtin_allow=builtin_allow,
            kernel=settings.kernel.release if settings.kernel else None,
            reasons=settings.patterns.reasons,
            ungated=settings.patterns.ungated,
        )
        if result.written:
            staging.commit()
    return result


@dataclass
class _Tour:
    """Takes a job through files and into archives, and gathers the results."""

    job: _Job
    jobs: int | None
    progress: parallel.Progress | None
    skipped: list[Skipped]
    files: list[FileRewrite] = field(default_factory=list)

    def visit_exporters_first(
        self,
        sources: Sequence[inputs.Source],
        linkages: dict[inputs.Source, Linkage],
        stage: _Stage,
    ) -> None:
        """A rewrite moves a module's exports, and its importers must see where they end up."""
        settings = self.job.settings

        def stage_and_follow(source: inputs.Source, data: Data) -> None:
            if settings.kernel and source in linkages and linkages[source].exports:
                moved = read_linkage(unwrap(data[:]).elf, settings.kernel)
                linkages[source] = moved or linkages[source]
            stage(source, data)

        for wave in module_tree.in_waves(sources, linkages):
            exports = {**settings.module_exports, **module_tree.merged(linkages.values())}
            self.job = replace(self.job, settings=replace(settings, module_exports=exports))
            self.visit(wave, stage_and_follow)

    def visit(self, sources: Sequence[inputs.Source], stage: _Stage) -> None:
        archives = {}
        with closing(parallel.each(self.job.run, sources, self.jobs, self.progress)) as outcomes:
            for source, outcome in outcomes:
                if isinstance(outcome, ArchiveKind):
                    archives[source] = outcome
                elif isinstance(outcome, InputError | Skipped):
                    self._pass_over(source, outcome)
                elif outcome is not None:
                    file, new_bytes = outcome
                    for path in source.paths:
                        self.files.append(replace(file, path=path))
                        self.skipped += [Skipped(path, gap) for gap in file.after.gaps]
                    if new_bytes is not None:
                        stage(source, new_bytes)
        for source in filter(archives.__contains__, sources):
            self._visit_archive(source, archives[source], stage)

    def _visit_archive(self, source: inputs.Source, kind: ArchiveKind, stage: _Stage) -> None:
        from .archives import nesting

        known = len(self.files)
        with nesting.opened(source, kind, parallel.cores(self.jobs)) as inside:
            if inside.remedy and any(map(inputs.may_hold_code, inside.sources)):
                raise InputError(nesting.not_rewritable(kind, inside.remedy), source.path)
            self.skipped += inside.skipped
            self.visit(inside.sources, inside.stage)
            if len(self.files) == known:
                self._pass_over(source, nesting.without_code(source, kind))
            elif inside.changed and not any(file.refusals for file in self.files):
                stage(source, inside.rebuilt())

    def _pass_over(self, source: inputs.Source, why: InputError | Skipped) -> None:
        if isinstance(why, InputError):
            raise why
        self.skipped += [replace(why, path=path) for path in source.paths]


@dataclass(frozen=True)
class _Job:
    """What is done to each file. It writes no output, so a worker can be killed at any time."""

    settings: Settings
    signer: Signer | None
    unsigned: bool
    dry_run: bool
    cache: Cache | None = None
    policies: Policies | None = None

    def run(
        self, source: inputs.Source
    ) -> tuple[FileRewrite, bytes | None] | ArchiveKind | Skipped | None:
        def work(data: bytes, code: Unwrapped) -> tuple[FileRewrite, bytes | None]:
            if source.may_be_program and code.is_program:
                raise InputError(_PROGRAM)
            return self._rewrite(source.path, data, code)

        return inputs.examine(source, work)

    def _rewrite(self, path: str, data: bytes, code: Unwrapped) -> tuple[FileRewrite, bytes | None]:
        terms = self.policies.terms_for(code.elf) if self.policies else None
        if self.cache:
            offsets = self.settings.module_exports
            names = imports_of(Elf(code.elf)).values() if offsets else ()
            imports = {name: offsets[name] for name in names if name in offsets}
            cache = self.cache.given(terms) if terms else self.cache
            return cache.through(path, data, imports, lambda: self._edit(path, data, code, terms))
        return self._edit(path, data, code, terms)

    def _edit(
        self, path: str, data: bytes, code: Unwrapped, terms: Terms | None
    ) -> tuple[FileRewrite, bytes | None]:
        if terms:
            from .confine.pipeline import confine_elf

            edited = confine_elf(code.elf, terms, self.settings)
        else:
            edited = engine.rewrite_elf(code.elf, self.settings)
        must_change = bool(edited.refusals) or edited.output != code.elf
        signature = self._fate_of_signature(code, must_change)
        if edited.after.incomplete and not edited.refusals:
            raise InputError(f"the result could not be shown clean: {'; '.join(edited.after.gaps)}")

        sha256 = hashlib.sha256(data).hexdigest()
        new_bytes, output_sha256 = None, None if must_change else sha256
        if must_change and not edited.refusals:
            new_bytes = code.rewrap(edited.output, self.signer)
            output_sha256 = hashlib.sha256(new_bytes).hexdigest()
        file = FileRewrite(
            path=path,
            sha256=sha256,
            output_sha256=output_sha256,
            format=code.format,
            signature=signature,
            before=edited.before,
            after=edited.after,
            edits=edited.edits,
            refusals=edited.refusals,
            confinement=edited.confinement,
        )
        return file, new_bytes

    def _fate_of_signature(self, code: Unwrapped, must_change: bool) -> SignatureFate:
        if must_change and self.signer and code.signable:
            return "signed"
        if not code.signed:
            return "none"
        if not must_change:
            return "kept"
        if self.unsigned:
            return "removed"
        if self.dry_run:  # the plan is worth seeing before one goes looking for a key
            return "undecided"
        raise InputError(
            "it is signed, and rewriting voids the signature; "
            "sign it anew with --sign-key KEY --sign-cert CERT, or drop it with --unsigned"
        )


def _signer(
    key: StrPath | None, command: str | None, certificate: StrPath | None, unsigned: bool
) -> Signer | None:
    if key is None and command is None and certificate is None:
        return None
    if unsigned:
        raise InputError("--unsigned excludes the --sign options; give one or the other")
    from .signing import Signer

    return Signer.choose(key, command, certificate)


@contextmanager
def _with_cache(job: _Job, directory: StrPath | None, size: int | None) -> Iterator[_Job]:
    if directory is None or job.dry_run:
        yield job
        return
    from .cache import opened

    signing = job.signer.identity if job.signer else f"unsigned={job.unsigned}"
    with opened(os.fspath(directory), size, job.settings, signing) as cache:
        yield replace(job, cache=cache)


def _output(found: inputs.Input, destination: str, in_place: bool, dry_run: bool) -> outputs.Output:
    if dry_run:
        return outputs.Output()
    return outputs.InPlace() if in_place else outputs.copy_of(found, destination)
