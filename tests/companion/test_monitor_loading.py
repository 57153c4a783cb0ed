"""The monitor refuses a module that holds a sequence, and finds a way to load any that does not."""

import re
from base64 import b64encode

import pytest

from support.kernels import companion
from support.pks import loading_modules
from support.pks.monitor_records import Records
from support.process import run

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

HIDDEN = {"hidden": (".text", "hidden_mix"), "hidden_init": (".init.text", "hidden_start")}
CRAFTED = (*HIDDEN, "callee", "caller", "retargeted", "absolute", "exporting", "own_percpu")
INPUT, CONSTANT = 123456789, 0x7A300F11
WRMSR = 0x300F  # as the low half of a field
PAGE, SPAN = 1 << 12, 1 << 24
PARAMETERS = "/sys/module/bulkhead/parameters"


def place_at(offset: int | str) -> str:
    """A command. The start of the module area is taken, by the BPF JIT for one."""
    return (
        f"echo $(({SPAN} + {offset})) >{PARAMETERS}/module_offset; echo 0 >{PARAMETERS}/data_offset"
    )


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    directory = tmp_path_factory.mktemp("modules")
    loading_modules.build(directory, *CRAFTED)
    return directory


def unrewritten(built):
    return {f"/linked/{name}.ko": built / f"linked/{name}.ko" for name in HIDDEN}


@pytest.fixture(scope="module")
def records(built):
    modules = ["minix", *(built / f"rewritten/{name}.ko" for name in CRAFTED)]
    tree = companion.unconfined_modules()
    with companion.boot(
        modules=modules, files=unrewritten(built), tree=tree, policy=None
    ) as running:
        assert companion.status(running)["state"] == "protected"
        yield Records(running)


@pytest.fixture
def guest(records):
    """The shared guest. Whatever a test loaded must unload and leave nothing behind."""
    running = records.guest
    running.check(f"dmesg -c >/dev/null; {place_at(0)}")
    yield running
    running.check("for name in $(cut -d ' ' -f 1 /proc/modules); do rmmod $name; done")
    # Init text is freed by a work item.
    running.check(
        "until grep -qx 'module-text-pages: 0' /sys/kernel/bulkhead/status; do\n"
        "  [ $((tries += 1)) -lt 100 ]; usleep 100000\ndone"
    )
    assert records.veneers_to_modules() == []
    assert "problems: 0\n" in running.check("cat /sys/kernel/bulkhead/check")
    assert not re.search("WARNING:|BUG:", str(running.log()))


@pytest.fixture
def lawful(guest):
    """The same, for a test that must not cause a violation."""
    before = counter(guest, "violations")
    yield guest
    assert counter(guest, "violations") == before


def counter(guest, name: str) -> int:
    return int(companion.status(guest)[name])


def parameter(guest, module: str, name: str = "result") -> int:
    return int(guest.check(f"cat /sys/module/{module}/parameters/{name}"))


def load_without_moving(guest, name: str) -> None:
    """KASLR can make any other field spell a sequence. A move leaves the next try a new place."""
    for _ in range(3):
        moved = counter(guest, "modules-moved")
        guest.check(f"load {name}")
        if counter(guest, "modules-moved") == moved:
            return
        guest.check(f"rmmod {name}")
    raise AssertionError(f"{name} moves wherever it is loaded")


def place_of_wrmsr(module, section: str, function: str) -> str:
    text = module.with_suffix(".bin")
    run("objcopy", "-O", "binary", f"--only-section={section}", module, text)
    offset = text.read_bytes().index(b"\x0f\x30")
    start = int(re.search(rf"^(\w+) t {function}$", run("nm", module), re.MULTILINE)[1], 16)
    # The function that module_init() names has two symbols.
    return rf"{re.escape(section)}\+{offset:#x} \(({function}|init_module)\+{offset - start:#x}\)"


@pytest.mark.parametrize("name", HIDDEN)
def test_a_hidden_wrmsr_is_refused_by_name_and_place(guest, built, name):
    before = counter(guest, "violations")
    assert guest.run(f"insmod /linked/{name}.ko").status != 0

    place = place_of_wrmsr(built / f"linked/{name}.ko", *HIDDEN[name])
    message = f"{name}: refused: {place} holds the privileged sequence 0f 30; run bulkhead-rewrite"
    assert re.search(message, str(guest.log()))
    assert guest.check("cat /proc/modules") == ""
    new_records = guest.check("cat /sys/kernel/bulkhead/log").splitlines()[before:]
    assert {record.split()[1] for record in new_records} == {"sequence"}


@pytest.mark.parametrize("name", HIDDEN)
def test_it_loads_after_the_rewrite(lawful, name):
    lawful.check(f"insmod /modules/{name}.ko input={INPUT}")
    assert parameter(lawful, name) == INPUT ^ CONSTANT
    assert counter(lawful, "module-text-pages") > 0


