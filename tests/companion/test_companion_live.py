"""`boot-test` on the companion kernel, and the controls that show it can fail."""

from pathlib import Path

import pytest

from bulkhead_verify.base.monitor_writes import WRITES
from bulkhead_verify.live.audit import protection
from bulkhead_verify.live.companion import MOST_SEQUENCES
from bulkhead_verify.live.memory.snapshot import capture
from bulkhead_verify.live.subject import Subject
from support.command import boot_test, bulkhead, live
from support.guests.workload import text_address
from support.kernels import companion

pytestmark = [pytest.mark.kernel, pytest.mark.companion]


def breaches(boot: dict) -> set[tuple[str, str]]:
    return {(b["subject"], b["problem"]) for b in boot["memory"]["protection"]["breaches"]}


@pytest.mark.parametrize("boots", [1, pytest.param(20, marks=pytest.mark.accept)])
def test_only_the_monitor_holds_sequences_and_all_is_keyed(boots):
    options = "--modules", companion.modules(), "--policy", companion.policy(), "--boots", boots
    report = boot_test(companion.bzimage(), *options)
    assert (report["cpu"], len(report["boots"])) == ("max,vendor=GenuineIntel", boots)
    for boot in report["boots"]:
        assert live(boot, in_monitor=False) == []
        # Lock-down has erased the write to CR3.
        assert (
            len(WRITES) - 1 == len(live(boot, gate="monitor")) == len(live(boot)) <= MOST_SEQUENCES
        )
        assert breaches(boot) == set()
        assert boot["monitor"] == {"state": "protected", "violations": 0, "log": []}
        assert boot["warnings"] == []

        loaded = [step["name"] for step in boot["modules"] if step["outcome"] == "passed"]
        assert sorted(loaded) == companion.module_names()
        steps = {step["name"]: step for step in boot["workload"]}
        for name in ("processes", "network", "filesystem", "preemption"):
            assert steps[name]["outcome"] == "passed", steps[name]
        assert "keeps CPUs online" in steps["cpu-hotplug"]["detail"]
        print(boot["memory"]["slide"], len(loaded), "modules", boot["memory"]["protection"])
    assert report["clean"]
    assert len({boot["memory"]["slide"] for boot in report["boots"]}) > boots // 2


@pytest.mark.parametrize(
    ("weakness", "expected"),
    [
        (
            "keys",
            {
                (subject, "has key 0, not 2")
                for subject in ("page-table", "descriptor-table", "monitor-data")
            },
        ),
        ("xom", {("text", "has key 2, not 1")}),
    ],
    ids=["keys", "xom"],
)
def test_a_weakened_monitor_is_caught_from_outside(weakness, expected):
    options = "--no-workload", "--append", f"bulkhead.weaken={weakness}"
    (boot,) = boot_test(companion.bzimage(), *options, status=1)["boots"]
    assert live(boot, status="open") == []
    assert breaches(boot) == expected
    assert boot["monitor"]["state"].startswith("weakened")


def test_without_pks_the_report_says_unprotected():
    report = bulkhead("boot-test", companion.bzimage(), "--cpu", "max,-pks", status=1).stdout
    assert report.startswith("FAILED")
    assert "FAILED: the kernel is unprotected" in report
    assert "CR4.PKS is clear on CPU 1" in report and "has the right key" not in report


def test_a_violation_fails_the_test(tmp_path):
    module = companion.build_module(Path(__file__).with_name("hidden_wrmsr"), tmp_path / "built")
    options = "--no-workload", "--modules", module.parent
    (boot,) = boot_test(companion.bzimage(), *options, status=1)["boots"]
    assert (boot["monitor"]["state"], breaches(boot)) == ("protected", set())
    assert boot["monitor"]["violations"] == len(boot["monitor"]["log"]) > 0
    assert [step["outcome"] == "passed" for step in boot["modules"]] == [False]
    assert all(found["in_monitor"] for found in boot["memory"]["findings"])


def test_the_root_of_every_sleeping_process_is_found():
    sleepers, subject = 25, Subject.read(companion.bzimage())
    with companion.boot() as guest:
        layout = subject.monitor.slid(text_address(guest) - subject.linked.start)
        guest.check(f"for i in $(seq {sleepers}); do sleep 999 & done")
        asleep = "$(grep -l nanosleep /proc/[0-9]*/wchan | wc -l)"
        companion.wait_until(guest, f"[ {asleep} = {sleepers} ]")
        address_spaces = capture(guest.monitor, address_spaces=True).address_spaces
    found = protection.audit(address_spaces, layout.data)
    assert found.breaches == ()
    # A freed root may still look like one. A live one has a table at each level below it.
    assert found.roots > sleepers
    stacks = {r.physical for r in address_spaces.regions if r.rights.user and r.rights.writable}
    assert len(stacks) > sleepers and found.table_pages > 4 * sleepers
