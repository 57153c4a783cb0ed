"""Print gate-stubs/standalone.toml: the gates as GNU as assembles them.

The result is committed, so that neither installing nor running the rewriter needs an assembler.
"""

import re
import subprocess
import tempfile
from pathlib import Path

STUBS = Path(__file__).parents[1] / "gate-stubs"


def output_of(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


def assemble() -> str:
    version = re.search(
        r"define BULKHEAD_GATE_CONVENTION\s+(\d+)", (STUBS / "convention.h").read_text()
    )
    assert version
    lines = ["# Made from standalone.S by scripts/assemble_gates.py.", f"version = {version[1]}"]
    with tempfile.TemporaryDirectory() as directory:
        gates, code = Path(directory, "gates.o"), Path(directory, "code")
        output_of("gcc", "-c", STUBS / "standalone.S", "-o", gates)
        symbols = (line.split() for line in output_of("nm", "--no-sort", gates).splitlines())
        offsets = {name: int(value, 16) for value, _, name in symbols}
        for name in dict.fromkeys(label.partition(".")[0] for label in offsets):
            output_of("objcopy", "-O", "binary", f"--only-section=.gate.{name}", gates, code)
            lines += ["", f"[{name}]", f'code = "{code.read_bytes().hex()}"']
            lines += [
                f"{label} = {offsets[f'{name}.{label}']}" for label in ("instruction", "fault")
            ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(assemble())
