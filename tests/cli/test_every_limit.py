"""Each limit holds for each argument that names a file, under a cap on memory and time."""

import os
import resource
import shlex
import shutil
import signal
import sys
import tempfile
from contextlib import redirect_stderr
from importlib import import_module
from pathlib import Path

import pytest

from bulkhead_rewrite import cli
from bulkhead_rewrite.hooks import script_of
from support.command import bulkhead, error_line
from support.inputs import monitored, policies
from support.inputs.hazards import nested_directories, sparse, zstd_bomb
from support.inputs.specimens import (
    CLEAN,
    HIDDEN_WRMSR,
    KeyPair,
    bzimage,
    module,
    payload_of,
    put,
)
from support.process import run

GIB = 1 << 30
IMPORTED_AHEAD = (
    *(f"bulkhead_rewrite.run.{name}" for name in ("audit_traversal", "explaining", "rewriting")),
    *("bulkhead_rewrite.signing", "bulkhead_rewrite.policy.trial", "bulkhead_verify.check.files"),
)
SIGNED = "rewrite a.ko --dry-run"
LEARN = "policy learn bound --linked linked"
TRIAL = f"{LEARN} --kernel bzImage --modules confined --policy policy --workload work.sh"
CONFINE = "confine linked --kernel bzImage -o new"
HOOK = f"run-hook dkms --script root/{script_of('dkms')}"


def scan_options(line: str) -> dict[str, str]:
    return {
        "--patterns": f"{line} --patterns @",
        "--kernel": f"{line} --kernel @",
        "--modules": f"{line} --kernel bzImage --modules @",
    }


# For each command and argument, a command line with @ in the place of the file.
READ = {
    "audit": {
        "inputs": "audit @",
        "--allow": "audit a.ko --allow @",
        "--baseline": "audit a.ko --baseline @",
        **scan_options("audit a.ko"),
    },
    "diff": {
        "old": "diff @ a.ko",
        "new": "diff a.ko @",
        "--patterns": "diff a.ko a.ko --patterns @",
    },
    "rewrite": {
        "input": "rewrite @ --in-place",
        "--allow": "rewrite a.ko --allow @",
        "--policy": "rewrite a.ko --policy @",
        "--sign-key": "rewrite a.ko --sign-key @ --sign-cert certificate.pem",
        "--sign-cert": "rewrite a.ko --sign-key key.pem --sign-cert @",
        **scan_options("rewrite a.ko"),
    },
    "verify": {
        "original": "verify @ @",
        "rewritten": "verify LIKE @",
        "--patterns": "verify a.ko a.ko --patterns @",
        "--allow": "verify a.ko a.ko --allow @",
    },
    "explain": {"input": "explain @ specimen", **scan_options("explain a.ko specimen")},
    "dump": {"input": "dump @"},
    "boot-test": {
        "kernel": "boot-test @",
        "--modules": "boot-test bzImage --modules @",
        "--policy": "boot-test bzImage --policy @",
        "--patterns": "boot-test bzImage --patterns @",
        "--workload": "boot-test bzImage --workload @",
        "--program": "boot-test bzImage --program @",
        "--file": "boot-test bzImage --file /copy=@",
    },
    "confine": {
        "inputs": "confine @ --kernel bzImage -o new",
        "--kernel": f"{CONFINE} --kernel @",
        "--from": f"{CONFINE} --from @",
        "--with": f"{CONFINE} --modules confined --with @",
        "--modules": f"{CONFINE} --with bound --modules @",
        "--sign-key": f"{CONFINE} --sign-key @ --sign-cert certificate.pem",
        "--sign-cert": f"{CONFINE} --sign-key key.pem --sign-cert @",
    },
    "log": {"file": "log @"},
    "policy generate": {
        "modules": "policy generate @ -o new",
        "--from": "policy generate linked -o new --from @",
        "--kernel": "policy generate linked -o new --kernel @",
        "--vmlinux-btf": "policy generate linked -o new --vmlinux-btf @",
    },
    "policy learn": {
        "policies": "policy learn @ --linked linked --log work.sh",
        "--linked": "policy learn bound --linked @ --log work.sh",
        "--log": f"{LEARN} --log @",
        "--vmlinux-btf": f"{TRIAL} --vmlinux-btf @",
        "--kernel": f"{TRIAL} --kernel @",
        "--modules": f"{TRIAL} --modules @",
        "--policy": f"{TRIAL} --policy @",
        "--workload": f"{TRIAL} --workload @",
        "--program": f"{TRIAL} --program @",
        "--file": f"{TRIAL} --file /copy=@",
    },
    "policy check": {
        "policies": "policy check @ --linked linked",
        "--linked": "policy check bound --linked @",
        "--kernel": "policy check bound --linked linked --kernel @",
        "--vmlinux-btf": "policy check bound --linked linked --vmlinux-btf @",
    },
    "policy graph": {"policies": "policy graph @"},
    "policy compile": {
        "policies": "policy compile @ --modules confined -o new",
        "--modules": "policy compile bound --modules @ -o new",
    },
    "run-hook": {"words": f"{HOOK} sha256 key.pem certificate.pem @"},
}
WRITTEN = {
    "audit": {"--output": "audit a.ko -o @", "--write-baseline": "audit a.ko --write-baseline @"},
    "diff": {"--output": "diff a.ko a.ko -o @"},
    "rewrite": {
        "--output": "rewrite a.ko -o @",
        "--report": "rewrite a.ko --dry-run --report @",
        "--cache": "rewrite a.ko --cache @",
    },
    "confine": {"--output": f"{CONFINE} -o @"},
    "policy generate": {"--output": "policy generate linked -o @"},
    "policy learn": {"--save-log": f"{TRIAL} --save-log @"},
    "policy graph": {"--output": "policy graph bound -o @"},
    "policy compile": {"--output": "policy compile bound --modules confined -o @"},
    "install-hook": {"--root": "install-hook dkms --root @"},
}
# What takes a value that is no file, or only a name that the command never opens.
NO_FILE = {
    *("--only", "--profile", "--fail-on", "--jobs", "--exclude", "--sign-hash", "--sign-command"),
    *("--load", "--cpu", "--append", "--memory", "--boots", "--timeout", "--expect", "--whole"),
    *("place", "tables", "--script", "--device", "--drive", "--netdev"),
}
STORED = {
    ("install-hook", name)
    for name in ("--program", "--sign-key", "--sign-cert", "--allow", "--patterns")
}

