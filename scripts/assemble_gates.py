"""Print gate-stubs/standalone.toml or, given `monitor`, monitor.toml: what GNU as assembles.

The results are committed, so that neither installing nor running the rewriter needs an assembler.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

STUBS = Path(__file__).parents[1] / "gate-stubs"


def output_of(*command: object) -> str:
    """Run a command that must succeed, and return its standard output."""
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


def version_line(header: str, macro: str) -> str:
    """Return the TOML line for the version that `macro` has in a header under gate-stubs/."""
    version = re.search(rf"define {macro}\s+(\d+)", (STUBS / header).read_text())
    assert version
    return f"version = {version[1]}"


def assemble(source: Path, scratch: Path) -> dict[str, int]:
    """Assemble `source` to gates.o in `scratch`, and return each label's offset in its section."""
    output_of("gcc", "-c", "-I", STUBS, source, "-o", scratch / "gates.o")
    listing = output_of("nm", "--no-sort", scratch / "gates.o")
    rows = (row for row in map(str.split, listing.splitlines()) if row[0] != "U")
    return {name: int(value, 16) for value, _, name in rows}


def heading(name: str, scratch: Path, end: int | None = None) -> list[str]:
    """Return the first lines of one instruction gate's table: its name and its code."""
    code = scratch / "code"
    output_of("objcopy", "-O", "binary", f"--only-section=.gate.{name}", scratch / "gates.o", code)
    return ["", f"[{name}]", f'code = "{code.read_bytes()[:end].hex()}"']


def standalone(scratch: Path) -> Iterator[str]:
    """Yield the lines of standalone.toml, with a table for each standalone instruction gate."""
    yield "# Made from standalone.S by scripts/assemble_gates.py."
    yield version_line("convention.h", "BULKHEAD_GATE_CONVENTION")
    offsets = assemble(STUBS / "standalone.S", scratch)
    for name in dict.fromkeys(label.partition(".")[0] for label in offsets):
        yield from heading(name, scratch)
        yield from (f"{label} = {offsets[f'{name}.{label}']}" for label in ("instruction", "fault"))


def monitor(scratch: Path) -> Iterator[str]:
    """Yield the lines of monitor.toml, with a table for each of the monitor's write macros."""
    yield "# Made from monitor.h by `scripts/assemble_gates.py monitor`."
    yield version_line("monitor.h", "BULKHEAD_MONITOR_VERSION")
    names = re.findall(r"^\.macro write_(\w+)", (STUBS / "monitor.h").read_text(), re.MULTILINE)
    uses = "".join(f'.section .gate.{name}, "ax"\nwrite_{name}\n' for name in names)
    (scratch / "writes.S").write_text(f'#include "monitor.h"\n{uses}')
    offsets = assemble(scratch / "writes.S", scratch)
    for name in names:
        # The displacement of the jump that follows a failed check differs in each kernel.
        yield from heading(name, scratch, -4 if f"bulkhead_halt_{name}" in offsets else None)
        yield f"instruction = {offsets[f'bulkhead_insn_{name}']}"


if __name__ == "__main__":
    listings = {"standalone": standalone, "monitor": monitor}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gates", nargs="?", choices=listings, default="standalone")
    with tempfile.TemporaryDirectory() as directory:
        print(*listings[parser.parse_args().gates](Path(directory)), sep="\n")
