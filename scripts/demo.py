"""Fetch Debian's kernel, audit it, rewrite it, boot the result and compare the counts.

Run by `make demo`, which puts tests/ on the path for its `support` package.
"""

import shlex
import sys
from collections import Counter
from pathlib import Path

from bulkhead_verify.errors import VerifyError
from bulkhead_verify.guest import boot
from bulkhead_verify.initramfs import Initramfs
from bulkhead_verify.machine import Machine
from support import distro, installed
from support.cache import BUILD

SMOKE_STEPS = ("processes", "network", "function-tracer", "kprobe", "static-key", "tracepoints")

ROWS = {
    "unintended, in the stored bytes": ("unintended", "open", "file"),
    "unintended, at some KASLR slide": ("unintended", "open", "relocated"),
    "unintended, once the kernel patches itself": ("unintended", "open", "patched"),
    "unintended, in code stored as data": ("unintended", "open", "embedded"),
}


def main() -> int:
    announce("Fetching Debian's kernel")
    kernel = distro.fetch("6.1")
    output = BUILD / "demo" / kernel.image.name
    output.parent.mkdir(exist_ok=True)

    announce(f"Auditing {kernel.image.name}")
    before = count(kernel.image, status=1)
    announce(f"Rewriting it with {shlex.join(installed.REWRITE_FLAGS)}")
    installed.rewrite(kernel.image, output)
    announce(f"Auditing {output}")
    after = count(output, status=0)
    announce("Booting it in QEMU, with KASLR and 2 CPUs")
    smoke_test(output)

    print(f"\n{'Privileged sequences':<44}{'before':>8}{'after':>8}")
    for row in [*ROWS, *sorted((before | after).keys() - ROWS.keys())]:
        print(f"{row:<44}{before[row]:>8}{after[row]:>8}")
    return 1 if any(after[row] for row in ROWS) else 0


def announce(activity: str) -> None:
    print(f"==> {activity}", flush=True)


def count(image: Path, status: int) -> Counter[str]:
    labels = {key: label for label, key in ROWS.items()}
    return Counter(
        labels.get((f["kind"], f["status"], f["origin"]), f"{f['kind']}, {f['status']}")
        for f in installed.findings(image, status=status)
    )


def smoke_test(image: Path) -> None:
    with boot(image, Initramfs(), Machine()) as guest:
        print(f"    {guest.check('uname -srv').strip()}")
        for step in SMOKE_STEPS:
            guest.check(f"/smoke/{step}")
            print(f"    ok  {step}", flush=True)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (RuntimeError, VerifyError) as error:
        sys.exit(f"demo: {error}")