HAZARDS = {
    "zeros": "./zeros",
    "huge module": "./huge.ko",
    "bomb": "./bomb.ko.zst",
    "fifo": "./fifo",
    "device": "/dev/zero",
    "deep": "./deep",
    "tree with a huge module": "./with-huge",
    "tree with a bomb": "./with-bomb",
}
# A guest is given these as they are, so they are never unpacked.
HARMLESS = {
    (command, option, "bomb")
    for command in ("policy learn", "boot-test")
    for option in ("--file", "--program")
}


def arguments_of_parsers() -> set[tuple[str, str]]:
    makers = {}
    for name, command in cli.COMMANDS.items():
        inner = getattr(command, "SUBCOMMANDS", {"": command.parser})
        makers |= {f"{name} {word}".strip(): make for word, make in inner.items()}
    return {
        (name, action.option_strings[-1] if action.option_strings else action.dest)
        for name, make in makers.items()
        for action in make()._actions
        if action.nargs != 0 and not action.choices
    }


def rows(table) -> list[tuple[str, str]]:
    return [(command, argument) for command, lines in table.items() for argument in lines]


def cases():
    """All pairs run under `make accept`. `make test` tries one hazard on each argument."""
    for row, (command, argument) in enumerate(rows(READ)):
        for column, hazard in enumerate(HAZARDS):
            if (command, argument, hazard) not in HARMLESS:
                marks = [] if column == row % len(HAZARDS) else [pytest.mark.accept]
                yield pytest.param(command, argument, hazard, marks=marks)


