"""The `confine` command: derive policies, confine the modules, and lock the policies."""

from __future__ import annotations

import argparse
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InputError
from . import options, terminal
from .options import PROGRAM
from .policy import shared
from .rewrite import add_signing_options

if TYPE_CHECKING:
    from ..results.runs import RewriteResult

SUMMARY = "confine modules for the companion kernel"

EPILOG = f"""\
examples:
  {PROGRAM} confine e1000.ko --kernel bzImage -o out
  {PROGRAM} confine mine.ko --kernel K/bzImage -o out \\
      --modules K/lib/modules --with K/policies

{shared.DONE}"""


def parser() -> options.Parser:
    parser = options.Parser(
        prog=f"{PROGRAM} confine",
        description=(
            "Derive each module's policy from its interfaces and its code, and confine it.\n"
            "DIR gets modules/, policies/ to review, and policy for /etc/bulkhead/policy."
        ),
        epilog=EPILOG,
    )
    add, path = parser.add_argument, options.path
    add("inputs", metavar="MODULE", nargs="+", type=path, help="as linked with -g, or a directory")
    shared.add_kernel(parser, "the companion kernel that they are built for", required=True)
    add("-o", "--output", metavar="DIR", type=path, required=True, help="a new directory")
    add("--from", dest="stored", metavar="PATH", type=path, help="add the rules of these policies")
    shared.add_action(parser)
    add("--modules", metavar="DIR", type=path, help="the installed modules that they import from")
    add("--with", dest="others", metavar="PATH", type=path, help="also lock the policies of those")
    add_signing_options(parser)
    parser.add_jobs_option()
    return parser


def run(arguments: argparse.Namespace) -> int:
    """Write the output directory, and say which action each module got and why."""
    from ..files import outputs
    from ..policy import derive, modules
    from ..run import confining, rewriting

    output = arguments.output
    if arguments.others and not arguments.modules:
        raise InputError("--with needs the modules of those policies; add --modules DIR")
    outputs.check_tree_destination(output)
    stored = shared.read_policies([arguments.stored] if arguments.stored else [])
    others = shared.read_policies([arguments.others] if arguments.others else [])
    linked = modules.read_all(arguments.inputs, may_override=False)
    shared.require_some(stored, linked, arguments.stored)
    tree = modules.read_all([arguments.modules]) if others else {}
    # A wrong key should not wait until the analysis is done.
    signing = arguments.sign_key, arguments.sign_command, arguments.sign_cert
    rewriting.choose_signer(*signing, None, arguments.unsigned)
    kernel = shared.read_kernel(arguments)
    if not kernel.image.binary.monitor:
        raise InputError("it has no monitor; give the companion kernel", arguments.kernel)

    linked = {name: module.with_btf() for name, module in linked.items()}
    directory = os.path.join(output, confining.POLICIES)
    derived = derive.derive(linked, stored, kernel, directory, arguments.action, arguments.enforce)
    confining.write(output, linked, derived, partial(_rewrite, arguments), others, tree)

    lines = shared.actions(derived)
    if any(policy.action == "log" for policy in derived.policies):
        lines += [
            "With `log`, a violation is recorded and not stopped, so it protects nothing.",
            "Once `boot-test` finds no violation in your workload, add --action kill.",
        ]
    count = shared.counted(len(linked), "module", "modules")
    locked = os.path.join(output, confining.LOCKED)
    shared.show([*lines, f"{output}: {count} confined; install {locked} as /etc/bulkhead/policy"])
    return 0


def _rewrite(
    arguments: argparse.Namespace, linked: Path, output: Path, policies: Path
) -> RewriteResult:
    from ..run import rewriting

    with terminal.progress_bar("Rewriting") as progress:
        return rewriting.rewrite(
            linked,
            output,
            sign_key=arguments.sign_key,
            sign_cert=arguments.sign_cert,
            sign_command=arguments.sign_command,
            unsigned=arguments.unsigned,
            kernel=arguments.kernel,
            modules=arguments.modules,
            jobs=arguments.jobs,
            progress=progress,
            policy=policies,
        )
