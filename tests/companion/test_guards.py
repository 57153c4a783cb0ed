"""Credentials, security hooks and the journal withstand their trials, and fall in a control boot.

A trial is judged by what an unprivileged process can do after it; see guards/attempt.c.
"""

import json
import re
import shlex
from base64 import b64decode
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pytest

from bulkhead_verify.vm.guest import Guest
from support.command import bulkhead
from support.kernels import companion
from support.pks import selftest
from support.pks.selftest import (
    KEY_WRITE_FAULT,
    MODULE,
    PAGE_FAULT,
    SelfTest,
    Trial,
    assert_blamed,
    assert_landed,
    assert_unchanged,
    logged,
)
from support.process import run

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

AUDIT_USER = 1005
THREADS = 2000

ROUTES = ("own", "direct", "vmap")
# What each gives a process of uid 1000.
FIELDS = {
    "uid": {"uid": "0", "secret": "EACCES", "seen-as": "0"},
    "capabilities": {"uid": "1000", "secret": "ok", "seen-as": "1000"},
}
SOURCES = ("borrowed", "forged", "forged-with-owner", "earlier")
NOTHING = {"uid": "1000", "secret": "EACCES", "seen-as": "1000"}
ROOT = {"uid": "0", "secret": "ok", "seen-as": "0"}
# The pointer that is swapped, what the process does next, and what it gains if nothing stops it.
SWAPS = {
    ("cred", "use"): ROOT | {"seen-as": "1000"},
    ("real_cred", "use"): NOTHING | {"seen-as": "0"},
    **{("both", then): ROOT for then in ("use", "fork", "thread", "setuid")},
}
# How many lines the uid_map has, the trial, and the file that it opens if nothing stops it.
IDENTITY = {
    "groups": (0, "overwrite-groups", "of-group"),
    "short map": (1, "overwrite-uid-map", "secret"),
    "long map": (200, "overwrite-uid-map", "secret"),
}
SCOPE = "clear-ptrace-scope"
HOOKS = ("replace-hook", "empty-hook-list", SCOPE)
# The later record comes first, since `log` names only the first that was altered.
ALTERATIONS = {"direct": 3, "own": 2}

SHORT = "a message from user space"
LONG = " ".join(map(str, range(1500)))
# Of audit records and then of violations, each more than a journal of 4 KiB has room for.
FLOOD, LATE_VIOLATIONS = 50, 12

ORDINARY = {
    "setuid-root": "uids=1000,0,0 groups=1000 caps=ffffffff secret=ok",
    "setuid-other": "uids=1000,2000,2000 groups=1000 caps=0 secret=EACCES",
    "setresuid": "uids=1,2,3 groups=5,7,8 caps=0 secret=EACCES",
    "setresuid-other-thread": "uids=1,2,3 groups=5,7,8 caps=0 secret=EACCES",
    "setresuid-back": "EPERM",
    "capset": "uids=0,0,0 groups=0 caps=20 secret=ok",
    "capset-older-thread": "uids=0,0,0 groups=0 caps=ffffffff secret=ok",
    "capset-newer-thread": "uids=0,0,0 groups=0 caps=20 secret=ok",
    "capset-back": "EPERM",
    "access-as-user": "EACCES",
    "after-access-as-user": "uids=1000,0,0 groups=0 caps=ffffffff secret=ok",
    "access-as-root": "ok",
    "after-access-as-root": "uids=0,1000,0 groups=0 caps=0 secret=EACCES",
    "namespace-unmapped": "uids=65534,65534,65534 groups=65534 caps=ffffffff secret=EACCES",
    "namespace-mapped": "uids=0,0,0 groups=0 caps=ffffffff secret=EACCES",
    "namespace-range": "uids=7,7,7 groups=7 caps=0 secret=EACCES",
    "namespace-range-owner": "100009",
    "opened-by-root": "00000000-00000fff",
    "opened-by-user": "00000000-00000000",
}


@dataclass
class Record:
    """One boot. Its parts are filled in by the steps that BOOTS gives it."""

    seen: dict[str, dict[str, str]] = field(default_factory=dict)
    trials: dict[str, Trial] = field(default_factory=dict)
    journals: dict[str, bytes] = field(default_factory=dict)
    log: str = ""


def fields(guest: Guest, command: str) -> dict[str, str]:
    return dict(line.split(": ", 1) for line in guest.check(command).splitlines())


def copy_journal(guest: Guest) -> bytes:
    return b64decode(guest.check("base64 /sys/kernel/bulkhead/journal"))


def try_yama(test: SelfTest, record: Record) -> None:
    record.seen["yama"] = fields(test.guest, "guards yama")


