"""Boot a kernel in QEMU and run shell steps in it.

The first serial port is the kernel's console. Steps and their results travel over the second, so
that no kernel message can garble a result or pass for one. shell/init.sh is the other end.
"""

import socket
import subprocess
import tempfile
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import LostGuest, SetupError, StepFailed
from . import host
from .initramfs import Initramfs
from .kernel_log import KernelLog
from .machine import Machine
from .qmp import Qmp

TIMEOUT_SECONDS = 300.0
_AGAIN = b"again\n"  # init.sh has lost the start of a request
_TAIL_LINES = 50


@dataclass(frozen=True)
class Result:
    """The exit status of a step, and its standard output and standard error together."""

    status: int
    output: str


class Guest:
    """A running kernel. It idles between steps, which is the time to inspect it from outside."""

    def __init__(self, channel: socket.socket, console: Path, qmp: Qmp) -> None:
        self.monitor = qmp
        """The connection to QEMU. It has nothing to do with the PKS monitor."""
        self._channel = channel
        self._console = console

    def run(self, script: str, timeout: float = TIMEOUT_SECONDS) -> Result:
        """Run a script under `sh -e`. Raise LostGuest if the guest stops or stays silent."""
        request, reply = b"." + b64encode(script.encode()) + b"\n", _AGAIN
        while reply == _AGAIN:
            reply = self._exchange(request, f"`{_title(script)}`", timeout)
        status, _, output = reply.partition(b" ")
        return Result(int(status), b64decode(output).decode(errors="replace"))

    def check(self, script: str, timeout: float = TIMEOUT_SECONDS) -> str:
        """Run a script and return its output. Raise StepFailed unless its status is 0."""
        result = self.run(script, timeout)
        if result.status != 0:
            raise StepFailed(
                f"`{_title(script)}` exited with {result.status}:\n"
                f"{result.output}{self._console_tail()}"
            )
        return result.output

    def log(self) -> KernelLog:
        """Fetch the kernel's log as it is now."""
        return KernelLog.parse(self.check("dmesg -r"))

    def wait_for_init(self, timeout: float) -> None:
        """Block until the guest's init says that it is ready for steps."""
        while not self._exchange(b"", "boot", timeout).endswith(b"ready\n"):
            pass  # UEFI firmware writes to every serial port

    def console(self) -> str:
        """Return all that the firmware, the kernel and QEMU have printed so far."""
        return self._console.read_text(errors="replace")

    def _exchange(self, request: bytes, activity: str, timeout: float) -> bytes:
        """Send a request and return the line that answers it. `activity` is for the error."""
        reply = bytearray()
        self._channel.settimeout(timeout)
        try:
            self._channel.sendall(request)
            while not reply.endswith(b"\n"):
                received = self._channel.recv(1 << 16)
                if not received:
                    raise ConnectionResetError
                reply += received
        except TimeoutError:
            fate = f"was silent for {timeout:g} s"
        except ConnectionError:
            fate = "stopped"
        else:
            return bytes(reply)
        raise LostGuest(f"the guest {fate} during {activity}\n{self._console_tail()}")

    def _console_tail(self) -> str:
        lines = self.console().splitlines()
        # A long backtrace must not push out the reason for it.
        panics = (index for index, line in enumerate(lines) if "Kernel panic" in line)
        start = min(max(len(lines) - _TAIL_LINES, 0), next(panics, len(lines)))
        return "\n".join(["The console ends with:", *(f"  {line}" for line in lines[start:])])


@contextmanager
def boot(
    image: Path,
    initramfs: Initramfs,
    machine: Machine,
    *,
    qemu_options: Sequence[str] = (),
    timeout: float = TIMEOUT_SECONDS,
) -> Iterator[Guest]:
    """Boot a kernel as far as its init, and end QEMU on leaving the block."""
    with tempfile.NamedTemporaryFile(prefix="bulkhead-initramfs-") as archive:
        initramfs.write(Path(archive.name))
        load = ("-kernel", str(image), "-initrd", archive.name, "-append", machine.kernel_arguments)
        with start(machine, [*load, *qemu_options], timeout) as guest:
            yield guest


@contextmanager
def start(
    machine: Machine, qemu_options: Sequence[str], timeout: float = TIMEOUT_SECONDS
) -> Iterator[Guest]:
    """Start QEMU with options that say what to boot, such as firmware and a disk.

    Whatever they boot must come to run the init of an `Initramfs`. QEMU ends on leaving the block.
    """
    ours, theirs = socket.socketpair()
    our_qmp, their_qmp = socket.socketpair()
    directory = tempfile.TemporaryDirectory(prefix="bulkhead-guest-")
    with ours, theirs, our_qmp, their_qmp, directory as scratch:
        console = Path(scratch, "console")
        command = [
            str(host.program(machine.emulator)),
            *machine.qemu_options(),
            *("-chardev", f"socket,id=steps,fd={theirs.fileno()}"),
            *("-serial", "stdio", "-serial", "chardev:steps"),
            *("-chardev", f"socket,id=qmp,fd={their_qmp.fileno()}"),
            *("-mon", "chardev=qmp,mode=control"),
            *qemu_options,
        ]
        # QEMU's own complaints join the console, so one tail explains any failure.
        with console.open("wb") as output:
            qemu = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno(), their_qmp.fileno()],
            )
        try:
            # While this process holds QEMU's ends open, QEMU's exit would not close the channels.
            theirs.close()
            their_qmp.close()
            guest = Guest(ours, console, Qmp(our_qmp, Path(scratch)))
            try:
                guest.wait_for_init(timeout)
            except LostGuest:
                _check_started(qemu, console)
                raise
            yield guest
        finally:
            qemu.kill()
            qemu.wait()


def _check_started(qemu: subprocess.Popen[bytes], console: Path) -> None:
    """Tell QEMU's refusal of its options from a guest's crash, after which it exits with 0."""
    with suppress(subprocess.TimeoutExpired):
        if qemu.wait(timeout=2) > 0:
            complaint = console.read_text(errors="replace").strip().rpartition("\n")[2]
            raise SetupError(
                f"QEMU did not start; check the CPU model, the memory and the devices: {complaint}"
            )


def _title(script: str) -> str:
    return script.strip().partition("\n")[0]
