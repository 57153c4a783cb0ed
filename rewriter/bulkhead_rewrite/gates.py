"""The standalone gates of gate-stubs/, and how to recognise one by its bytes."""

import tomllib
from functools import cache
from typing import NamedTuple

from .draft import Draft
from .patterns import DATA
from .tables.exceptions import Exceptions

CONVENTION = 1
FAULT_SKIP = 2
MARK = b"\x0f\x1f\x80BKH" + bytes([CONVENTION])  # the first instruction of every gate
STANDALONE = "standalone"


class Stub(NamedTuple):
    name: str
    code: bytes  # up to the return
    instruction: int  # offsets in the code
    fault: int


@cache
def stubs() -> dict[str, Stub]:
    content = tomllib.loads((DATA / "gate-stubs" / "standalone.toml").read_text(encoding="ascii"))
    assert content.pop("version") == CONVENTION
    return {
        name: Stub(name, bytes.fromhex(stub["code"]), stub["instruction"], stub["fault"])
        for name, stub in content.items()
    }


def is_in_gate(draft: Draft, address: int) -> bool:
    """Whether the instruction at `address` is that of a whole gate, which nothing will alter."""
    region = draft.program.region_at(address)
    for stub in stubs().values():
        start = address - stub.instruction
        end = start + len(stub.code)
        if (
            region.start <= start
            and end <= region.end
            and draft.read(start, end - start) == stub.code
        ):
            return not draft.fixups_over(start, end) and all(
                isinstance(entry.table, Exceptions)
                and (entry.site, entry.target) == (address, start + stub.fault)
                for entry in draft.entries_over(start, end)
            )
    return False
