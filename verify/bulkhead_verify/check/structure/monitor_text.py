"""Check that no edit touches the parts of the PKS monitor whose exact bytes matter."""

from collections.abc import Iterator

import numpy as np

from ...base.gate_convention import GATE_MARK
from ...base.monitor_writes import MARK_SIZE, writes_in
from .. import tables
from ..code.edits import Edits
from ..code.text import Text
from ..load.kaslr import slid_fields
from ..load.monitor import Monitor, gate_addresses
from ..verdict import Difference


def intact_writes(text: Text) -> dict[int, range]:
    """Return the extent of each of the monitor's writes, by its privileged instruction's address.

    A write counts only if the monitor holds it once, and neither KASLR nor patching alters it.
    """
    binary = text.binary
    if not (monitor := Monitor.of(binary)):
        return {}
    code, fields = binary.read(monitor.text.start, len(monitor.text)), slid_fields(binary.elf)
    slid_words = np.concatenate([fields.wide, fields.wide + 4, fields.inverse, fields.narrow])
    slid_words += binary.placement.slide
    found = {}
    for write in writes_in(code):
        if code.count(write) != 1:
            continue
        start = monitor.text.start + code.index(write)
        address, stop = start + MARK_SIZE, start + len(write)
        if text.patches_over(start, stop) or ((slid_words > start - 4) & (slid_words < stop)).any():
            continue
        if all(
            entry.table == tables.EXCEPTIONS
            and entry.site == address
            and entry.fixup in monitor.text
            for entry in text.tables.entries_in(start, stop)
        ):
            found[address] = range(start, stop)
    return found


def check_untouched(edits: Edits) -> Iterator[Difference]:
    """Report each edit of the monitor's writes, its gates' marks or the kernel's veneers."""
    binary = edits.old.binary
    if not (monitor := Monitor.of(binary)):
        return
    parts = dict.fromkeys(intact_writes(edits.old).values(), "one of the monitor's writes")
    for _, gate in gate_addresses(binary):
        parts[range(gate, gate + len(GATE_MARK))] = "the mark of a monitor's gate"
    parts[monitor.veneers] = "the kernel's own veneers"
    for part, what in parts.items():
        for span in edits.spans:
            if span.start < part.stop and part.start < span.stop:
                place = binary.place(max(span.start, part.start))
                yield Difference(place, f"an edit touches {what}")
