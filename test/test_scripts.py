"""The scripts, and the rule for skips that CI runs the tests under."""

import os
import re
import subprocess
import sys

import pytest

from jsk_dl_perception.models.catalog import CATALOG
from support.machine import ROOT, cached

SKIPPING_TESTS = """
import pytest

def test_allowed():
    pytest.skip("download refused: the hub cannot be reached")

@pytest.mark.slow
def test_slow():
    pass

def test_in_the_body():
    pytest.skip("needs g++")

@pytest.mark.skipif(True, reason="needs a font")
def test_by_a_mark():
    pass
"""


@pytest.mark.parametrize(
    ("flags", "status", "summary"),
    [([], 0, "5 skipped"), (["--strict-skips"], 1, "1 failed, 2 skipped, 2 errors")],
)
def test_strict_skips_fails_every_skip_that_is_not_on_the_list(tmp_path, flags, status, summary):
    (tmp_path / "test_skips.py").write_text(SKIPPING_TESTS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent')")
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = slow")
    command = [sys.executable, "-m", "pytest", "-p", "support.selection", "--continue-on-collection-errors", *flags]
    environment = {"PYTHONPATH": str(ROOT / "test"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, text=True, capture_output=True, check=False)
    assert result.returncode == status
    assert f" {summary} in " in result.stdout


@pytest.mark.slow
def test_the_demos_fallback_model_shows_no_false_label(tmp_path):
    weights = CATALOG[cached("detr-resnet-50")].path
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / weights.name).symlink_to(weights)
    # The tests see only loopback, so the default model cannot be downloaded into this cache.
    environment = {**os.environ, "JSK_DL_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([ROOT / "scripts/demo"], cwd=tmp_path, env=environment, text=True)
    lines = re.findall(r"/?(\w+)\.png: (.*)", printed)
    assert {photo: re.findall(r"(\w[a-z ]+) [01]\.\d\d", found) for photo, found in lines} == {
        "astronaut": ["person"],
        "chelsea": ["cat"],
        "coffee": ["cup", "dining table", "spoon"],
    }
