"""Drive the installed `bulkhead-rewrite` command as a user would."""

import json
import sys
from pathlib import Path

from support.process import run

COMMAND = Path(sys.executable).with_name("bulkhead-rewrite")

# Intended instructions stay, and no key signs what changes.
REWRITE_FLAGS = ("--no-gates", "--unsigned")


def rewrite(source: Path, output: Path) -> Path:
    run(COMMAND, "rewrite", source, "-o", output, *REWRITE_FLAGS)
    return output


def rewrite_in_place(path: Path) -> None:
    run(COMMAND, "rewrite", path, "--in-place", *REWRITE_FLAGS)


def findings(image: Path) -> list[dict]:
    # Every kernel has intended instructions, so its audit exits 1.
    (file,) = json.loads(run(COMMAND, "audit", image, "--format", "json", status=1))["files"]
    return file["findings"]


def open_unintended(image: Path) -> list[dict]:
    return [f for f in findings(image) if (f["kind"], f["status"]) == ("unintended", "open")]
