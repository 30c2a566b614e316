"""Runs the tools that `scripts/test --peers` installs, each in its own Python, and keeps what they write."""

import fcntl
import os
import subprocess
from pathlib import Path

import cv2
import pytest

from support.seeding import photo


@pytest.fixture(scope="session")
def photos():
    """The frames that the tools are run on."""
    return [cv2.resize(photo(name), (640, 480)) for name in ("dog", "person")]


@pytest.fixture(scope="session")
def run_tool(tmp_path_factory):
    """A function that runs a script of tools/ on a case and photos, once, and returns its `result` file."""
    if not any(os.environ.get(f"JSK_DL_TEST_{name}") for name in ("TORCH", "CHAINER", "EXPORTS")):
        pytest.skip("needs the tools that make each format: run scripts/test --peers")
    root = Path(os.environ.get("JSK_DL_TEST_EXPORTS") or tmp_path_factory.mktemp("peers"))

    def run_script(tool, script, case, photos, folder):
        python = os.environ.get(f"JSK_DL_TEST_{tool.upper()}")
        if not python:
            pytest.skip(f"needs JSK_DL_TEST_{tool.upper()}, a Python with that tool")
        paths = [str(folder / f"{index}.png") for index in range(len(photos))]
        assert all(map(cv2.imwrite, paths, photos))
        command = [python, "-I", Path(__file__).with_name("tools") / script, case, folder, *paths]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def run(tool, script, case, photos, result):
        folder = root / tool / case
        folder.mkdir(parents=True, exist_ok=True)
        # Tests that run side by side share a kept folder, and none may read a model while another exports it.
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / result).exists():
                run_script(tool, script, case, photos, folder)
        return folder / result

    return run
