"""Programs whose constants would spell sequences are compiled, run rightly and leave none."""

import re
from pathlib import Path

import pytest

from support.kernels import companion
from support.pks import health

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

SETTINGS = "/proc/sys/net/core"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    source = Path(__file__).with_name("bpf_programs.c")
    return {"/bin/bpf_programs": health.compiled(source, tmp_path_factory.mktemp("bpf"))}


def results(guest, way: str, argument: str = "") -> dict[str, str]:
    rows = [line.split() for line in guest.check(f"bpf_programs {argument}").splitlines()]
    assert [name for name, ran, _ in rows if ran != way] == []
    return {name: result for name, _, result in rows}


def test_compiled_programs_agree_with_the_interpreter_and_hold_no_sequence(files):
    with companion.boot(files=files, memory_mib=256) as guest:
        health.assert_sound(guest)
        guest.check(f"echo 0 >{SETTINGS}/bpf_jit_enable")
        expected = results(guest, "interpreted") | {"faults-0": "0x7"}
        assert len(set(expected.values())) > 40

        guest.check(f"echo 1 >{SETTINGS}/bpf_jit_enable; echo 2 >{SETTINGS}/bpf_jit_harden")
        assert results(guest, "jited") == expected
        guest.check(f"echo 0 >{SETTINGS}/bpf_jit_harden")
        veneers = int(companion.status(guest)["veneers"])
        assert results(guest, "jited", "stay") == expected

        assert int(companion.status(guest)["jit-pages"]) > 0
        health.assert_no_sequence_outside_monitor(guest, companion.bzimage())
        # Each long jump has one, for as long as its program is loaded.
        count = "$(sed -n 's/^veneers: //p' /sys/kernel/bulkhead/status)"
        assert int(guest.check(f"echo {count}")) >= 7
        guest.check("killall bpf_programs")
        companion.wait_until(guest, f"[ {count} -le {veneers} ]")
        health.assert_sound(guest)


def test_a_jit_that_is_shut_stays_shut(files):
    with companion.boot("bulkhead.jit=off", files=files, memory_mib=256) as guest:
        expected = results(guest, "interpreted")
        guest.check(f"echo 1 >{SETTINGS}/bpf_jit_enable")
        # The last program is one that only the JIT can run, and it does not load.
        done = guest.run("bpf_programs 2>/dev/null")
        ran = re.findall(r"^(\S+) interpreted (\w+)$", done.output, re.MULTILINE)
        assert (done.status, dict(ran)) == (1, expected)
        assert companion.status(guest)["jit-pages"] == "0"
        health.assert_sound(guest)


def test_without_the_monitor_the_same_programs_hold_sequences(files):
    with companion.boot("bulkhead=off", files=files, memory_mib=256) as guest:
        before = len(health.walk(guest, companion.bzimage()).findings)
        results(guest, "jited", "stay")
        assert len(health.walk(guest, companion.bzimage()).findings) > before + 100
