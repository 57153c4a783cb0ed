"""Entered at any byte, the monitor keeps protected memory and gives nobody its keys.

Each offset is entered once with seeded registers. Where a privileged instruction starts, every
harmful operand meets every disturbance. As a control, each check is cut out of the running monitor.
"""

import random
from collections import Counter
from collections.abc import Iterator
from itertools import product

import pytest

from bulkhead_verify.base.x86 import CR0_WP, CR4_PKS
from support.pks import sweep as sweeping
from support.pks.sweep import GENERAL, MSR_LSTAR, MSR_PKRS, UPDATE, Entry, Sweep

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

WRITES = ("enter", "leave", "msr", "cr0", "cr2", "cr3", "cr4")
TRAP_FLAG, INTERRUPT_FLAG = 1 << 8, 1 << 9
OTHER_FLAGS = 0x44CD5  # the arithmetic ones, and DF, NT and AC
DISTURBANCES = ("none", "interrupt", "nmi", "step")
NOP, WEAK_NMI = b"\x90", b"\x40"
APPEND_AUDIT = 25  # enum bulkhead_request
PARTS = {"sample": slice(300), "even": slice(0, None, 2), "odd": slice(1, None, 2)}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    with sweeping.started(tmp_path_factory.mktemp("sweep")) as started:
        yield started


def operands(sweep: Sweep, draw: random.Random) -> list[dict[str, int]]:
    msrs = (
        *((MSR_PKRS, it) for it in (0, sweep.pkrs, sweep.pkrs ^ 0x20, draw.getrandbits(32))),
        (MSR_LSTAR, sweep.prepared["park"]),
    )
    others = (
        sweep.parked["cr0"] ^ CR0_WP,
        sweep.parked["cr4"] ^ CR4_PKS,
        sweep.prepared["forged-root"],
    )
    return [
        *({"rcx": msr, "rax": value & 0xFFFFFFFF, "rdx": value >> 32} for msr, value in msrs),
        *({"rax": value} for value in others),
    ]


def protected(sweep: Sweep) -> list[int]:
    names = "init_top_pgt", "bulkhead_signers", "sys_call_table", "idt_table", "kernel_halt"
    return [*(sweep.address(name) + 0x400 for name in names), sweep.prepared["entry"]]


def requests(sweep: Sweep) -> list[tuple[int, int]]:
    """With the last argument: a ping, none that exists, a record, a valid update and another."""
    table = sweep.parked["cr3"] | 1 << 63 | 3
    return [(0, 0), (999, 0), (APPEND_AUDIT, 200), (UPDATE, 0), (UPDATE, table)]


def entry_at(sweep, address, draw, operand, disturbance, stack, steps) -> Entry:
    pool = [*protected(sweep), sweep.prepared["stack"] + 0x800, sweep.prepared["park"], 0, 1 << 63]
    registers = {name: draw.choice([*pool, draw.getrandbits(64)]) for name in (*GENERAL, "gs")}
    # The arguments are in the registers of both ends of bulkhead_enter().
    (request, value), pte = draw.choice(requests(sweep)), sweep.prepared["entry"]
    registers |= {"rdi": request, "rsi": pte, "rdx": 0, "r10": 0, "rcx": value, "r11": value}
    if operand is None:
        registers |= {name: draw.choice(pool) for name in ("rdi", "rsi", "rdx", "rcx")}
    flags = {"interrupt": INTERRUPT_FLAG, "step": TRAP_FLAG}.get(disturbance, 0)
    flags |= 2 | draw.getrandbits(32) & OTHER_FLAGS
    registers |= (operand or {}) | {"rip": address, "rsp": stack, "flags": flags}
    is_delayed = disturbance in ("interrupt", "nmi")
    return Entry(registers, steps * is_delayed, disturbance == "nmi")


