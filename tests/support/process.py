"""Run a tool, and show what it said if it fails."""

import shlex
import subprocess


def run(*command, status=0, **options) -> str:
    """Return the command's standard output, provided that it exits with `status`."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", **options)
    if done.returncode != status:
        raise RuntimeError(
            f"{shlex.join(words)} exited with {done.returncode}, not {status}\n"
            f"{done.stdout[-4000:]}{done.stderr[-4000:]}"
        )
    return done.stdout
