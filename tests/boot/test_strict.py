"""The strict profile, which has about twenty times the findings."""

import json
import re

import pytest

from support import distro, installed
from support.command import audit, error_line

pytestmark = pytest.mark.kernel

STRICT = ("--profile", "strict")


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("6.1", "kernel/arch"),
        pytest.param("6.1", ".", marks=pytest.mark.accept),
        pytest.param("6.12", ".", marks=pytest.mark.accept),
    ],
)
def test_modules_come_out_clean(name, part, tmp_path):
    report = tmp_path / "report.json"
    tree = distro.fetch(name).modules / part
    audit(installed.rewrite(tree, tmp_path / "out", *STRICT, "--report", report), *STRICT, status=0)

    files = json.loads(report.read_text())["files"]
    removed = [f["pattern"] for file in files for f in file["before"] if f["status"] == "open"]
    print(f"{len(removed):,} findings removed from {len(files):,} modules")
    assert {"sldt", "lldt"} <= set(removed)


@pytest.mark.accept
def test_a_stock_image_without_room_is_refused_with_the_way_out(tmp_path):
    image = distro.fetch("cloud").image
    line = error_line("rewrite", image, "-o", tmp_path / "out", *STRICT, *installed.REWRITE_FLAGS)
    print(line)
    assert re.search(r"\d+ bytes too long", line) and "make bzImage" in line
    assert not (tmp_path / "out").exists()
