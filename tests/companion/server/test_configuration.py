"""A user's own configuration: what has to be off, and whether the manual says so."""

import re
import subprocess
from pathlib import Path

import pytest

from support.cache import CHECKOUT
from support.kernels import companion, distro, kbuild
from support.process import run

pytestmark = [pytest.mark.kernel, pytest.mark.companion]

ADAPT = CHECKOUT / "kernel-config/adapt_config.py"
MOST_FORBIDDEN = 22
# The patches take away what selects it, so Kconfig gives no reason.
WITHOUT_REASON = {"HUGETLB_PAGE_OPTIMIZE_VMEMMAP"}


@pytest.fixture(scope="module")
def debian_config() -> Path:
    (config,) = distro.fetch("6.12").image.parent.glob("config-*")
    return config


def adapt(config: Path, objects: Path) -> subprocess.CompletedProcess:
    words = "python3", ADAPT, config, (companion.objects() / "source").resolve(), objects
    return subprocess.run(words, capture_output=True, text=True)


def test_debians_configuration_loses_what_the_manual_lists(debian_config, tmp_path):
    # As an editor on Windows would save it.
    saved = tmp_path / "config"
    saved.write_text(debian_config.read_text(), encoding="utf-8-sig", newline="\r\n")
    said = run(companion.BUILD_SCRIPT, "--config", saved, "--configure-only", tmp_path / "kernel")
    config = (tmp_path / "kernel/objects/.config").read_text()
    assert "\nCONFIG_BULKHEAD=y\n" in config and "CONFIG_BULKHEAD_SELFTEST=" not in config

    reasons = dict(re.findall(r"^Turned off CONFIG_(\w+)\. (It .*\.)$", said, re.MULTILINE))
    assert reasons["XEN"] == "It selects CONFIG_PARAVIRT."
    forbidden = {name for name, why in reasons.items() if "selects" not in why} | WITHOUT_REASON
    manual = (CHECKOUT / "docs/companion/server.md").read_text().partition("| Option |")[2]
    assert set(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE)) == forbidden
    assert len(forbidden) <= MOST_FORBIDDEN

    on = re.compile(r"^CONFIG_(\w+)=[ym]$", re.MULTILINE).findall
    assert forbidden <= set(on(debian_config.read_text())) - set(on(config))
    assert WITHOUT_REASON | {"LIVEPATCH"} <= set(said.split())


def test_defconfig_is_taken_and_what_comes_of_it_needs_no_change(tmp_path):
    objects = tmp_path / "objects"
    kbuild.make((companion.objects() / "source").resolve(), f"O={objects}", "x86_64_defconfig")
    first = adapt(objects / ".config", objects)
    assert first.returncode == 0 and "Turned on CONFIG_BULKHEAD." in first.stdout, first.stderr
    again = adapt(objects / ".config", objects)
    assert (again.returncode, again.stdout) == (0, "")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"\x1f\x8b\x08", "config: not readable as UTF-8 text"),
        (b"CONFIG_X86_64=y\nSMP=y\n", "config:2: not CONFIG_NAME=VALUE"),
        (b"CONFIG_ARM64=y\nCONFIG_64BIT=y\n", "config: does not set CONFIG_X86_64=y"),
        (b"", "config: does not set CONFIG_X86_64=y"),
    ],
    ids=["packed", "typo", "arm64", "empty"],
)
def test_a_bad_file_gets_one_line(content, complaint, tmp_path):
    (tmp_path / "config").write_bytes(content)
    done = adapt(tmp_path / "config", tmp_path / "objects")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and complaint in done.stderr
    assert not (tmp_path / "objects").exists()
