"""Import ONNX Runtime without letting it end this process.

Up to 1.24 it aborts on ARM while a core is offline, as in most power modes of a Jetson Orin, and Python 3.10 has no
later wheel. An abort cannot be caught, so a child process tries first, if need be with the offline cores hidden. What
has worked is remembered until the next boot.
"""

import hashlib
import json
import os
import resource
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.machinery import ExtensionFileLoader, PathFinder
from importlib.util import find_spec, module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any

from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.processes import MonitoredChild, Reporter, describe_exit, last_output_line, memory_file

_BINARY_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"
_PRESENT_CORES = "/sys/devices/system/cpu/present"
_ONLINE_CORES = "/sys/devices/system/cpu/online"
_BOOT_ID = "/proc/sys/kernel/random/boot_id"
_TRIAL_MODEL = '<ir_version: 8, opset_import: ["" : 13]> trial (float[1] x) => (float[1] y) { y = Relu(x) }'


class OnnxRuntimeError(DetectorError):
    """ONNX Runtime does not start on this machine."""

    def __init__(self, message: str, return_code: int = 1) -> None:
        super().__init__(message)
        #: That of the process which tried it.
        self.return_code = return_code


def import_onnxruntime() -> Any:
    """Return the `onnxruntime` module. Raises OnnxRuntimeError if it would fail or crash."""
    outcome = _import_once()
    if isinstance(outcome, OnnxRuntimeError):
        raise OnnxRuntimeError(str(outcome), outcome.return_code)
    return outcome


@cache
def _import_once() -> Any:
    """Return the module, or the error that keeps it from being used."""
    choices = [False]
    # Once it has been imported, its binary cannot be exchanged.
    if _read(_PRESENT_CORES) != _read(_ONLINE_CORES) and "onnxruntime" not in sys.modules:
        choices.append(True)
    for hide_offline_cores in choices:
        if _forget_success(hide_offline_cores):
            return _import_and_remember(hide_offline_cores)

    errors = []
    for hide_offline_cores in choices:
        error = _try_in_child(hide_offline_cores)
        if error is None:
            return _import_and_remember(hide_offline_cores)
        errors.append(error)
    return errors[0]


def _forget_success(hide_offline_cores: bool) -> bool:
    """Return whether the import has worked before. Should it crash this time, the next process will not trust it."""
    try:
        _success_file(hide_offline_cores).unlink()
    except OSError:
        return False
    return True


def _import_and_remember(hide_offline_cores: bool) -> Any:
    onnxruntime = _import(hide_offline_cores)
    # Without the file, the next process only takes longer.
    with suppress(OSError):
        _success_file(hide_offline_cores).touch()
    return onnxruntime


def _success_file(hide_offline_cores: bool) -> Path:
    """Return the file whose existence says that this copy of ONNX Runtime has worked with these cores."""
    spec = find_spec("onnxruntime")
    if spec is None or spec.origin is None:
        raise FileNotFoundError("onnxruntime")
    package = (sys.executable, spec.origin, os.stat(spec.origin).st_mtime_ns)
    machine = (_read(_BOOT_ID), _read(_PRESENT_CORES), _read(_ONLINE_CORES))
    digest = hashlib.sha256(repr((package, machine, hide_offline_cores)).encode()).hexdigest()
    return Path(tempfile.gettempdir(), f".jsk_dl-{os.getuid()}-onnxruntime-{digest[:16]}")


def _try_in_child(hide_offline_cores: bool) -> OnnxRuntimeError | None:
    arguments = json.dumps([sys.path, hide_offline_cores], default=str)
    with open(memory_file("output"), "rb") as output:
        with MonitoredChild(__name__, arguments, stdout=output, stderr=output) as child:
            if any(child.reports()):
                return None
            code = child.process.wait()
        output.seek(0)
        return OnnxRuntimeError(f"its process {describe_exit(code)}{last_output_line(output.read())}", code)


def main(reporter_argument: str, arguments: str) -> None:
    """In the child: import ONNX Runtime and open a session, which is where the releases before 1.21 abort."""
    from onnx.parser import parse_model

    reporter = Reporter(reporter_argument)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.path[:], hide_offline_cores = json.loads(arguments)
    onnxruntime = _import(hide_offline_cores)
    onnxruntime.InferenceSession(parse_model(_TRIAL_MODEL).SerializeToString(), providers=["CPUExecutionProvider"])
    reporter.send({"works": True})


def _import(hide_offline_cores: bool) -> Any:
    # Recent releases would otherwise report to their maker from the robot.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if hide_offline_cores and _BINARY_MODULE not in sys.modules:
        _load_binary_for_online_cores()
    return import_module("onnxruntime")


def _load_binary_for_online_cores() -> None:
    """Load a copy of ONNX Runtime's binary that takes the online cores for all that there are. No file is changed.

    It sizes a table by the online cores, and indexes that by the present ones. It has no setting for either list, so
    in the copy the path of the one is replaced by that of the other.
    """
    package = find_spec("onnxruntime")
    folders = [f"{folder}/capi" for folder in (package and package.submodule_search_locations) or ()]
    original = PathFinder.find_spec(_BINARY_MODULE, folders)
    if original is None or original.origin is None:
        raise ModuleNotFoundError(f"No module named {_BINARY_MODULE!r}")
    old = f"{_PRESENT_CORES}\0".encode()
    new = _ONLINE_CORES.encode().ljust(len(old), b"\0")
    # The descriptor stays open, since the dynamic loader knows a library by its path, which another would then get.
    path = Path(f"/proc/self/fd/{memory_file('onnxruntime')}")
    path.write_bytes(Path(original.origin).read_bytes().replace(old, new))

    loader = ExtensionFileLoader(_BINARY_MODULE, str(path))
    spec = spec_from_loader(_BINARY_MODULE, loader)
    assert spec is not None
    module = module_from_spec(spec)
    loader.exec_module(module)
    sys.modules[_BINARY_MODULE] = module


def _read(path: str) -> bytes:
    with suppress(OSError):
        return Path(path).read_bytes()
    return b""
