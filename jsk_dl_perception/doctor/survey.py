"""Gathering a machine's facts. The stages run in other processes, so that one may crash or hang."""

import json
import os
import platform
import re
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import distributions
from pathlib import Path

from jsk_dl_perception.doctor.facts import STAGES, Facts, Update
from jsk_dl_perception.processes import child_environment, describe_exit, last_output_line, timeout_scale

# The facts that can be read from files, with no library loaded.

_PACKAGES = re.compile(r"numpy|onnx|onnxruntime.*|opencv-.*|cupy.*|nvidia-(cuda-(runtime|nvrtc)|cudnn).*")
_DEVICE_FILES = ("dev/nvidiactl", "dev/nvidia-uvm", "dev/nvmap", "dev/nvhost-ctrl", "dev/dxg")
_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"


def host_facts(root: Path = Path("/")) -> Update:
    """Read the interpreter, the environment, and the system below `root`."""
    release = re.search(r"R(\d+) \(release\), REVISION: ([\d.]+)", _read(root / "etc/nv_tegra_release"))
    module = re.search(r"NVRM version:.*? (\d+\.\d+[\d.]*) ", _read(root / "proc/driver/nvidia/version"))
    board = _read(root / "proc/device-tree/model") or _read(root / "sys/firmware/devicetree/base/model")
    files = {f"/{name}": os.access(root / name, os.R_OK | os.W_OK) for name in _DEVICE_FILES if (root / name).exists()}
    bus = list(root.glob("sys/bus/pci/devices/*"))
    on_bus = any(_read(at / "vendor") == _NVIDIA and _read(at / "class").startswith(_DISPLAY_CLASS) for at in bus)
    # A Jetson's GPU is not on the bus.
    jetson = bool(release or re.search("NVIDIA|Jetson", board))
    return {
        "python": platform.python_version(),
        "executable": sys.executable,
        "architecture": platform.machine(),
        "packages": _packages(),
        "ros": os.environ.get("ROS_DISTRO", ""),
        "container": any((root / marker).exists() for marker in (".dockerenv", "run/.containerenv"))
        or "KUBERNETES_SERVICE_HOST" in os.environ,
        "board": board if jetson else "",
        "l4t": f"{release[1]}.{release[2]}" if release else "",
        "nvidia_hardware": True if on_bus or jetson or module else False if bus or board else None,
        "device_files": files,
        "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "library_path": [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder],
        "driver": module[1] if module else "",
    }


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip("\0\n ")
    except OSError:
        return ""


def _packages() -> dict[str, str]:
    found: dict[str, str] = {}
    for package in distributions():
        # A half-removed package has no metadata.
        with suppress(Exception):
            name = package.name.lower().replace("_", "-")
            if _PACKAGES.fullmatch(name):
                # The first on the path is the one that gets imported.
                found.setdefault(name, package.version)
    return dict(sorted(found.items()))


# How long a trial and a model may take before they count as hung. A small board needs minutes for a large model.
TRIAL_SECONDS = 60.0
MODEL_SECONDS = 600.0


def gather_facts(
    device: str, model: str = "", stages: Sequence[str] = STAGES, on_stage: Callable[[str], None] = lambda _: None
) -> Facts:
    """This machine's facts, as far as the stages bring them out. `on_stage` is told of each as it begins."""
    facts = Facts(device=device, model=model, **host_facts())
    while stages:
        facts, stages = _run_until_failure(facts, stages, on_stage)
        if facts.model_trying:
            # The model has brought its process down on one rung, and the lower ones are still to be tried.
            errors = dict(facts.errors)
            failures = {**facts.model_failures, facts.model_trying: errors.pop("model")}
            facts = replace(facts, errors=errors, model_failures=failures, model_trying="")
            stages = ["model", *stages]
    return facts


def _run_until_failure(
    facts: Facts, stages: Sequence[str], on_stage: Callable[[str], None]
) -> tuple[Facts, Sequence[str]]:
    """What one process learns, and the stages that are left for the next."""
    stage = stages[0]
    reader, writer = os.pipe()
    arguments = os.getpid(), writer, json.dumps(asdict(facts)), *stages
    with tempfile.TemporaryFile() as printed, open(reader, "rb", buffering=0):
        with open(writer, "wb"):
            process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.stages", *map(str, arguments)],
                env=child_environment(),
                # As for the worker, so that no file of the user's stands in for a module.
                cwd="/",
                pass_fds=[writer],
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=printed,
                start_new_session=True,
            )
        error = ""
        try:
            for message in _messages(reader):
                if "done" in message:
                    return facts, ()
                if "stage" in message:
                    on_stage(stage := message["stage"])
                facts = replace(facts, **message.get("facts", {}))
        except TimeoutError as timeout:
            error = str(timeout)
        finally:
            process.kill()
            # One that is stuck in the driver never ends.
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
        printed.seek(max(printed.seek(0, os.SEEK_END) - 2000, 0))
        error = error or f"its process {describe_exit(process.returncode or 0)}{last_output_line(printed.read())}"
    return replace(facts, errors={stage: error, **facts.errors}), stages[stages.index(stage) + 1 :]


def _messages(reader: int) -> Iterator[Update]:
    """The process's messages until it ends. Raises TimeoutError if a stage outlasts its limit."""
    poll = select.poll()
    data = b""
    poll.register(reader, select.POLLIN)
    limit = TRIAL_SECONDS * timeout_scale()
    began = time.monotonic()
    while True:
        left = began + limit - time.monotonic()
        if left <= 0:
            raise TimeoutError(f"it hung for {limit:.3g} s")
        if not poll.poll(min(left, 60) * 1000):
            continue
        if not (more := os.read(reader, 1 << 16)):
            return
        *lines, data = (data + more).split(b"\n")
        for message in map(json.loads, lines):
            if "stage" in message:
                limit = (MODEL_SECONDS if message["stage"] == "model" else TRIAL_SECONDS) * timeout_scale()
                began = time.monotonic()
            yield message