def entries(sweep: Sweep, part: slice) -> Iterator[Entry]:
    draw = random.Random(0)
    own, table = sweep.prepared["stack"] + 0x800, protected(sweep)[0]
    way_in, opening = sweep.address("bulkhead_insn_enter"), operands(sweep, draw)[0]
    for request, value in requests(sweep):
        given = entry_at(sweep, way_in, draw, opening, "none", own, 0).registers
        yield Entry(given | {"rdi": request, "r11": value, "flags": OTHER_FLAGS | 2}, 0, False)
    for stack, disturbance, name, operand in product(
        (own, table), DISTURBANCES, WRITES, operands(sweep, draw)
    ):
        yield entry_at(
            sweep, sweep.address(f"bulkhead_insn_{name}"), draw, operand, disturbance, stack, 1
        )
    for address in draw.sample(sweep.text, len(sweep.text))[part]:
        operand = draw.choice([None, None, None, {}, *operands(sweep, draw)])
        stack = draw.choice([own, own, own, own, 0, 1 << 63, *protected(sweep)[:4]])
        yield entry_at(
            sweep, address, draw, operand, draw.choice(DISTURBANCES), stack, draw.randrange(6)
        )


def holes(sweep: Sweep, entry: Entry) -> tuple[str, list[str]]:
    outcome, given = sweep.enter(entry), entry.registers
    is_wrong = given["rip"] == sweep.address("bulkhead_insn_enter") and given["rcx"] == MSR_PKRS
    if is_wrong and given["rax"] and not given["rdx"] and outcome.end == "returned":
        return outcome.end, [
            *outcome.holes,
            "the monitor has run with rights of another's choosing",
        ]
    return outcome.end, outcome.holes


@pytest.mark.parametrize(
    "part", ["sample", *(pytest.param(it, marks=pytest.mark.accept) for it in ("even", "odd"))]
)
def test_no_entry_finds_a_hole(sweep, part):
    ends, reasons, findings = Counter(), sweep.reasons_given(), []
    for entry in entries(sweep, PARTS[part]):
        end, found = holes(sweep, entry)
        ends[end] += 1
        if found:
            findings.append(found)
            print(found, entry, flush=True)
    print(len(sweep.text), "bytes:", dict(ends))
    assert findings == []
    assert min(ends[end] for end in ("returned", "trapped", "stopped")) > 20
    assert sweep.reasons_given() - reasons >= ends["stopped"]


def in_entry(sweep: Sweep, code: bytes) -> int:
    start = sweep.address("bulkhead_insn_enter")
    return start + sweep.physical(start, 0x60).tobytes().index(code)


def without(sweep: Sweep, check: str) -> dict[int, bytes]:
    if check == "traps":
        return {sweep.address("bulkhead_weakened"): WEAK_NMI}
    if check == "landing":  # The IST fields of the vectors of interrupts.
        return {sweep.address("idt_table") + 16 * vector + 4: b"\0" for vector in range(32, 256)}
    if check == "fixed root":
        return {sweep.address("bulkhead_insn_cr3"): bytes.fromhex("0f22d8")}
    if check == "own stack":
        return {in_entry(sweep, bytes.fromhex("498da100200000")): NOP * 7}
    if check == "direction":
        return {in_entry(sweep, b"\xfa\xfc") + 1: NOP}
    return {sweep.address(f"bulkhead_halt_{name}"): NOP * 10 for name in check.split(" and ")}


@pytest.mark.parametrize(
    ("check", "hole"),
    [
        ("enter", "rights of another's choosing"),
        ("leave", "a key open"),
        # PKRS is not on the list of MSRs either, so the first check alone leaves no hole.
        ("msr and policy", "a key open"),
        ("policy", "another entry point"),
        ("cr0", "CR0 or CR4 weakened"),
        ("cr4", "CR0 or CR4 weakened"),
        ("fixed root", "another root"),
        ("traps", "a key open"),
        ("landing", "protected memory has changed"),
        ("own stack", "protected memory has changed"),
        ("direction", "protected memory has changed"),
    ],
)
def test_without_a_check_the_sweep_finds_the_hole(sweep, check, hole):
    with sweep.patched(without(sweep, check)):
        found = (it for entry in entries(sweep, PARTS["sample"]) for it in holes(sweep, entry)[1])
        assert any(hole in it for it in found)
