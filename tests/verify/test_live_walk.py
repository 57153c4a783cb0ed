"""The page-table walks, the search and the key audit of boot-test, on synthetic page tables."""

import json
import struct

import pytest

from bulkhead_verify.base.monitor_writes import WRITES
from bulkhead_verify.base.sequences import PROFILES
from bulkhead_verify.live import report
from bulkhead_verify.live.audit import protection
from bulkhead_verify.live.audit.findings import beside_monitor
from bulkhead_verify.live.memory.address_spaces import AddressSpaces
from bulkhead_verify.live.memory.snapshot import Snapshot
from bulkhead_verify.live.results import Boot, BootTest, Finding, LiveAudit, MonitorStatus
from support.cache import CHECKOUT
from support.process import run

PAGE = 4096
PRESENT, USER, LARGE, LARGE_PAT, NO_EXECUTE = 1, 4, 0x80, 0x1000, 1 << 63
KERNEL = 0xFFFFFFFF81000000
WRMSR = b"\x0f\x30"


class Tables:
    def __init__(self, levels):
        self.levels, self.ram, self.free = levels, bytearray(8 << 20), 2 * PAGE

    def map(self, virtual, physical, flags=PRESENT, above=PRESENT, level=1, root=PAGE):
        table = root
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
        return Snapshot.read(lambda at, size: bytes(self.ram[at : at + size]), PAGE | pcid, la57)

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


WRITABLE, ACCESSED = 2, 0x20
OPEN = PRESENT | WRITABLE | USER
DATA = PRESENT | WRITABLE | NO_EXECUTE
DIRECT, ENTRY_AREA = 0xFFFF888000000000, 0xFFFFFE0000000000
# Frames. Tables are taken from the start of the pool, and roots from its end.
POOL = range(0x100000, 0x140000, PAGE)
TEXT, MONITOR_DATA, IDT, GDT, TSS, TSS_END, PLAIN = range(0x300000, 0x307000, PAGE)
MONITOR_DATA_RANGE = range(KERNEL + PAGE, KERNEL + 2 * PAGE)


def key(number):
    return number << 59


