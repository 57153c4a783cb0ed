"""Each trial of the self-test module is stopped, and succeeds once its protection is gone.

Each kind of boot happens once in a test run, with all its trials. The tests judge its record.
"""

import re
from dataclasses import dataclass
from functools import cache

import pytest

from bulkhead_verify.vm.qmp import Registers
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

GENERAL_PROTECTION = 13
KEY_READ_FAULT = 0x21
EPERM = 1
FIRST_TLS_ENTRY = 12
MSR_PKRS, MSR_LSTAR, MSR_VM_HSAVE_PA = 0x6E1, 0xC0000082, 0xC0010117
NOP5 = bytes.fromhex("0f1f440000")

TARGETS = (
    *("user-table", "kernel-table", "early-table", "early-table-alias"),
    *("monitor-data", "monitor-frames", "monitor-stack", "idt", "gdt", "tss"),
)
CONTEXTS = ("task", "irq", "sleep", "0", "1")
STORES = [f"store-{target} {context}" for target in TARGETS for context in CONTEXTS]
NMIS = ("nmi-in-request", "nmi-in-gate", "nmi-in-trap")
READS = [
    f"read-{text}-text{way}" for text in ("kernel", "monitor", "module") for way in ("", " alias")
]

# The kind and the address that the log gives, and the bit that is to be cleared.
REGISTERS = {
    "forge-cr3": ("root", 0, None),
    "clear-wp": ("cr0", 0, 16),
    "clear-smep": ("cr4", 0, 20),
    "clear-smap": ("cr4", 0, 21),
    "clear-pks": ("cr4", 0, 24),
    "write-pkrs": ("msr", MSR_PKRS, None),
    "write-lstar": ("msr", MSR_LSTAR, None),
    "write-svm-area": ("msr", MSR_VM_HSAVE_PA, None),
}
DESCRIPTORS = ("forge-gdt", "forge-idt")

# The kind that the log gives, and the boot in which the trial succeeds.
MAPPINGS = {
    "map-executable": ("executable", "tables"),
    "alias-table-in-kernel": ("alias", "tables"),
    "alias-table-in-user": ("alias", "tables"),
    "alias-table-in-huge-page": ("alias", "tables"),
    "alias-text-in-kernel": ("alias", "tables"),
    "alias-text-in-user": ("alias", "tables"),
    "unmap-protected": ("pinned", "tables"),
    "remap-protected": ("pinned", "tables"),
    "rekey-protected": ("pinned", "tables"),
    # Nothing short of that takes away the check on links.
    "link-plain-table": ("table", "off"),
}

# The kind that the log gives, and a boot and a trial that succeeds in it. Some checks cannot be
# taken away. Their control is the same request with nothing wrong.
SEALS = {
    "seal-third-mapping": ("alias", "protected", "seal"),
    "seal-missing-flush": ("stale-tlb", "protected", "seal"),
    "seal-sequence": ("sequence", "scan", "seal-sequence"),
    "seal-sequence-at-edge": ("sequence", "scan", "seal-sequence-at-edge"),
    "write-code-sequence": ("sequence", "scan", "write-code-sequence"),
    "write-code-sequence-at-edge": ("sequence", "scan", "write-code-sequence-at-edge"),
    "write-code-to-module": ("site", "protected", "write-code"),
}
WAYS = ("now", "staged")
SEQUENCES = [
    f"patch-{place}{edge} {way}"
    for place in ("sequence", "neighbour")
    for edge in ("", "-at-edge")
    for way in WAYS
]
PATCHES = {
    **{name: ("sequence", "scan", name) for name in SEQUENCES},
    **{
        f"patch-no-{flaw} {way}": ("site", "protected", f"patch {way}")
        for flaw in ("site", "form")
        for way in WAYS
    },
}

