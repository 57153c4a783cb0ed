"""`make kernel`: its script on a stand-in for Linux, the patches, and the real outputs."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from bulkhead_verify.base.unpack import unpack
from support.cache import CHECKOUT
from support.command import audit, findings, snapshot
from support.installed import COMMAND
from support.kernels import companion
from support.process import run

PACKAGE = "linux-source-6.12"
PATCHES = sorted((CHECKOUT / "kernel-config/patches").glob("*.patch"))
OUTPUTS = ("bzImage", "vmlinux", "lib", "unrewritten", "policies", "policy")
SIGNED = b"~Module signature appended~\n"

# As much of Kbuild as build.sh relies on. Each step that does work says so in $(STEPS).
KBUILD = """\
RELEASE := $(shell cat release)
MODLIB = $(INSTALL_MOD_PATH)/lib/modules/$(RELEASE)
allnoconfig:
\techo configure >>$(STEPS)
\tmkdir -p $(O)/include/config $(O)/arch/x86/boot
\tgrep -hv UNMET $(KCONFIG_ALLCONFIG) $(wildcard selected) >$(O)/.config
\techo $(RELEASE) >$(O)/include/config/kernel.release
$(O)/vmlinux: main.c $(wildcard arch/x86/bulkhead/*.c)
\techo link >>$(STEPS)
\tcat release $^ >$@.unrewritten
\t$(BULKHEAD_REWRITE) $@.unrewritten $@.rewritten
\tcp $@.rewritten $@
bzImage: $(O)/vmlinux
\tcp $< $(O)/arch/x86/boot/bzImage
modules:
\techo module >$(O)/a.ko
\techo a.o >$(O)/modules.order
modules_install:
\techo install >>$(STEPS)
\tmkdir -p $(MODLIB)
\tcp $(O)/a.ko $(MODLIB)
\ttest -z "$(BULKHEAD_POLICY)" || touch $(MODLIB)/confined
\ttest -z "$(BREAK_INSTALL)"
\ttouch $(MODLIB)/modules.dep
"""
REWRITER = """\
#!/bin/sh
case "$1 $2" in
"policy generate")
	[ "$6" != --kernel ] || { echo "$*" >"$5/derived"; exit; }
	echo bind >>$STEPS && cp "$7"/* "$5" ;;
"policy compile") cat "$3"/* >"$7" && ! grep -q bad "$7" ;;
rewrite*) tr a-z A-Z <"$2" >"$4" ;;
*) tr a-z A-Z <"$1" >"$2" ;;
esac
"""
PATCH = "--- a/main.c\n+++ b/main.c\n@@ -1 +1 @@\n-stock\n+patched\n"


def write(root: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)


class StandIn:
    """A checkout with the real build.sh, and an apt that offers a kernel of five files."""

    def __init__(self, root: Path) -> None:
        self.root, self.out = root, root / "out"
        self.options: list[str | Path] = []
        self.without: list[str] = []
        self.script = root / "kernel-config/build.sh"
        write(
            root,
            {
                "kernel-config/build.sh": companion.BUILD_SCRIPT.read_text(),
                "kernel-config/config/server/base.config": "CONFIG_A=y\n",
                "kernel-config/config/testing/trials.config": "",
                "kernel-config/config/monitor.config": "",
                "kernel-config/config/unconfined": "# Why.\nb\nc\n",
                "kernel-config/patches/0001.patch": PATCH,
                "kernel-config/overlay/arch/x86/bulkhead/Kconfig": "",
                "kernel-config/overlay/arch/x86/bulkhead/monitor.c": "monitor\n",
                "gate-stubs/monitor.h": "",
                "patterns/allow.toml": "",
                "rewriter/engine.py": "",
                ".venv/bin/bulkhead-rewrite": REWRITER,
                "bin/pahole": '#!/bin/sh\ncp "$2" "${1#*=}"\n',
                "bin/strip": '#!/bin/sh\ncp "$4" "$3"\n',
                "bin/objcopy": '#!/bin/sh\ncp "$3" "$4"\n',
                "bin/apt-get": f"#!/bin/sh\necho fetch >>$STEPS\ncp {root}/source.deb .\n",
            },
        )
        self.environment = {
            "PATH": f"{root}/bin:{os.environ['PATH']}",
            "STEPS": str(root / "steps"),
        }
        self.offer("6.12.9-1")

    def offer(self, version: str, main: str = "stock\n") -> None:
        linux, package = self.root / "linux", self.root / "package"
        control = f"Package: {PACKAGE}\nVersion: {version}\nArchitecture: all\n"
        write(package, {"DEBIAN/control": control, "usr/src/README": ""})
        write(linux, {"Makefile": KBUILD, "release": f"{version}\n", "main.c": main})
        write(linux, {"scripts/Makefile.modinst": ""})
        archive = package / f"usr/src/{PACKAGE}.tar.xz"
        run("tar", "--mtime=2020-01-01", "-cJf", archive, "-C", self.root, "linux")
        run("dpkg-deb", "--nocheck", "--build", package, self.root / "source.deb")
        self.set_candidate(version)

    def set_candidate(self, version: str) -> None:
        write(self.root, {"bin/apt-cache": f"#!/bin/sh\necho '  Candidate: {version}'\n"})

    def start(self, **environment: str) -> subprocess.Popen:
        return subprocess.Popen(
            [self.script, *self.options, self.out, *self.without],
            env=self.environment | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def build(self) -> list[str]:
        """The steps that did work."""
        process = self.start()
        _, errors = process.communicate(timeout=60)
        assert process.returncode == 0, errors
        return self.steps()

    def fail(self, **environment: str) -> str:
        process = self.start(**environment)
        _, errors = process.communicate(timeout=60)
        assert process.returncode == 2, errors
        self.steps()
        return errors

    def steps(self) -> list[str]:
        log = self.root / "steps"
        steps = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return steps

    def outputs(self) -> dict:
        files = snapshot(self.out).items()
        return {name: file for name, file in files if name.split("/")[0] in OUTPUTS}

    def image(self) -> list[str]:
        return (self.out / "bzImage").read_text().split()


@pytest.fixture
def built(tmp_path):
    stand_in = StandIn(tmp_path)
    assert stand_in.build() == ["fetch", "configure", "link", "install"]
    return stand_in


def test_outputs_are_patched_overlaid_and_rewritten(built):
    assert built.image() == ["6.12.9-1", "PATCHED", "MONITOR"]
    assert (built.out / "unrewritten/vmlinux").read_text() == "6.12.9-1\npatched\nmonitor\n"
    assert {"lib/modules/6.12.9-1/a.ko", "unrewritten/modules/a.ko"} <= built.outputs().keys()


def test_nothing_is_done_twice(built):
    assert built.build() == []
    assert "Building" not in built.start().communicate(timeout=60)[0]


@pytest.mark.parametrize(
    ("file", "text", "steps"),
    [
        ("kernel-config/overlay/arch/x86/bulkhead/monitor.c", "new\n", ["link", "install"]),
        ("kernel-config/patches/0001.patch", PATCH.replace("patched", "new"), ["link", "install"]),
        ("kernel-config/patches/0001.patch", f"Subject: new\n\n{PATCH}", []),
        ("kernel-config/config/server/base.config", "CONFIG_B=y\n", ["configure"]),
        ("rewriter/engine.py", "new", ["link", "install"]),
        ("rewriter/__pycache__/engine.pyc", "new", []),
        ("out/source/arch/x86/bulkhead/debug.c", "new\n", ["link", "install"]),
    ],
    ids=["overlay", "patch", "subject", "config", "rewriter", "bytecode", "tree"],
)
def test_a_change_redoes_only_what_depends_on_it(built, file, text, steps):
    write(built.root, {file: text})
    assert built.build() == steps


def test_derived_policies_kill_only_in_the_configuration_for_tests(built):
    assert (built.out / "policy").read_text().endswith(" --exclude b,c --action kill\n")
    built.options = ["--server", "--confine"]
    assert built.build() == ["install"]
    assert (built.out / "policy").read_text().endswith(" --exclude b,c\n")
    assert "lib/modules/6.12.9-1/confined" in built.outputs()
    built.options = ["--server"]
    assert built.build() == ["install"]
    assert "lib/modules/6.12.9-1/confined" not in built.outputs()


def test_a_stored_policy_is_bound_and_locked_without_linking_again(built):
    built.options = ["--policies", built.root / "stored"]
    for text in ("first\n", "second\n"):
        write(built.root, {"stored/a.policy": text})
        assert built.build() == ["bind", "install"]
        assert (built.out / "policy").read_text() == text
        assert "lib/modules/6.12.9-1/confined" in built.outputs()
    assert built.build() == []
    before = built.outputs()
    write(built.root, {"stored/a.policy": "bad\n"})
    assert built.start().wait(timeout=60) != 0 and built.outputs() == before
    built.steps()
    (built.root / "stored/a.policy").unlink()
    assert built.build() == ["install"]
    assert (built.out / "policy").read_text() == "bulkhead-policy 1\n"


def test_a_file_that_left_the_overlay_leaves_the_tree(built):
    (built.root / "kernel-config/overlay/arch/x86/bulkhead/monitor.c").unlink()
    built.build()
    assert not (built.out / "source/arch/x86/bulkhead/monitor.c").exists()


def test_a_lost_output_is_made_again(built):
    before = built.outputs()
    shutil.rmtree(built.out / "lib")
    assert built.build() == ["install"]
    assert built.outputs() == before


def test_a_newer_source_is_followed(built):
    built.offer("6.12.10-1")
    assert built.build() == ["fetch", "configure", "link", "install"]
    assert built.image() == ["6.12.10-1", "PATCHED", "MONITOR"]
    assert os.listdir(built.out / "lib/modules") == ["6.12.10-1"]


@pytest.mark.parametrize("candidate", ["6.12.8-1", "(none)"])
def test_the_source_is_kept_if_apt_has_nothing_newer(built, candidate):
    built.set_candidate(candidate)
    assert built.build() == []


@pytest.mark.parametrize("fault", [{"BULKHEAD_REWRITE": "false"}, {"BREAK_INSTALL": "1"}], ids=str)
def test_a_failure_leaves_the_former_outputs(built, fault):
    before = built.outputs()
    write(built.root, {"kernel-config/overlay/arch/x86/bulkhead/monitor.c": "new\n"})
    built.fail(**fault)
    assert built.outputs() == before
    built.build()
    assert built.image() == ["6.12.9-1", "PATCHED", "NEW"]


def test_a_patch_that_no_longer_applies_is_named(built):
    before = built.outputs()
    built.offer("6.12.10-1", main="changed upstream\n")
    assert "0001.patch: does not apply" in built.fail()
    assert built.outputs() == before


def test_an_option_that_kconfig_drops_is_named(built):
    write(built.root, {"kernel-config/config/server/base.config": "CONFIG_A=y\nCONFIG_UNMET=y\n"})
    for _ in range(2):
        assert "Kconfig dropped CONFIG_UNMET=y" in built.fail()


def test_named_options_are_turned_off_for_an_image_alone(tmp_path):
    stand_in = StandIn(tmp_path)
    write(tmp_path, {"kernel-config/config/server/base.config": "CONFIG_A=y\nCONFIG_AB=y\n"})
    stand_in.without = ["CONFIG_A"]
    assert stand_in.build() == ["fetch", "configure", "link"]
    config = stand_in.out / "objects/.config"
    assert config.read_text() == "# CONFIG_A is not set\nCONFIG_AB=y\n"
    assert list(stand_in.outputs()) == ["bzImage"]
    assert stand_in.build() == []

    stand_in.without = []
    assert stand_in.build() == ["configure", "install"]
    assert config.read_text() == "CONFIG_A=y\nCONFIG_AB=y\n"


def test_an_option_that_cannot_be_turned_off_is_named(built):
    built.without = ["CONFIG_TYPO"]
    assert "CONFIG_TYPO: not set in" in built.fail()
    built.without = ["CONFIG_A"]
    write(built.out, {"source/selected": "CONFIG_A=y\n"})
    assert "CONFIG_A: Kconfig kept it on" in built.fail()


def test_concurrent_runs_take_turns(tmp_path):
    stand_in = StandIn(tmp_path)
    stand_in.out.mkdir()
    with (stand_in.out / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        runs = [stand_in.start() for _ in range(3)]
        assert all(process.stdout.readline().startswith("Waiting") for process in runs)
        assert stand_in.steps() == []
    for process in runs:
        _, errors = process.communicate(timeout=60)
        assert process.returncode == 0, errors
    assert stand_in.steps() == ["fetch", "configure", "link", "install"]


def test_bad_input_gets_one_line(tmp_path):
    stand_in = StandIn(tmp_path)
    stand_in.set_candidate("(none)")
    complaints = [stand_in.fail(), stand_in.fail(BULKHEAD_REWRITE="absent")]
    for name in ("a b", "source.deb/out"):
        stand_in.out = tmp_path / name
        complaints.append(stand_in.fail())
    remedies = ["apt-get update", "run make setup", "choose another", "choose another"]
    for complaint, remedy in zip(complaints, remedies, strict=True):
        assert complaint.count("\n") == 1 and complaint.endswith(f"{remedy}\n")


def text_of(elf: Path, scratch: Path) -> bytes:
    run("objcopy", "-O", "binary", "--only-section=.text", elf, scratch)
    return scratch.read_bytes()


@pytest.mark.kernel
@pytest.mark.companion
def test_kbuild_packs_the_rewritten_kernel(tmp_path):
    (tmp_path / "packed").write_bytes(unpack(companion.bzimage().read_bytes()).elf)
    packed, rewritten, original = (
        hashlib.sha256(text_of(elf, tmp_path / "text")).digest()
        for elf in (tmp_path / "packed", companion.vmlinux(), companion.original_vmlinux())
    )
    assert packed == rewritten != original
    assert findings(audit(companion.bzimage(), status=0), gate="monitor")
    assert findings(audit(companion.original_vmlinux(), status=1), status="open")


@pytest.mark.kernel
@pytest.mark.companion
def test_kbuild_installs_every_module_rewritten_and_then_signed():
    tree, originals = companion.modules(), companion.original_modules()
    listed = {line.partition(":")[0] for line in (tree / "modules.dep").read_text().splitlines()}
    assert listed == {f"kernel/{path.relative_to(originals)}" for path in originals.rglob("*.ko")}
    assert all((tree / name).read_bytes().endswith(SIGNED) for name in listed)
    report = audit(tree, "--kernel", companion.vmlinux(), status=0)
    assert len(report["files"]) == len(listed)
    assert findings(audit(originals, "--kernel", companion.vmlinux(), status=1), status="open")


def link(tree: Path, rewriter: str) -> int:
    """Run the patched link-vmlinux.sh with tools that only sign their names in vmlinux."""
    write(
        tree,
        {
            "include/config/auto.conf": "CONFIG_BULKHEAD=y\nCONFIG_BUILDTIME_TABLE_SORT=y\n",
            "ld": "#!/bin/sh\necho linked >vmlinux\n",
            "scripts/mksysmap": "",
            "scripts/sorttable": "#!/bin/sh\necho sorted >>vmlinux\n",
            "rewriter": '#!/bin/sh\n(cat "$2"; echo rewritten) >"$4"\n',
        },
    )
    environment = {"PATH": os.environ["PATH"], "BULKHEAD_REWRITE": rewriter, "MAKE": "true"}
    environment |= {"srctree": ".", "objtree": ".", "CONFIG_SHELL": "sh", "NM": "true"}
    script = companion.objects() / "source/scripts/link-vmlinux.sh"
    return subprocess.run(["sh", script, "./ld"], cwd=tree, env=environment).returncode


@pytest.mark.kernel
@pytest.mark.companion
def test_vmlinux_is_rewritten_last_or_does_not_exist(tmp_path):
    assert link(tmp_path, "./rewriter") == 0
    assert (tmp_path / "vmlinux").read_text().split() == ["linked", "sorted", "rewritten"]
    assert (tmp_path / "vmlinux.unrewritten").read_text().split() == ["linked", "sorted"]
    assert link(tmp_path, "false") == 1
    assert not (tmp_path / "vmlinux").exists()


@pytest.fixture(scope="module")
def external(tmp_path_factory):
    source = Path(__file__).with_name("hidden_wrmsr")
    return companion.build_module(source, tmp_path_factory.mktemp("external") / "built")


def install(module: Path, root: Path, *arguments: str) -> None:
    (root / "tmp").mkdir()
    paths = f"INSTALL_MOD_PATH={root}", f"TMPDIR={root}/tmp"
    companion.make_external(module.parent, *paths, *arguments, "modules_install")


@pytest.mark.kernel
@pytest.mark.companion
@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ([], "hidden.ko"),
        (
            ["INSTALL_MOD_STRIP=1", "CONFIG_MODULE_COMPRESS_XZ=y", "CONFIG_MODULE_COMPRESS_ALL=y"],
            "hidden.ko.xz",
        ),
    ],
    ids=["plain", "stripped-and-compressed"],
)
def test_an_external_module_is_rewritten_as_it_is_installed(external, tmp_path, arguments, name):
    install(external, tmp_path, *arguments)
    (installed,) = tmp_path.rglob("*.ko*")
    assert (installed.parent.name, installed.name) == ("updates", name)
    (file,) = audit(installed, status=0)["files"]
    assert file["signed"] and not file["findings"]
    assert findings(audit(external, status=1), pattern="wrmsr")
    assert os.listdir(tmp_path / "tmp") == []


@pytest.mark.kernel
@pytest.mark.companion
def test_an_external_module_is_rewritten_against_the_installed_ones(external, tmp_path):
    tree = tmp_path / "lib/modules" / companion.modules().name
    shutil.copytree(companion.modules(), tree, symlinks=True)
    write(tmp_path, {"rewriter": f'#!/bin/sh\necho "$@" >{tmp_path}/words\nexec {COMMAND} "$@"\n'})
    install(external, tmp_path, f"BULKHEAD_REWRITE={tmp_path}/rewriter")
    assert f"--kernel vmlinux --modules {tree}/kernel" in (tmp_path / "words").read_text()
    assert "updates/hidden.ko:" in (tree / "modules.dep").read_text()


@pytest.mark.kernel
@pytest.mark.companion
def test_a_failing_rewriter_fails_the_installation(external, tmp_path):
    with pytest.raises(RuntimeError, match="__rewrite"):
        install(external, tmp_path, "BULKHEAD_REWRITE=false")
    assert list(tmp_path.rglob("*.ko*")) == []
    assert os.listdir(tmp_path / "tmp") == []