def capped(in_use: int = 0):
    for limit, most in {"AS": in_use + 3 * GIB // 4, "FSIZE": GIB, "CPU": 10}.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{limit}"), (most, most))


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    for name in IMPORTED_AHEAD:
        import_module(name)
    root = tmp_path_factory.mktemp("limits")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        policies.build("linked/sample.ko")
        policies.bind(), policies.compiled()
        bulkhead("install-hook", "dkms", "--root", put(root / "root/etc/x", b"").parents[1])
    put(root / "a.ko", module(HIDDEN_WRMSR))
    put(root / "work.sh", b"true\n")
    kernel = monitored.image()
    put(root / "bzImage", bzimage(payload_of(kernel, ["gzip"])))
    KeyPair.make(root)

    sparse(root / "zeros", 40 * GIB)
    (root / "bomb.ko.zst").write_bytes(zstd_bomb(module(CLEAN), 2 * GIB))
    for file, tree in (
        (sparse(root / "huge.ko", 40 * GIB, module(CLEAN)), "with-huge"),
        (
            root / "bomb.ko.zst",
            "with-bomb",
        ),
    ):
        (root / tree).mkdir()
        os.link(file, root / tree / file.name)
        put(root / f"like-{tree}" / file.name, module(CLEAN))
    shutil.copytree(root / "linked", root / "like-deep")
    os.mkfifo(root / "fifo")
    # Not under `root`: if this run is killed, pytest could never delete it.
    outside = Path(tempfile.mkdtemp())
    (root / "deep").symlink_to(nested_directories(outside / "deep", 1100))
    yield root
    run("rm", "-r", outside)


def forked(place: Path, words: list[str]) -> int:
    """Run the command line under the cap. A fork saves the imports, which are most of the time."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 99
    try:
        os.chdir(place)
        capped(int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize())
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(120)
        status = cli.main(words)
    finally:
        os._exit(status)


@pytest.fixture
def refusal(place, capfd):
    """The one line with which a command line is refused once it has `path` in the place of @."""

    def attempt(line: str, path: str) -> str:
        like = f"like-{Path(path).name}" if os.path.isdir(place / path) else "a.ko"
        with open(2, "w", closefd=False) as stderr, redirect_stderr(stderr):
            status = forked(place, shlex.split(line.replace("@", path).replace("LIKE", like)))
        (said,) = capfd.readouterr().err.splitlines()
        assert status == 2 and "memory" not in said and "internal error" not in said, said
        return said

    return attempt


def test_every_argument_of_every_parser_is_accounted_for():
    named = {row for row in arguments_of_parsers() if row[1] not in NO_FILE}
    assert named == {*rows(READ), *rows(WRITTEN), *STORED}


@pytest.mark.parametrize(("command", "argument", "hazard"), list(cases()))
def test_what_is_read(refusal, command, argument, hazard):
    path = HAZARDS[hazard]
    assert path.removeprefix("./") in refusal(READ[command][argument], path)


@pytest.mark.parametrize(("command", "argument"), rows(WRITTEN))
def test_what_is_written(refusal, command, argument):
    line = WRITTEN[command][argument]
    assert "nest more than" in refusal(line, "new" + "/d" * 1100)
    if argument != "--save-log":  # whether a pipe has a reader shows only after the guest has run
        assert "fifo" in refusal(line, "fifo")


def test_control_the_cap_stops_a_program_that_reads_such_a_file(place):
    with pytest.raises(RuntimeError, match="MemoryError"):
        run(sys.executable, "-c", "open('zeros', 'rb').read()", cwd=place, preexec_fn=capped)


def test_a_key_and_an_allow_list_may_come_from_a_pipe(place):
    options = {"cwd": place, "preexec_fn": capped}
    allowed = "bulkhead-allow 1\n* * * unintended any reviewed\n"
    bulkhead("audit", "a.ko", "--allow", "/dev/stdin", input=allowed, status=0, **options)
    words = *SIGNED.split(), "--sign-cert", "certificate.pem", "--sign-key", "/dev/stdin"
    key = (place / "key.pem").read_text()
    assert "Signed 1 file" in bulkhead(*words, input=key, status=0, **options).stdout
    assert "over the limit of 1 MiB" in error_line(*words, input=key * 1000, **options)


def test_a_sparse_file_in_a_tree_is_copied_with_its_holes(tmp_path):
    put(tmp_path / "in/a.ko", module(HIDDEN_WRMSR))
    with open(sparse(tmp_path / "in/disk", 40 * GIB, b"start"), "r+b") as disk:
        disk.seek(20 * GIB)
        disk.write(b"middle")
    bulkhead("rewrite", tmp_path / "in", "-o", tmp_path / "out", status=0)
    with open(tmp_path / "out/disk", "rb") as copy:
        assert [os.pread(copy.fileno(), 6, at) for at in (0, 20 * GIB)] == [b"start\0", b"middle"]
        status = os.fstat(copy.fileno())
    assert status.st_size == 40 * GIB and status.st_blocks < 20_000
