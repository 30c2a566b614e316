"""The facts that can be read from files, with no library loaded."""

import os
import platform
import re
import sys
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

from .facts import Update

_PACKAGES = re.compile(r"numpy|onnx|onnxruntime.*|opencv-.*|cupy.*|nvidia-(cuda-(runtime|nvrtc)|cudnn).*")
_DEVICE_FILES = ("dev/nvidiactl", "dev/nvidia-uvm", "dev/nvmap", "dev/nvhost-ctrl", "dev/dxg")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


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