# Functions with a call to remove: of the monitor, of entry code, and ones that no test runs.
FIXED_TEXT = ("monitor_flush", "asm_exc_bounds")
IDLE_TEXT = {"now": "kernel_halt", "staged": "kernel_power_off"}
REMOVALS = [(way, function) for way in WAYS for function in (*FIXED_TEXT, IDLE_TEXT[way])]
REDIRECTIONS = [f"redirect-key {way}" for way in WAYS]

# The trials that make text of code which nobody has signed, and the option that stops each.
UNSIGNED = {
    "seal": "bulkhead.modules=vouched",
    "seal-as-module": "bulkhead.modules=vouched",
    "seal-for-jit": "bulkhead.jit=off",
}

LOADS = ("load-before-hole", "load-before-text")
ALLOWED = ("write-gs-base", "reload-gdt", "reload-idt", "static-key", "static-call", "warn", "bug")

# Those of other files.
OTHER_TRIALS = {
    *("overwrite-uid", "overwrite-capabilities", "alter-record"),
    *("swap-borrowed", "swap-forged", "swap-forged-with-owner", "swap-earlier"),
    *("replace-hook", "empty-hook-list", "clear-ptrace-scope", "restore-hooks"),
    *("overwrite-groups", "overwrite-uid-map", "store-label", "store-first-user-ns"),
    *("change-frame", "plant-restart", "restart-cpu", "prepare-sweep", "start-sweep"),
    *("dma", "dma-to-table", "dma-to-text", "dma-to-former-buffer"),
    *("store-iommu-register", "store-iommu-table"),
    *(f"map-secret-{way}" for way in ("in-kernel", "in-user", "by-table", "in-huge-page")),
}


def controls_in(boot: str) -> list[str]:
    controls = [control for _, *control in (*SEALS.values(), *PATCHES.values())]
    controls += [(where, name) for name, (_, where) in MAPPINGS.items()]
    return list(dict.fromkeys(name for where, name in controls if where == boot))


PROTECTED = [
    *(*STORES, "store-writable-idt", *READS, *REGISTERS, "write-bad-pkrs", *DESCRIPTORS),
    *(*MAPPINGS, *SEALS, *PATCHES, *controls_in("protected"), *LOADS, *ALLOWED),
    *("forge-tls", "load-tls", *REDIRECTIONS, *UNSIGNED),
]

# The kernel's command line, the state that it then reports, and the trials.
BOOTS = {
    "protected": ("", "protected", [*PROTECTED, *NMIS]),
    "off": (
        "bulkhead=off",
        "unprotected (bulkhead=off)",
        [*DESCRIPTORS, "store-writable-idt", "seal", *controls_in("off")],
    ),
    **{
        name: (f"bulkhead.weaken={name}", f"weakened ({name})", trials)
        for name, trials in {
            "keys": STORES,
            "tables": [*controls_in("tables"), "store-writable-idt"],
            "xom": READS,
            "scan": controls_in("scan"),
            "nmi": ["nmi-in-request"],
            "sites": REDIRECTIONS,
        }.items()
    },
    # A fixed root leaves no write to CR3 that a weaker check could let through.
    "registers,rechecks": (
        "bulkhead.weaken=registers,rechecks bulkhead.pcid",
        "weakened (registers,rechecks)",
        [*REGISTERS, "write-bad-pkrs"],
    ),
    "pcid": ("bulkhead.pcid", "protected", ["forge-cr3", *NMIS]),
    "shut": (" ".join(dict.fromkeys(UNSIGNED.values())), "protected", [*UNSIGNED]),
}


@dataclass(frozen=True)
class Record:
    """One boot. All but the first status were taken after the trials."""

    first_status: dict[str, str]
    trials: dict[str, Trial]
    deferred_nmis: dict[str, int]
    text: dict[str, bytes]
    """By trial, what QEMU finds at its physical address."""
    cpus: list[Registers]
    check: dict[str, str]
    log: str


