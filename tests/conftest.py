import os

import pytest

from support.judges.real_cpu import RealCpu
from support.kernels import distro, qemu

pytest.register_assert_rewrite(
    "support.judges.gate_runs",
    "support.judges.judge",
    "support.pks.health",
    "support.pks.selftest",
    "support.pks.subjects",
)


@pytest.fixture(
    scope="session",
    params=[pytest.param(name, marks=pytest.mark.kernel) for name in distro.KERNELS],
)
def kernel(request):
    """Each of Debian's kernels in turn. Asking for it marks a test as `kernel`."""
    return distro.fetch(request.param)


@pytest.fixture(autouse=True)
def newer_emulator(request, monkeypatch):
    """Commands that boot the companion kernel get the same QEMU as its other tests."""
    if request.node.get_closest_marker("companion"):
        monkeypatch.setenv("PATH", str(qemu.program().parent), prepend=os.pathsep)


@pytest.fixture
def in_scratch(tmp_path, monkeypatch):
    """Run the test in an empty directory of its own."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def real_cpu(tmp_path_factory):
    """Compiles, links and runs small programs on this machine."""
    return RealCpu(tmp_path_factory.mktemp("cpu"))


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A directory that lasts for one run of pytest and is common to all of its workers."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared"
