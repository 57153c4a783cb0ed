"""Run the benchmarks named on the command line, or all, and print a table for each."""

import sys
import tempfile
from pathlib import Path

from bench import compartments, credentials, guest, memory, monitor, speed, workloads
from bench.table import Target, render
from support.cache import BUILD

BENCHMARKS = {
    "audit-image": speed.audit_image,
    "audit-tree": speed.audit_tree,
    "rewrite-image": speed.rewrite_image,
    "rewrite-bzimage": speed.rewrite_bzimage,
    "rewrite-tree": speed.rewrite_tree,
    "more-modules": speed.more_modules,
    "more-findings": speed.more_findings,
    "debug-image": memory.debug_image,
    "added-text": speed.added_text,
    "guest": guest.instructions,
    "credentials": credentials.cost,
    "monitor": monitor.crossings,
    "compartments": compartments.costs,
    "workloads": workloads.costs,
}


def main(names: list[str]) -> int:
    if unknown := [name for name in names if name not in BENCHMARKS]:
        print(f"no benchmark {unknown[0]}; choose from {', '.join(BENCHMARKS)}", file=sys.stderr)
        return 2
    targets = []
    with tempfile.TemporaryDirectory(dir=BUILD, prefix="bench-") as scratch:
        for name in names or BENCHMARKS:
            print(f"\n==> {name}\n", flush=True)
            targets += BENCHMARKS[name](Path(scratch))
    print(f"\n==> targets\n\n{render(Target.HEADING, [target.row() for target in targets])}")
    return 0 if all(target.is_met for target in targets) else 1


sys.exit(main(sys.argv[1:]))