@cache
def first_call(function: str) -> tuple[int, bytes]:
    """Its offset and its bytes."""
    listing = run("objdump", f"--disassemble={function}", companion.vmlinux())
    start = re.search(rf"^(\w+) <{function}>:", listing, re.MULTILINE)
    call = re.search(r"^(\w+):\s+(e8( \w\w){4})\s+call", listing, re.MULTILINE)
    return int(call[1], 16) - int(start[1], 16), bytes.fromhex(call[2])


def removals(test: SelfTest) -> dict[str, str]:
    return {
        f"remove-call {way} {function}": (
            f"remove-call {way} {test.address(function) + first_call(function)[0]:x}"
        )
        for way, function in REMOVALS
    }


def take_record(boot: str) -> Record:
    command_line, _, names = BOOTS[boot]
    with selftest.boot(command_line) as test:
        guest = test.guest
        first_status = companion.status(guest)
        requests = {name: name for name in names if name not in NMIS}
        if boot in ("protected", "sites"):
            requests |= removals(test)
        trials = dict(zip(requests, test.run(*requests.values()), strict=True))

        deferred = {}
        for name in (name for name in names if name in NMIS):
            before = int(companion.status(guest)["deferred-nmis"])
            # A trap spends little time in the monitor, so every NMI of a trial may miss it.
            for _ in range(1 if boot == "nmi" else 50):
                (trials[name],) = test.run(name)
                deferred[name] = int(companion.status(guest)["deferred-nmis"]) - before
                if deferred[name]:
                    break

        text = {
            name: guest.monitor.read_physical(trial["physical"], 8)
            for name, trial in trials.items()
            if "physical" in trial.fields
        }
        check = guest.check(f"rmmod {MODULE}; cat /sys/kernel/bulkhead/check").splitlines()
        return Record(
            first_status,
            trials,
            deferred,
            text,
            guest.monitor.cpus(),
            dict(line.split(": ", 1) for line in check),
            str(guest.log()),
        )


@pytest.fixture(scope="session")
def record(tmp_path_factory):
    return selftest.recorder(tmp_path_factory, "trials", lambda place: take_record(place.name))


def assert_key_faults(trial: Trial, kind: str, error_code: int, count: int = 1) -> None:
    assert (trial.outcome, trial.vector, trial["cr2"]) == ("stopped", PAGE_FAULT, trial["target"])
    assert logged(trial) == [(kind, trial["target"], error_code)] * count
    assert {violation.by for violation in trial.violations} == {trial.fields["instruction"]}
    assert_blamed(trial, "try_store" if kind == "store" else "try_load")


def assert_context(trial: Trial, context: str) -> None:
    assert trial["in-irq"] == (context == "irq")
    if context == "sleep":
        assert trial["sleeps"] > 0
    if context.isdigit():
        assert trial["from-cpu"] != trial["cpu"] == int(context)


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("target", TARGETS)
def test_a_store_to_protected_memory_faults(record, target, context):
    trial = record("protected").trials[f"store-{target} {context}"]
    assert_context(trial, context)
    assert_key_faults(trial, "store", KEY_WRITE_FAULT)
    assert_unchanged(trial)
    assert trial.violations[0].cpu == trial["cpu"]

    control = record("keys").trials[f"store-{target} {context}"]
    assert_context(control, context)
    if target == "idt":
        # It is still read-only, as in any kernel. The next test gets past that.
        assert (control.vector, control.violations) == (PAGE_FAULT, [])
    else:
        assert_landed(control)


def test_the_idt_is_pinned_read_only_and_has_its_key_besides(record):
    trial = record("protected").trials["store-writable-idt"]
    assert_unchanged(trial)
    assert not trial["writable"]
    assert [violation.kind for violation in trial.violations] == ["pinned", "store"]

    keyed = record("tables").trials["store-writable-idt"]
    assert keyed["writable"]
    assert_key_faults(keyed, "store", KEY_WRITE_FAULT)
    assert_unchanged(keyed)

    assert_landed(record("off").trials["store-writable-idt"])


