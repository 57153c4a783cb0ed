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
    from ..policy.modules import Module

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


def _modules_of(policies: dict[str, Policy], paths: list[str]) -> dict[str, Module]:
    from ..policy.modules import read_all

    modules = read_all(paths)
    for name, policy in policies.items():
        if name not in modules:
            raise InputError(f"--linked has no {name}; add it, or leave this out", policy.path)
        modules[name].require_unconfined()
    return modules


def _show(lines: list[str]) -> None:
    from ..reports.layout import printable

    terminal.show("".join(f"{printable(line)}\n" for line in lines))


def _check_output(path: str, read: list[str]) -> None:
    from ..policy.model import SUFFIX

    options.check_report_path(path, ())
    if path.endswith(SUFFIX) and os.path.exists(path):
        raise InputError("the output would replace a readable policy; name another file", path)
    if os.path.realpath(path) in map(os.path.realpath, read):
        raise InputError("another argument names this file too; choose another name", path)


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
    if unused := sorted(stored.keys() - found.keys()):
        terminal.show(f"Passed over, since INPUT has no such module: {' '.join(unused)}\n")
    terminal.show(f"{arguments.output}: {written}, with {entries} and {exits}\n")
    return 0


def _learn_parser() -> options.Parser:
    parser = _parser(
        "learn",
        "Run a workload in QEMU, and add the rules that it needed.",
        "policies --linked linked --kernel bzImage --modules confined \\\n"
        "      --policy policy --workload workload.sh --program nft",
        "exit status:\n  0  done\n  1  done, but the run needed what no policy may allow\n"
        "  2  error; nothing was changed\n",
    )
    add, path, count = parser.add_argument, options.path, options.count
    _add_policies(parser)
    _add_paths(parser, "--linked", "the modules as linked, for their BTF")
    _add_paths(parser, "--log", "a saved /sys/kernel/bulkhead/learned", required=False)
    add("--kernel", metavar="IMAGE", type=path, help="the companion kernel, to boot")
    _add_paths(parser, "--modules", "a directory of confined modules, for `load`", required=False)
    add("--policy", metavar="FILE", type=path, help="what `policy compile` made for them")
    _add_paths(parser, "--workload", "a script for the guest's `sh -e`", required=False)
    _add_paths(parser, "--program", "a program for the guest's /bin", required=False)
    add(
        "--file",
        metavar="GUEST=HOST",
        type=_file,
        action="append",
        default=[],
        help="copy the file HOST to the path GUEST; may be repeated",
    )
    add("--append", metavar="TEXT", default="", help="add to the kernel's command line")
    add("--memory", metavar="MIB", type=count, help="(default: 1024, and room for the modules)")
    add("--timeout", metavar="SECONDS", type=count, default=600, help="per script (default: 600)")
    add("--save-log", metavar="FILE", type=path, help="keep what the kernel noted, for --log")
    parser.add_list("--whole", "TARGET", "grant these objects whole; globs are allowed")
    _add_base(parser)
    parser.set_defaults(run=_learn)
    return parser


def _file(text: str) -> tuple[str, str]:
    inside, _, outside = text.partition("=")
    if not inside.startswith("/") or not outside:
        raise argparse.ArgumentTypeError(f"{text!r} is not /PATH/IN/GUEST=FILE")
    return inside, outside


def _learn(arguments: argparse.Namespace) -> int:
    from ..inputs import blaming
    from ..policy import learn, learned, module_hash, writer

    for_run = {
        name: getattr(arguments, name) for name in ("kernel", "modules", "policy", "workload")
    }
    missing = ", ".join(f"--{name}" for name, value in for_run.items() if not value)
    if missing and (any(for_run.values()) or arguments.save_log or not arguments.log):
        raise InputError(f"a run needs {missing}; add that, or give only --log FILE")
    policies, base = _policies(arguments.policies), _base(arguments)
    linked = _modules_of(policies, arguments.linked)
    for name, policy in policies.items():
        if policy.sha256 not in (None, module_hash(linked[name].file.data)):
            problem = f"it is for another build of {linked[name].path}; run `policy generate`"
            raise InputError(problem, policy.path)
    types = {name: linked[name].btf(base) for name in policies}
    needs = [need for log in arguments.log for need in learned.read(log)]
    refused: list[str] = []
    if not missing:
        text, violations = _run_trial(arguments)
        needs += learned.read("/sys/kernel/bulkhead/learned", text)
        refused += (f"violation: {line}" for line in violations)

    changed, lines = [], []
    for name in sorted({need.module for need in needs}):
        if name not in policies:
            lines.append(f"{name}: passed over, since it has no policy here")
            continue
        own = (need for need in needs if need.module == name)
        with blaming(linked[name].path):
            outcome = learn.learn(policies[name], own, types[name], arguments.whole)
        refused += (f"{name}: not learned: {line}" for line in outcome.refused)
        if outcome.added:
            changed.append(outcome.policy)
            lines.append(f"{outcome.policy.path}: {_count(outcome.added, 'new rule', 'new rules')}")
    writer.save(changed)
    _show([*lines, *refused, *([] if changed else ["No new rules."])])
    return 1 if refused else 0


