"""Fixtures for the tests that run `jsk-dl eval`."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from jsk_dl_perception import Detector


@pytest.fixture(scope="session")
def lasting_worker(spotter):
    """Yield the runtime folder of one worker. These tests leave it alone, so they share it and save a second each."""
    folder = tempfile.mkdtemp(prefix="jsk_dl_test")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JSK_DL_RUNTIME_DIR", folder)
        detector = Detector(spotter, device="cpu")
    with detector:
        yield Path(folder)
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def model(spotter, lasting_worker, monkeypatch):
    """Return the flags that run the spotter on the CPU, in the shared worker."""
    monkeypatch.setenv("JSK_DL_RUNTIME_DIR", os.fspath(lasting_worker))
    return "--model", spotter, "--device", "cpu"


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Give each test an empty cache folder, and return it."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("JSK_DL_CACHE_DIR", os.fspath(folder))
    return folder
