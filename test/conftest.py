import logging
import os
import shutil
import tempfile
from importlib.metadata import distributions
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest

from support import outliner as outliners
from support import owlvit as owlvits
from support import spotter as spotters
from support.machine import processes
from support.sabotage import Saboteur
from support.selection import (  # noqa: F401
    pytest_addoption,
    pytest_collection_modifyitems,
    pytest_make_collect_report,
    pytest_runtest_makereport,
)

# The oracles import ONNX Runtime themselves.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True)
def runtime_folder():
    """Each test has workers of its own, and any that it leaves are ended."""
    folder = tempfile.mkdtemp(prefix="jsk_dl_test")
    before = os.environ.get("JSK_DL_RUNTIME_DIR", "")
    os.environ["JSK_DL_RUNTIME_DIR"] = folder
    yield Path(folder)
    for supervisor in processes("supervisor", folder):
        supervisor.kill()
    os.environ["JSK_DL_RUNTIME_DIR"] = before
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def warned():
    """A function that gives the package's warnings so far. Once `launch` is imported, caplog misses them."""
    handler = BufferingHandler(1000)
    logger = logging.getLogger("jsk_dl_perception")
    logger.addHandler(handler)
    yield lambda: [record.getMessage() for record in handler.buffer if record.levelno >= logging.WARNING]
    logger.removeHandler(handler)


@pytest.fixture
def shadow(tmp_path, monkeypatch):
    """A function that puts a module in front of the real one."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return lambda name, code: (tmp_path / f"{name}.py").write_text(code)


@pytest.fixture
def cuda12():
    """Makes a test run only with --cuda12, in an environment with that extra."""
    installed = {package.metadata["Name"].replace("_", "-") for package in distributions()}
    assert {"cupy-cuda12x", "nvidia-cuda-nvrtc-cu12", "nvidia-cudnn-frontend"} <= installed, "run scripts/test --cuda12"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_device(request):
    """Keyword arguments that put a Detector on each engine, with no fallback."""
    return {"device": request.param, "cpu_fallback": False}


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def saboteur(request, tmp_path_factory, monkeypatch):
    """Brings faults into the `cuda` workers that this test starts."""
    found = Saboteur(tmp_path_factory.mktemp("sabotage"), real=request.param == "gpu")
    monkeypatch.setenv("PYTHONPATH", found.path, prepend=os.pathsep)
    if not found.real:
        # A spare doubles what a short test costs. Those that are about it turn it on.
        monkeypatch.setenv("JSK_DL_SPARE_WORKER", "0")
    return found


@pytest.fixture(scope="session")
def spotter(tmp_path_factory):
    return spotters.write(tmp_path_factory.mktemp("models") / "spotter.onnx")


@pytest.fixture(scope="session")
def slow_spotter(tmp_path_factory):
    return spotters.write(tmp_path_factory.mktemp("models") / "slow.onnx", busywork=40)


@pytest.fixture(scope="session")
def owlvit(tmp_path_factory):
    """The folder of a tiny OWL-ViT with seeded weights."""
    return owlvits.write(tmp_path_factory.mktemp("owlvit"))


@pytest.fixture(scope="session")
def outliner(tmp_path_factory):
    return outliners.write(tmp_path_factory.mktemp("models"))