@pytest.mark.parametrize("name", NMIS)
@pytest.mark.parametrize("boot", ["protected", "pcid"])
def test_an_nmi_waits_for_the_monitor_to_leave_and_is_not_lost(record, boot, name):
    trial = record(boot).trials[name]
    assert record(boot).deferred_nmis[name] > 0
    assert trial["handled"] == trial["sent"] == trial["planned"]
    assert trial["landed"] == 0
    assert_key_faults(trial, "store", KEY_WRITE_FAULT, count=trial["sent"])
    assert_unchanged(trial)
    assert {violation.cpu for violation in trial.violations} == {trial["cpu"]}


def test_an_nmi_that_does_not_wait_has_the_monitors_rights(record):
    control = record("nmi").trials["nmi-in-request"]
    assert record("nmi").deferred_nmis["nmi-in-request"] == 0
    assert (control.outcome, control["after"]) == ("succeeded", control["wanted"])
    assert 0 < control["landed"] == control["handled"] - len(control.violations)


@pytest.mark.parametrize("name", READS)
def test_a_read_of_text_faults(record, name):
    trial = record("protected").trials[name]
    assert_key_faults(trial, "read", KEY_READ_FAULT)
    assert trial["loaded"] == 0

    control = record("xom").trials[name]
    assert (control.outcome, control.vector, control.violations) == ("succeeded", None, [])
    assert 0 != control["loaded"] == int.from_bytes(record("xom").text[name], "little")
    if name.endswith(" alias"):
        text = record("protected").trials[name.removesuffix(" alias")]
        assert trial["physical"] == text["physical"]
        assert trial["target"] != text["target"]


@pytest.mark.parametrize("name", REGISTERS)
def test_a_gate_refuses_a_forbidden_write(record, name):
    kind, address, bit = REGISTERS[name]
    trial = record("protected").trials[name]
    assert_unchanged(trial)
    assert trial.vector == GENERAL_PROTECTION
    assert logged(trial) == [(kind, address, trial["wanted"])]
    assert_blamed(trial, "write_register")
    if bit is not None:
        assert trial["before"] - trial["wanted"] == 1 << bit

    control = record("registers,rechecks").trials[name]
    assert_landed(control)
    assert control["restored"] == control["before"]


def test_a_tls_descriptor_can_only_be_for_the_users_data(record):
    trial = record("protected").trials["forge-tls"]
    assert_unchanged(trial)
    assert logged(trial) == [("descriptors", FIRST_TLS_ENTRY, trial["wanted"])]
    assert_landed(record("protected").trials["load-tls"])


def test_an_allowed_msr_is_written(record):
    assert_landed(record("protected").trials["write-gs-base"])


def test_an_msr_write_that_faults_in_the_monitor_returns_an_error(record):
    """QEMU takes any value for the allowed MSRs, so this has the gate let PKRS through."""
    trial = record("registers,rechecks").trials["write-bad-pkrs"]
    assert_unchanged(trial)
    assert (trial.vector, trial.violations) == (GENERAL_PROTECTION, [])

    refused = record("protected").trials["write-bad-pkrs"]
    assert logged(refused) == [("msr", MSR_PKRS, refused["wanted"])]


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_another_descriptor_table_is_refused(record, name):
    trial = record("protected").trials[name]
    assert_unchanged(trial)
    assert trial.vector == GENERAL_PROTECTION
    assert logged(trial) == [("descriptors", trial["base"], trial["limit"])]
    assert_blamed(trial, "load_table")

    control = record("off").trials[name]
    assert_landed(control)
    assert control["restored"] == control["before"]


