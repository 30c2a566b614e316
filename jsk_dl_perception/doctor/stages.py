"""The child process in which the doctor's stages run. A stage records what it finds, and raises if it fails.

Each stage imports its libraries itself, since any of them may be what is broken. NVIDIA's are called directly, since
CuPy may be missing.
"""

import ctypes
import ctypes.util
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import asdict, replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from jsk_dl_perception.doctor.error_kinds import DriverError, ErrorKind, OutOfMemoryError, as_backend_errors, error_kind
from jsk_dl_perception.doctor.facts import STAGE_BACKENDS, FactRecorder, Facts
from jsk_dl_perception.engines.backends import CPU, CUDA_ENGINE, Backend, EngineSpec, backend_named
from jsk_dl_perception.engines.cuda.runtime.libraries import import_frontend, preload
from jsk_dl_perception.errors import BackendError, DetectorError, InputError, one_line
from jsk_dl_perception.graph.onnx_runtime import import_onnxruntime
from jsk_dl_perception.processes import Reporter

# CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
# A stub, or a library that does not fit the kernel module, may not even name its own error.
_STATUS_NAMES = {34: "CUDA_ERROR_STUB_LIBRARY", 803: "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"}
_NVIDIA_LIBRARY = re.compile(r"lib(cuda|cudart|nvrtc|cudnn\w*|cublas\w*)[.-]")
_TOOLKIT_FOLDER = "/usr/local/cuda/lib64"
_MIB = 1 << 20

if TYPE_CHECKING:
    from jsk_dl_perception.engines.base import Engine


def start_driver(recorder: FactRecorder) -> None:
    """Load the driver's library and start it."""
    try:
        newest_cuda = c_int()
        _call_driver("cuDriverGetVersion", byref(newest_cuda))
        recorder.record(driver_cuda=_format_cuda_version(newest_cuda.value))
        _call_driver("cuInit", 0)
    except DriverError as error:
        recorder.record(driver_error=str(error))


