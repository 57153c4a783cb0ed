"""Each form of store that the kernel emulates for a compartment, as code for emulated.c.

MEMORY stands for the two pages that a form works on. Its other operands are seeded.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

CF, AF, DF, OF = 0x1, 0x10, 0x400, 0x800
PF_AND_SF = 0x84

# In the order of their encodings, with the flags in place of rsp.
REGISTERS = ("rax", "rcx", "rdx", "rbx", "flags", "rbp", "rsi", "rdi")
REGISTERS += tuple(f"r{number}" for number in range(8, 16))

FLAGS = f"registers+{8 * REGISTERS.index('flags')}(%rip)"
MIDDLE = "MEMORY+4096"
PLACE = f"{MIDDLE}-64"

BITS = {"b": 8, "w": 16, "l": 32, "q": 64}
# One without REX, a high byte, and those that need REX.
SOURCES = {
    "b": ("%dl", "%bh", "%sil", "%r9b"),
    "w": ("%dx", "%r9w"),
    "l": ("%edx", "%r13d"),
    "q": ("%rbp", "%r15"),
}
ACCUMULATOR = {"b": "%al", "w": "%ax", "l": "%eax", "q": "%rax"}
# Those that fit a byte have an opcode of their own.
IMMEDIATES = {
    "b": (0x35, -0x80),
    "w": (1, -3, 0x1234, -0x8000),
    "l": (1, -3, 0x12345678, -0x80000000),
    "q": (1, -3, 0x12345678, -0x80000000),
}
CONDITIONS = (
    "o",
    "no",
    "b",
    "ae",
    "e",
    "ne",
    "be",
    "a",
    "s",
    "ns",
    "p",
    "np",
    "l",
    "ge",
    "le",
    "g",
)


@dataclass(frozen=True)
class Form:
    instruction: str
    setup: str = ""
    undefined_flags: int = 0
    pointers: tuple[str, ...] = ("rdi",)  # each starts at PLACE, and is compared as an offset


def _locked_or_not(instruction: str, setup: str = "", undefined: int = 0) -> Iterator[Form]:
    return (Form(f"{lock}{instruction}", setup, undefined) for lock in ("", "lock "))


def _operands(size: str) -> list[str]:
    return [*SOURCES[size], *(f"${value}" for value in IMMEDIATES[size])]


def _arithmetic() -> Iterator[Form]:
    for size in BITS:
        for name in "add", "or", "adc", "sbb", "and", "sub", "xor":
            undefined = AF if name in ("or", "and", "xor") else 0
            for operand in _operands(size):
                yield from _locked_or_not(f"{name}{size} {operand}, (%rdi)", "", undefined)
        for name in "inc", "dec", "not", "neg":
            yield from _locked_or_not(f"{name}{size} (%rdi)")


def _moves() -> Iterator[Form]:
    for size in BITS:
        yield from (Form(f"mov{size} {operand}, (%rdi)") for operand in _operands(size))
    yield from (Form(f"movnti {source}, (%rdi)") for source in SOURCES["l"] + SOURCES["q"])
    yield from (Form(f"set{condition} (%rdi)") for condition in CONDITIONS)
    yield from (Form(f"movq %{name}, (%rdi)") for name in REGISTERS if name not in ("flags", "rdi"))
    yield from (Form(f"xchgb %{name}h, (%rdi)") for name in "abcd")


def _same_carry(rotation: str) -> str:
    """QEMU 7.2 sets CF before the store of rcl or rcr can fault, so start with that CF."""
    return f"movq (%rdi), %rax; {rotation}; setc %al; andb $~1, {FLAGS}; orb %al, {FLAGS}"


def _shifts() -> Iterator[Form]:
    for size, bits in BITS.items():
        for name in "rol", "ror", "rcl", "rcr", "shl", "shr", "sar":
            is_rotation = name.startswith("r")
            for count in 0, 1, 5, bits - 1, bits + 1, 0xFF:
                masked = count % max(bits, 32)
                undefined = OF if masked > 1 else 0
                if masked and not is_rotation:
                    undefined |= AF | (CF if masked >= bits and name != "sar" else 0)
                for operand, setup in (f"${count}", ""), ("%cl", f"movb ${count}, %cl; "):
                    if name in ("rcl", "rcr"):
                        setup += _same_carry(f"{name}{size} {operand}, {ACCUMULATOR[size]}")
                    yield Form(f"{name}{size} {operand}, (%rdi)", setup, undefined)
    # The second encoding of shl, which no assembler writes.
    yield Form(".byte 0x48, 0xd1, 0x37", "", AF)


def _bits() -> Iterator[Form]:
    undefined = OF | AF | PF_AND_SF
    for size, register in ("w", "dx"), ("l", "edx"), ("q", "rdx"):
        for name in "bts", "btr", "btc":
            # From 256 bits below the address to 256 above, and the rest of %rdx as it was.
            near = f"and{size} $511, %{register}; sub{size} $256, %{register}"
            yield from _locked_or_not(f"{name}{size} %{register}, (%rdi)", near, undefined)
            for bit in 0, BITS[size] - 1, BITS[size] + 3:
                yield from _locked_or_not(f"{name}{size} ${bit}, (%rdi)", "", undefined)


def _exchanges() -> Iterator[Form]:
    for size in BITS:
        for source in SOURCES[size]:
            yield from _locked_or_not(f"xchg{size} {source}, (%rdi)")
            yield from _locked_or_not(f"xadd{size} {source}, (%rdi)")
            for setup in "", f"mov{size} (%rdi), {ACCUMULATOR[size]}":
                yield from _locked_or_not(f"cmpxchg{size} {source}, (%rdi)", setup)
    for setup in "", "movq (%rdi), %rax", "movq (%rdi), %rax; movq 8(%rdi), %rdx":
        yield from _locked_or_not("cmpxchg16b (%rdi)", setup)


def _strings() -> Iterator[Form]:
    backwards = f"orq ${DF}, {FLAGS}"
    for size in BITS:
        for prefix, count in ("", ""), ("rep ", "andl $3, %ecx; addl $2, %ecx"):
            for direction in "", backwards:
                setup = f"{count}; {direction}"
                yield Form(f"{prefix}stos{size}", setup)
                # Apart, and overlapping either way.
                for distance in 64, -1, 1, -8, 8:
                    source = f"{setup}; addq ${distance}, %rsi"
                    yield Form(f"{prefix}movs{size}", source, pointers=("rdi", "rsi"))


def _addresses() -> Iterator[Form]:
    for operation in "movq %rdx", "lock addl $0x12345", "xaddw %dx":
        for name in REGISTERS:
            if name not in ("flags", "rdx"):
                yield Form(f"{operation}, -8(%{name})", pointers=(name,))
        for scale in 1, 2, 4, 8:
            index = "andl $7, %r12d; subq $4, %r12"
            yield Form(f"{operation}, 3(%rdi,%r12,{scale})", index)
            yield Form(f"{operation}, {PLACE}(,%r12,{scale})", index)
        yield Form(f"{operation}, 0x12345(%rdi)", "subq $0x12345, %rdi")
        yield Form(f"{operation}, {PLACE}(%rip)")
        yield Form(f"{operation}, {PLACE}")
        yield Form(f"{operation}, {MIDDLE}-1(%rip)")  # across two pages
        per_cpu = "movq segment_base(%rip), %rcx; negq %rcx"
        yield Form(f"{operation}, %gs:(%rdi,%rcx); movl $0, %ecx", per_cpu)


FAMILIES = {
    family.__name__.lstrip("_"): list(family())
    for family in (_arithmetic, _moves, _shifts, _bits, _exchanges, _strings, _addresses)
}


def assembly(forms: Sequence[Form]) -> str:
    """run_form(number). It is one function, so that the module has no entry for each form."""
    saved = ("rbx", "rbp", "r12", "r13", "r14", "r15")
    slots = {name: f"registers+{8 * n}(%rip)" for n, name in enumerate(REGISTERS)}
    del slots["flags"]
    lines = [".pushsection .text", ".type run_form, @function", "run_form:"]
    lines += (f"pushq %{name}" for name in saved)
    for form in forms:
        steps = [
            "subl $1, %edi; jnc 1f; call .Lload; testl %eax, %eax; stc",
            *(f"leaq {PLACE}(%rip), %{name}" for name in form.pointers),
            form.setup,
            f"pushq {FLAGS}; popfq; {form.instruction}; pushfq; popq {FLAGS}; cld",
            *(f"subq $MEMORY, %{name}" for name in form.pointers),
            "jmp .Lsave; 1:",
        ]
        for memory in "own_memory", "trial_memory":
            lines += (step.replace("MEMORY", memory) for step in steps)
    lines += ["ud2", ".Lload:", *(f"movq {slot}, %{name}" for name, slot in slots.items())]
    lines += ["jmp __x86_return_thunk", ".Lsave:"]
    lines += (f"movq %{name}, {slot}" for name, slot in slots.items())
    lines += (f"popq %{name}" for name in reversed(saved))
    lines += ["jmp __x86_return_thunk", ".size run_form, . - run_form", ".popsection", ""]
    return "\n".join(lines)