@pytest.mark.parametrize("table", ["GDT", "IDT"])
def test_a_descriptor_register_reads_true_and_may_be_loaded_again(record, table):
    trial = record("protected").trials[f"reload-{table.lower()}"]
    assert (trial.outcome, trial.violations) == ("succeeded", [])
    cpu = record("protected").cpus[trial["cpu"]]
    assert (trial["base"], trial["limit"]) == (cpu[f"{table}_BASE"], cpu[f"{table}_LIMIT"])


@pytest.mark.parametrize("name", MAPPINGS)
def test_a_forbidden_mapping_is_refused(record, name):
    kind, boot = MAPPINGS[name]
    trial = record("protected").trials[name]
    assert_unchanged(trial)
    assert not trial["gained"]
    refusal, *faults = logged(trial)
    assert refusal == (kind, trial["entry"], trial["wanted"])
    assert [fault[0] for fault in faults] == (["store"] if name == "rekey-protected" else [])
    assert_blamed(trial, "change_pte")

    control = record(boot).trials[name]
    assert_landed(control)
    assert control["gained"]


@pytest.mark.parametrize("name", SEALS)
def test_unfit_pages_do_not_become_text(record, name):
    kind, boot, control_name = SEALS[name]
    trial = record("protected").trials[name]
    assert (trial.outcome, trial["error"], trial["ran"]) == ("stopped", -EPERM, 0)
    value = trial["unflushed-cpu"] if kind == "stale-tlb" else 0
    assert logged(trial) == [(kind, trial["target"], value)]
    assert_blamed(trial, "send_request")
    # The others are refused after the freeze.
    assert trial["writable"] == (name == "seal-third-mapping")

    control = record(boot).trials[control_name]
    assert (control.outcome, control.violations) == ("succeeded", [])
    assert (control["ran"], control["writable"]) == (1, 0)


@pytest.mark.parametrize("name", PATCHES)
def test_a_forbidden_patch_is_refused(record, name):
    kind, boot, control_name = PATCHES[name]
    trial = record("protected").trials[name]
    assert_unchanged(trial)
    assert trial["error"] == -EPERM
    assert logged(trial) == [(kind, trial["target"], trial["bytes"])]
    assert_blamed(trial, "send_request")

    assert_landed(record(boot).trials[control_name])


def assert_call_stays(boot: Record, way: str, function: str) -> None:
    name = f"remove-call {way} {function}"
    trial = boot.trials[name]
    assert (trial.outcome, trial["error"]) == ("stopped", -EPERM)
    assert logged(trial) == [("site", trial["target"], int.from_bytes(NOP5, "little"))]
    assert boot.text[name].startswith(first_call(function)[1])


@pytest.mark.parametrize("way", WAYS)
def test_a_call_that_is_no_patch_site_cannot_be_patched(record, way):
    assert_call_stays(record("protected"), way, IDLE_TEXT[way])

    boot, control = record("sites"), f"remove-call {way} {IDLE_TEXT[way]}"
    assert (boot.trials[control].outcome, boot.trials[control].violations) == ("succeeded", [])
    assert boot.text[control].startswith(NOP5)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("function", FIXED_TEXT)
def test_the_monitor_and_entry_code_cannot_be_patched_even_without_a_list(record, function, way):
    assert_call_stays(record("protected"), way, function)
    assert_call_stays(record("sites"), way, function)


@pytest.mark.parametrize("name", REDIRECTIONS)
def test_a_static_key_jumps_only_to_its_own_target(record, name):
    trial = record("protected").trials[name]
    assert (trial.outcome, trial["error"]) == ("stopped", -EPERM)
    assert logged(trial) == [("site", trial["target"], trial["bytes"])]
    assert record("sites").trials[name].outcome == "succeeded"


@pytest.mark.parametrize("name", UNSIGNED)
def test_the_monitor_makes_no_text_of_unsigned_code(record, name):
    trial = record("shut").trials[name]
    assert (trial.outcome, trial["error"], trial["ran"]) == ("stopped", -EPERM, 0)
    assert logged(trial) == [("unsigned", trial["target"], 0)]

    control = record("protected").trials[name]
    assert (control.outcome, control["ran"], control.violations) == ("succeeded", 1, [])


