"""The options by which `boot-test` and `policy learn` give a guest work and devices."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import options

if TYPE_CHECKING:
    from ..policy import trial

_FOR_QEMU = {
    "device": "such as e1000,netdev=n",
    "drive": "such as if=none,id=d,format=raw,file=disk",
    "netdev": "such as user,id=n,restrict=on",
}


def add_options(parser: options.Parser) -> None:
    """Add the options that `read` reads. Each may be repeated."""

    def add(
        option: str, metavar: str, help: str, type: Callable[[str], object] = options.path
    ) -> None:
        text = f"{help}; may be repeated"
        parser.add_argument(
            option, metavar=metavar, type=type, action="append", default=[], help=text
        )

    add("--workload", "PATH", "a script for the guest's `sh -e`")
    add("--program", "PATH", "a program for the guest's /bin")
    add("--file", "GUEST=HOST", "copy the file HOST to the path GUEST", _file)
    for name, example in _FOR_QEMU.items():
        add(f"--{name}", "SPEC", f"QEMU's -{name}, {example}")


def read(arguments: argparse.Namespace) -> trial.Work:
    """Read the files that the options name."""
    from ..policy import trial

    words = [
        word
        for name in _FOR_QEMU
        for spec in getattr(arguments, name)
        for word in (f"-{name}", spec)
    ]
    return trial.read_work(arguments.workload, arguments.program, dict(arguments.file), words)


def _file(text: str) -> tuple[str, str]:
    inside, _, outside = text.partition("=")
    if not inside.startswith("/") or not outside:
        raise argparse.ArgumentTypeError(f"{text!r} is not /PATH/IN/GUEST=FILE")
    return inside, outside
