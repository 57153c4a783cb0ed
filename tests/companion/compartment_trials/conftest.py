from collections.abc import Iterator

import pytest

from support.kernels import companion
from support.pks import trials
from support.pks.subjects import BYSTANDERS, LOST_GATE, POLICIES, SOURCES, SPARE_GATES, start_of
from support.pks.trials import Built, Driver


@pytest.fixture(scope="package", params=trials.ENFORCEMENTS)
def enforce(request) -> str:
    return request.param


@pytest.fixture(scope="package")
def built(tmp_path_factory, enforce) -> Built:
    directory, is_keyed = tmp_path_factory.mktemp("trials"), enforce == "keys"
    # The driver has no BTF, so the gate would otherwise take its slowest way.
    known = "" if is_keyed else "\n  stack-words 0"
    rules = {
        name: text.replace("exit trial_fill", f"exit trial_fill{known}")
        for name, text in POLICIES.items()
    }
    return trials.build(directory, SOURCES, rules, enforce=enforce, beside_keyed=is_keyed)


@pytest.fixture(scope="package")
def policy(built) -> list[str]:
    lines = built.policy.read_text().splitlines()
    gates = [" ".join(line.split()[:2]) for line in lines]
    del lines[gates.index(LOST_GATE, start_of(lines, "halting"))]
    first = start_of(lines, "victim") + 1
    lines[first:first] = SPARE_GATES
    return lines


@pytest.fixture(scope="package")
def shared(built, policy, enforce) -> Iterator[Driver]:
    text = "\n".join([*policy, ""]).encode()
    options = companion.held_by(enforce) | {"policy": text, "modules": BYSTANDERS}
    with trials.boot(built, "preempt=full", **options) as driver:
        driver.load(*(name for name in SOURCES if name != "halting"))
        yield driver
        assert "problems: 0\n" in driver.check("cat /sys/kernel/bulkhead/check")


@pytest.fixture
def driver(shared) -> Iterator[Driver]:
    yield shared
    unexpected, log = shared.new_violations(), shared.check("dmesg -c")
    assert unexpected == []
    assert "WARNING:" not in log, log
