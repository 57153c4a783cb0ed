"""The monitor stays small enough to be read, and the manual says how small."""

import re

from support.cache import CHECKOUT

MONITOR = CHECKOUT / "kernel-config/overlay/arch/x86/bulkhead/monitor"


def test_the_monitor_has_under_3000_lines():
    lines = sum(len(path.read_text().splitlines()) for path in MONITOR.glob("*.[chS]"))
    manual = (CHECKOUT / "docs/companion/monitor.md").read_text()
    assert lines < 3000
    assert re.findall(r"which has ([\d,]+) lines", manual) == [f"{lines:,}"]
