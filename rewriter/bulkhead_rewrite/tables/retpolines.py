""".retpoline_sites: branches to an indirect-branch thunk (patch_retpoline)."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from ..cells import ANY, Addresses
from ..program.fixups import NOWHERE
from ..x86 import CALL, ESCAPE, INT3, nops
from .branch_forms import BranchTable
from .table import Entry, Form, row_of

if TYPE_CHECKING:
    from ..draft import Draft
    from ..patterns import PatternSet

_REGISTERS = (
    "rax",
    "rcx",
    "rdx",
    "rbx",
    "rsp",
    "rbp",
    "rsi",
    "rdi",
    *(f"r{n}" for n in range(8, 16)),
)
_THUNK_FAMILIES = {
    "call_thunk": "retpoline with call-depth tracking",
    "jump_thunk": "retpoline with call-depth tracking",
    "its_thunk": "indirect-target-selection thunk",
}
_LFENCE = bytes.fromhex("0faee8")


class Retpolines(BranchTable):
    name = ".retpoline_sites"
    cause = "inline indirect branch"

    def destinations(self, targets: Addresses, draft: Draft) -> Iterator[tuple[str, Addresses]]:
        symbol = self.program.kernel_symbol
        for family, cause in _THUNK_FAMILIES.items():
            redirected = np.full_like(targets, NOWHERE)
            for register in _REGISTERS:
                if other := symbol(f"__x86_indirect_{family}_{register}"):
                    redirected[targets == symbol(f"__x86_indirect_thunk_{register}")] = other
            if redirected.any():
                yield cause, np.where(redirected == NOWHERE, targets, redirected)

    def forms(self, entry: Entry, draft: Draft) -> Iterator[Form]:
        yield from super().forms(entry, draft)
        opcode = draft.read(entry.site, self.site_size(entry, draft) - 4)
        for code in sorted(_inline_forms(opcode)):
            yield Form(entry.site, code, self.cause, entry=entry)

    def suspects(self, draft: Draft, patterns: PatternSet) -> Addresses:
        if _inline_form_is_suspect(patterns):
            return self.live
        led_into = self._suspect(patterns, self.live, row_of(ANY))
        return np.concatenate([super().suspects(draft, patterns), led_into])


@cache
def _inline_form_is_suspect(patterns: PatternSet) -> bool:
    opcodes = (b"\xe8", b"\xe9", b"\x2e\xe8", b"\x2e\xe9", b"\x0f\x84")
    forms = frozenset().union(*map(_inline_forms, opcodes))
    return any(len(patterns.suspect_rows(row_of(*code))) for code in forms)


@cache
def _inline_forms(opcode: bytes) -> frozenset[bytes]:
    """The inline branches that fit a site, through any register."""
    size = len(opcode) + 4
    guard = bytes([0x70 + (opcode[1] & 15 ^ 1), size - 2]) if opcode[0] == ESCAPE else b""
    is_call = opcode[-1] == CALL
    forms = set()
    for register in range(len(_REGISTERS)):
        branch = b"\x41" * (register >= 8) + bytes(
            [0xFF, (0xD0 if is_call else 0xE0) | register & 7]
        )
        for code in (guard + branch, guard + _LFENCE + branch):
            if len(code) < size and not is_call:
                code += bytes([INT3])
            if len(code) <= size and _REGISTERS[register] != "rsp":
                forms.add(code + nops(size - len(code)))
    return frozenset(forms)
