"""The limits on entries to the monitor. They are counts, so a busy host cannot move them."""

import pytest

from bench import credentials, monitor

pytestmark = pytest.mark.kernel


def test_operations_enter_the_monitor_no_more_often_than_allowed(tmp_path):
    entries = {name: cost.entries for name, cost in monitor.count(tmp_path).items()}
    over = {
        name: entries[name] for name, most in monitor.MOST_ENTRIES.items() if entries[name] > most
    }
    assert over == {}
    # Neither can do without the monitor, so the counter works.
    assert entries["page fault"] > 0 and entries["big fork"] > 0
    # One more links the table.
    assert entries["table fault"] == entries["page fault"] + 1


def test_checking_credentials_needs_no_entry(tmp_path):
    costs = monitor.count(tmp_path, names=[*credentials.LIMITED, "setuid"])
    entries = {name: cost.entries for name, cost in costs.items()}
    # One seals the new credentials and one unbinds the old, so they are protected in this boot.
    assert entries == {"stat": 0, "open": 0, "read": 0, "setuid": 2}
