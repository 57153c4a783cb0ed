"""Completion for bash, zsh and fish, from the argument parsers."""

import argparse
import tomllib
from pathlib import Path

import shtab

import bulkhead_rewrite
from bulkhead_rewrite.cli import COMMANDS, audit
from bulkhead_rewrite.cli.options import PROGRAM

_DESTINATIONS = {
    "bash": f"share/bash-completion/completions/{PROGRAM}",
    "zsh": f"share/zsh/site-functions/_{PROGRAM}",
    "fish": f"share/fish/vendor_completions.d/{PROGRAM}.fish",
}
_FILES = "INPUT FILE OUT IMAGE KERNEL ORIGINAL REWRITTEN KEY CERT PATH"


def by_destination() -> dict[str, str]:
    scripts = {shell: shtab.complete(_tree(), shell) for shell in _DESTINATIONS}
    scripts["bash"] += f"\ncompopt -o default {PROGRAM}\n"  # a file may stand for the command
    return {_DESTINATIONS[shell]: script for shell, script in scripts.items()}


def _tree() -> argparse.ArgumentParser:
    """The program picks its command by hand; shtab needs to see subparsers."""
    root = argparse.ArgumentParser(prog=PROGRAM)
    root.add_argument("--version", action="version", version="")
    commands = root.add_subparsers()
    for name, command in COMMANDS.items():
        if subcommands := getattr(command, "SUBCOMMANDS", None):
            inner = commands.add_parser(name, help=command.SUMMARY).add_subparsers()
            for word, make in subcommands.items():
                parser = make()
                _add(inner, word, parser, parser.description)
        else:
            _add(commands, name, command.parser(), command.SUMMARY)
    return root


def _add(
    commands: argparse._SubParsersAction, name: str, parser: argparse.ArgumentParser, summary: str
) -> None:
    for action in parser._actions:
        _hint(action)
    commands.add_parser(name, parents=[parser], add_help=False, help=summary)


def _hint(action: argparse.Action) -> None:
    if action.metavar == "DIR":
        action.complete = shtab.DIRECTORY
    elif action.metavar in _FILES.split():
        action.complete = shtab.FILE
    elif action.dest in ("only", "profile"):
        action.choices = _names_in("sequences" if action.dest == "only" else "profiles")
    elif action.dest == "fail_on":
        action.choices = audit.OPTIONAL_FAILURES


def _names_in(table: str) -> list[str]:
    path = Path(bulkhead_rewrite.__file__).parent / "data/patterns" / f"{table}.toml"
    return [name for name in tomllib.loads(path.read_text("utf-8")) if name != "version"]
