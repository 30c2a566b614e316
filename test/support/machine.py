"""What this machine has: test data, a GPU, and the processes that a test has started."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
GPU_DEVICES = ("/dev/nvidia", "/dev/nvhost", "/dev/nvgpu", "/dev/dxg")
ROLES = {"supervisor": "supervisor.main", "server": "server.main", "spare": "server.spare"}


def shared(relative):
    """Return the path of a file of the test data, or skip the test."""
    path = Path(os.environ.get("JSK_DL_TEST_DATA", ROOT.parent / "shared"), relative).absolute()
    if not path.exists():
        pytest.skip("needs real weights and data: set JSK_DL_TEST_DATA (see docs/development.md)")
    return path


def cached(name):
    """Return a name of the catalog if its model has been downloaded, or skip the test."""
    from jsk_dl_perception.models.catalog import CATALOG

    if not CATALOG[name].path.exists():
        pytest.skip(f"download refused, or not tried: `jsk-dl models download {name}`")
    return name


def has_driver():
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/nvhost-gpu", "/dev/dxg")))


def why_no_gpu():
    # Judged without the package's own check, so that a broken engine fails the tests and does not skip them.
    if not has_driver():
        return "there is no NVIDIA driver"
    return None if find_spec("cupy") else "CuPy is not installed"


def processes(role="", folder=None):
    """Return the live processes that inherited this test's runtime folder. `role` is a key of ROLES, or empty."""
    folder = str(folder or os.environ["JSK_DL_RUNTIME_DIR"])
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            # `start_child` gives the module as an argument of its own.
            has_role = not role or f"jsk_dl_perception.worker.{ROLES[role]}" in process.cmdline()
            if has_role and process.environ().get("JSK_DL_RUNTIME_DIR") == folder:
                found.append(process)
    return found


def worker_of(device):
    """Return this test's one worker process for `cpu` or `cuda:N`."""
    (found,) = (process for process in processes("server") if device in process.cmdline())
    return found


def ready_spare():
    """Wait until this test's spare worker has loaded its libraries and sleeps, and return it."""

    def sleeping():
        with suppress(ValueError, psutil.Error):
            (spare,) = processes("spare")
            before = spare.cpu_times()
            time.sleep(0.15)
            is_idle = spare.status() == psutil.STATUS_SLEEPING and spare.cpu_times() == before and not spare.children()
            return is_idle and has_mapped(spare, "onnxruntime") and spare

    return wait_for(sleeping)


def has_opened_gpu(process):
    """Return whether a process has opened a device of the NVIDIA driver, without which it has no context or memory."""
    opened = []
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            opened.append(os.readlink(descriptor))
    return any(path.startswith(GPU_DEVICES) for path in opened) or any(has_mapped(process, at) for at in GPU_DEVICES)


def has_mapped(process, part):
    """Return whether a process has loaded a library whose path holds `part`."""
    return part in Path(f"/proc/{process.pid}/maps").read_text()


def peak_memory(process):
    """Return the most bytes that the process has had resident."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))


def wait_for(condition, seconds=30):
    """Return the condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.02)
    return value


def start_python(*arguments, **options):
    """Start a Python process that imports the checkout."""
    return subprocess.Popen([sys.executable, *map(str, arguments)], **{"cwd": ROOT, "text": True, **options})


def jsk_dl(*arguments):
    """Run the command line to its end, and check that it has printed no traceback."""
    command = [sys.executable, "-m", "jsk_dl_perception", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, text=True, capture_output=True, check=False)
    assert "Traceback" not in result.stderr, result.stderr
    return result
