"""Load NVIDIA's libraries, in the one order that both the engine and the doctor use."""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

# The pip packages of CUDA 12, each with its library.
_CUDA_12_LIBRARIES = {
    "nvidia-cuda-runtime-cu12": "nvidia/cuda_runtime/lib/libcudart.so.12",
    "nvidia-cuda-nvrtc-cu12": "nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
    "nvidia-cublas-cu12": "nvidia/cublas/lib/libcublasLt.so.12",
}
# The parts that cuDNN 9 opens for its first convolution.
_CUDNN_PARTS = ("graph", "engines_precompiled", "engines_runtime_compiled", "heuristic")


def preload(name: str) -> str | None:
    """Load `cudart`, `nvrtc` or `cudnn`, and return its path, or None. A pip package's copy wins over the system's."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    prefer_cuda_of_cupy()
    with suppress(DynamicLibNotFoundError):
        return str(load_nvidia_dynamic_lib(name).abs_path)
    return None


@cache
def prefer_cuda_of_cupy() -> None:
    """Load pip's CUDA 12 if CuPy is built for it, and a PyTorch has left CUDA 13 behind, which would be found first."""
    if not (any(distributions(name="cupy-cuda12x")) and any(distributions(name="nvidia-cuda-nvrtc"))):
        return
    for name, library in _CUDA_12_LIBRARIES.items():
        for package in distributions(name=name):
            with suppress(OSError):
                ctypes.CDLL(str(package.locate_file(library)))


@cache
def open_kernel_cache() -> str:
    """Create CuPy's folder for compiled kernels. Return nothing, or else a warning that says why there is none.

    Call it before importing CuPy, which fails where this does.
    """
    try:
        os.makedirs(os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")), exist_ok=True)
    except OSError as error:
        # Any folder that exists will do, since nothing is read from it or written to it.
        os.environ["CUPY_CACHE_DIR"] = "/"
        return cache_kernels_in_memory(error)
    return ""


def cache_kernels_in_memory(error: OSError) -> str:
    """Have CuPy keep compiled kernels in memory only, and return a warning that quotes the cache folder's error."""
    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
    return f"kernels are compiled at every start, since their cache fails ({error}); set CUPY_CACHE_DIR"


def import_frontend() -> Any:
    """Import and return the module of the cuDNN frontend."""
    open_kernel_cache()
    from cupy.cuda import nvrtc

    # The frontend opens these by name, which finds a pip package's copy only if that is loaded already.
    for name in ("cudart", "nvrtc", "cudnn"):
        preload(name)
    # Of two CUDA runtimes it would take the older one, whichever CuPy uses.
    os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", f"libcudart.so.{nvrtc.getVersion()[0]}")
    # It also imports PyTorch where it can, which takes seconds and a second user of CUDA into the process.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    import cudnn

    return cudnn


def preload_cudnn() -> None:
    """Load the frontend and the parts of cuDNN, which it would otherwise do only once CUDA has started."""
    import_frontend()
    if path := preload("cudnn"):
        # The parts lie beside it, and end in the same version.
        library = Path(path)
        for part in _CUDNN_PARTS:
            with suppress(OSError):
                ctypes.CDLL(str(library.with_name(library.name.replace("libcudnn", f"libcudnn_{part}"))))
