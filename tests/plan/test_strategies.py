"""Each kind of edit is chosen where it is the cheapest, and each refusal names its cause.

The edits to alternatives, `relocate` and `outline`, are in test_kernel_tables.py.
"""

import pytest

from bulkhead_rewrite.errors import InputError
from bulkhead_rewrite.plan import in_place, planner, veneers
from support.inputs.miniature import boot_image, function, image, module
from support.judges import judge
from support.judges.loader import Memory

either_file = pytest.mark.parametrize("build", [module, image])

HIDDEN = "mov $0x300f, %eax"
FILL = ".fill 12, 1, 0xf5"  # more instructions than a shift will move
# Three bytes between two branch targets.
TRAPPED = "jz 1f; jc 2f; 1: orb $0x30, (%rdi); 2:"


@either_file
@pytest.mark.parametrize(
    ("source", "strategy"),
    [
        (function("mov 0x30(%rdi,%rcx), %eax"), "reencode"),
        (function("mov $0x0f, %al; xor %cl, %dl"), "reencode"),
        (function(HIDDEN) + ".fill 8, 1, 0xcc", "shift"),
        (function(f"{HIDDEN}; .nops 8; {FILL}"), "shift"),
        (function(f"jc 2f; 1: {FILL}; ret; .org 1b + 0x300f, 0xcc; 2:"), "veneer"),
        (function(f"{HIDDEN}; {FILL}"), "detour"),
    ],
)
def test_the_cheapest_strategy_is_chosen(build, source, strategy):
    data = build(source)
    result = judge.rewrite_and_run(data)
    (edit,) = result.edits
    assert (edit.strategy, edit.jumps) == (strategy, {"veneer": 1, "detour": 2}.get(strategy, 0))
    assert bool(edit.added_bytes) == (strategy in ("veneer", "detour"))
    ((start, old),), new = Memory(data).code(), Memory(result.output)
    changed = [
        at for at, byte in enumerate(old) if byte != 0xCC and new.read(start + at, 1)[0] != byte
    ]
    assert edit.offset <= changed[0] <= changed[-1] < edit.offset + edit.size


@pytest.mark.parametrize(
    ("source", "cheapest"),
    [
        (function("mov 0x30(%rdi,%rcx), %eax; " + FILL), in_place.reencodings),
        (function(f"{HIDDEN}; .nops 8; {FILL}"), in_place.shifts),
        (function(f"jc 2f; 1: {FILL}; ret; .org 1b + 0x300f, 0xcc; 2:"), veneers.veneers),
    ],
)
def test_control_a_dearer_edit_was_possible_too(source, cheapest, monkeypatch):
    (chosen,) = judge.rewrite_and_run(module(source)).edits
    others = [strategy for strategy in planner._FOR_CODE if strategy is not cheapest]
    monkeypatch.setattr(planner, "_FOR_CODE", others)
    (dearer,) = judge.rewrite_and_run(module(source)).edits
    assert dearer.jumps > chosen.jumps


def test_a_physical_address_whose_top_byte_slides_into_a_sequence():
    data = boot_image(function(f"movabs $f + 0x80000000, %rax; {FILL}"))
    assert judge.origins(data, "strict") == [("sldt", "relocated")]
    assert judge.strategies(judge.rewrite_and_run(data, "strict")) == ["detour"]


def stepping_stone(result) -> int:
    """Where the short jump that replaced the trapped instruction leads, as an offset in f."""
    new = Memory(result.output)
    assert new.read(new["f"] + 4, 1) == b"\xeb"
    stone = 6 + new.number(new["f"] + 5, 1)
    assert new.read(new["f"] + stone, 1) == b"\xe9"
    return stone


@either_file
def test_a_short_run_hops_through_padding(build):
    result = judge.rewrite_and_run(build(function(f"{TRAPPED} {FILL}") + ".fill 8, 1, 0xcc"))
    assert judge.strategies(result) == ["detour"]
    assert stepping_stone(result) > 7 + 12


@either_file
def test_without_padding_a_neighbour_is_evicted_to_hop_through(build):
    result = judge.rewrite_and_run(build(function(f"{TRAPPED} .fill 200, 1, 0xf5")))
    _, evicted = result.edits
    assert evicted.offset < stepping_stone(result) < evicted.offset + evicted.size


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("relocate_kernel", "runs a copy of this code"),
        ("asm_exc_nmi", "compares interrupted addresses"),
        ("pvh_start_xen", "32-bit"),
        ("srso_safe_ret", "speculation mitigation"),
        ("irq_entries_start", "fixed stride"),
    ],
)
def test_fragile_code_is_refused(name, cause):
    assert cause in judge.causes(image(function(HIDDEN, name)))
    reencodable = image(function("mov 0x30(%rdi,%rcx), %eax", name))
    assert judge.strategies(judge.rewrite(reencodable)) == ["reencode"]


