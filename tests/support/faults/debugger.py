"""As much of GDB's remote protocol as planting a fault and watching its effect take."""

import re
import socket
import struct

BREAKPOINT, WATCHPOINT = 1, 2
_REGISTERS = ("rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", "rsp", *range(8, 16), "rip")


class Debugger:
    """QEMU stops the guest when this connects."""

    def __init__(self, path) -> None:
        self.channel, self._received = socket.socket(socket.AF_UNIX), b""
        self.channel.connect(str(path))
        self._send("?")
        while self.has_more(0.2):
            self.reply()

    def _send(self, packet: str) -> None:
        self.channel.sendall(f"${packet}#{sum(packet.encode()) % 256:02x}".encode())

    def has_more(self, seconds: float) -> bool:
        self.channel.settimeout(seconds or 1e-6)
        try:
            while not re.search(rb"\$.*#..", self._received):
                if not (more := self.channel.recv(1 << 16)):
                    raise ConnectionResetError
                self._received += more
        except TimeoutError:
            return False
        return True

    def reply(self) -> str:
        assert self.has_more(60), "QEMU does not answer"
        found = re.search(rb"\$(.*?)#..", self._received)
        self._received = self._received[found.end() :]
        self.channel.sendall(b"+")
        return found[1].decode()

    def ask(self, packet: str) -> str:
        self._send(packet)
        return self.reply()

    def read(self, address: int, size: int) -> bytes | None:
        answer = self.ask(f"m{address:x},{size:x}")
        return None if answer.startswith("E") else bytes.fromhex(answer)

    def write(self, address: int, data: bytes) -> None:
        assert self.ask(f"M{address:x},{len(data):x}:{data.hex()}") == "OK"

    def registers(self) -> dict:
        values = struct.unpack_from(f"<{len(_REGISTERS)}Q", bytes.fromhex(self.ask("g")))
        return dict(zip(_REGISTERS, values, strict=True))

    def mark(self, kind: int, address: int, size: int = 1, is_on: bool = True) -> None:
        self.ask(f"{'Z' if is_on else 'z'}{kind},{address:x},{size:x}")

    def resume(self) -> None:
        self._send("c")

    def run_for(self, packet: str, seconds: float) -> str:
        """Set the guest going, and return why it stopped. That is an interrupt if time ran out."""
        self._send(packet)
        if not self.has_more(seconds):
            self.channel.sendall(b"\x03")
        return self.reply()

    def step_over(self, address: int) -> None:
        """Go on from a breakpoint, and keep it."""
        self.mark(BREAKPOINT, address, is_on=False)
        # QEMU may stop a step before it has run the instruction.
        while self.registers()["rip"] == address:
            self.ask("s")
        self.mark(BREAKPOINT, address)
        self.resume()

    def interrupt(self) -> None:
        self.channel.sendall(b"\x03")
        self.reply()
