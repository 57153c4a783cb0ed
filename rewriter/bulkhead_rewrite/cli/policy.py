"""The `policy` command, which has commands of its own."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING

from ..errors import InputError
from . import options, terminal
from .options import PROGRAM

if TYPE_CHECKING:
    from ..formats.btf import Btf
    from ..policy import Policy

SUMMARY = "make and review the policies that confine modules"
DONE = "exit status:\n  0  done\n  2  error\n"


class _Chooser(options.Parser):
    def parse_words(self, words: list[str]) -> argparse.Namespace:
        command = self.parse_args(words[:1]).command
        return SUBCOMMANDS[command]().parse_words(words[1:])


def parser() -> options.Parser:
    summaries = "".join(f"  {name:<10}{make().description}\n" for name, make in SUBCOMMANDS.items())
    parser = _Chooser(
        prog=f"{PROGRAM} policy",
        usage=f"{PROGRAM} policy COMMAND [OPTION...]",
        description="Make and review the policies that confine modules.",
        epilog=f"commands:\n{summaries}\n`{PROGRAM} policy COMMAND --help` lists the options.",
    )
    parser.add_argument("command", metavar="COMMAND", choices=SUBCOMMANDS, help="one of the below")
    return parser


def run(arguments: argparse.Namespace) -> int:
    return int(arguments.run(arguments))


def _parser(name: str, description: str, example: str, statuses: str = DONE) -> options.Parser:
    prog = f"{PROGRAM} policy {name}"
    return options.Parser(prog, description, f"example:\n  {prog} {example}\n\n{statuses}")


def _add_policies(parser: options.Parser) -> None:
    parser.add_argument(
        "policies", metavar="PATH", nargs="+", type=options.path, help="NAME.policy, or a directory"
    )


def _add_paths(parser: options.Parser, option: str, help: str, *, required: bool = True) -> None:
    parser.add_argument(
        option,
        metavar="PATH",
        type=options.path,
        action="append",
        default=[],
        required=required,
        help=f"{help}; may be repeated",
    )


def _add_base(parser: options.Parser) -> None:
    parser.add_argument(
        "--vmlinux-btf",
        metavar="FILE",
        type=options.path,
        help="the kernel's BTF, if the modules' is split from it",
    )


def _base(arguments: argparse.Namespace) -> Btf | None:
    from ..policy.modules import read_btf

    return read_btf(arguments.vmlinux_btf) if arguments.vmlinux_btf else None


def _policies(paths: list[str]) -> dict[str, Policy]:
    """A later path overrides an earlier one."""
    from ..policy import load_all

    policies: dict[str, Policy] = {}
    for path in paths:
        if not (found := load_all(path)):
            raise InputError("holds no NAME.policy; make some with `policy generate`", path)
        policies |= found
    return policies


def _check_output(path: str) -> None:
    from ..policy.model import SUFFIX

    options.check_report_path(path, ())
    if path.endswith(SUFFIX) and os.path.exists(path):
        raise InputError("the output would replace a readable policy; name another file", path)


def _count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


def _generate_parser() -> options.Parser:
    parser = _parser(
        "generate",
        "Find each module's entries and exits, and bind a policy to it.",
        "dummy.ko -o bound --from policies",
    )
    add, path = parser.add_argument, options.path
    add("modules", metavar="INPUT", nargs="+", type=path, help="a module as linked, or a directory")
    add("-o", "--output", metavar="DIR", type=path, required=True, help="where NAME.policy goes")
    add("--from", dest="stored", metavar="PATH", type=path, help="keep the rules of these policies")
    add("--only-stored", action="store_true", help="pass over modules that --from does not cover")
    _add_base(parser)
    parser.set_defaults(run=_generate)
    return parser


def _generate(arguments: argparse.Namespace) -> int:
    from ..inputs import blaming
    from ..policy import generate, modules, writer

    if arguments.only_stored and not arguments.stored:
        raise InputError("--only-stored needs the policies; add --from PATH")
    stored = _policies([arguments.stored] if arguments.stored else [])
    found = modules.read_all(arguments.modules)
    if arguments.stored and stored.keys().isdisjoint(found):
        problem = "has no policy for any of these modules; name each file after its module"
        raise InputError(problem, arguments.stored)
    if arguments.only_stored:
        found = {name: module for name, module in found.items() if name in stored}
    policies = generate.generate(found, stored, _base(arguments), arguments.output)
    for policy in policies:
        writer.check_replaceable(policy, stored.get(policy.module))
    with blaming(arguments.output, "create"):
        os.makedirs(arguments.output, exist_ok=True)
    writer.save(policies)
    entries = _count(sum(len(policy.entries) for policy in policies), "entry", "entries")
    exits = _count(sum(len(policy.exits) for policy in policies), "exit", "exits")
    written = _count(len(policies), "policy", "policies")
    terminal.show(f"{arguments.output}: {written}, with {entries} and {exits}\n")
    return 0


def _compile_parser() -> options.Parser:
    parser = _parser(
        "compile",
        "Make the file that the kernel reads at boot, /etc/bulkhead/policy.",
        "bound --modules confined -o policy",
    )
    _add_policies(parser)
    _add_paths(parser, "--modules", "the modules, confined and rewritten")
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=options.path, required=True, help="the result"
    )
    parser.set_defaults(run=_compile)
    return parser


def _compile(arguments: argparse.Namespace) -> int:
    from ..outputs import write_document
    from ..policy import locked, modules

    _check_output(arguments.output)
    policies = _policies(arguments.policies)
    text = locked.compile_policies(policies, modules.read_all(arguments.modules))
    write_document(arguments.output, text)
    return 0


SUBCOMMANDS = {
    "generate": _generate_parser,
    "compile": _compile_parser,
}
