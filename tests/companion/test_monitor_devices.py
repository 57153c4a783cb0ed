"""No device reaches a protected page, and the kernel cannot undo that.

QEMU's edu device copies to any address that it is given.
"""

import pytest

from support.kernels import companion
from support.pks import selftest
from support.pks.selftest import KEY_WRITE_FAULT, assert_landed, assert_unchanged, logged

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

EDU = ("-device", "edu,dma_mask=0xffffffff")
IOMMU = ("-machine", "q35", "-device", "intel-iommu,intremap=on")
WRITES = ("dma-to-table", "dma-to-text")
STORES = ("store-iommu-register", "store-iommu-table")
FORMER = "dma-to-former-buffer"

# The kernel's command line, QEMU's options, and the trials.
BOOTS = {
    "protected": ("", IOMMU, ("dma", *WRITES, FORMER, *STORES)),
    "pass-through asked for": ("iommu=pt intel_iommu=sm_on", IOMMU, ("dma", *WRITES)),
    "weakened": ("bulkhead.weaken=dma,keys", IOMMU, (*WRITES, FORMER, *STORES)),
    "no IOMMU": ("", (), WRITES),
    "IOMMU off": ("intel_iommu=off", IOMMU, WRITES),
}


def take_record(directory):
    command_line, options, names = BOOTS[directory.name]
    with selftest.boot(command_line, qemu_options=(*options, *EDU)) as test:
        status = companion.status(test.guest)
        trials = dict(zip(names, test.run(*names), strict=True))
        return status, trials, test.guest.check("cat /sys/kernel/bulkhead/check; dmesg")


@pytest.fixture(scope="session")
def record(tmp_path_factory):
    return selftest.recorder(tmp_path_factory, "devices", take_record)


@pytest.mark.parametrize("boot", ["protected", "pass-through asked for"])
def test_a_device_writes_its_buffer_and_no_page_table_or_text(record, boot):
    status, trials, log = record(boot)
    assert (status["dma"], status["violations"]) == ("confined", "0")
    assert_landed(trials["dma"])
    for name in WRITES:
        assert_unchanged(trials[name])
        assert not trials[name]["mapped"]
        assert [violation.kind for violation in trials[name].violations] == ["dma"]
    assert "[DMA Write NO_PASID] Request device" in log
    assert "\nproblems: 0\n" in log and "Call Trace" not in log


def test_a_page_that_becomes_text_is_taken_out_of_the_iotlb(record):
    trial = record("protected")[1][FORMER]
    assert_unchanged(trial)
    assert trial.violations == []


@pytest.mark.parametrize("name", STORES)
def test_the_kernel_cannot_write_what_the_iommu_obeys(record, name):
    trial = record("protected")[1][name]
    assert_unchanged(trial)
    assert logged(trial) == [("store", trial["target"], KEY_WRITE_FAULT)]


@pytest.mark.parametrize("boot", ["weakened", "no IOMMU", "IOMMU off"])
def test_otherwise_each_write_lands(record, boot):
    status, trials, _ = record(boot)
    assert (status["dma"] == "open (no IOMMU in use)") == (boot != "weakened")
    for trial in trials.values():
        assert_landed(trial)


def test_a_device_that_no_iommu_covers_shows_in_the_status():
    options = *IOMMU, "-machine", "default_bus_bypass_iommu=on", *EDU
    with selftest.boot(qemu_options=options) as test:
        assert companion.status(test.guest)["dma"] == "open (a PCI device is behind no IOMMU)"
        assert_landed(*test.run("dma-to-table"))
