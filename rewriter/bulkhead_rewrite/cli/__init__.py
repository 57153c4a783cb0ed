"""The command line: choose a command, run it, and turn any failure into one line and status 2.

A command is a module with a SUMMARY, a `parser()` that declares its options, and a
`run(arguments)` that returns the exit status. The man page and the shell completions are made from
the parsers. A command imports the engine only inside `run`, so that --help and --version are quick.
"""

import argparse
import gc
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial

from ..base import memory
from ..errors import InputError
from ..version import __version__
from . import (
    audit,
    boot_test,
    confine,
    diff,
    dump,
    explain,
    install_hook,
    log,
    pins,
    policy,
    rewrite,
    run_hook,
    signals,
    terminal,
    verify,
)
from .options import EXIT_STATUS, PROGRAM, Parser
from .terminal import TRACEBACK_VARIABLE

COMMANDS = {
    "audit": audit,
    "diff": diff,
    "rewrite": rewrite,
    "verify": verify,
    "explain": explain,
    "dump": dump,
    "boot-test": boot_test,
    "confine": confine,
    "policy": policy,
    "log": log,
    "install-hook": install_hook,
    "run-hook": run_hook,
}
DEFAULT_COMMAND = "rewrite"
ERROR = 2

EXAMPLES = f"""\
examples:
  {PROGRAM} audit /boot/vmlinuz-$(uname -r)
  {PROGRAM} vmlinux
  {PROGRAM} rewrite /lib/modules/$(uname -r) -o modules --kernel vmlinuz --unsigned
"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments, and return its exit status."""
    # NumPy would start a thread per core, for linear algebra that is never asked of it.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Little of what a run allocates is ever garbage.
    gc.set_threshold(20_000, 2)
    signals.unwind_on_stop()
    words = list(sys.argv[1:] if argv is None else argv)
    pins.hide_from_process_list(words)
    run = partial(_reporting_errors, partial(_dispatch, words), words)
    if memory.cap() is None:
        return run()
    return _reporting_errors(partial(_supervised, run), words)


def _supervised(run: Callable[[], int]) -> int:
    from . import supervisor

    return supervisor.run(run)


def _reporting_errors(run: Callable[[], int], words: list[str]) -> int:
    try:
        return run()
    except InputError as error:
        line = str(error)
    except Exception as error:  # Python's own status for a crash, 1, would read as "findings"
        if os.environ.get(TRACEBACK_VARIABLE):
            sys.excepthook(type(error), error, error.__traceback__)
        error.__traceback__ = None  # frees what the failed work held
        if memory.is_shortage(error):
            line = str(memory.shortage())
        else:
            line = (
                f"internal error ({type(error).__name__}: {error}); "
                f"please report it, with the output of a run with {TRACEBACK_VARIABLE}=1 and -j 1"
            )
    terminal.complain(pins.masked(line, words))
    return ERROR


def _dispatch(words: list[str]) -> int:
    if not words:
        raise InputError(
            f"no input; give a kernel, a module or a directory, or see {PROGRAM} --help"
        )
    first = words[0]
    if first in ("-h", "--help", "--version"):
        _parser().parse_args([first])
    if first in COMMANDS and not dump.names_a_file(words):
        name, words = first, words[1:]
    elif re.fullmatch(r"[a-z][a-z-]*", first) and not os.path.lexists(first):
        raise InputError(f"no such file or command; the commands are {', '.join(COMMANDS)}", first)
    else:
        name = DEFAULT_COMMAND
    command = COMMANDS[name]
    return int(command.run(command.parser().parse_words(words)))


def _parser() -> argparse.ArgumentParser:
    commands = "".join(f"  {name:<14}{module.SUMMARY}\n" for name, module in COMMANDS.items())
    parser = Parser(
        prog=PROGRAM,
        usage=f"{PROGRAM} COMMAND [OPTION...] INPUT\n       {PROGRAM} INPUT [OPTION...]",
        description=(
            "Find and remove privileged byte sequences in x86-64 Linux kernels and modules.\n\n"
            f"commands:\n{commands}\n"
            f"INPUT alone means `{DEFAULT_COMMAND} INPUT`. "
            f"`{PROGRAM} COMMAND --help` lists the options."
        ),
        epilog=f"{EXAMPLES}\n{EXIT_STATUS}",
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    return parser