def test_without_the_scan_it_loads_as_it_is_and_computes_the_same(built):
    with companion.boot("bulkhead.weaken=scan", files=unrewritten(built)) as control:
        assert companion.status(control)["state"] == "weakened (scan)"
        for name in HIDDEN:
            control.check(f"insmod /linked/{name}.ko input={INPUT}")
            assert parameter(control, name) == INPUT ^ CONSTANT


# The short sweep's step is odd, so it meets every page offset modulo 64 KiB.
@pytest.mark.parametrize("step", [127, pytest.param(1, marks=pytest.mark.accept)])
def test_a_rewritten_module_loads_at_any_address(lawful, step):
    offsets = range(0, SPAN, step * PAGE)
    output = lawful.check(
        f"""for offset in $(seq 0 {offsets.step} {offsets[-1]}); do
            for module in minix hidden; do
                {place_at("offset")}
                insmod /modules/$module.ko
            done
            grep -qw minix /proc/filesystems
            read -r result </sys/module/hidden/parameters/result
            echo $result $(cat /sys/module/minix/sections/.text)
            rmmod minix hidden
        done""",
        timeout=3600,
    )
    results, addresses = zip(*map(str.split, output.splitlines()), strict=True)
    assert list(map(int, results)) == [CONSTANT] * len(offsets)
    # A module that had to move has an address of the kernel's choosing.
    assert len(set(addresses)) > 0.9 * len(offsets)


def test_a_call_that_spells_a_sequence_once_loaded_gets_a_veneer(lawful, records):
    lawful.check("load callee")
    target = int(lawful.check("grep -w callee_count /proc/kallsyms").split()[0], 16)
    assert target not in records.veneers()

    load_without_moving(lawful, "caller")
    assert target in records.veneers()
    assert parameter(lawful, "caller") == 0x10000

    lawful.check("rmmod caller callee")
    assert target not in records.veneers()


@pytest.mark.parametrize("branch", ["site", "trampoline"])
def test_a_static_call_that_would_spell_a_sequence_gets_a_veneer(lawful, records, branch):
    def is_veneered(low_half: int) -> bool:
        lawful.check(f"echo {low_half} >/sys/module/retargeted/parameters/aim_{branch}")
        target, end, by_site, by_trampoline = (
            parameter(lawful, "retargeted", name)
            for name in ("target", "sled_end", "by_site", "by_trampoline")
        )
        assert by_site == by_trampoline == end - target
        return target in records.veneers()

    lawful.check("load retargeted")
    assert not is_veneered(WRMSR + 1)
    assert is_veneered(WRMSR)
    assert not is_veneered(WRMSR - 1)

    lawful.check("rmmod retargeted")
    assert records.veneers_to_modules() == []


@pytest.mark.parametrize("name", ["absolute", "exporting"])
def test_a_module_whose_own_address_would_spell_a_sequence_moves(lawful, name):
    def load_at(offset: int) -> tuple[int, bool]:
        before = counter(lawful, "modules-moved")
        lawful.check(f"{place_at(offset % SPAN)}; load {name}")
        assert parameter(lawful, name) == 12345
        address = parameter(lawful, name, "address")
        lawful.check(f"rmmod {name}")
        return address, counter(lawful, "modules-moved") > before

    # Learn what offset 0 means in this boot. KASLR can make one of the two tries a bad place.
    for offset in (0, SPAN // 2):
        address, has_moved = load_at(offset)
        if not has_moved:
            break
    bad_offset = offset + (WRMSR << 8) - address

    address, has_moved = load_at(bad_offset)
    assert has_moved
    assert address >> 8 & 0xFFFF != WRMSR
    assert load_at(bad_offset + PAGE)[1] is False


def test_per_cpu_data_whose_address_would_spell_a_sequence_moves(lawful, tmp_path):
    load_without_moving(lawful, "own_percpu")
    moved = counter(lawful, "modules-moved")
    usual = parameter(lawful, "own_percpu", "address")
    assert parameter(lawful, "own_percpu") == 12
    lawful.check("rmmod own_percpu")

    loading_modules.build(tmp_path, "own_percpu", addend=(WRMSR - usual) % 0x10000)
    unlucky = b64encode((tmp_path / "rewritten/own_percpu.ko").read_bytes()).decode()
    lawful.check(f"echo {unlucky} | base64 -d >/tmp/unlucky.ko; insmod /tmp/unlucky.ko")
    assert counter(lawful, "modules-moved") > moved
    assert parameter(lawful, "own_percpu", "address") != usual
    assert parameter(lawful, "own_percpu") == 12

    # What kept it from the usual place has been freed.
    lawful.check("rmmod own_percpu; load own_percpu")
    assert parameter(lawful, "own_percpu", "address") == usual
