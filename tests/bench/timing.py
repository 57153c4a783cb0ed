"""Time whole processes against each other."""

import os
import shlex
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.table import render

ROUNDS = int(os.environ.get("ROUNDS", 5))


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_mb: float  # of the largest process
    output: str
    cpu_seconds: float


def line(*words) -> str:
    return shlex.join(map(str, words))


def race(scratch: Path, commands: dict[str, str], rounds: int = ROUNDS) -> list[Timing]:
    """Run shell commands in turn, round after round, so that a slow spell hits them all.

    Each starts in an empty directory, and must exit with 0 or, having found something, 1.
    """
    runs = [[_once(scratch, command) for command in commands.values()] for _ in range(rounds)]
    timings = [
        Timing(
            median(t.seconds for t in each),
            max(t.peak_mb for t in each),
            each[0].output,
            median(t.cpu_seconds for t in each),
        )
        for each in zip(*runs, strict=True)
    ]
    rows = [
        (
            name,
            f"{timing.seconds:.2f} s",
            f"{timing.cpu_seconds:.2f} s",
            f"{timing.peak_mb:,.0f} MB",
        )
        for name, timing in zip(commands, timings, strict=True)
    ]
    print(render(("Command", f"Median of {rounds}", "CPU time", "Peak memory"), rows), flush=True)
    return timings


def _once(scratch: Path, command: str) -> Timing:
    directory, peak, output = scratch / "run", scratch / "peak", scratch / "output"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    os.sync()  # or one command would pay for writing out what the last one left
    # A child of ours would inherit our own peak, so a small process stands between.
    words = [
        "/usr/bin/time",
        "-qf",
        "%M %U %S",
        "-o",
        peak,
        "bash",
        "-o",
        "pipefail",
        "-c",
        command,
    ]
    with output.open("w") as stdout:
        start = time.perf_counter()
        done = subprocess.run(words, cwd=directory, stdout=stdout, stderr=subprocess.PIPE)
        seconds = time.perf_counter() - start
    if done.returncode not in (0, 1) or (done.returncode and done.stderr):
        raise RuntimeError(f"{command} exited with {done.returncode}\n{done.stderr.decode()}")
    kib, user, system = map(float, peak.read_text().split())
    return Timing(seconds, kib * 1024 / 1e6, output.read_text(errors="replace"), user + system)
