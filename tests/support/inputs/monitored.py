"""Miniature kernels that have the monitor, and modules built for them."""

from functools import cache

from support.cache import CHECKOUT
from support.inputs import miniature
from support.inputs.miniature import function

RELEASE = "6.1.0-test"
GATE_MARK = "nopl 0x01484b42(%rax)"
INSTRUCTIONS = {
    "wrmsr": "wrmsr",
    **{name: f"mov %rax, %{name}" for name in ("cr0", "cr2", "cr3", "cr4")},
    **{name: f"{name} (%rax)" for name in ("sgdt", "sidt", "lgdt", "lidt")},
}
WRITES = ("enter", "leave", "msr", "cr0", "cr2", "cr3", "cr4")


@cache
def _macros() -> str:
    """monitor.h without the preprocessor, which the fixtures do not pass through."""
    header = (CHECKOUT / "gate-stubs" / "monitor.h").read_text()
    lines = [line for line in header.splitlines() if not line.startswith("#")]
    return "\n".join(lines).replace("BULKHEAD_WRITE_MARK", "0x024d4b42")


def _framed(body: str, name: str) -> str:
    return function(f"orc 8\n{body}", name) + "orc_undefined\n"


def source(kernel: str = "", monitor: str = "", exports: tuple[str, ...] = ()) -> str:
    """Its gates lead to the plain instructions, as they do before the monitor starts."""
    exported = [*exports, *(f"bulkhead_monitor_{kind}" for kind in INSTRUCTIONS)]
    return "\n".join(
        [
            _macros(),
            *(_framed(code, f"bulkhead_boot_{kind}") for kind, code in INSTRUCTIONS.items()),
            ".balign 4096, 0xcc",
            "__bulkhead_boot_text_end:",
            "__bulkhead_text_start:",
            *(function(f"write_{name}", f"write_{name}_once") for name in WRITES),
            function("", "bulkhead_stop"),
            monitor,
            "__bulkhead_text_room:",
            ".skip 1024, 0xcc",
            ".balign 4096, 0xcc",
            "__bulkhead_text_end:",
            kernel,
            *(
                _framed(f"{GATE_MARK}\njmp bulkhead_boot_{kind}", f"bulkhead_monitor_{kind}")
                for kind in INSTRUCTIONS
            ),
            function("", "module_get_offset"),
            "bulkhead_veneers:",
            ".rept 8192\nnop5\nint3\nint3\nint3\n.endr",
            function("", "after_the_veneers"),
            f'.section .rodata\n.asciz "Linux version {RELEASE} (x)"',
            *map(export, exported),
            ".text\n",
        ]
    )


def export(name: str) -> str:
    return f"""
        .pushsection __ksymtab_strings, "a"
    1:  .asciz "{name}"
        .popsection
        .pushsection __ksymtab, "a"
        .long {name} - ., 1b - ., 0
        .popsection
    """


def image(kernel: str = "", monitor: str = "", exports: tuple[str, ...] = ()) -> bytes:
    return miniature.boot_image(source(kernel, monitor, exports))


def module(code: str, token: str = "bulkhead=1", name: str = "test") -> bytes:
    return miniature.module(
        f'{code}\n.section .modinfo, "a"\n.asciz "vermagic={RELEASE} SMP {token} ", "name={name}"'
    )
