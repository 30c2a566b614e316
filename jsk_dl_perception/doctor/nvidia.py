"""The facts that NVIDIA's libraries give. They are asked directly, since CuPy may be missing or be the trouble."""

import ctypes
import ctypes.util
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from importlib.util import find_spec
from pathlib import Path

from jsk_dl_perception.doctor.facts import Facts, Update
from jsk_dl_perception.engines.cuda.runtime.libraries import import_frontend, open_kernel_cache, preload

_COMPUTE_CAPABILITY = (75, 76)
# A stub, or a library that does not fit the kernel module, may not even name its own error.
_UNNAMED = {34: "CUDA_ERROR_STUB_LIBRARY", 803: "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"}
_LIBRARIES = re.compile(r"lib(cuda|cudart|nvrtc|cudnn\w*|cublas\w*)[.-]")
_TOOLKIT_FOLDERS = ("", "/usr/local/cuda/lib64/")


class _DriverError(Exception):
    """Its text is the error's name."""


def _call(function: str, *arguments: object) -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    if code := getattr(cuda, function)(*arguments):
        name = c_char_p()
        cuda.cuGetErrorName(code, byref(name))
        raise _DriverError(name.value.decode() if name.value else _UNNAMED.get(code, f"CUDA error {code}"))


def driver(_: Facts) -> Iterator[Update]:
    """Load the driver's library and start it."""
    try:
        newest = c_int()
        _call("cuDriverGetVersion", byref(newest))
        yield {"driver_cuda": _cuda_version(newest.value)}
        _call("cuInit", 0)
    except _DriverError as error:
        yield {"driver_error": str(error)}


def device(facts: Facts) -> Iterator[Update]:
    """Describe the GPU, and make a context on it to see its free memory."""
    if facts.driver_error:
        return
    count = c_int()
    handle = c_int()
    name = ctypes.create_string_buffer(256)
    _call("cuInit", 0)
    _call("cuDeviceGetCount", byref(count))
    yield {"gpu_count": count.value}
    if facts.index >= count.value:
        return
    _call("cuDeviceGet", byref(handle), facts.index)
    _call("cuDeviceGetName", name, len(name), handle)
    parts = c_int(), c_int()
    for part, attribute in zip(parts, _COMPUTE_CAPABILITY, strict=True):
        _call("cuDeviceGetAttribute", byref(part), attribute, handle)
    yield {"gpu": name.value.decode(errors="replace"), "capability": ".".join(str(part.value) for part in parts)}
    context = c_void_p()
    free = c_size_t()
    total = c_size_t()
    _call("cuDevicePrimaryCtxRetain", byref(context), handle)
    _call("cuCtxSetCurrent", context)
    _call("cuMemGetInfo_v2", byref(free), byref(total))
    yield {"free_mib": free.value >> 20, "total_mib": total.value >> 20}


def cuda(facts: Facts) -> Iterator[Update]:
    """Find the runtime and NVRTC as the engine does, and import CuPy."""
    runtimes = _load("cudart")
    compilers = _load("nvrtc")
    # The cuDNN frontend tries both by name.
    for major in (12, 13):
        with suppress(OSError):
            ctypes.CDLL(f"libcudart.so.{major}")
    runtimes = list(dict.fromkeys(runtimes + _mapped("libcudart.so")))
    yield {
        "runtimes": {path: _runtime_version(path) for path in runtimes},
        "nvrtc": {path: _nvrtc_version(path) for path in compilers},
    }
    open_kernel_cache()
    from jsk_dl_perception.engines.cuda.runtime.engine import CudaEngine

    CudaEngine(facts.index)


def cudnn(facts: Facts) -> Iterator[Update]:
    """Find cuDNN as the engine does, and import its frontend."""
    first = _load("cudnn")
    yield _describe_cudnn(first)
    if "cuda" in facts.passed:
        import_frontend().create_handle()
        # The frontend may load a copy of its own, which is then the one in use.
        yield _describe_cudnn([path for path in _mapped("libcudnn.so") if path not in first] + first)


def loaded_libraries() -> list[str]:
    """The paths of NVIDIA's libraries in this process."""
    paths = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text(errors="replace").splitlines()}
    return sorted(path for path in paths if _LIBRARIES.match(os.path.basename(path)))


def _mapped(prefix: str) -> list[str]:
    return [path for path in loaded_libraries() if os.path.basename(path).startswith(prefix)]


def _load(name: str) -> list[str]:
    """The copy that the engine would load. If it would find none, any older one, which is then the likely cause."""
    if find_spec("cuda") and find_spec("cuda.pathfinder") and (path := preload(name)):
        return [os.path.realpath(path)]
    for file in (ctypes.util.find_library(name), f"lib{name}.so"):
        for folder in _TOOLKIT_FOLDERS if file else ():
            with suppress(OSError):
                ctypes.CDLL(f"{folder}{file}")
                return _mapped(f"lib{name}.so")
    return []


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _runtime_version(path: str) -> str:
    number = c_int()
    # Older runtimes refuse to say without a driver that suits them.
    failed = ctypes.CDLL(path).cudaRuntimeGetVersion(byref(number))
    return ".".join(path.rpartition(".so.")[2].split(".")[:2]) if failed else _cuda_version(number.value)


def _nvrtc_version(path: str) -> str:
    major = c_int()
    minor = c_int()
    ctypes.CDLL(path).nvrtcVersion(byref(major), byref(minor))
    return f"{major.value}.{minor.value}"


def _describe_cudnn(paths: list[str]) -> Update:
    versions = {}
    for path in paths:
        number = ctypes.CDLL(path).cudnnGetVersion()
        # From 9.0 on, the minor version has two digits.
        major, rest = divmod(number, 10000 if number >= 90000 else 1000)
        versions[path] = f"{major}.{rest // 100}.{rest % 100}"
    built_for = _cuda_version(ctypes.CDLL(paths[0]).cudnnGetCudartVersion()) if paths else ""
    return {"cudnn": versions, "cudnn_cuda": built_for}
