"""Look at a guest from outside, over QEMU's machine protocol (QMP)."""

import json
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bulkhead_verify.errors import LostGuest, VerifyError

Registers = dict[str, int]
"""By the names that `info registers` prints, such as RIP, CR3, CPL and HLT."""

_TIMEOUT_SECONDS = 120.0
_REGISTER = re.compile(r"\b([A-Z]\w+) ?=([0-9a-f]+)\b")


class Monitor:
    def __init__(self, channel: socket.socket, scratch: Path) -> None:
        channel.settimeout(_TIMEOUT_SECONDS)
        self._channel = channel
        self._received = b""
        self._dump = scratch / "memory"
        self._negotiated = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._execute("stop")
        try:
            yield
        finally:
            self._execute("cont")

    def cpus(self) -> list[Registers]:
        listing = self._execute("human-monitor-command", **{"command-line": "info registers -a"})
        return [
            {name: int(value, 16) for name, value in _REGISTER.findall(cpu)}
            for cpu in listing.split("CPU#")[1:]
        ]

    def read_physical(self, address: int, size: int) -> bytes:
        self._execute("pmemsave", val=address, size=size, filename=str(self._dump))
        content = self._dump.read_bytes()
        self._dump.unlink()  # ext4 writes a file out at once if it is truncated and refilled.
        return content

    def dump_core(self, path: Path) -> None:
        """Write the guest's memory as an ELF core file, which drgn and crash read."""
        self._execute("dump-guest-memory", paging=False, protocol=f"file:{path}")

    def _execute(self, command: str, **arguments: object) -> Any:
        if not self._negotiated:
            self._negotiated = True
            self._execute("qmp_capabilities")
        try:
            self._channel.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
            while "return" not in (message := self._receive()):  # a greeting, or an event
                if "error" in message:
                    raise VerifyError(f"QEMU refused {command}: {message['error']['desc']}")
        except (ConnectionError, TimeoutError):
            raise LostGuest(f"QEMU did not answer {command}") from None
        return message["return"]

    def _receive(self) -> Any:
        while b"\n" not in self._received:
            if not (more := self._channel.recv(1 << 16)):
                raise ConnectionResetError
            self._received += more
        line, _, self._received = self._received.partition(b"\n")
        return json.loads(line)
