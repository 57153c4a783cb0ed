"""The tools that people use today to look for wrmsr, and how to count what each lists."""

import re
import sys
from pathlib import Path

from bench.timing import line
from support.cache import BUILD, filled
from support.process import run

# By name, what matches once for each wrmsr in the output.
LISTED = {
    "bulkhead-rewrite audit": r"^ +wrmsr +(?:un)?intended ",
    "objdump -d | grep": r"\swrmsr",
    "ropr -R wrmsr": r"^0x\w+: ",
    "ROPgadget --opcode 0f30": r"^0x\w+ : ",
}


def commands(file: Path) -> dict[str, str]:
    return {
        "objdump -d | grep": f"{line('objdump', '-d', file)} | grep -w wrmsr",
        "ropr -R wrmsr": f"{line(_ropr(), '--colour=false', '-R', 'wrmsr', file)} 2>&1",
        "ROPgadget --opcode 0f30": line(_ropgadget(), "--binary", file, "--opcode", "0f30"),
    }


def count(name: str, output: str) -> int:
    return len(re.findall(LISTED[name], output, re.MULTILINE))


def _ropr() -> Path:
    def install(root):
        run("cargo", "install", "--root", root, "ropr")

    return filled(BUILD / "peers" / "ropr", install) / "bin/ropr"


def _ropgadget() -> Path:
    def install(root):
        run(sys.executable, "-m", "venv", root)
        run(root / "bin/pip", "install", "ROPGadget")

    return filled(BUILD / "peers" / "ropgadget", install) / "bin/ROPgadget"
