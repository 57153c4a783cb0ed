"""The `policy check` command, which reviews policies against the modules that they are for."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING

from .. import options
from . import shared

if TYPE_CHECKING:
    from ...policy import Policy
    from ...policy.analysis.types import Types
    from ...policy.facts import Facts
    from ...policy.survey import Survey

_MOST_SITES = 5


def parser() -> options.Parser:
    parser = shared.new_parser(
        "check",
        "Find what is stale, forbidden or coarse, and measure what is covered.",
        "bound --linked linked",
        "exit status:\n  0  no problem\n  1  a problem, or with --strict a caution\n  2  error\n",
    )
    shared.add_policies(parser)
    shared.add_paths(parser, "--linked", "the modules as linked")
    parser.add_argument("--strict", action="store_true", help="fail on cautions too")
    parser.add_argument("--sites", action="store_true", help="list every site that is not covered")
    shared.add_kernel(parser, "the kernel, whose types let more sites be understood")
    shared.add_base(parser)
    parser.set_defaults(run=run)
    return parser


def run(arguments: argparse.Namespace) -> int:
    """Print each problem and caution. Return 1 for a problem, or with --strict for a caution."""
    from ...policy import facts, survey
    from ...policy.check import Diagnostic, check

    policies = shared.read_policies(arguments.policies)
    linked = shared.modules_of(policies, arguments.linked)
    kernel = shared.read_kernel(arguments) if arguments.kernel else None
    types = kernel.types if kernel else _kernel_types(arguments)
    base, known = types.btf if types else None, facts.beside(policies.values())
    surveys = survey.survey_all({name: linked[name] for name in policies}, types)
    lines, problems, cautions = [], 0, 0
    for name, policy in sorted(policies.items()):
        if policy.sha256:
            known.require_for(policy)
        unknown = kernel.unknown_rules(policy) if kernel else ()
        found = check(policy, linked[name], base)
        found += (Diagnostic(rule.remarks.line, False, text) for rule, text in unknown)
        for line, is_problem, text in found:
            place = f"{policy.path}:{line}" if line else policy.path
            lines.append(f"{place}: {'problem' if is_problem else 'caution'}: {text}")
        problems += sum(each.is_problem for each in found)
        cautions += sum(not each.is_problem for each in found)
        if not any(each.is_problem for each in found):
            lines += _measures(policy, surveys[name], known, arguments.sites)
    counts = (
        shared.counted(problems, "problem", "problems"),
        shared.counted(cautions, "caution", "cautions"),
    )
    shared.show(
        [*lines, f"{shared.counted(len(policies), 'policy', 'policies')}: {', '.join(counts)}"]
    )
    return 1 if problems or (cautions and arguments.strict) else 0


def _kernel_types(arguments: argparse.Namespace) -> Types | None:
    """The kernel's BTF may also lie among the modules, as `make kernel` leaves it."""
    from ...policy.analysis.types import Types
    from ...policy.modules import read_btf

    among = filter(os.path.isfile, (os.path.join(it, "vmlinux.btf") for it in arguments.linked))
    found = shared.base_btf(arguments) or next(map(read_btf, among), None)
    return Types(found) if found else None


def _measures(policy: Policy, survey: Survey, known: Facts, lists_all: bool) -> list[str]:
    """Return the lines about a sound policy's coverage and reach."""
    from ...policy import coverage, generate, reach

    bound = policy if policy.sha256 else generate.bind(survey.module, survey.types.btf, policy)
    covered = coverage.measure(bound, survey, known)
    shown = covered.open if lists_all else covered.open[:_MOST_SITES]
    lines = [f"{policy.path}: {covered}", *(f"    {it.place} {it.what}" for it in shown)]
    if len(shown) < len(covered.open):
        lines.append(f"    and {len(covered.open) - len(shown)} more, which --sites lists")
    return [*lines, f"{policy.path}: {reach.describe(bound)}"]