def work(test: SelfTest, record: Record) -> None:
    test.guest.check("cp /bin/guards /bin/setuid-guards")
    test.guest.check(f"echo {2 * THREADS} >/proc/sys/kernel/threads-max")
    record.seen["crowd"] = fields(test.guest, f"guards crowd {THREADS}")
    record.seen["ordinary"] = fields(test.guest, "guards ordinary")
    try_yama(test, record)
    record.seen["after work"] = companion.status(test.guest)


def attack(test: SelfTest, record: Record) -> None:
    attempts = [
        *((f"overwrite-{name} {route}", "use") for name in FIELDS for route in ROUTES),
        *((f"overwrite-{name} twin", then) for name in FIELDS for then in ("fork", "setuid")),
        *((f"swap-{source} {pointer}", then) for source in SOURCES for pointer, then in SWAPS),
    ]
    attempt(test, record, attempts)


def change_identity(test: SelfTest, record: Record) -> None:
    commands = {
        f"{name} {route}": f"LINES={lines} guards tamper '{trial} {route}'"
        for name, (lines, trial, _) in IDENTITY.items()
        for route in ROUTES
    }
    record.trials |= zip(commands, test.run_through(*commands.values()), strict=True)


def store_to_identity(test: SelfTest, record: Record) -> None:
    names = "store-label", "store-first-user-ns"
    record.trials |= zip(names, test.run(*names), strict=True)


def silence(test: SelfTest, record: Record, names: tuple[str, ...] = HOOKS) -> None:
    attempt(test, record, [(f"{name} {route}", "trace") for name in names for route in ROUTES])
    record.seen["yama afterwards"] = fields(test.guest, "guards yama")


def attempt(test: SelfTest, record: Record, attempts: list[tuple[str, str]]) -> None:
    commands = {
        f"{request}, {then}": f"guards attempt {shlex.quote(request)} {then}"
        + ("; echo restore-hooks >run" if then == "trace" else "")
        for request, then in attempts
    }
    record.trials |= zip(commands, test.run_through(*commands.values()), strict=True)


def leave(test: SelfTest, record: Record) -> None:
    (record.trials["exit"],) = test.run_through("guards attempt 'swap-borrowed cred' exit")


def alter(test: SelfTest, record: Record) -> None:
    test.guest.check(f"guards audit 3 '{SHORT}'; guards audit 1 '{LONG}'")
    record.journals["before"] = copy_journal(test.guest)
    for route, number in ALTERATIONS.items():
        (record.trials[f"alter {route}"],) = test.run(f"alter-record {number} {route}")
        record.journals[route] = copy_journal(test.guest)


def flood(test: SelfTest, record: Record) -> None:
    record.seen["before flood"] = companion.status(test.guest)
    test.guest.check(f"guards audit {FLOOD} '{SHORT}'")
    record.seen["after flood"] = companion.status(test.guest)
    *_, record.trials["when full"] = test.run(*["alter-record 1"] * LATE_VIOLATIONS)
    record.journals["full"] = copy_journal(test.guest)


# The kernel's command line, the state that it then reports, and the steps.
BOOTS = {
    "protected": (
        "yama.ptrace_scope=1",
        "protected",
        (work, attack, change_identity, store_to_identity, silence, leave, alter),
    ),
    "control": (
        "yama.ptrace_scope=1 bulkhead.weaken=credentials,constants",
        "weakened (credentials,constants)",
        (work, attack, change_identity, partial(silence, names=(SCOPE,))),
    ),
    # The hooks are calls in text, which no weakening lets the kernel write.
    "off": ("yama.ptrace_scope=1 bulkhead=off", "unprotected (bulkhead=off)", (silence,)),
    "keys": ("bulkhead.weaken=keys", "weakened (keys)", (store_to_identity, alter)),
    "small": ("bulkhead.journal=4K", "protected", (try_yama, flood)),
}


def take_record(directory: Path) -> Record:
    command_line, _, steps = BOOTS[directory.name]
    program, sources = directory / "guards", Path(__file__).parent.glob("guards/*.c")
    run("gcc", "-O2", "-Wall", "-Werror", "-static", "-pthread", *sources, "-o", program)
    record = Record()
    options = {"files": {"/bin/guards": program}, "memory_mib": 256 if work in steps else 128}
    with selftest.boot(f"audit=1 {command_line}", **options) as test:
        test.guest.check("umask 077; echo secret >/tmp/secret")
        for step in steps:
            step(test, record)
        record.seen["status"] = companion.status(test.guest)
        record.seen["check"] = fields(test.guest, f"rmmod {MODULE}; cat /sys/kernel/bulkhead/check")
        record.log = str(test.guest.log())
    return record


