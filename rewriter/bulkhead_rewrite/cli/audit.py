"""The `audit` command."""

import argparse

from .. import reports
from ..errors import InputError
from . import options, terminal
from .options import PROGRAM

SUMMARY = "list the privileged sequences, intended or hidden"
OPTIONAL_FAILURES = ("gate", "allowed")

EXAMPLES = f"""\
examples:
  {PROGRAM} audit /boot/vmlinuz-$(uname -r)
  {PROGRAM} audit vmlinux --only wrmsr
  {PROGRAM} audit /lib/modules/$(uname -r) --format json -o audit.json
"""


def parser() -> options.Parser:
    parser = options.Parser(
        prog=f"{PROGRAM} audit",
        description="List the privileged sequences at every byte offset of kernel code.",
        epilog=f"{EXAMPLES}\n{options.EXIT_STATUS}",
    )
    add = parser.add_argument
    add("inputs", metavar="INPUT", nargs="+", help=options.INPUT_HELP)
    parser.add_list("--only", "PATTERN", "look for these patterns alone, such as wrmsr,mov-cr")
    add("--format", choices=reports.AUDIT_FORMATS, default="text", help="(default: text)")
    add("-o", "--output", metavar="FILE", type=options.path, help="write the report here")
    parser.add_list("--fail-on", "STATUS", "also fail on findings that are: gate, allowed")
    parser.add_shared_options()
    return parser


def run(arguments: argparse.Namespace) -> int:
    for status in arguments.fail_on:
        if status not in ("open", *OPTIONAL_FAILURES):
            raise InputError(f"--fail-on takes {' and '.join(OPTIONAL_FAILURES)}, not {status!r}")
    if arguments.output is not None:
        options.check_report_path(arguments.output, arguments.inputs)

    from .. import auditing, outputs

    with terminal.progress_bar("Auditing") as progress:
        result = auditing.audit(
            *arguments.inputs,
            profiles=options.profiles(arguments),
            only=arguments.only,
            kernel=arguments.kernel,
            builtin_allow=not arguments.no_builtin_allow,
            jobs=arguments.jobs,
            progress=progress,
        )
    report = reports.render_audit(arguments.format, result, arguments.fail_on)
    if arguments.output is None:
        terminal.show(report)
    else:
        outputs.write_document(arguments.output, report)

    for error in result.errors:
        terminal.complain(f"{error.path}: {error.reason}")
    for file in result.files:
        if file.scan.incomplete:
            terminal.complain(f"{file.path}: the audit is incomplete: {'; '.join(file.scan.gaps)}")
    return result.exit_status(arguments.fail_on)
