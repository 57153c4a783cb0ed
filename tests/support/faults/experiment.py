"""Each fault in three guests: unconfined, confined with `kill`, and confined with `log`.

Only a policy can say what lies outside a module's rights. So the guest with `log`, which checks as
`kill` does but stops nothing, shows what an unconfined module would have changed there.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from support.faults import bench, planting
from support.faults.bench import Effect
from support.faults.planting import Fault
from support.kernels import companion

SEED = 17


@dataclass(frozen=True)
class Trial:
    fault: Fault
    unconfined: Effect
    logged: Effect
    confined: Effect

    def __str__(self) -> str:
        def word(value: bool, yes: str, no: str) -> str:
            return yes if value else no

        runs = (
            ("unconfined", self.logged, self.unconfined),
            ("confined", self.confined, self.confined),
        )
        fates = (
            f"{name}: outside memory {word(memory.has_changed_outside, 'changed', 'intact')}, "
            f"machine {word(machine.has_survived, 'survived', 'lost')}"
            for name, memory, machine in runs
        )
        return f"{self.fault.kind} at {self.fault.module}:{self.fault.place}; {'; '.join(fates)}"


def run(
    count: int, directory: Path, enforce: str, modules=tuple(bench.WORKLOADS), is_far=False
) -> Iterator[Trial]:
    companion.held_by(enforce)  # Built once, before the guests start side by side.
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        modes = ("unconfined", "log", "kill")
        benches = list(
            pool.map(
                lambda it: stack.enter_context(bench.started(it, enforce, directory / it)), modes
            )
        )
        faults = [
            fault
            for module in modules
            for fault in planting.possible(module, benches[0].executed(module), SEED, is_far)
        ]
        ordered = planting.in_order(faults, SEED)
        usable = (it for it in ordered if all(each.can_plant(it) for each in benches))
        for fault in islice(usable, count):
            yield Trial(fault, *pool.map(lambda each, fault=fault: each.effect_of(fault), benches))
