"""Describe the emulated machine, and turn the description into QEMU's options."""

from dataclasses import dataclass

_KERNEL_ARGUMENTS = (
    "console=ttyS0",
    "earlyprintk=ttyS0",
    "log_buf_len=4M",
    # With -no-reboot, a panic ends QEMU at once instead of leaving the runner to time out.
    "panic=-1",
    # A busy host stalls the guest, which would take that for broken hardware.
    "no_timer_check",
    "tsc=reliable",
    # An emulated serial port interrupts faster than a real-time kernel's thread answers it.
    "noirqdebug",
)
_WITHOUT_DETECTORS = ("nosoftlockup", "rcupdate.rcu_cpu_stall_suppress=1")


@dataclass(frozen=True)
class Machine:
    """A PC with no disk, display or network."""

    cpu: str = "Skylake-Server"
    cpus: int = 2
    memory_mib: int = 1024
    command_line: str = ""
    emulator: str = "qemu-system-x86_64"
    has_threads: bool = False
    """Whether each CPU has a thread of its own. QEMU 7.2 then trips over patched text."""
    has_detectors: bool = False
    """Whether the kernel reports lock-ups and RCU stalls, which a busy host can cause too."""

    @property
    def kernel_arguments(self) -> str:
        """The kernel's whole command line: what the runner needs, then `command_line`."""
        quiet = () if self.has_detectors else _WITHOUT_DETECTORS
        return " ".join([*_KERNEL_ARGUMENTS, *quiet, self.command_line])

    def qemu_options(self) -> list[str]:
        """Return the options that make this machine. They do not say what to boot."""
        return [
            *("-nodefaults", "-no-user-config", "-no-reboot"),
            *("-display", "none"),
            # Emulation gives any CPU model on any host. If the CPUs take turns on one thread, a
            # guest costs one core and QEMU never translates code that another CPU is patching.
            *("-accel", f"tcg,thread={'multi' if self.has_threads else 'single'}"),
            *("-cpu", f"{self.cpu},check=off"),
            *("-smp", str(self.cpus)),
            *("-m", str(self.memory_mib)),
        ]
