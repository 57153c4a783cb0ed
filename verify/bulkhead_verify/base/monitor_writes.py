"""The PKS monitor's privileged instructions, as each version of gate-stubs/monitor.h has them."""

MARK_SIZE = 7
"""A no-op of this size, which ends with the version, precedes each of the instructions."""


def _mark(version: int) -> bytes:
    return bytes.fromhex("0f1f80 424b4d") + bytes([version])


def _writes(version: int) -> tuple[bytes, ...]:
    def stop(reason: int) -> str:
        if version == 1:
            return "eb04 fa f4 ebfc"  # jmp 2f; 1: cli; hlt; jmp 1b; 2:
        return f"eb0a be{reason:02x}000000 e9"  # jmp 2f; mov $reason, %esi; jmp ...; 2:

    # Each bit of CR4 that is tested, with the opcode of the jnc or jc that follows.
    tests = [(20, 0x73), (21, 0x73), (24, 0x73), (13, 0x72), (14, 0x72), (32, 0x72)]
    tests = tests[:4] if version == 1 else tests
    bits = " ".join(
        f"480fbae0{bit:02x} {jump:02x}{7 * (len(tests) - number) + 2:02x}"
        for number, (bit, jump) in enumerate(tests, 1)
    )
    codes = (
        f"0f30 81f1e1060000 09c1 7502 {stop(0)}",  # write_enter
        f"0f30 81f1e1060000 89c2 83e23c 83f22c 09d1 7502 {stop(1)}",  # write_leave
        f"0f30 81f9e1060000 7402 {stop(2)}",  # write_msr
        f"0f22c0 480fbae010 7302 {stop(3)}",  # write_cr0
        "0f22d0",  # write_cr2
        "0f22d8",  # write_cr3
        f"0f22e0 {bits} {stop(4)}",  # write_cr4
    )
    return tuple(_mark(version) + bytes.fromhex(code) for code in codes)


OLD_WRITES, WRITES = _writes(1), _writes(2)
"""Each write is the mark, the instruction, and the check that stops after a forbidden value."""


def writes_in(monitor_text: bytes) -> tuple[bytes, ...]:
    """Return the writes of the newest version that the text has a mark of."""
    return WRITES if _mark(2) in monitor_text else OLD_WRITES