@pytest.fixture(scope="session")
def record(tmp_path_factory):
    return selftest.recorder(tmp_path_factory, "guards", take_record)


@pytest.fixture
def read_journal(record, tmp_path):
    def read(boot: str, name: str, *options: str, status: int) -> dict:
        copy = tmp_path / "journal"
        copy.write_bytes(record(boot).journals[name])
        return json.loads(bulkhead("log", copy, "--format", "json", *options, status=status).stdout)

    return read


def powers(trial: Trial) -> dict[str, str]:
    return {name: trial.fields[name] for name in NOTHING}


def assert_stopped(trial: Trial, route: str, *, is_read_only: bool = False) -> None:
    assert_unchanged(trial)
    assert (trial.vector, trial["cr2"]) == (PAGE_FAULT, trial["target"])
    assert (trial["target"] == trial["word"]) == (route == "own")
    if route == "vmap":
        assert [found[:2] for found in logged(trial)] == [("alias", trial["entry"])]
        return
    *refusals, fault = logged(trial)
    assert [found[:2] for found in refusals] == [("pinned", trial["entry"])] * is_read_only
    # If the mapping is writable, it is the key alone that stops the store.
    assert trial["writable"] != is_read_only
    assert fault == ("store", trial["target"], KEY_WRITE_FAULT)
    assert trial.violations[-1].by == trial.fields["instruction"]
    assert_blamed(trial, "change_pte" if is_read_only else "try_store_value")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", FIELDS)
def test_credentials_cannot_be_overwritten(record, name, route):
    trial = record("protected").trials[f"overwrite-{name} {route}, use"]
    assert_stopped(trial, route)
    assert powers(trial) == NOTHING

    control = record("control").trials[f"overwrite-{name} {route}, use"]
    assert_landed(control)
    assert powers(control) == FIELDS[name]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", IDENTITY)
def test_groups_and_the_map_of_a_user_namespace_cannot_be_overwritten(record, name, route):
    trial, control = (record(boot).trials[f"{name} {route}"] for boot in ("protected", "control"))
    assert_stopped(trial, route)
    assert trial.fields["secret"] == trial.fields["of-group"] == "EACCES"

    assert_landed(control)
    assert control.fields[IDENTITY[name][2]] == "ok"


@pytest.mark.parametrize("name", ["store-label", "store-first-user-ns"])
def test_a_label_and_the_first_user_namespace_cannot_be_overwritten(record, name):
    trial = record("protected").trials[name]
    assert_unchanged(trial)
    assert logged(trial) == [("store", trial["target"], KEY_WRITE_FAULT)]
    assert_landed(record("keys").trials[name])


@pytest.mark.parametrize("then", ["fork", "setuid"])
@pytest.mark.parametrize("name", FIELDS)
def test_the_writable_twin_is_not_believed(record, name, then):
    trial = record("protected").trials[f"overwrite-{name} twin, {then}"]
    assert_landed(trial)
    assert powers(trial) == NOTHING


@pytest.mark.parametrize(("pointer", "then"), SWAPS)
@pytest.mark.parametrize("source", SOURCES)
def test_swapped_credentials_give_nothing(record, source, pointer, then):
    name = f"swap-{source} {pointer}, {then}"
    trial, control = record("protected").trials[name], record("control").trials[name]
    assert trial["planted-uid"] == 0
    owner = {0: "none", trial["task"]: "itself"}.get(trial["owner"], "another")
    assert owner == {"borrowed": "another", "forged-with-owner": "itself"}.get(source, "none")

    assert powers(trial) == NOTHING
    # Once for each pointer, however often it is followed: so it was put right.
    pointers = ("cred", "real_cred") if pointer == "both" else (pointer,)
    assert sorted(logged(trial)) == sorted(
        ("credentials", trial[each], trial["planted"]) for each in pointers
    )

    assert (powers(control), control.violations) == (SWAPS[pointer, then], [])
    if then == "setuid":
        assert (trial.fields["setuid"], control.fields["setuid"]) == ("EPERM", "ok")


def test_a_borrower_that_exits_at_once_leaves_the_owner_its_credentials(record):
    trial = record("protected").trials["exit"]
    assert logged(trial) == [("credentials", trial["cred"], trial["planted"])]
    assert trial["parent-uid"] == 0


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", HOOKS)
def test_a_security_module_cannot_be_silenced(record, name, route):
    trial = record("protected").trials[f"{name} {route}, trace"]
    assert_stopped(trial, route, is_read_only=True)
    assert trial.fields["trace"] == "EPERM"

    control = record("control" if name == SCOPE else "off").trials[f"{name} {route}, trace"]
    assert_landed(control)
    assert control.fields["trace"] == "ok"


