"""Long workloads, with their error paths, break no rule of the derived policies."""

from pathlib import Path

import pytest

from bulkhead_verify.vm import host
from support.kernels import companion
from support.pks import compartments, health

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

WORKLOADS = Path(__file__).parent / "workloads"
LONG = ("modules", "disks", "ipv6", "nftables", "crypto", "queues", "congestion")
PROGRAMS = ("ip", "tc", "nft", "losetup", "mkfs.minix", "dnsmasq", "ethtool", "ping", "getent")


@pytest.mark.parametrize(
    "name", ["everyday", *(pytest.param(name, marks=pytest.mark.accept) for name in LONG)]
)
def test_a_workload_passes(name, tmp_path):
    ours = [health.compiled(source, tmp_path) for source in WORKLOADS.glob("programs/*.c")]
    with companion.boot(
        modules=[*compartments.in_tree_names(), *["overlay"] * (name == "everyday")],
        programs=[*ours, *map(host.program, PROGRAMS)],
        files={"/etc/common.sh": WORKLOADS / "common.sh"},
    ) as guest:
        result = guest.run((WORKLOADS / f"{name}.sh").read_text(), 3600)
        assert not (log := compartments.violations(guest)), "\n".join(log)
        assert result.status == 0, result.output[-2000:]
