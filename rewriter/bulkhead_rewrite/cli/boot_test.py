"""The `boot-test` command. It runs the static audit, and bulkhead_verify does the rest."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InputError
from . import guest_work, options, terminal
from .options import PROGRAM

if TYPE_CHECKING:
    from bulkhead_verify.base.catalog import Catalog
    from bulkhead_verify.live.audit.findings import StaticAudit

SUMMARY = "boot a kernel in QEMU and audit its live memory"

EPILOG = f"""\
examples:
  {PROGRAM} boot-test vmlinuz.bulkhead
  {PROGRAM} boot-test vmlinuz.bulkhead --modules modules --load loop,ext4 --cpu EPYC
  {PROGRAM} boot-test bzImage --modules out/modules --policy out/policy \\
      --device e1000 --workload link.sh

exit status:
  0  clean
  1  open findings, or the boot, a module or the workload failed;
     with the PKS monitor, also a violation or anything left unprotected
  2  error
"""


def parser() -> options.Parser:
    parser = options.Parser(
        prog=f"{PROGRAM} boot-test",
        description="Boot a kernel in QEMU, exercise it, and audit all that it can then execute.",
        epilog=EPILOG,
    )
    add, count = parser.add_argument, options.count
    add("kernel", metavar="KERNEL", type=options.path, help="a bzImage, or a vmlinux with PVH")
    add(
        "--modules",
        metavar="DIR",
        type=options.path,
        action="append",
        default=[],
        help="load the modules under DIR; may be repeated",
    )
    parser.add_list("--load", "MODULE", "load only these, and what they depend on")
    add("--policy", metavar="FILE", type=options.path, help="compiled, for confined modules")
    add("--cpu", metavar="MODEL", help="QEMU's (default: Skylake-Server; max for a PKS monitor)")
    add("--append", metavar="TEXT", default="", help="add to the kernel's command line")
    add("--memory", metavar="MIB", type=count, help="(default: 1024, and room for the modules)")
    add("--boots", metavar="N", type=count, default=1, help="boot N times, at new addresses")
    add("--no-workload", action="store_true", help="leave out the built-in workload")
    guest_work.add_options(parser)
    add("--timeout", metavar="SECONDS", type=count, default=300, help="per step (default: 300)")
    add("--format", choices=("text", "json"), default="text", help="(default: text)")
    parser.add_list("--profile", "NAME", f"the patterns to look for: {options.PROFILES}")
    parser.add_patterns_option()
    add("--no-builtin-allow", action="store_true", help="switch the built-in allow-list off")
    add("-j", "--jobs", metavar="N", type=count, help="files at a time in the static audit")
    return parser


def run(arguments: argparse.Namespace) -> int:
    """Boot the kernel, compare its live memory with the static audit, and print the report."""
    from bulkhead_verify.base.catalog import Catalog
    from bulkhead_verify.errors import VerifyError
    from bulkhead_verify.live import boot_test, report
    from bulkhead_verify.live.subject import Subject
    from bulkhead_verify.vm.machine import Machine

    # The static audit and the live search each read a pattern file, and a pipe serves only one.
    if pipe := next((name for name in arguments.patterns if Path(name).is_fifo()), None):
        raise InputError("this is a pipe, not a regular file; give a file", pipe)
    work = guest_work.read(arguments)
    try:
        catalog = Catalog(arguments.patterns)
        directories = [Path(directory) for directory in arguments.modules]
        policy = Path(arguments.policy) if arguments.policy else None
        subject = Subject.read(Path(arguments.kernel), directories, arguments.load, policy)
        memory = arguments.memory or boot_test.memory_for(subject)
        cpu = boot_test.cpu_for(subject) if arguments.cpu is None else arguments.cpu
        result = boot_test.boot_test(
            subject,
            _static_audit(subject.files, catalog, arguments),
            Machine(cpu, memory_mib=memory, command_line=arguments.append),
            boots=arguments.boots,
            run_workload=not arguments.no_workload,
            timeout=arguments.timeout,
            work=work,
        )
    except VerifyError as error:
        raise InputError(str(error)) from None
    terminal.show(report.as_json(result) if arguments.format == "json" else report.as_text(result))
    return 0 if result.is_clean else 1


def _static_audit(
    files: list[Path], catalog: Catalog, arguments: argparse.Namespace
) -> StaticAudit:
    from bulkhead_verify.live.audit.findings import GateStub, StaticAudit

    from ..run import auditing
    from ..scan import gates

    kernel, *modules = files
    gaps = []
    with terminal.progress_bar("Auditing") as progress:
        audit = partial(
            auditing.audit,
            *files,
            profiles=options.profiles(arguments),
            pattern_files=arguments.patterns,
            builtin_allow=not arguments.no_builtin_allow,
            jobs=arguments.jobs,
            progress=progress,
        )
        try:
            result = audit(kernel=kernel if modules else None)
        except InputError:
            if not modules:
                raise
            # An image that the audit does not understand can still be booted.
            result = audit()
            if not any(file.scan.gaps for file in result.files if Path(file.path) == kernel):
                raise
            gaps.append(f"{kernel}: its exports are unknown, so the modules were audited alone")
    if result.errors:
        raise InputError(result.errors[0].reason, result.errors[0].path)
    return StaticAudit(
        result.profiles,
        result.builtin_allow,
        {Path(file.path): [f.as_json() for f in file.scan.findings] for file in result.files},
        (*(f"{gap.path}: {gap.reason}" for gap in result.skipped), *gaps),
        tuple(GateStub(stub.code, stub.instruction) for stub in gates.stubs().values()),
        catalog,
    )