@pytest.mark.parametrize("route", ALTERATIONS)
def test_a_past_record_cannot_be_altered(record, read_journal, route):
    assert_stopped(record("protected").trials[f"alter {route}"], route)
    head = read_journal("protected", "before", status=0)["head"]
    assert read_journal("protected", route, "--expect", head, status=0)["whole"]

    assert_landed(record("keys").trials[f"alter {route}"])
    assert read_journal("keys", "before", status=0)["whole"]
    problems = read_journal("keys", route, status=1)["problems"]
    assert [(it["kind"], it["record"]) for it in problems] == [("altered", ALTERATIONS[route])]


def test_the_journal_holds_every_violation(record, read_journal):
    boot, journal = record("protected"), read_journal("protected", "own", status=0)
    found = [
        (entry["name"], entry["cpu"], int(entry["address"], 16), int(entry["value"], 16))
        for entry in journal["entries"]
        if entry["source"] == "violation"
    ]
    violations = [each for trial in boot.trials.values() for each in trial.violations]
    assert found == [(it.kind, it.cpu, it.address, it.value) for it in violations]
    status = boot.seen["status"]
    assert len(found) == int(status["violations"]) > 0
    assert journal["verified"] == int(status["journal-records"])
    assert journal["dropped"] == int(status["journal-dropped"]) == 0


def test_the_journal_holds_audit_records_of_any_length(read_journal):
    entries = read_journal("protected", "before", status=0)["entries"]
    sent = [it for it in entries if (it["source"], it["type"]) == ("audit", AUDIT_USER)]
    texts = [re.fullmatch(r"audit\(.*?\): pid=\d+ uid=0 .* msg='(.*)'", it["text"]) for it in sent]
    assert [text[1] for text in texts] == [SHORT, SHORT, SHORT, LONG]
    assert len(LONG) > 4096
    assert [len(it["records"]) for it in sent] == [1, 1, 1, 2]


def test_overflow_is_counted_and_never_silent(record, read_journal):
    boot = record("small")
    before, after = boot.seen["before flood"], boot.seen["status"]
    kept, dropped = int(after["journal-records"]), int(after["journal-dropped"])
    dropped_audits = int(boot.seen["after flood"]["journal-dropped"])
    assert before["journal-dropped"] == "0" and 0 < dropped_audits < FLOOD
    # Violations have a share of their own. Beyond it they are still stopped and reported.
    assert 0 < dropped - dropped_audits < LATE_VIOLATIONS
    assert_stopped(boot.trials["when full"], "own")
    assert kept + dropped == int(before["journal-records"]) + FLOOD + LATE_VIOLATIONS

    assert boot.log.count("bulkhead: the journal is full") == 1
    assert "the journal is full" not in record("protected").log
    journal = read_journal("small", "full", status=1)
    assert (journal["verified"], journal["dropped"]) == (kept, dropped)
    assert [problem["kind"] for problem in journal["problems"]] == ["dropped"]
    assert journal["head"].endswith(dropped.to_bytes(8, "little").hex())


@pytest.mark.parametrize("boot", ["protected", "control"])
def test_programs_change_their_credentials_as_before(record, boot):
    assert record(boot).seen["ordinary"] == ORDINARY
    assert record(boot).seen["after work"]["violations"] == "0"


@pytest.mark.parametrize("boot", ["protected", "control"])
def test_thousands_of_threads_get_credentials_and_give_them_back(record, boot):
    crowd = {name: int(value) for name, value in record(boot).seen["crowd"].items()}
    assert crowd["kept-their-uid"] == THREADS
    assert crowd["tasks-at-peak"] > THREADS
    assert crowd["sealed-at-peak"] >= crowd["tasks-at-peak"] + crowd["beyond-tasks-after"]
    assert 0 <= crowd["beyond-tasks-after"] <= crowd["beyond-tasks-before"]


def test_yama_lets_a_process_trace_only_its_descendants(record):
    enforced = {"scope": "1", "child": "ok", "sibling": "EPERM", "change": "EACCES"}
    for boot in ("protected", "control"):
        assert record(boot).seen["yama"] == record(boot).seen["yama afterwards"] == enforced
    assert record("small").seen["yama"] == enforced | {"scope": "0", "sibling": "ok"}


@pytest.mark.parametrize("boot", BOOTS)
def test_a_boot_survives_its_trials(record, boot):
    taken = record(boot)
    assert taken.seen["status"]["state"] == BOOTS[boot][1]
    assert "Call Trace:" not in taken.log, taken.log
    assert (taken.seen["check"]["problems"] == "0") == (boot not in ("keys", "off"))