def open_device(recorder: FactRecorder) -> None:
    """Describe the GPU, and make a context on it to see its free memory."""
    if recorder.facts.driver_error:
        return
    count = c_int()
    _call_driver("cuInit", 0)
    _call_driver("cuDeviceGetCount", byref(count))
    recorder.record(gpu_count=count.value)
    if recorder.facts.index >= count.value:
        return

    device = c_int()
    name = ctypes.create_string_buffer(256)
    major = c_int()
    minor = c_int()
    _call_driver("cuDeviceGet", byref(device), recorder.facts.index)
    _call_driver("cuDeviceGetName", name, len(name), device)
    _call_driver("cuDeviceGetAttribute", byref(major), _CAPABILITY_MAJOR, device)
    _call_driver("cuDeviceGetAttribute", byref(minor), _CAPABILITY_MINOR, device)
    recorder.record(gpu=name.value.decode(errors="replace"), capability=f"{major.value}.{minor.value}")

    context = c_void_p()
    free = c_size_t()
    total = c_size_t()
    _call_driver("cuDevicePrimaryCtxRetain", byref(context), device)
    _call_driver("cuCtxSetCurrent", context)
    _call_driver("cuMemGetInfo_v2", byref(free), byref(total))
    recorder.record(free_mib=free.value // _MIB, total_mib=total.value // _MIB)


def load_cuda(recorder: FactRecorder) -> None:
    """Find the runtime and NVRTC as the engine does, and start the engine, which imports CuPy."""
    runtimes = _load_library("cudart")
    compilers = _load_library("nvrtc")
    # The cuDNN frontend tries both by name.
    for major in (12, 13):
        with suppress(OSError):
            ctypes.CDLL(f"libcudart.so.{major}")
    runtimes = list(dict.fromkeys(runtimes + _loaded_copies("cudart")))
    recorder.record(
        runtimes={path: _runtime_version(path) for path in runtimes},
        nvrtc={path: _nvrtc_version(path) for path in compilers},
    )
    if _has_pathfinder():
        # CuPy looks for them like this before it compiles anything, even kernels that include none, such as ours.
        headers = import_module("cuda.pathfinder").find_nvidia_header_directory("cudart")
        recorder.record(has_cuda_headers=headers is not None)
    CUDA_ENGINE.import_class()(recorder.facts.index)


def load_cudnn(recorder: FactRecorder) -> None:
    """Find cuDNN as the engine does, and import its frontend."""
    preloaded = _load_library("cudnn")
    _record_cudnn(recorder, preloaded)
    if "cuda" in recorder.facts.passed:
        import_frontend().create_handle()
        # The frontend may load a copy of its own, which is then the one in use.
        others = [path for path in _loaded_copies("cudnn") if path not in preloaded]
        _record_cudnn(recorder, others + preloaded)


def loaded_libraries() -> list[str]:
    """Return the paths of NVIDIA's libraries in this process."""
    mappings = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    paths = {line.split(maxsplit=5)[-1] for line in mappings}
    return sorted(path for path in paths if _NVIDIA_LIBRARY.match(os.path.basename(path)))


def _call_driver(function: str, *arguments: object) -> None:
    """Call a function of libcuda. Raises OSError if there is no libcuda, and DriverError if the call fails."""
    libcuda = ctypes.CDLL("libcuda.so.1")
    if status := getattr(libcuda, function)(*arguments):
        name = c_char_p()
        libcuda.cuGetErrorName(status, byref(name))
        raise DriverError(
            name.value.decode() if name.value else _STATUS_NAMES.get(status, f"CUDA error {status}"), status
        )


def _loaded_copies(name: str) -> list[str]:
    return [path for path in loaded_libraries() if os.path.basename(path).startswith(f"lib{name}.so")]


def _has_pathfinder() -> bool:
    return bool(find_spec("cuda") and find_spec("cuda.pathfinder"))


def _load_library(name: str) -> list[str]:
    """Load the copy that the engine would, or else any older one, which is then the likely cause. Return the paths."""
    if _has_pathfinder() and (path := preload(name)):
        return [os.path.realpath(path)]
    for file in filter(None, (ctypes.util.find_library(name), f"lib{name}.so")):
        for candidate in (file, f"{_TOOLKIT_FOLDER}/{file}"):
            with suppress(OSError):
                ctypes.CDLL(candidate)
                return _loaded_copies(name)
    return []


def _format_cuda_version(number: int) -> str:
    """Return `12.4` for 12040."""
    return f"{number // 1000}.{number % 1000 // 10}"


def _runtime_version(path: str) -> str:
    number = c_int()
    if ctypes.CDLL(path).cudaRuntimeGetVersion(byref(number)) == 0:
        return _format_cuda_version(number.value)
    # Older runtimes refuse to say without a driver that suits them, but the file's name does.
    return ".".join(path.rpartition(".so.")[2].split(".")[:2])


def _nvrtc_version(path: str) -> str:
    major = c_int()
    minor = c_int()
    ctypes.CDLL(path).nvrtcVersion(byref(major), byref(minor))
    return f"{major.value}.{minor.value}"


def _cudnn_version(path: str) -> str:
    number = ctypes.CDLL(path).cudnnGetVersion()
    # From 9.0 on, the minor version has two digits.
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def _record_cudnn(recorder: FactRecorder, paths: list[str]) -> None:
    versions = {path: _cudnn_version(path) for path in paths}
    built_for = _format_cuda_version(ctypes.CDLL(paths[0]).cudnnGetCudartVersion()) if paths else ""
    recorder.record(cudnn=versions, cudnn_cuda=built_for)


@cache
def _engine(spec: EngineSpec, index: int) -> "Engine":
    engine: Engine = spec.import_class()(index)
    return engine


def _import_numpy(_: FactRecorder) -> None:
    import_module("numpy")


def _import_ros(recorder: FactRecorder) -> None:
    try:
        for name in ("rclpy.node", "vision_msgs.msg", "diagnostic_msgs.msg"):
            import_module(name)
    except ModuleNotFoundError as error:
        recorder.record(missing_ros_module=error.name or "")
        raise


def _test_cpu(recorder: FactRecorder) -> None:
    for name in ("numpy", "cv2", "PIL", "onnx"):
        recorder.record(importing=name)
        import_module(name)
    recorder.record(importing="onnxruntime")
    import_onnxruntime()
    _test_backend(CPU, recorder)


def _test_backend(backend: Backend, recorder: FactRecorder) -> None:
    from jsk_dl_perception.doctor.self_test import check_convolution

    check_convolution(_engine(backend.engine, recorder.facts.index), backend)


def _test_model(recorder: FactRecorder) -> None:
    """Run the user's model on the CPU, and then on each working back end until one agrees with that."""
    from jsk_dl_perception.doctor.self_test import GuardedRunner, check_model
    from jsk_dl_perception.engines.cpu import CpuRunner
    from jsk_dl_perception.models.catalog import resolve_model
    from jsk_dl_perception.models.loading import import_model

    try:
        model = import_model(resolve_model(recorder.facts.model))
        on_cpu = GuardedRunner(CpuRunner(model, threads=2))
    except InputError:
        recorder.record(bad_model=True)
        raise
    if "cpu" in recorder.facts.passed:
        recorder.record(model_rung=CPU.name)

    for name in recorder.facts.working_gpu_backends():
        if name in recorder.facts.model_failures:
            continue
        recorder.record(model_trying=name)
        backend = backend_named(name)
        engine = _engine(backend.engine, recorder.facts.index)
        try:
            with as_backend_errors(engine, "it fails"):
                check_model(GuardedRunner(engine.prepare(model, backend)), on_cpu, model.canvas.size)
        except BackendError as error:
            if isinstance(error, OutOfMemoryError):
                recorder.record(error_kinds={**recorder.facts.error_kinds, "model": ErrorKind.OUT_OF_MEMORY})
            recorder.record(model_failures={**recorder.facts.model_failures, name: str(error)}, model_trying="")
        else:
            recorder.record(model_rung=name, model_trying="")
            return


def _test_cv_bridge(recorder: FactRecorder) -> None:
    if find_spec("cv_bridge") is None:
        return
    recorder.record(has_cv_bridge=True)
    # Importing it proves little: it loads its compiled part only to convert.
    pixel = SimpleNamespace(width=1, height=1, step=3, encoding="rgb8", is_bigendian=0, data=bytes([1, 2, 3]))
    converted = import_module("cv_bridge").CvBridge().imgmsg_to_cv2(pixel, "bgr8").tolist()
    if converted != [[[3, 2, 1]]]:
        raise ArithmeticError(f"it turns the rgb8 pixel [1, 2, 3] into {converted} in bgr8")


_STAGES: dict[str, Callable[[FactRecorder], None]] = {
    "python": _import_numpy,
    "ros": _import_ros,
    "cpu": _test_cpu,
    "driver": start_driver,
    "device": open_device,
    "cuda": load_cuda,
    "cudnn": load_cudnn,
    **{stage: partial(_test_backend, backend) for stage, backend in STAGE_BACKENDS.items()},
    "model": _test_model,
    "cv_bridge": _test_cv_bridge,
}


def _run_stage(stage: str, recorder: FactRecorder) -> bool:
    """Run a stage, record how it has ended, and return whether it has passed."""
    try:
        _STAGES[stage](recorder)
        facts = replace(recorder.facts, passed=[*recorder.facts.passed, stage])
    except BaseException as error:
        # Our own messages need no name of a class in front.
        prefix = "" if isinstance(error, DetectorError | ArithmeticError) else f"{type(error).__name__}: "
        facts = recorder.facts.with_error(stage, prefix + one_line(error), error_kind(error))
    recorder.record_all(replace(facts, libraries=sorted({*facts.libraries, *loaded_libraries()})))
    return stage not in facts.errors


def main(reporter_argument: str, known_facts: str, *stages: str) -> None:
    """Run the stages in turn, and end at the first that fails, since it may have left the process unusable."""
    reporter = Reporter(reporter_argument)
    recorder = FactRecorder(
        Facts.from_fields(json.loads(known_facts)), on_change=lambda facts: reporter.send({"facts": asdict(facts)})
    )
    for stage in stages:
        if recorder.facts.can_run(stage):
            reporter.send({"stage": stage})
            if not _run_stage(stage, recorder):
                break
    else:
        reporter.send({"done": True})
    # Tearing CUDA down could hang.
    os._exit(0)
