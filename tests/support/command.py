"""Run `bulkhead-rewrite` and look at all that it did: status, both streams, and the files."""

import json
import os
import stat
import subprocess
from pathlib import Path

from support.installed import COMMAND


def bulkhead(*words, status=None, **options) -> subprocess.CompletedProcess:
    done = subprocess.run([COMMAND, *map(str, words)], capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr and "internal error" not in done.stderr, done.stderr
    assert status in (None, done.returncode), done.stdout[-2000:] + done.stderr[-2000:]
    return done


def error_line(*words, **options) -> str:
    """The one line with which the command turns down bad input."""
    done = bulkhead(*words, status=2, **options)
    assert done.stdout == ""
    (line,) = done.stderr.splitlines()
    return line


def audit(*words, status=None) -> dict:
    return json.loads(bulkhead("audit", *words, "--format", "json", status=status).stdout)


def findings(report: dict, **wanted) -> list[dict]:
    return [
        finding
        for file in report["files"]
        for finding in file["findings"]
        if wanted.items() <= finding.items()
    ]


def snapshot(root: Path) -> dict:
    """Every name under `root`, hidden ones too, with its mode and its bytes or link target."""

    def content(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.read_bytes() if path.is_file() else None

    return {
        str(path.relative_to(root)): (stat.filemode(path.lstat().st_mode), content(path))
        for path in root.rglob("*")
    }


def boot_test(*words, status=None) -> dict:
    done = bulkhead("boot-test", *words, "--format", "json", status=status)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)


def live(boot: dict, **wanted) -> list[dict]:
    """The findings of one boot of a boot test, which must have gone well."""
    assert boot["failure"] is None, boot["failure"]
    assert [s for s in boot["modules"] + boot["workload"] if s["outcome"] == "failed"] == []
    return [found for found in boot["memory"]["findings"] if wanted.items() <= found.items()]
