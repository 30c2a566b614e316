"""The CUDA engine: the owner of the context, the streams and the cuDNN handle."""

import threading
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import cupy
from cupy.cuda import runtime
from numpy.typing import NDArray

from ...errors import GpuUnavailableError
from ...models.model import Model
from ..base import Options
from .compiler import compile_model
from .convolutions import PRECOMPILED, Cudnn
from .plan import ACTIVATIONS
from .runner import CudaRunner, Gpu

_FIRST_WITH_TENSOR_CORES = 70


class CudaEngine:
    """One GPU."""

    def __init__(self, index: int) -> None:
        count = runtime.getDeviceCount()
        if index >= count:
            raise GpuUnavailableError(f"there is no cuda:{index}: CUDA sees {count} device{'s' * (count != 1)}")
        device = cupy.cuda.Device(index)
        device.use()
        name = runtime.getDeviceProperties(index)["name"].decode()
        streams = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        self._gpu = Gpu(device, name, next(streams), next(streams), threading.Lock())
        self._cudnn: Cudnn | None = None
        self._runners: WeakSet[CudaRunner] = WeakSet()

    def precision(self, options: Options) -> str:
        """`fp16` or `fp32`: what the options come to on this GPU."""
        if options.precision != "auto":
            return options.precision
        return "fp16" if int(self._gpu.device.compute_capability) >= _FIRST_WITH_TENSOR_CORES else "fp32"

    def prepare(self, model: Model, options: Options) -> CudaRunner:
        """Compile a model and capture its graph."""
        if model.canvas.resize == "short_side":
            raise GpuUnavailableError("its input size follows the frame's, and such a model runs on the CPU only")
        self._gpu.device.use()
        if options.use_cudnn and self._cudnn is None:
            self._cudnn = Cudnn(self._gpu.loading.ptr)
        precision, cudnn = self.precision(options), self._cudnn if options.use_cudnn else None
        # The frontend holds the GIL while cuDNN compiles a fusion, for up to half a second, which would stall the
        # models that are being served. And its compiled FP32 kernels are slow without tensor cores.
        fuse_all = cudnn is None or (precision == "fp16" and not self._runners)
        plan = compile_model(model, precision, ACTIVATIONS if fuse_all else PRECOMPILED)
        runner = CudaRunner(self._gpu, cudnn, model, plan, precision, options.cpu_threads)
        self._runners.add(runner)
        return runner

    def pin(self, memory: NDArray[Any]) -> None:
        """Let the GPU read the memory directly. Where that is refused, uploads are only slower."""
        with self._gpu.capturing, suppress(runtime.CUDARuntimeError):
            self._gpu.device.use()
            runtime.hostRegister(memory.ctypes.data, memory.nbytes, 0)

    def unpin(self, memory: NDArray[Any]) -> None:
        """Undo `pin`."""
        with self._gpu.capturing, suppress(runtime.CUDARuntimeError):
            self._gpu.device.use()
            runtime.hostUnregister(memory.ctypes.data)
