"""What whole requests cost with every module confined, against a kernel without the monitor."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

from bench import requests
from bench.guest import COUNTING, MACHINE
from bench.monitor import CPU, CYCLES_PER_PKRS_WRITE, ROUNDS
from bench.requests import CYCLES_PER_FAULT, Cost
from bench.table import Target, render
from support.kernels import apt, companion
from support.pks import compartments
from support.process import run

LEAST_COMPARTMENTS = 160
GUEST_MIB = 1024
KB, MB = 100 << 10, 1 << 20


class Work(NamedTuple):
    label: str
    request: str  # for requests.c
    count: int
    most_times: float


def _web(label: str, size: int, count: int) -> Work:
    return Work(f"nginx and ab, {label}", f"command ab -q -n {{}} http://[::1]/{size}", count, 1.15)


WORK = {
    "fetch": Work("Connect, fetch 100 KB, close", f"fetch {KB}", 40, 1.3),
    "fetch-more": Work("Connect, fetch 1 MB, close", f"fetch {MB}", 10, 1.25),
    "round-trip": Work("TCP round trip, one byte", "round-trip", 200, 1.6),
    "minix": Work("A file of 16 KB on minix", "file /minix/file", 40, 1.5),
    "ext4": Work("A file of 16 KB on ext4", "file /ext4/file", 40, 1.5),
    "sha1": Work("SHA-1 of 4 KB through AF_ALG", "digest sha1-generic", 40, 1.05),
    "web": _web("100 KB", KB, 40),
    "web-more": _web("1 MB", MB, 10),
    "web-most": _web("10 MB", 10 * MB, 4),
}

RULES = """table ip6 server {
    chain input {
        type filter hook input priority filter; policy drop
        ip6 saddr 2001:db8::/32 counter drop
        icmpv6 type { echo-request, nd-neighbor-solicit } accept
        tcp dport { 22, 80, 8080 } counter accept
        tcp sport { 80, 8080 } counter accept
    }
}
"""
NGINX = """user root; pid /nginx.pid; error_log stderr;
events { }
http { access_log off; sendfile on; server { listen [::1]:80; root /www; } }
"""
SETUP = f"""mkdir -p /minix /ext4 /www /var/lib/nginx /var/log/nginx
/bin/mkfs.minix -3 /dev/ram0 >/dev/null; mount -t minix /dev/ram0 /minix
/bin/mke2fs -Fq -t ext4 -b 4096 -O has_journal,extent,metadata_csum /dev/ram1 16M
mount -t ext4 /dev/ram1 /ext4
ip link set lo up; nft -f /rules.nft
for size in {KB} {MB} {10 * MB}; do head -c $size /dev/zero >/www/$size; done
nginx -c /nginx.conf
sleep 30"""


def web_programs() -> dict[str, Path]:
    """Debian's nginx and ab, by their places in the guest."""
    root = apt.unpack("nginx", "apache2-utils", *apt.dependencies("apache2-utils", "libapr"))
    found = {"/bin/nginx": root / "usr/sbin/nginx", "/bin/ab": root / "usr/bin/ab"}
    places = os.environ | {"LD_LIBRARY_PATH": str(root / "usr/lib/x86_64-linux-gnu")}
    for library in re.findall(r"(/\S+) \(0x", run("ldd", *found.values(), env=places)):
        found[library.removeprefix(str(root))] = Path(library)
    return found


def steps_for(name: str, work: Work, rounds: int) -> list[str]:
    if "{}" not in work.request:
        return [f"requests {1 + rounds} {name} {work.count} {work.request}"]
    # What it takes to start the client is measured with fewer requests, and subtracted.
    return [
        f"requests {1 + rounds} {name}{suffix} 1 {work.request.format(count)}"
        for suffix, count in (("", 2 * work.count), ("-start", work.count))
    ]


def measure(
    scratch: Path,
    names: Collection[str] = WORK,
    *,
    is_stock: bool = False,
    rounds: int = ROUNDS,
    qemu_options: Sequence[str] = (),
) -> dict[str, Cost]:
    """For one request of each kind, from the median round."""
    modules = sorted(compartments.in_tree_names(), key=lambda name: name not in compartments.FIRST)
    steps = ["insmod /modules/brd.ko rd_size=16384", f"load {' '.join(modules)}", SETUP]
    steps += (step for name in names for step in steps_for(name, WORK[name], rounds))
    texts = {
        "/rules.nft": RULES,
        "/nginx.conf": NGINX,
        "/etc/passwd": "root:x:0:0::/:/bin/sh\n",
        "/etc/group": "root:x:0:\n",
    }
    files = requests.files(scratch, steps) | web_programs()
    stock = companion.stock() if is_stock else None
    with companion.boot(
        MACHINE.command_line,
        modules=modules,
        files=files | {place: text.encode() for place, text in texts.items()},
        programs=[Path("/usr/sbin", name) for name in ("nft", "mkfs.minix", "mke2fs")],
        image=stock and stock / "bzImage",
        tree=stock and next((stock / "lib/modules").iterdir()),
        cpu=CPU,
        cpus=1,
        memory_mib=GUEST_MIB,
        qemu_options=(*COUNTING, *qemu_options),
        timeout=1800,
    ) as guest:
        found = {name: median_low(each) for name, each in requests.rounds(guest).items()}
        if not is_stock:
            loaded = compartments.read(guest)
            assert len(loaded) >= LEAST_COMPARTMENTS
            assert {each.action for each in loaded.values()} == {"kill"}
            assert compartments.violations(guest) == []
    nothing = Cost(*[0] * len(Cost._fields))
    return {
        name: found[name].less(found.get(f"{name}-start", nothing)).per(WORK[name].count)
        for name in names
    }


def costs(scratch: Path) -> list[Target]:
    confined, stock = measure(scratch), measure(scratch, is_stock=True)
    rows, targets = [], []
    for name, work in WORK.items():
        cost, times = confined[name], confined[name].cycles / stock[name].cycles
        counts = stock[name].instructions, cost.instructions, cost.calls, cost.pkrs_writes
        numbers = (f"{count:,.0f}" for count in counts)
        rows.append((work.label, *numbers, f"{cost.stores:,.1f}", f"{times:.2f}"))
        targets.append(Target(work.label, times, work.most_times, "times"))
        targets.append(Target(work.label, cost.stores, 0, "faulting stores"))
    heading = "For each", "Instructions, stock", "Ours", "Calls", "PKRS writes", "Faulting stores"
    print(render((*heading, "Projected times"), rows))
    print(f"\nThe projection counts one cycle for an instruction, {CYCLES_PER_PKRS_WRITE} for a")
    print(f"PKRS write and {CYCLES_PER_FAULT:,} for a fault. It is not a measurement of time.")
    return targets
