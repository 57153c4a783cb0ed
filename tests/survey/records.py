"""What each run of the command printed, kept so that it need not be run again."""

import json
import os
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from support.installed import COMMAND


@dataclass(frozen=True)
class Record:
    status: int
    stdout: str
    stderr: str
    cpu_seconds: float
    inputs: str = ""  # names the package, and the results that this one rests on
    release: str = ""  # older than the package's, if the mirror lacks that
    source: str = ""
    revision: str = ""
    facts: dict | None = None  # what the survey itself found out

    @classmethod
    def of_command(cls, *words) -> "Record":
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            process = subprocess.Popen([COMMAND, *map(str, words)], stdout=stdout, stderr=stderr)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            stdout.seek(0)
            stderr.seek(0)
            seconds = usage.ru_utime + usage.ru_stime
            return cls(process.returncode, stdout.read(), stderr.read(), seconds)

    @classmethod
    def load(cls, path: Path) -> "Record | None":
        return cls(**json.loads(path.read_text())) if path.exists() else None

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=1))
        partial.replace(path)

    @property
    def complaint(self) -> str:
        lines = (self.stderr or self.stdout).strip().splitlines()
        return f"exit status {self.status}: {' '.join(line.strip() for line in lines[:2])}"
