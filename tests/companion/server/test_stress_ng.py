"""stress-ng, short of memory and with allocations made to fail, harms and leaks nothing."""

import re

import pytest

from support.kernels import companion
from support.pks import health
from support.system import server

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

MEMORY_MIB = 768
# They change page tables, credentials or text.
STRESSORS = (
    "fork vfork pthread clone mmap mmapfork mmaphuge mremap mprotect madvise brk stack "
    "fault userfaultfd shm mlock memfd access set cap seccomp prctl switch tlb-shootdown sock hdd"
)
FAULTS = """cd /sys/kernel/debug; echo 0 >fail_page_alloc/min-order
for kind in failslab fail_page_alloc; do
    echo 0 >$kind/verbose; echo N >$kind/ignore-gfp-wait; echo Y >$kind/task-filter
    echo 2000000000 >$kind/times; echo 499 >$kind/interval
done
"""
# Faults begin once stress-ng has started, or it would only fail to map its libraries.
ROUND = """cd /var/tmp; : >said
fail() {{ for kind in /sys/kernel/debug/fail*/probability; do echo $1 >$kind; done; }}
fail 0
(echo 1 >/proc/self/make-it-fail
 exec stress-ng {work} --clone-max 64 --pthread-max 64 --verbose {common} >>said 2>&1) &
until grep -q 'stressors started' said; do kill -0 $! || exit; sleep 0.2; done
fail 100
stress-ng --vm 1 --vm-bytes {memory}M --vm-keep --vm-method zero-one {common}
wait; grep metrc: said
"""
# What is counted must come back. Kernel tables stay, as on any kernel, so there is some leeway.
LEEWAY = {"pool-tables-used": 128, "sealed-credentials": 32, "module-text-pages": 0, "veneers": 8}


def counts(guest) -> dict[str, int]:
    guest.check("sync; echo 3 >/proc/sys/vm/drop_caches")
    return {name: int(count) for name, count in companion.status(guest).items() if name in LEEWAY}


@pytest.mark.parametrize(
    ("cpus", "seconds"),
    [(2, 30), *(pytest.param(cpus, 600, marks=pytest.mark.accept) for cpus in (2, 12))],
)
def test_stress_leaves_no_violation_warning_stall_or_leak(cpus, seconds, tmp_path):
    options = {"tree": companion.unconfined_modules(), "policy": None, "memory_mib": MEMORY_MIB}
    with server.workbench(tmp_path, {}, cpus=cpus, command_line="loglevel=3", **options) as bench:
        guest = bench.guest
        before = counts(guest)
        assert bench.run(FAULTS).status == 0
        # All at once would only measure the OOM killer, so a few at a time run beside the hog.
        groups = [STRESSORS.split()[start::3] for start in range(3)]
        done, common = {}, f"--timeout {seconds // 3} --metrics-brief --temp-path /var/tmp"
        for group in groups:
            work = " ".join(f"--{name} {max(1, cpus // 6)}" for name in group)
            script = ROUND.format(work=work, common=common, memory=MEMORY_MIB)
            result = bench.run(script, seconds + server.PATIENCE)
            done |= re.findall(r"metrc: \[\d+\] ([\w-]+) +(\d+) ", result.output)

        injected = 2000000000 * 2 - sum(
            map(int, bench.run("cat /sys/kernel/debug/fail*/times").output.split())
        )
        swapped = int(guest.check("grep '^pswpout' /proc/vmstat").split()[1])
        print(f"{done=}\n{injected=} {swapped=}\n{companion.status(guest)}")
        assert sum(int(count) > 0 for count in done.values()) > len(STRESSORS.split()) // 2
        assert injected > seconds and swapped > 0

        guest.check("killall -9 stress-ng || true; rm -rf /mnt/var/tmp/* /mnt/dev/shm/*; sleep 5")
        after = counts(guest)
        assert {
            it: after[it] - before[it] for it in LEEWAY if after[it] - before[it] > LEEWAY[it]
        } == {}
        health.assert_sound(guest)
