"""The companion kernel's monitor: where an image has it, and whether a module is built for it."""

from collections.abc import Mapping
from typing import NamedTuple

from ..formats.elf import Elf
from ..formats.modinfo import modinfo
from .symbols import Symbols

CONVENTION = 1
MONITOR_VERSIONS = (1, 2)
MARK = b"\x0f\x1f\x80BKH" + bytes([CONVENTION])  # the first instruction of every gate
WRITE_MARK = b"\x0f\x1f\x80BKM"  # with the version, before each write of the monitor's

# The symbol of the monitor's gate for each kind of instruction.
GATE_SYMBOLS = {
    kind: f"bulkhead_monitor_{kind}"
    for kind in ("wrmsr", "cr0", "cr2", "cr3", "cr4", "sgdt", "sidt", "lgdt", "lidt")
}
_BOUNDS = ("__bulkhead_text_start", "__bulkhead_text_room", "__bulkhead_text_end")
_VENEERS_SIZE = 64 << 10
_TOKEN = "bulkhead="
_UPGRADE = "upgrade bulkhead-rewrite"
_REBUILD = "rebuild the kernel with the whole patch series"


class Unusable(Exception):
    """A file has a monitor, or asks for one, that gates cannot be bound to."""


class Monitor(NamedTuple):
    """Where the parts of the PKS monitor lie in an image."""

    text: range
    room: range  # the end of the text, for the monitor's own trampolines
    gates: Mapping[str, int]
    boot_text_end: int | None  # the text before it is unmapped once every CPU runs
    veneers: range  # which the kernel writes as it runs

    def is_boot_text(self, address: int) -> bool:
        """Tell whether an address lies in text that is unmapped once every CPU runs."""
        return self.boot_text_end is not None and address < self.boot_text_end


def find_monitor(file: Elf, symbols: Symbols) -> Monitor | None:
    """Find an image's monitor by its symbols. Raises Unusable if it is partial or too new."""
    found: dict[str, set[int]] = {}
    for name, address in symbols.containing("bulkhead_"):
        found.setdefault(name, set()).add(address)
    needed = [*_BOUNDS, *GATE_SYMBOLS.values()]
    if found.keys().isdisjoint(needed):
        return None
    for name in needed:
        if len(found.get(name, ())) != 1:
            problem = "is defined twice" if name in found else "is missing"
            raise Unusable(f"has part of a monitor, but {name} {problem}; {_REBUILD}")
    at = {name: max(addresses) for name, addresses in found.items()}
    start, room, end = (at[name] for name in _BOUNDS)
    code = _text(file, start, end - start)
    if not start < room <= end or not code:
        raise Unusable(f"the monitor's bounds are out of order or outside .text; {_REBUILD}")
    for rest in code.split(WRITE_MARK)[1:]:
        if rest and rest[0] not in MONITOR_VERSIONS:
            raise Unusable(f"its monitor is of version {rest[0]}, which is unknown; {_UPGRADE}")
    for name in GATE_SYMBOLS.values():
        _check_gate(name, _text(file, at[name], len(MARK)), start <= at[name] < end)
    veneers = at.get("bulkhead_veneers", 0)
    return Monitor(
        range(start, end),
        range(room, end),
        {kind: at[name] for kind, name in GATE_SYMBOLS.items()},
        at.get("__bulkhead_boot_text_end"),
        range(veneers, veneers + _VENEERS_SIZE) if veneers else range(0),
    )


def wants_monitor(file: Elf) -> bool:
    """Tell from its vermagic whether a module is built for a kernel that has the monitor."""
    section = file.find(".modinfo")
    if not section or _TOKEN.encode() not in file.content(section):
        return False  # without parsing it, which an audit of a whole tree would notice
    tokens = modinfo(file).get("vermagic", "").split()
    versions = {token.removeprefix(_TOKEN) for token in tokens if token.startswith(_TOKEN)}
    for version in sorted(versions - {str(CONVENTION)}):
        raise Unusable(f"built for gate convention {version!a}, which is unknown; {_UPGRADE}")
    return bool(versions)


def _check_gate(name: str, first: bytes, is_in_monitor: bool) -> None:
    if first[:-1] != MARK[:-1]:
        raise Unusable(f"{name} does not start with the mark of a gate; {_REBUILD}")
    if first != MARK:
        raise Unusable(f"{name} follows gate convention {first[-1]}, which is unknown; {_UPGRADE}")
    if is_in_monitor:
        raise Unusable(f"{name} lies inside the monitor's text; {_REBUILD}")


def _text(file: Elf, address: int, size: int) -> bytes:
    """Return a range of .text, or no bytes if any of the range lies outside that section."""
    text = file.find(".text")
    if not text or not text.is_code or not 0 <= address - text.address <= text.stored_size - size:
        return b""
    offset = text.offset + address - text.address
    return file.data[offset : offset + size]
