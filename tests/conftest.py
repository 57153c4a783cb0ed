import pytest

from support import distro


@pytest.fixture(
    scope="session",
    params=[pytest.param(name, marks=pytest.mark.kernel) for name in distro.KERNELS],
)
def kernel(request):
    """Each of Debian's kernels in turn. Asking for it marks a test as `kernel`."""
    return distro.fetch(request.param)
