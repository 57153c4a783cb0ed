"""The record of a rewrite as JSON. Fields may be added within a schema; none changes or goes."""

import json
from dataclasses import asdict

from ..results.runs import FileRewrite, RewriteResult

SCHEMA = 1


def render(result: RewriteResult) -> str:
    """Return the document that docs/use/reports.md describes."""
    document = {
        "schema": SCHEMA,
        "profiles": result.profiles,
        "builtin_allow": result.builtin_allow,
        "kernel": result.kernel,
        "gates": result.gates,
        "ungated": result.ungated,
        "input": result.input,
        "output": result.output,
        "written": result.written,
        "keep_going": result.keep_going,
        "allow": result.allow,
        "stale": [asdict(entry) for entry in result.stale],
        "unprotected": [asdict(entry) for entry in result.unprotected],
        "errors": [asdict(entry) for entry in result.errors],
        "excluded": [asdict(entry) for entry in result.excluded],
        "skipped": [asdict(entry) for entry in result.skipped],
        "files": [_file(file) for file in result.files],
    }
    return json.dumps(document, indent=1) + "\n"


def _file(file: FileRewrite) -> dict[str, object]:
    return {
        "path": file.path,
        "sha256": file.sha256,
        "output_sha256": file.output_sha256,
        "format": file.format,
        "changed": file.changed,
        "signature": file.signature,
        "signature_note": file.signature_note,
        "before": [finding.as_json() for finding in file.before.findings],
        "after": [finding.as_json() for finding in file.after.findings],
        "edits": [asdict(edit) for edit in file.edits],
        "refusals": [
            {"finding": refusal.finding.as_json(), "cause": refusal.cause}
            for refusal in file.refusals
        ],
        **({"policy": file.confinement.fields} if file.confinement else {}),
    }