class Protected(Tables):
    """A machine as the PKS monitor keeps it, with two CPUs."""

    def __init__(self, levels):
        super().__init__(levels)
        self.free, self.root = POOL.start, POOL[-1]
        for frame in (*POOL, MONITOR_DATA, IDT, GDT, TSS, TSS_END):
            self.add(DIRECT + frame, frame, DATA | key(2))
        self.add(DIRECT + TEXT, TEXT, DATA | key(1))
        self.add(DIRECT + PLAIN, PLAIN, DATA)
        self.add(KERNEL, TEXT, PRESENT | key(1))
        self.add(MONITOR_DATA_RANGE.start, MONITOR_DATA, DATA | key(2))
        for frame in (IDT, GDT, TSS, TSS_END):
            self.add(ENTRY_AREA + frame, frame, DATA | key(2))
        self.add(0x400000, PLAIN, OPEN)
        cpu = {"CR0": 1 << 16, "CR3": self.root, "CR4": 0x1300000 | (levels == 5) << 12}
        for name, base, limit in (
            ("IDT", IDT, 0xFFF),
            ("GDT", GDT, 0x7F),
            ("TR", TSS + 0xFF0, 0x67),
        ):
            cpu |= {f"{name}_BASE": ENTRY_AREA + base, f"{name}_LIMIT": limit}
        self.cpus = [cpu, dict(cpu)]

    def add(self, virtual, physical, flags, **options):
        self.map(virtual, physical, flags, OPEN, **{"root": self.root} | options)

    def fork(self, root):
        """A process that no CPU runs."""
        self.put(root + PAGE // 2, self.ram[self.root + PAGE // 2 : self.root + PAGE])
        self.ram[root + PAGE - 8] |= ACCESSED
        return root

    def audit(self, findings=()):
        def read(at, size):
            return bytes(self.ram[at : at + size])

        address_spaces = AddressSpaces.take(read, [range(len(self.ram))], self.cpus, self.cpus[0])
        return protection.audit(address_spaces, MONITOR_DATA_RANGE, findings)

    def breaches(self):
        return [(b.subject, b.problem, b.address) for b in self.audit().breaches]


@pytest.fixture(params=[4, 5])
def machine(request):
    return Protected(request.param)


def test_a_protected_machine_has_no_breach(machine):
    machine.fork(POOL[-2])
    found = machine.audit()
    assert found.breaches == ()
    assert (found.roots, found.table_pages) == (2, 2 + POOL.index(machine.free))
    assert (found.descriptor_pages, found.data_pages, found.text_pages) == (4, 1, 1)


SUBJECTS = [
    ("page-table", POOL[-1], 2),
    *(("page-table", frame, 2) for frame in POOL[:3]),
    *(("descriptor-table", frame, 2) for frame in (IDT, GDT, TSS, TSS_END)),
    ("monitor-data", MONITOR_DATA, 2),
    ("text", TEXT, 1),
]


@pytest.mark.parametrize(("subject", "frame", "right"), SUBJECTS)
def test_one_alias_with_another_key_is_a_breach(machine, subject, frame, right):
    alias = DIRECT + 0x7000000
    for wrong in (0, 3 - right, 8 + right):
        machine.add(alias, frame, PRESENT | NO_EXECUTE | key(wrong))
        assert machine.breaches() == [(subject, f"has key {wrong}, not {right}", alias)]


@pytest.mark.parametrize(("subject", "frame", "right"), SUBJECTS)
def test_a_user_alias_in_a_sleeping_process_is_a_breach(machine, subject, frame, right):
    machine.add(0x500000, frame, OPEN | key(right), root=machine.fork(POOL[-2]))
    assert machine.breaches() == [(subject, "is mapped for user space", 0x500000)]


def test_a_large_page_is_an_alias_of_all_that_it_covers(machine):
    machine.add(DIRECT + 0x7000000, 0x200000, DATA | LARGE | LARGE_PAT, level=2)
    found = {breach.subject: (breach.pages, breach.physical) for breach in machine.audit().breaches}
    assert found == {
        "descriptor-table": (4, IDT),
        "monitor-data": (1, MONITOR_DATA),
        "text": (1, TEXT),
    }


def test_a_root_outside_the_pool_is_found(machine):
    machine.fork(PLAIN)
    assert ("page-table", "has key 0, not 2", DIRECT + PLAIN) in machine.breaches()


def test_a_table_outside_the_pool_is_found_under_a_sleeping_root(machine):
    machine.put(machine.fork(POOL[-2]), struct.pack("<Q", PLAIN | OPEN))
    assert ("page-table", "has key 0, not 2", DIRECT + PLAIN) in machine.breaches()


def test_one_entry_makes_a_root_only_in_the_pool():
    machine = Protected(4)  # With five levels, its kernel half has only that entry.
    last_entry = machine.ram[machine.root + PAGE - 8 : machine.root + PAGE]
    machine.put(PLAIN + PAGE - 8, last_entry)
    assert machine.audit().roots == 1
    machine.put(POOL[-2] + PAGE - 8, last_entry)
    assert machine.audit().roots == 2


def test_the_trampolines_root_counts_only_if_loaded(machine):
    trampoline = machine.fork(0x9C000)
    machine.add(DIRECT + trampoline, trampoline, DATA)
    assert machine.breaches() == []
    machine.cpus[1]["CR3"] = trampoline
    assert machine.breaches() == [("page-table", "has key 0, not 2", DIRECT + trampoline)]


def test_writable_text_is_a_breach_whatever_its_key(machine):
    machine.add(KERNEL, TEXT, PRESENT | WRITABLE | key(1))
    assert machine.breaches() == [("text", "is writable and executable", KERNEL)]


def test_code_that_only_another_process_maps_is_a_breach(machine):
    machine.add(0x500000, 0x400000, PRESENT | key(1), root=machine.fork(POOL[-2]))
    assert machine.breaches() == [("text", "is executable in only some processes", 0x500000)]


def test_what_cannot_be_found_does_not_pass(machine):
    machine.add(MONITOR_DATA_RANGE.start, 0, 0)
    machine.cpus[1]["GDT_BASE"] = ENTRY_AREA
    assert machine.breaches() == [
        ("descriptor-table", "is not mapped", ENTRY_AREA),
        ("monitor-data", "is not mapped", MONITOR_DATA_RANGE.start),
    ]


@pytest.mark.parametrize(
    ("name", "bit"), [("CR0.WP", 16), ("CR4.SMEP", 20), ("CR4.SMAP", 21), ("CR4.PKS", 24)]
)
def test_each_cpu_needs_each_bit(machine, name, bit):
    machine.cpus[1][name[:3]] &= ~(1 << bit)
    assert machine.breaches() == [("register", f"{name} is clear on CPU 1", None)]


def judged(code, text=range(KERNEL, KERNEL + PAGE), is_on=True):
    """The findings in `code`, all of which the static audit has allowed."""
    tables = Tables(4)
    tables.map(KERNEL, TEXT)
    tables.put(TEXT, code)
    allowed = Finding("wrmsr", "intended", "allowed", True, "image", None, None, 0, 0, "", "why")
    sequences = tables.memory().search(PROFILES["default"])
    return [beside_monitor(allowed, found, text, is_on) for found in sequences]


def test_the_monitors_writes_are_those_of_its_header(tmp_path):
    names = ("enter", "leave", "msr", "cr0", "cr2", "cr3", "cr4")
    source = '#include "monitor.h"\n' + "".join(f"write_{name}\n" for name in names)
    (tmp_path / "w.S").write_text(source)
    run("gcc", "-c", "-I", CHECKOUT / "gate-stubs", "w.S", cwd=tmp_path)
    run("objcopy", "-O", "binary", "--only-section=.text", "w.o", "w", cwd=tmp_path)
    code = (tmp_path / "w").read_bytes()
    assert code == b"".join(it + bytes(4 * it.endswith(b"\xe9")) for it in WRITES)
    assert [(f.status, f.gate, f.in_monitor) for f in judged(code)] == [
        ("gate", "monitor", True)
    ] * 7


@pytest.mark.parametrize("write", WRITES, ids=range(7))
def test_a_write_is_open_if_changed_or_outside_the_monitor(write):
    (outside,) = judged(write, text=range(0))
    assert (outside.status, outside.in_monitor) == ("open", False)
    for index in range(len(write)):
        changed = write[:index] + b"\x90" + write[index + 1 :]
        assert {finding.status for finding in judged(changed)} <= {"open"}


def test_a_running_monitor_voids_the_allow_list():
    assert [f.status for f in judged(WRMSR, range(0), is_on=False)] == ["allowed"]
    assert [(f.status, f.reason) for f in judged(WRMSR, range(0))] == [("open", None)]


def test_a_monitor_holds_at_most_twelve_sequences(machine):
    assert machine.audit(judged(WRITES[0] * 12)).breaches == ()
    (breach,) = machine.audit(judged(WRITES[0] * 13)).breaches
    assert "13 sequences" in breach.problem


@pytest.mark.parametrize(
    ("status", "cr0", "line"),
    [
        (("protected", 0, ()), 1 << 16, None),
        (("protected", 0, ()), 0, "FAILED: register CR0.WP is clear on CPU 0"),
        (("protected", 1, ("store at x",)), 1 << 16, "  store at x"),
        (("weakened (scan)", 0, ()), 1 << 16, "FAILED: the monitor is weakened (scan)"),
        (("unprotected (no PKS)", 0, ()), 1 << 16, "FAILED: the kernel is unprotected (no PKS)"),
    ],
)
def test_only_a_protected_kernel_without_violations_is_clean(status, cr0, line):
    machine = Protected(4)
    machine.cpus[0]["CR0"] = cr0
    memory = LiveAudit(0, 4, True, PAGE, (), machine.audit())
    boot = Boot((), (), (), memory, None, MonitorStatus(*status))
    test = BootTest("bzImage", "max", "", ("default",), True, (), (boot,))
    assert json.loads(report.as_json(test))["clean"] == (line is None)
    assert (line or "CLEAN") in report.as_text(test)
