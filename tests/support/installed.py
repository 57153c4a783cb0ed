"""Drive the installed `bulkhead-rewrite` command as a user would."""

import json
import sys
from pathlib import Path

from support.process import run

COMMAND = Path(sys.executable).with_name("bulkhead-rewrite")

# No key signs what changes.
REWRITE_FLAGS = ("--unsigned",)


def rewrite(source: Path, output: Path, *options) -> Path:
    run(COMMAND, "rewrite", source, "-o", output, *REWRITE_FLAGS, *options)
    return output


def rewrite_in_place(path: Path, *options) -> None:
    run(COMMAND, "rewrite", path, "--in-place", *REWRITE_FLAGS, *options)


def findings(image: Path, *options, status: int) -> list[dict]:
    report = run(COMMAND, "audit", image, "--format", "json", *options, status=status)
    (file,) = json.loads(report)["files"]
    return file["findings"]


def open_kinds(image: Path, *options, status: int) -> set[str]:
    return {f["kind"] for f in findings(image, *options, status=status) if f["status"] == "open"}