@pytest.mark.parametrize("segment", ["ss", "es"])
def test_only_a_new_stack_pointer_needs_the_shadow_of_a_segment_load(segment):
    judge.rewrite(module(function(f"mov %eax, %{segment}; {HIDDEN}")))
    stack_switch = module(function(f"mov %eax, %{segment}; mov 0x300f(%rax), %rsp"))
    causes = [refusal.cause for refusal in judge.attempt(stack_switch).refusals]
    assert any("interrupt shadow" in cause for cause in causes) == (segment == "ss")


def test_what_follows_a_conditional_sti_can_move():
    judge.rewrite(module(function(f"test %edi, %edi; jz 1f; sti; 1: {HIDDEN}")))
    assert "interrupt shadow" in judge.causes(module(function(f"jz 1f; sti; {HIDDEN}; 1: nop")))


@pytest.mark.parametrize("name", ["srso_parse_cmdline", "set_return_thunk"])
def test_a_function_that_is_only_named_like_a_thunk_can_move(name):
    judge.rewrite_and_run(image(function(HIDDEN, name)), names=[name])


def test_bytes_of_two_instructions_are_no_pointer_into_a_third():
    """Without relocations only its value shows an address. These spell that of f + 2."""
    spanning = function("mov $2, %al; add %al, (%rax); addl $0x11111111, (%rdi)", "g")
    judge.rewrite_and_run(image(function(HIDDEN) + spanning))
    operand = function("mov $f + 2, %rax", "g")
    assert "branch into the middle" in judge.causes(image(function(HIDDEN) + operand))


REFUSALS = {
    "may be data": function("") + f".type table, @object; table: {HIDDEN}; ret",
    "does not decode cleanly": function(f"{HIDDEN}; .byte 0x06, 0x90"),
    "branch into the middle": function(f"jz 1f + 3; 1: {HIDDEN}"),
    "interrupt shadow": function(f"sti; {HIDDEN}"),
    "depends on where it runs": function("jz 1f; 1: lss 0x300f(%rax), %ecx"),
    "no padding within reach": function(TRAPPED),
    "run-time constant": function(f"listed runtime_shift_hash; {HIDDEN}"),
    "too short for a jump": function('alternative 12, "not %rax", "orb $0x30, (%rdi)"'),
    "needs no stack": function("orc_state 8, 3; addl $0x300f, (%rdi)") + "orc_undefined",
}


@either_file
@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_its_cause(build, cause):
    # The second function keeps an image's free room from serving as padding. No `hlt` can move.
    data = build(REFUSALS[cause] + "\nafter: .fill 200, 1, 0xf4")
    assert cause in judge.causes(data)


def test_an_image_without_room_is_refused():
    assert "no room" in judge.causes(image(function(f"{HIDDEN}; {FILL}"), room=0x1000))


def test_an_image_without_idle_orc_entries_is_refused():
    source = function(f"orc_state 8, 5; addl $0x300f, (%rdi); {FILL}") + "orc_undefined"
    with pytest.raises(InputError, match="ORC entries"):
        judge.attempt(image(source))


def test_an_image_without_symbols_is_audited_but_not_rewritten():
    data = image(function(HIDDEN), "--strip-all")
    scan = judge.audit(data)
    assert (len(scan.findings), scan.incomplete) == (1, True)
    with pytest.raises(InputError, match="no symbol table"):
        judge.attempt(data)


@either_file
def test_a_call_that_reads_its_own_address_stays(build):
    body = "jz 8f; 8: orb $0x30, (%rdi); call 1f; 1: pop %rax"
    judge.rewrite_and_run(build(function(f"{body}; {FILL}") + ".fill 8, 1, 0xcc"))


def test_a_section_that_starts_in_the_middle_of_a_page_keeps_its_other_bytes():
    replacements = ["not %rdi"] * 4 + ["mov 0x30(%rdi,%rcx), %eax"]
    data = image(function("\n".join(f'alternative 12, "nop", "{new}"' for new in replacements)))
    old, new = Memory(data), Memory(judge.rewrite(data).output)
    start = old.rows(".altinstr_replacement", 1)[0]
    assert start % 256
    assert new.read(start, 12) == old.read(start, 12)


def test_a_sequence_that_the_next_section_would_complete():
    data = module("begin f; jmp 1f; 2: ret; 1: .fill 0x7b, 1, 0xf5; mov $0x0f, %al")
    assert judge.origins(data, "strict") == [("sldt", "relocated")]
    ((_, code),) = Memory(judge.rewrite(data, "strict").output).code()
    assert judge.search(code + bytes(8), "strict") == []
