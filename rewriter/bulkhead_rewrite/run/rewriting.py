"""The public `rewrite` function: check the options, traverse the input, and commit the output."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ..errors import InputError
from ..files import changes, inputs, outputs
from ..patterns.catalog import catalog
from ..results.runs import RewriteResult, Skipped
from . import destinations, module_tree, parallel
from .choices import choose
from .confirmation import check_unchanged
from .exclusions import Exclusions
from .rewrite_job import RewriteJob
from .rewrite_traversal import RewriteTraversal, shared_error

if TYPE_CHECKING:
    from ..signing import Signer

    StrPath = str | os.PathLike[str]

_HALF_REHASHED = (
    "kCFI type hashes must change, and a file that stays unchanged could trap on the old ones; "
    "rewrite every file, or move those that --exclude and --keep-going leave out of the input"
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
    keep_going: bool = False,
    exclude: Sequence[str] = (),
    allow: StrPath | None = None,
    sign_hash: str | None = None,
    rehash: bool = False,
) -> RewriteResult:
    """Remove the privileged sequences from a kernel, a module or a directory of them.

    The output, by default PATH.bulkhead, appears whole or not at all. Nothing is written if a site
    is refused, which the result tells, or if InputError is raised. `policy`, a file or a directory
    of them, confines the modules that it is for. With `keep_going`, a file that is refused or
    cannot be read goes into the output unchanged, as do those that match a glob of `exclude`.
    `rehash` lets kCFI type hashes change, which is safe if the image and every module get it.
    """
    if in_place and output is not None:
        raise InputError("-o and --in-place exclude each other; give one")
    if in_place:
        destination = os.fspath(path)
    elif output is None:
        destination = outputs.default_destination(os.fspath(path))
    else:
        destination = os.fspath(output)
    if not (in_place or dry_run):
        read = (kernel, allow, policy, sign_key, sign_cert, *pattern_files)
        destinations.check(destination, destinations.Kind.CODE, read)
    consulted = changes.listings(kernel, modules)
    globs = (exclude,) if isinstance(exclude, str) else tuple(exclude)
    exclusions, known = Exclusions(os.fspath(path), globs), catalog(pattern_files)
    allow_list = None
    if allow is not None:
        from ..baselines.matching import AllowList

        allow_list = AllowList.read(allow, known.names)
    settings = choose(
        profiles,
        gates=gates,
        builtin_allow=builtin_allow,
        kernel=kernel,
        excerpts=excerpts,
        modules=modules,
        jobs=jobs,
        known=known,
        may_fail=partial(_may_fail, exclusions, keep_going),
    )
    settings = replace(settings, rehash=rehash)
    signer = choose_signer(sign_key, sign_command, sign_cert, sign_hash, unsigned)
    job = RewriteJob(settings, signer, unsigned, dry_run, keep_going, allow_list=allow_list)
    if policy is not None:
        from ..policy.policy_set import PolicySet

        job = replace(job, policies=PolicySet.read(os.fspath(policy)))

    with ExitStack() as stack:
        found, staging = _listed(
            stack, os.fspath(path), destination, in_place, dry_run, follow_links=select is None
        )
        has_tree = modules is not None
        linkages = module_tree.own_linkages(found.sources, settings.kernel, has_tree, jobs)
        job = stack.enter_context(_with_cache(job, cache, cache_size))
        traversal = RewriteTraversal(job, staging, linkages, exclusions, jobs, progress, in_place)
        traversal.visit_exporters_first(
            [source for source in found.sources if not select or any(map(select, source.paths))]
        )
        if not traversal.files and (traversal.errors or not traversal.excluded):
            raise _nothing_done(found, traversal.errors)
        result = RewriteResult(
            input=found.root.path,
            output=destination,
            profiles=tuple(settings.patterns.profiles),
            gates=gates,
            dry_run=dry_run,
            files=tuple(sorted(traversal.files, key=lambda file: file.path)),
            skipped=tuple(sorted([*found.skipped, *traversal.skipped])),
            builtin_allow=builtin_allow,
            kernel=settings.kernel.release if settings.kernel else None,
            reasons=settings.patterns.reasons,
            ungated=settings.patterns.ungated,
            keep_going=keep_going,
            errors=tuple(sorted(traversal.errors)),
            excluded=tuple(sorted(traversal.excluded)),
            unused_globs=tuple(glob for glob in globs if glob not in traversal.used_globs),
            allow=None if allow is None else os.fspath(allow),
        )
        # A policy's module may be among those that were left unchanged, which are named.
        is_accounted_for = any(file.confinement for file in traversal.files) or result.unprotected
        if job.policies and not is_accounted_for:
            raise job.policies.unused().within(found.root.path)
        if result.rehashed and result.unprotected:
            raise InputError(_HALF_REHASHED, found.root.path)
        if allow_list:
            stale = allow_list.stale(result.files, settings.patterns.names)
            result = replace(result, stale=stale)
        confirm = partial(check_unchanged, found, consulted, result, cache)
        if result.written:
            staging.commit(confirm)
        else:
            confirm()
    return result


def _listed(
    stack: ExitStack, path: str, destination: str, in_place: bool, dry_run: bool, follow_links: bool
) -> tuple[inputs.Input, outputs.Output]:
    """List the input, and open the output for as long as `stack` lasts."""
    if in_place and not dry_run:
        replacing = stack.enter_context(outputs.InPlace())
        return replacing.take(path, follow_links), replacing
    found = inputs.find(path, follow_links)
    output = outputs.Output() if dry_run else outputs.copy_of(found, destination)
    return found, stack.enter_context(output)


def _may_fail(exclusions: Exclusions, keep_going: bool, path: str) -> bool:
    """Whether a bad module under --modules is one of INPUT's, which the result will name."""
    root = exclusions.root
    if not inputs.is_within(path, root):
        return False
    below = os.path.relpath(os.path.realpath(path), os.path.realpath(root))
    return keep_going or bool(exclusions.matching([os.path.join(root, below)]))


def _nothing_done(found: inputs.Input, errors: Sequence[Skipped]) -> InputError:
    if not errors:
        return found.nothing_found()
    first = min(errors)
    count = sum(error.reason == first.reason for error in errors)
    return shared_error(first.reason, first.path, count)


def choose_signer(
    key: StrPath | None,
    command: str | None,
    certificate: StrPath | None,
    digest: str | None,
    unsigned: bool,
) -> Signer | None:
    """Return the signer that the options name, or None if they name none."""
    if key is None and command is None and certificate is None and digest is None:
        return None
    if unsigned:
        raise InputError("--unsigned excludes the --sign options; give one or the other")
    from ..signing import Signer

    return Signer.choose(key, command, certificate).with_digest(digest)


@contextmanager
def _with_cache(
    job: RewriteJob, directory: StrPath | None, size: int | None
) -> Iterator[RewriteJob]:
    if directory is None or job.dry_run:
        yield job
        return
    from .cache import opened

    signing = job.signer.identity if job.signer else f"unsigned={job.unsigned}"
    with opened(os.fspath(directory), size, job.settings, signing) as cache:
        yield replace(job, cache=cache)
