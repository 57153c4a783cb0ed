"""One snapshot of a guest that has no disk."""

import time
from pathlib import Path

from bulkhead_verify.vm.qmp import Qmp


def save(qemu: Qmp, directory: Path) -> None:
    file = {"driver": "file", "filename": str(directory / "snapshot")}
    (directory / "snapshot").touch()
    options = {"driver": "qcow2", "file": file, "size": 1 << 20}
    qemu._execute("blockdev-create", **{"job-id": "make", "options": options})
    while qemu._execute("query-jobs")[0]["status"] != "concluded":
        time.sleep(0.05)
    unsynced = {"node-name": "snapshot", "cache": {"no-flush": True}}
    qemu._execute("blockdev-add", driver="qcow2", file=file, **unsynced)
    assert qemu._ask("savevm ready") == ""


def load(qemu: Qmp) -> None:
    assert qemu._ask("loadvm ready") == ""
