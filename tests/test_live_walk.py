"""The page-table walk and the search of boot-test, on page tables that are made by hand."""

import struct

import pytest

from bulkhead_verify.live.memory import Memory
from bulkhead_verify.sequences import PROFILES

PAGE = 4096
PRESENT, USER, LARGE, LARGE_PAT, NO_EXECUTE = 1, 4, 0x80, 0x1000, 1 << 63
KERNEL = 0xFFFFFFFF81000000
WRMSR = b"\x0f\x30"


class Tables:
    def __init__(self, levels):
        self.levels, self.ram, self.free = levels, bytearray(8 << 20), 2 * PAGE

    def map(self, virtual, physical, flags=PRESENT, above=PRESENT, level=1):
        table = PAGE
        for depth in range(self.levels, level - 1, -1):
            slot = table + 8 * (virtual >> 3 + 9 * depth & 511)
            if depth == level:
                struct.pack_into("<Q", self.ram, slot, physical | flags)
            elif not self.ram[slot]:
                struct.pack_into("<Q", self.ram, slot, self.free | above)
                self.free += PAGE
            table = struct.unpack_from("<Q", self.ram, slot)[0] & (1 << 52) - PAGE

    def put(self, physical, content):
        self.ram[physical : physical + len(content)] = content

    def memory(self):
        pcid, la57 = 0x5, (self.levels == 5) << 12
        return Memory.read(lambda at, size: bytes(self.ram[at : at + size]), PAGE | pcid, la57)

    def found(self):
        return [(s.pattern, s.address) for s in self.memory().search(PROFILES["default"])]


@pytest.fixture(params=[4, 5])
def tables(request):
    return Tables(request.param)


@pytest.mark.parametrize(
    ("flags", "above", "is_code"),
    [
        (PRESENT, PRESENT, True),
        (PRESENT | USER, PRESENT, True),
        (PRESENT, PRESENT | USER, True),
        (PRESENT | USER, PRESENT | USER, False),
        (PRESENT | NO_EXECUTE, PRESENT, False),
        (PRESENT, PRESENT | NO_EXECUTE, False),
        (0, PRESENT, False),
    ],
)
@pytest.mark.parametrize("virtual", [KERNEL, 0x400000])
def test_every_level_has_a_say(tables, virtual, flags, above, is_code):
    tables.map(virtual, 0x100000, flags, above)
    tables.put(0x100010, WRMSR)
    assert tables.found() == [("wrmsr", virtual + 0x10)] * is_code


def test_a_large_page_with_its_pat_bit(tables):
    tables.map(KERNEL, 0x200000, PRESENT | LARGE | LARGE_PAT, level=2)
    tables.put(0x3FFFFE, WRMSR)
    assert tables.found() == [("wrmsr", KERNEL + 0x1FFFFE)]


@pytest.mark.parametrize("cut", range(1, 5))
def test_a_sequence_across_a_page_edge(tables, cut):
    sequence = bytes.fromhex("c4e77af6c0")
    tables.put(0x301000 - cut, sequence[:cut])
    tables.put(0x100000, sequence[cut:])
    tables.map(KERNEL, 0x300000)
    tables.map(KERNEL + 2 * PAGE, 0x100000)
    assert tables.found() == []
    tables.map(KERNEL + PAGE, 0x100000)
    assert tables.found() == [("wrmsr-imm", KERNEL + PAGE - cut)]


def test_physical_neighbours_form_no_sequence(tables):
    tables.put(0x100FFF, WRMSR)
    tables.map(KERNEL + PAGE, 0x100000)
    tables.map(KERNEL, 0x101000)
    assert tables.found() == []


def test_aliases_count_once(tables):
    tables.put(0x100010, WRMSR)
    tables.map(0xFFFF888000100000, 0x100000)
    tables.map(KERNEL, 0x100000)
    assert tables.found() == [("wrmsr", KERNEL + 0x10)]
    assert tables.memory().size == PAGE


def test_an_address_that_needs_five_levels():
    tables = Tables(5)
    tables.put(0x100000, WRMSR)
    tables.map(0xFF11000000100000, 0x100000)
    assert tables.found() == [("wrmsr", 0xFF11000000100000)]
