"""What the `policy` commands have in common."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING

from ...errors import InputError
from .. import options, terminal
from ..options import PROGRAM

if TYPE_CHECKING:
    from ...formats.btf import Btf
    from ...policy import Policy
    from ...policy.derive import Derived
    from ...policy.kernel import Kernel
    from ...policy.modules import ModuleFile

DONE = "exit status:\n  0  done\n  2  error\n"


def new_parser(name: str, description: str, example: str, statuses: str = DONE) -> options.Parser:
    """Return the parser of `policy NAME`, whose help ends with an example and the exit statuses."""
    prog = f"{PROGRAM} policy {name}"
    return options.Parser(prog, description, f"example:\n  {prog} {example}\n\n{statuses}")


def add_policies(parser: options.Parser) -> None:
    """Add the operands that name the policies to read."""
    parser.add_argument(
        "policies", metavar="PATH", nargs="+", type=options.path, help="NAME.policy, or a directory"
    )


def add_paths(parser: options.Parser, option: str, help: str, *, required: bool = True) -> None:
    """Add an option that takes a path, and may be repeated."""
    parser.add_argument(
        option,
        metavar="PATH",
        type=options.path,
        action="append",
        default=[],
        required=required,
        help=f"{help}; may be repeated",
    )


def add_base(parser: options.Parser) -> None:
    """Add --vmlinux-btf, which `base_btf` reads."""
    parser.add_argument(
        "--vmlinux-btf",
        metavar="FILE",
        type=options.path,
        help="the kernel's BTF, if the modules' is split from it",
    )


def base_btf(arguments: argparse.Namespace) -> Btf | None:
    """Read the kernel's BTF that the modules' split BTF refers to, if the user named it."""
    from ...policy.modules import read_btf

    return read_btf(arguments.vmlinux_btf) if arguments.vmlinux_btf else None


def add_kernel(parser: options.Parser, help: str, *, required: bool = False) -> None:
    """Add --kernel, which `read_kernel` reads."""
    parser.add_argument(
        "--kernel", metavar="IMAGE", type=options.path, required=required, help=help
    )


def add_action(parser: options.Parser) -> None:
    """Add --action and --enforce, each of which is None unless the user gives it."""
    parser.add_argument(
        "--action",
        choices=("log", "kill", "halt"),
        help="on a violation, unless a stored policy says (default: what coverage supports)",
    )
    parser.add_argument(
        "--enforce",
        choices=("checks", "keys"),
        help="what stops a stray store, unless a stored policy says (default: checks, if they fit)",
    )


def read_kernel(arguments: argparse.Namespace) -> Kernel:
    """Read the image that --kernel names, with its BTF."""
    from ...policy.kernel import Kernel
    from ...run.choices import read_kernel

    return Kernel(arguments.kernel, read_kernel(arguments.kernel))


def actions(derived: Derived) -> list[str]:
    """Return a line for each module, with its action and the reason for it."""
    from ...policy.coverage import ENOUGH_TO_KILL

    lines = list(derived.cautions)
    for policy in sorted(derived.policies, key=lambda each: each.module):
        covered, interfaces = derived.coverage[policy.module], derived.interfaces[policy.module]
        why = f"since {covered}"
        if policy.module in derived.chosen_in:
            why = f"as {derived.chosen_in[policy.module]} says; {covered}"
        elif policy.action != covered.action:
            why = f"as you chose; {covered}"
        elif covered.edits_credentials:
            why = f"since it edits credentials, which no policy may allow; {covered}"
        elif policy.action == "log":
            why = f"since only {covered}, and kill takes {ENOUGH_TO_KILL:.0%}"
        lines.append(f"{policy.module}: {policy.action}, {why}")
        if how := derived.overruled.get(policy.module):
            lines.append(f"    {how}")
        if covered.has_vector_stores and not policy.is_checked:
            lines.append(
                "    warning: a vector store to shared memory kills the task under any action, "
                "and this module may make one; leave it unconfined"
            )
        if interfaces:
            lines.append(f"    interfaces: {', '.join(interfaces)}")
    return lines


def read_policies(paths: list[str]) -> dict[str, Policy]:
    """Read the policies at `paths`, by module name. A later path overrides an earlier one."""
    from ...policy import load_all

    policies: dict[str, Policy] = {}
    for path in paths:
        if not (found := load_all(path)):
            raise InputError("holds no NAME.policy; make some with `policy generate`", path)
        policies |= found
    return policies


def require_some(stored: dict[str, Policy], modules: dict[str, ModuleFile], path: str) -> None:
    """Refuse stored policies of which none would be used."""
    if stored and stored.keys().isdisjoint(modules):
        problem = "has no policy for any of these modules; name each file after its module"
        raise InputError(problem, path)


def modules_of(policies: dict[str, Policy], paths: list[str]) -> dict[str, ModuleFile]:
    """Read the modules at `paths`, which must include an unconfined one for each policy."""
    from ...policy.modules import read_all

    modules = read_all(paths)
    for name, policy in policies.items():
        if name not in modules:
            raise InputError(f"--linked has no {name}; add it, or leave this out", policy.path)
        modules[name].require_unconfined()
        modules[name] = modules[name].with_btf()
    return modules


def show(lines: list[str]) -> None:
    """Print `lines`, with control characters escaped."""
    from ...reports.layout import printable

    terminal.show("".join(f"{printable(line)}\n" for line in lines))


def check_output(path: str, read: list[str | None], kind: str | None = None) -> None:
    """Like `options.check_output`, but also spare a NAME.policy that has no valid first line."""
    from ...policy.model import SUFFIX

    if path.endswith(SUFFIX) and os.path.exists(path):
        raise InputError("the output would replace a readable policy; name another file", path)
    options.check_output(path, read, kind)


def counted(number: int, one: str, many: str) -> str:
    """Return a number with the singular or the plural of its noun."""
    return f"{number} {one if number == 1 else many}"
