"""The man page, from the argument parsers."""

import argparse
from collections.abc import Iterator

from bulkhead_rewrite import __version__
from bulkhead_rewrite.cli import COMMANDS, DEFAULT_COMMAND, TRACEBACK_VARIABLE
from bulkhead_rewrite.cli.options import PROGRAM

DESTINATION = f"share/man/man1/{PROGRAM}.1"

_DESCRIPTION = f"""\
{PROGRAM} finds the byte sequences of privileged instructions (wrmsr, mov to a control register,
sgdt, sidt and their kin) at every byte offset of an x86-64 Linux kernel and its modules.
It removes those that hide inside other instructions, and sends the intended ones through gates.
When an edit cannot be shown safe, the site is named with its cause and nothing is written.
An INPUT with no command means {DEFAULT_COMMAND}. Options cannot be abbreviated."""

_EXIT_STATUS = {
    "0": "Clean, or done.",
    "1": "Open findings remain, a site was refused, or verify found a difference.",
    "2": "An error, or an incomplete audit. Nothing is ever called clean after one.",
}
_ENVIRONMENT = {
    TRACEBACK_VARIABLE: "If set, an internal error prints its traceback.",
    "KBUILD_SIGN_PIN": "The PIN or passphrase of the signing key.",
}


def render() -> str:
    lines = [f'.TH {_text(PROGRAM.upper())} 1 "" "{PROGRAM} {__version__}"', ".nh", ".ad l"]
    lines += [".SH NAME", _text(f"{PROGRAM} - remove privileged byte sequences from Linux kernels")]
    lines += [".SH SYNOPSIS", ".nf"]
    parsers = dict(_parsers())
    lines += [_synopsis(name, parser) for name, parser in parsers.items()]
    lines += [".fi", ".SH DESCRIPTION", _text(_DESCRIPTION), ".SH COMMANDS"]
    for name, parser in parsers.items():
        lines += _command(name, parser)
    for heading, entries in (("EXIT STATUS", _EXIT_STATUS), ("ENVIRONMENT", _ENVIRONMENT)):
        lines.append(f".SH {heading}")
        lines += [_entry(_bold(term), meaning) for term, meaning in entries.items()]
    lines += [".SH SEE ALSO", "The pages under docs/ in the source distribution."]
    return "\n".join(lines) + "\n"


def _parsers() -> Iterator[tuple[str, argparse.ArgumentParser]]:
    for name, command in COMMANDS.items():
        yield name, command.parser()
        for inner, make in getattr(command, "SUBCOMMANDS", {}).items():
            yield f"{name} {inner}", make()


def _synopsis(name: str, parser: argparse.ArgumentParser) -> str:
    operands = (
        _value(action) + "..." * (action.nargs in ("+", "*"))
        for action in parser._actions
        if not action.option_strings
    )
    return " ".join([_bold(f"{PROGRAM} {name}"), r"[\fIOPTION\fR...]", *operands])


def _command(name: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    yield f".SS {_text(name)}"
    yield _text(parser.description or "")
    for action in parser._actions:
        if action.dest != "help" and action.help != argparse.SUPPRESS:
            spellings = ", ".join(map(_bold, action.option_strings))
            term = f"{spellings} {_value(action)}".strip()
            yield _entry(term, (action.help or "") % vars(action))
    for paragraph in (parser.epilog or "").strip().split("\n\n"):
        yield from (".PP", ".nf", _text(paragraph), ".fi")


def _value(action: argparse.Action) -> str:
    if action.nargs == 0:
        return ""
    name = action.metavar or "|".join(action.choices or [action.dest.upper()])
    return rf"\fI{_text(str(name))}\fR"


def _entry(term: str, meaning: str) -> str:
    return f".TP\n{term}\n{_text(meaning)}"


def _bold(text: str) -> str:
    return rf"\fB{_text(text)}\fR"


def _text(text: str) -> str:
    """Escaped so that what is copied from the page can be typed."""
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq").replace("`", r"\(ga")
    return "\n".join(rf"\&{line}" if line.startswith(".") else line for line in text.split("\n"))