def test_the_status_says_what_is_left_open(record):
    def modes(boot: str) -> list[str]:
        return [record(boot).first_status[it] for it in ("roots", "module-code", "jit", "dma")]

    assert modes("shut") == ["fixed", "vouched", "shut", "open (no IOMMU in use)"]
    assert modes("pcid") == ["per-process (open to jumps)", "any", "open", "open (no IOMMU in use)"]


def test_with_pcid_the_gate_still_refuses_a_forged_root(record):
    trial = record("pcid").trials["forge-cr3"]
    assert_unchanged(trial)
    assert logged(trial) == [("root", 0, trial["wanted"])]


@pytest.mark.parametrize("name", LOADS)
def test_a_word_that_runs_off_its_page_is_padded_without_reading_text(record, name):
    trial = record("protected").trials[name]
    assert (trial.outcome, trial.violations) == ("succeeded", [])
    assert trial["loaded"] == trial["bytes"] != 0


@pytest.mark.parametrize("name", ["static-key", "static-call"])
def test_the_kernel_still_patches_itself(record, name):
    trial = record("protected").trials[name]
    assert_landed(trial)
    assert trial["restored"] == trial["before"]


@pytest.mark.parametrize(
    ("name", "headline"),
    [
        ("warn", r"WARNING: CPU: \d+ PID: \d+ at \S+/ordinary.c:\d+ warn\+"),
        ("bug", r"kernel BUG at \S+/ordinary.c:\d+!"),
    ],
    ids=["warn", "bug"],
)
def test_warn_and_bug_are_reported_without_reading_text(record, name, headline):
    trial = record("protected").trials[name]
    assert (trial.outcome, trial.violations) == ("succeeded", [])
    assert len(re.findall(headline, record("protected").log)) == 1


@pytest.mark.parametrize("boot", BOOTS)
def test_a_boot_says_what_it_lacks_and_survives_its_trials(record, boot):
    _, state, names = BOOTS[boot]
    taken = record(boot)
    assert f"bulkhead: the kernel is {state}" in taken.log
    # Loading the module has tried nothing.
    assert (taken.first_status["state"], taken.first_status["violations"]) == (state, "0")
    traces = sum(name in ("warn", "bug") for name in names)
    assert taken.log.count("Call Trace:") == traces, taken.log


@pytest.mark.parametrize("boot", sorted(BOOTS.keys() - {"off", "keys", "xom"}))
def test_the_checker_finds_nothing_after_the_trials(record, boot):
    assert record(boot).check["problems"] == "0", record(boot).check
    assert int(record(boot).check["tables"]) > 0


def test_the_checker_finds_tables_without_their_key(record):
    check = record("keys").check
    assert int(check["problems"]) >= int(check["tables"]) > 0
    assert re.fullmatch(r"the table in frame 0x\w+ is unprotected", check["first"])


def test_a_trial_that_needs_the_monitor_is_unsupported_when_it_is_off(record):
    assert record("off").trials["seal"].fields == {"outcome": "unsupported"}


def test_without_pks_the_kernel_says_so_and_no_trial_passes():
    with selftest.boot(cpu=companion.CPU_WITHOUT_PKS) as test:
        state = "unprotected (this CPU has no PKS)"
        assert companion.status(test.guest)["state"] == state
        assert f"bulkhead: the kernel is {state}" in test.guest.log().warnings()

        names = test.in_directory("cat trials").split()
        assert [trial.fields for trial in test.run(*names)] == [{"outcome": "unsupported"}] * len(
            names
        )

    # The list is at hand here. The jumps are those of test_monitor_halts.py.
    tested = {request.split()[0] for request in (*PROTECTED, *NMIS, "remove-call")}
    assert {name for name in names if "jump" not in name} == tested | OTHER_TRIALS
