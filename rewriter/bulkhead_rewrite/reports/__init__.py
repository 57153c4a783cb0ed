"""Results as text for people and as JSON for programs.

An audit format NAME is the module `audit_NAME`, with `render(result, fail_on) -> str`.
"""

from __future__ import annotations

from collections.abc import Collection
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..results import AuditResult

AUDIT_FORMATS = ("text", "json")


def render_audit(format: str, result: AuditResult, fail_on: Collection[str]) -> str:
    return str(import_module(f"{__name__}.audit_{format}").render(result, fail_on))
