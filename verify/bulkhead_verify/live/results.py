"""What a boot test finds. docs/boot-test.md describes the fields."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    pattern: str
    kind: str
    status: Literal["open", "gate", "allowed"]
    predicted: bool
    area: str
    owner: str | None
    symbol: str | None
    address: int
    physical: int
    bytes: str
    reason: str | None = None


@dataclass(frozen=True)
class Step:
    """A part of the workload, or the loading of one module."""

    name: str
    outcome: Literal["passed", "failed", "left-out"]
    detail: str | None = None


@dataclass(frozen=True)
class LiveAudit:
    slide: int
    paging_levels: int
    smep: bool
    executable_bytes: int
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Boot:
    modules: tuple[Step, ...]
    workload: tuple[Step, ...]
    warnings: tuple[str, ...]
    memory: LiveAudit | None
    """None if the guest was lost first."""
    failure: str | None

    @property
    def has_failed(self) -> bool:
        steps = (*self.modules, *self.workload)
        return bool(self.failure) or any(step.outcome == "failed" for step in steps)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.memory.findings if self.memory else ()


@dataclass(frozen=True)
class BootTest:
    kernel: str
    cpu: str
    command_line: str
    profiles: tuple[str, ...]
    builtin_allow: bool
    gaps: tuple[str, ...]
    boots: tuple[Boot, ...]

    @property
    def is_clean(self) -> bool:
        return not any(
            boot.has_failed or any(finding.status == "open" for finding in boot.findings)
            for boot in self.boots
        )
