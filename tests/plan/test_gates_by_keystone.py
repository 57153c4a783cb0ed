"""The instruction gates, written a second time in Intel syntax and assembled by Keystone.

The shipped bytes come from GNU as, and the calls to them from the rewriter's own encoder.
"""

import tomllib

import pytest

import bulkhead_rewrite
from support.cache import CHECKOUT
from support.inputs import miniature
from support.inputs.miniature import with_orc
from support.inputs.specimens import put
from support.judges.loader import Memory
from support.judges.second_assembler import assemble, disassemble

MARK_SIZE = 7
GATE_MARK, WRITE_MARK = "nop dword ptr [rax + 0x1484b42]", "nop dword ptr [rax + 0x24d4b42]"
HALT = "halt: cli; hlt; jmp halt"
REPORT_FAULT = "add qword ptr [rsp], 2"

# For each gate: its instruction, and the test that branches if the request is forbidden.
GATES = {
    "wrmsr": ("wrmsr", "cmp ecx, 0x6e1; je"),
    "cr0": ("mov cr0, rax", "bt rax, 16; jnc"),
    **{f"cr{number}": (f"mov cr{number}, rax", None) for number in (2, 3, 4)},
    **{f"dr{number}": (f"mov dr{number}, rax", None) for number in (0, 1, 2, 3, 6, 7)},
    **{name: (f"{name} [rax]", None) for name in ("sgdt", "sidt", "lgdt", "lidt")},
    **{name: (f"{name} ax", None) for name in ("lldt", "ltr", "lmsw")},
    **{name: (f"{name} eax", None) for name in ("sldt", "str")},
}
# For each of the monitor's writes: its instruction, and the test that follows it.
WRITES = {
    "enter": ("wrmsr", "xor ecx, 0x6e1; or ecx, eax; jnz halt"),
    "leave": (
        "wrmsr",
        "xor ecx, 0x6e1; mov edx, eax; and edx, 0x3c; xor edx, 0x2c; or ecx, edx; jnz halt",
    ),
    "msr": ("wrmsr", "cmp ecx, 0x6e1; je halt"),
    "cr0": ("mov cr0, rax", "bt rax, 16; jnc halt"),
    "cr2": ("mov cr2, rax", None),
    "cr3": ("mov cr3, rax", None),
    "cr4": (
        "mov cr4, rax",
        "bt rax, 20; jnc halt; bt rax, 21; jnc halt; bt rax, 24; jnc halt; "
        "bt rax, 13; jc halt; bt rax, 14; jc halt; bt rax, 32; jc halt",
    ),
}


def shipped(name) -> dict:
    table = tomllib.loads((CHECKOUT / "gate-stubs" / f"{name}.toml").read_text())
    del table["version"]
    return table


def gate_body(instruction, forbids) -> bytes:
    """All of a gate that follows its mark."""
    if not forbids:
        return assemble(f"{instruction}; jmp done; {REPORT_FAULT}; done:")
    return assemble(
        f"{forbids} fault; {instruction}; {forbids} halt; jmp done; {HALT}; "
        f"fault: {REPORT_FAULT}; done:"
    )


def write_body(name) -> bytes:
    """What is shipped ends with the opcode of the jump to bulkhead_stop."""
    instruction, check = WRITES[name]
    if not check:
        return assemble(instruction)
    reason = ("enter", "leave", "msr", "cr0", "cr4").index(name)
    stop = f"halt: mov esi, {reason}; .byte 0xe9, 0, 0, 0, 0"
    return assemble(f"{instruction}; {check}; jmp done; {stop}; done:")[:-4]


def test_every_shipped_gate_and_write_has_a_second_text():
    assert shipped("standalone").keys() == GATES.keys()
    assert shipped("monitor").keys() == WRITES.keys()


def test_keystone_misassembles_the_mark():
    """It picks the reserved no-op 0f 18 /4 for 0f 1f /0, so Capstone judges the marks below."""
    theirs, ours = assemble(GATE_MARK), bytes.fromhex(shipped("standalone")["cr2"]["code"])
    assert (theirs[:3].hex(), ours[:3].hex()) == ("0f18a0", "0f1f80")
    assert theirs[3:] == ours[3:MARK_SIZE]


@pytest.mark.parametrize("name", GATES)
def test_a_shipped_gate_is_what_keystone_assembles(name):
    gate = shipped("standalone")[name]
    code = bytes.fromhex(gate["code"])
    assert disassemble(code[:MARK_SIZE]) == [GATE_MARK]
    assert code[MARK_SIZE:] == gate_body(*GATES[name])
    assert code[gate["instruction"] :].startswith(assemble(GATES[name][0]))
    assert code[gate["fault"] :] == assemble(REPORT_FAULT)


@pytest.mark.parametrize("name", WRITES)
def test_a_write_of_the_monitor_is_what_keystone_assembles(name):
    write = shipped("monitor")[name]
    code = bytes.fromhex(write["code"])
    assert disassemble(code[:MARK_SIZE]) == [WRITE_MARK]
    assert code[MARK_SIZE:] == write_body(name)
    assert write["instruction"] == MARK_SIZE


@pytest.mark.parametrize(
    "mistake",
    [
        ("mov cr0, rax", "bt rax, 17; jnc"),
        ("mov cr0, rax", "bt rax, 16; jc"),
        ("mov cr0, rcx", "bt rax, 16; jnc"),
    ],
)
def test_control_a_gate_with_one_mistake_differs(mistake):
    code, wrong = bytes.fromhex(shipped("standalone")["cr0"]["code"]), gate_body(*mistake)
    assert len(wrong) == len(code) - MARK_SIZE and wrong != code[MARK_SIZE:]


@pytest.mark.parametrize(
    ("name", "site", "operand"),
    [
        ("wrmsr", "wrmsr", None),
        ("cr0", "mov %rdi, %cr0", "mov rax, rdi"),
        ("cr3", "mov %r9, %cr3", "mov rax, r9"),
        ("sgdt", "sgdt 8(%rsp)", "lea rax, [rsp + 24]"),  # past the two pushes
    ],
)
def test_a_rewritten_site_calls_its_gate_as_the_convention_says(tmp_path, name, site, operand):
    path = put(tmp_path / "m.ko", miniature.module(with_orc(f"adc %r8, %r9\n{site}")))
    assert bulkhead_rewrite.rewrite(path, in_place=True, profiles=["strict"]).written
    memory = Memory(path.read_bytes())
    ((start, text),) = memory.code()
    gate = start + text.index(gate_body(*GATES[name])) - MARK_SIZE
    assert disassemble(memory.read(gate, MARK_SIZE)) == [GATE_MARK]

    save, restore = ("pushfq", "popfq")
    if operand:
        save, restore = f"pushfq; push rax; {operand}", "pop rax; popfq"
    address = start + text.index(assemble(save))
    expected = assemble(
        f"{save}; call {gate:#x}; jmp done; {restore}; movabs al, [0x8000000000000000]; "
        f"done: {restore}",
        address,
    )
    assert memory.read(address, len(expected)) == expected
