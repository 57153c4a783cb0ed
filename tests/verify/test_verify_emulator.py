"""The model of a CPU on which `verify` runs both files."""

from bulkhead_verify.check.cpu.emulator import Cpu, StartState


def test_an_access_wraps_at_the_end_of_the_address_space():
    cpu = Cpu(StartState(0))
    cpu.store((1 << 64) - 2, 4, 0x11223344)
    assert cpu.load(0, 2) == 0x1122
    cpu.store(0, 2, 0x5566)
    assert cpu.load((1 << 64) - 2, 4) == 0x55663344
