"""python -m support.suites MODE RESULTS: run the suites, and add a line of JSON for each case."""

import argparse
import json
import tempfile
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path

from support.suites import cases, programs, running

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("mode", choices=running.MODES)
parser.add_argument("results", type=Path)
parser.add_argument("--part", choices=("development", "held-out"))
parser.add_argument("--only", metavar="GLOB", action="append")
arguments = parser.parse_args()

chosen = [
    case
    for case in cases.all_cases()
    if arguments.part in (None, "held-out" if case.is_held_out else "development")
    and any(fnmatchcase(case.name, glob) for glob in arguments.only or ["*"])
]
with tempfile.TemporaryDirectory() as scratch, arguments.results.open("a") as results:
    trees = {cases.PLACE: programs.networking()}
    for outcome in running.run_all(chosen, arguments.mode, Path(scratch), trees):
        print(json.dumps(asdict(outcome)), file=results, flush=True)
        verdict = "passed" if outcome.has_passed else "failed"
        print(f"{outcome.name}: {verdict}, {len(outcome.violations)} violations", flush=True)
