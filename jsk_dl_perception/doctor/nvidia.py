"""The stages that ask NVIDIA's libraries for facts. They call them directly, since CuPy may be missing or broken."""

import ctypes
import ctypes.util
import os
import re
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from importlib.util import find_spec
from pathlib import Path

from jsk_dl_perception.doctor.error_kinds import DriverError
from jsk_dl_perception.doctor.facts import FactRecorder
from jsk_dl_perception.engines.backends import CUDA_ENGINE
from jsk_dl_perception.engines.cuda.runtime.libraries import import_frontend, preload

# CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
# A stub, or a library that does not fit the kernel module, may not even name its own error.
_STATUS_NAMES = {34: "CUDA_ERROR_STUB_LIBRARY", 803: "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"}
_NVIDIA_LIBRARY = re.compile(r"lib(cuda|cudart|nvrtc|cudnn\w*|cublas\w*)[.-]")
_TOOLKIT_FOLDER = "/usr/local/cuda/lib64"
_MIB = 1 << 20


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


def _load_library(name: str) -> list[str]:
    """Load the copy that the engine would, or else any older one, which is then the likely cause. Return the paths."""
    if find_spec("cuda") and find_spec("cuda.pathfinder") and (path := preload(name)):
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
