"""The `policy learn` command, which adds the rules that a workload turned out to need."""

import argparse

from ...errors import InputError, file_errors
from .. import guest_work, options
from . import shared


def parser() -> options.Parser:
    parser = shared.new_parser(
        "learn",
        "Run a workload in QEMU, and add the rules that it needed.",
        "policies --linked linked --kernel bzImage --modules confined \\\n"
        "      --policy policy --workload workload.sh --program nft",
        "exit status:\n  0  done\n  1  done, but the run needed what no policy may allow\n"
        "  2  error; nothing was changed\n",
    )
    add, path, count = parser.add_argument, options.path, options.count
    shared.add_policies(parser)
    shared.add_paths(parser, "--linked", "the modules as linked, for their BTF")
    shared.add_paths(parser, "--log", "a saved /sys/kernel/bulkhead/learned", required=False)
    add("--kernel", metavar="IMAGE", type=path, help="the companion kernel, to boot")
    shared.add_paths(
        parser, "--modules", "a directory of confined modules, for `load`", required=False
    )
    add("--policy", metavar="FILE", type=path, help="what `policy compile` made for them")
    guest_work.add_options(parser)
    add("--append", metavar="TEXT", default="", help="add to the kernel's command line")
    add("--memory", metavar="MIB", type=count, help="(default: 1024, and room for the modules)")
    add("--timeout", metavar="SECONDS", type=count, default=600, help="per script (default: 600)")
    add("--save-log", metavar="FILE", type=path, help="keep what the kernel noted, for --log")
    parser.add_list("--whole", "TARGET", "grant these objects whole; globs are allowed")
    shared.add_base(parser)
    parser.set_defaults(run=run)
    return parser


def run(arguments: argparse.Namespace) -> int:
    """Add rules from saved logs and from a run in QEMU. Return 1 if a need cannot be granted."""
    from ...policy import learn, learned, module_hash, writer

    for_run = {
        name: getattr(arguments, name) for name in ("kernel", "modules", "policy", "workload")
    }
    missing = ", ".join(f"--{name}" for name, value in for_run.items() if not value)
    if missing and (any(for_run.values()) or arguments.save_log or not arguments.log):
        raise InputError(f"a run needs {missing}; add that, or give only --log FILE")
    policies, base = shared.read_policies(arguments.policies), shared.base_btf(arguments)
    linked = shared.modules_of(policies, arguments.linked)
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
        with file_errors(linked[name].path):
            outcome = learn.learn(policies[name], own, types[name], arguments.whole)
        refused += (f"{name}: not learned: {line}" for line in outcome.refused)
        if outcome.added:
            changed.append(outcome.policy)
            lines.append(
                f"{outcome.policy.path}: {shared.counted(outcome.added, 'new rule', 'new rules')}"
            )
    writer.save(changed)
    shared.show([*lines, *refused, *([] if changed else ["No new rules."])])
    return 1 if refused else 0


def _run_trial(arguments: argparse.Namespace) -> tuple[str, tuple[str, ...]]:
    from ...files.outputs import write_document
    from ...policy import trial

    if arguments.save_log:
        read = [*arguments.policies, arguments.policy, *arguments.workload, *arguments.log]
        read += [*arguments.linked, *arguments.program, arguments.kernel, arguments.vmlinux_btf]
        shared.check_output(arguments.save_log, [*read, *dict(arguments.file).values()])
    findings = trial.run(
        trial.LearningRun(
            kernel=arguments.kernel,
            modules=arguments.modules,
            policy=arguments.policy,
            work=guest_work.read(arguments),
            append=arguments.append,
            memory_mib=arguments.memory,
            timeout=arguments.timeout,
        )
    )
    if arguments.save_log:
        write_document(arguments.save_log, findings.learned)
    return findings.learned, findings.violations