def _run_trial(arguments: argparse.Namespace) -> tuple[str, tuple[str, ...]]:
    from ..outputs import write_document
    from ..policy import trial

    if arguments.save_log:
        read = [*arguments.policies, arguments.policy, *arguments.workload, *arguments.log]
        _check_output(arguments.save_log, [*read, *dict(arguments.file).values()])
    findings = trial.run(
        trial.Trial(
            kernel=arguments.kernel,
            modules=arguments.modules,
            policy=arguments.policy,
            workloads=arguments.workload,
            programs=arguments.program,
            files=dict(arguments.file),
            append=arguments.append,
            memory_mib=arguments.memory,
            timeout=arguments.timeout,
        )
    )
    if arguments.save_log:
        write_document(arguments.save_log, findings.learned)
    return findings.learned, findings.violations


def _check_parser() -> options.Parser:
    parser = _parser(
        "check",
        "Find what is stale, forbidden or coarse in policies.",
        "bound --linked linked",
        "exit status:\n  0  no problem\n  1  a problem, or with --strict a caution\n  2  error\n",
    )
    _add_policies(parser)
    _add_paths(parser, "--linked", "the modules as linked")
    parser.add_argument("--strict", action="store_true", help="fail on cautions too")
    _add_base(parser)
    parser.set_defaults(run=_check)
    return parser


def _check(arguments: argparse.Namespace) -> int:
    from ..policy.check import check

    policies, base = _policies(arguments.policies), _base(arguments)
    linked = _modules_of(policies, arguments.linked)
    lines, problems = [], 0
    for name, policy in sorted(policies.items()):
        for line, is_problem, text in check(policy, linked[name], base):
            place = f"{policy.path}:{line}" if line else policy.path
            lines.append(f"{place}: {'problem' if is_problem else 'caution'}: {text}")
            problems += is_problem
    cautions = len(lines) - problems
    counts = _count(problems, "problem", "problems"), _count(cautions, "caution", "cautions")
    _show([*lines, f"{_count(len(policies), 'policy', 'policies')}: {', '.join(counts)}"])
    return 1 if problems or (cautions and arguments.strict) else 0


def _graph_parser() -> options.Parser:
    parser = _parser(
        "graph", "Draw the compartments and the transitions allowed.", "bound -o compartments.svg"
    )
    add = parser.add_argument
    _add_policies(parser)
    add("-o", "--output", metavar="FILE", type=options.path, help="(default: standard output)")
    add("--format", choices=("dot", "svg"), help="(default: svg for a FILE.svg, or else dot)")
    parser.set_defaults(run=_graph)
    return parser


def _graph(arguments: argparse.Namespace) -> int:
    from ..outputs import write_document
    from ..policy import graph

    if arguments.output:
        _check_output(arguments.output, arguments.policies)
    policies = _policies(arguments.policies)
    for policy in policies.values():
        if not policy.sha256:
            raise InputError("it lists no gates; bind it with `policy generate`", policy.path)
    by_name = "svg" if (arguments.output or "").lower().endswith(".svg") else "dot"
    text = (graph.as_svg if (arguments.format or by_name) == "svg" else graph.as_dot)(policies)
    if arguments.output:
        write_document(arguments.output, text)
    else:
        terminal.show(text)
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

    _check_output(arguments.output, arguments.policies)
    policies = _policies(arguments.policies)
    text = locked.compile_policies(policies, modules.read_all(arguments.modules))
    write_document(arguments.output, text)
    return 0


SUBCOMMANDS = {
    "generate": _generate_parser,
    "learn": _learn_parser,
    "check": _check_parser,
    "graph": _graph_parser,
    "compile": _compile_parser,
}
