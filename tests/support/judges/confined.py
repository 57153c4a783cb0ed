"""Confine modules, and look for ungated crossings with binutils alone."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from bulkhead_rewrite import policy
from bulkhead_rewrite.confine.boundary import find_boundary
from support.process import run

STUBS, TABLE = ".bulkhead.text", ".bulkhead.gates"
GATES = ("bulkhead_entry_gate", "bulkhead_exit_gate")

_SITE_TABLES = (
    *(".orc_unwind_ip", ".return_sites", ".smp_locks", ".altinstructions"),
    *(".call_sites", "__patchable_function_entries"),
    *("__bug_table", "__jump_table", "__ex_table", TABLE),
)
_PATCHED = (".retpoline_sites", ".static_call_sites")
_SECTION = re.compile(r"^ *\[ *(\d+)\] (\S+) +\S+ +\w{16} \w+ \w+ \w\w +([A-Za-z]*) ", re.M)
_SYMBOL = re.compile(r"^ *(\d+): (\w{16}) +\w+ (\w+) +\w+ +\w+ +(\w+) ?(.*)$", re.M)
_RELOCATION = re.compile(r"^(\w{16}) +(\w{8})\w{8} R_X86_64_(\w+) .* ([+-]) (\w+)$", re.M)
_INSTRUCTION = re.compile(r"^ *(\w+):\t([0-9a-f ]+)\t(?:(?:cs|ds|notrack|bnd) )*(\S+) *(.*)$", re.M)


def policy_text(module: bytes, inline: Collection[str] = ()) -> str:
    """The least that lists a module's whole boundary."""
    boundary = find_boundary(module)
    lines = [
        *("policy-format 1", f"module {boundary.name}", f"sha256 {policy.module_hash(module)}"),
        *(f"entry {entry.name}" for entry in boundary.entries),
        *(f"{'inline' if name in inline else 'exit'} {name}" for name in boundary.imports),
    ]
    return "\n".join(lines) + "\n"


def ungated(path: Path, inline: Collection[str] = ()) -> Counter[tuple[str, str]]:
    """Each way across the boundary that passes no gate: its kind, and what it leads to."""
    listing = run("readelf", "-SsW", path)
    sections = {index: (name, flags) for index, name, flags in _SECTION.findall(listing)}
    symbols, functions = {}, {}
    for index, value, kind, home, name in _SYMBOL.findall(listing):
        section = sections[home][0] if home in sections else home
        symbols[int(index)] = name, section, int(value, 16)
        if kind == "FUNC" and not re.search(r"^__bulkhead_entry_|\.cold|\.bulkhead", name):
            functions.setdefault((section, int(value, 16)), name)

    found: Counter[tuple[str, str]] = Counter()
    code = _disassembly(path)
    for instructions in code.values():
        for _, mnemonic, operands in set(instructions.values()):
            if re.match("l?call|l?jmp", mnemonic) and operands.startswith("*"):
                found["indirect", operands] += 1
    relocations = _relocations(path, {name for name, flags in sections.values() if "A" in flags})
    for section, offset, symbol, kind, addend in relocations:
        name, home, value = symbols[symbol]
        if section in _PATCHED:
            found["patched", section] += 1
        elif section in code:
            end, mnemonic, _ = code[section][offset]
            if re.match("call|j", mnemonic):
                allowed = ("__x86_return_thunk", *(GATES if section == STUBS else inline))
                if home == "UND" and name not in allowed:
                    found["exit", name] += 1
                continue
            value += end - offset if kind in ("PC32", "PLT32") else 0
        if section not in (*_SITE_TABLES, *_PATCHED) and (home, value + addend) in functions:
            function = functions[home, value + addend]
            # The range check names where the entry stubs end, which is where another starts.
            if not (section == STUBS and function.startswith("__bulkhead_")):
                found["entry", function] += 1
    return found


def _disassembly(path: Path) -> dict[str, dict[int, tuple[int, str, str]]]:
    """By section and for each byte, its instruction: where it ends, mnemonic and operands."""
    _, *parts = re.split(r"Disassembly of section (\S+):", run("objdump", "-dzw", path))
    code: dict[str, dict[int, tuple[int, str, str]]] = {}
    for section, text in zip(parts[::2], parts[1::2], strict=True):
        for address, stored, mnemonic, operands in _INSTRUCTION.findall(text):
            span = range(int(address, 16), int(address, 16) + len(stored.split()))
            code.setdefault(section, {}).update(
                dict.fromkeys(span, (span.stop, mnemonic, operands))
            )
    return code


def _relocations(path: Path, loaded: Collection[str]) -> list[tuple[str, int, int, str, int]]:
    _, *parts = re.split(r"Relocation section '\.rela(\S+)'", run("readelf", "-rW", path))
    return [
        (section, int(offset, 16), int(symbol, 16), kind, int(sign + addend, 16))
        for section, text in zip(parts[::2], parts[1::2], strict=True)
        if section in loaded
        for offset, symbol, kind, sign, addend in _RELOCATION.findall(text)
    ]
