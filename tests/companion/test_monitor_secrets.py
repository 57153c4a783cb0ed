"""A page from memfd_secret() can be mapped by its owner alone."""

from pathlib import Path

import pytest

from support.kernels import companion
from support.pks import health, selftest
from support.pks.selftest import assert_landed, assert_unchanged

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

SECRET = 0x5EC2E7
# Each trial, and the kind of violation that it is.
WAYS = {"in-kernel": "alias", "in-user": "alias", "by-table": "table", "in-huge-page": "alias"}
USES = ("thread", "mprotect", "second mapping", "mremap", "child", "after fork", "beside")
KEPT = dict.fromkeys((*USES, "moved table", "moved gigabyte"), "kept")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    source = Path(__file__).with_name("secrets.c")
    return {"/bin/secrets": health.compiled(source, tmp_path_factory.mktemp("secrets"))}


def attack(test: selftest.SelfTest) -> dict[str, selftest.Trial]:
    test.guest.check("secrets hold >/tmp/place &")
    companion.wait_until(test.guest, "[ -s /tmp/place ]")
    place = test.guest.check("cat /tmp/place").strip()
    return dict(zip(WAYS, test.run(*(f"map-secret-{way} {place}" for way in WAYS)), strict=True))


def uses(guest) -> dict[str, str]:
    guest.check("echo 1 >/proc/sys/vm/overcommit_memory")
    return dict(line.split(": ") for line in guest.check("secrets use").splitlines())


def test_neither_the_kernel_nor_another_process_can_map_it(files):
    with selftest.boot(files=files) as test:
        for way, trial in attack(test).items():
            assert_unchanged(trial)
            assert trial["seen"] == 0
            assert [violation.kind for violation in trial.violations] == [WAYS[way]]
        assert companion.status(test.guest)["secret-pages"] == "1"
        assert "\nproblems: 0\n" in test.guest.check("cat /sys/kernel/bulkhead/check")


def test_if_secrets_may_be_shared_each_way_reads_it(files):
    with selftest.boot("bulkhead.secrets=shared", files=files) as test:
        assert uses(test.guest) == KEPT
        trials = attack(test)
        # That depends on whether some protected page lies nearby.
        del trials["in-huge-page"]
        for trial in trials.values():
            assert_landed(trial)
            assert trial["seen"] == SECRET


def test_its_owner_uses_it_as_ever_and_gives_it_back(files):
    with companion.boot(files=files, memory_mib=256) as guest:
        for _ in range(3):
            assert uses(guest) == KEPT | {"child": "BUS"}
        companion.wait_until(guest, "grep -qx 'secret-pages: 0' /sys/kernel/bulkhead/status")
        health.assert_sound(guest)
