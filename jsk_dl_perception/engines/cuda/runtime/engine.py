"""The CUDA engine: the owner of the context, the streams and the cuDNN handle."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import cupy
from cupy.cuda import runtime
from numpy.typing import NDArray

from jsk_dl_perception.engines.base import EngineOptions
from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.cuda.runtime.cudnn_plans import Cudnn
from jsk_dl_perception.engines.cuda.runtime.gpu import Gpu
from jsk_dl_perception.engines.cuda.runtime.runner import CudaRunner
from jsk_dl_perception.models.model import Model

_FIRST_WITH_TENSOR_CORES = 70
_FIRST_FOR_TILES = 80


class CudaEngine:
    """One GPU."""

    def __init__(self, index: int) -> None:
        count = runtime.getDeviceCount()
        if index >= count:
            raise LookupError(f"there is no cuda:{index}: CUDA sees {count} device{'s' * (count != 1)}")
        self._gpu = Gpu(index)
        self._cudnn: Cudnn | None = None

    def settle(self, options: EngineOptions) -> EngineOptions:
        """The options with `auto` replaced by what it comes to on this GPU."""
        if options.precision != "auto":
            return options
        fast = int(self._gpu.device.compute_capability) >= _FIRST_WITH_TENSOR_CORES
        return replace(options, precision="fp16" if fast else "fp32")

    def start_cudnn(self) -> None:
        """Load cuDNN and create its handle, unless that has been done."""
        self._gpu.device.use()
        self._cudnn = self._cudnn or Cudnn(self._gpu.loading.ptr)

    def prepare(self, model: Model, options: EngineOptions) -> CudaRunner:
        """Compile a model and capture its graphs."""
        self._gpu.device.use()
        options = self.settle(options)
        if options.use_cudnn:
            self.start_cudnn()
        tiles = options.precision == "fp16" and int(self._gpu.device.compute_capability) >= _FIRST_FOR_TILES
        hardware = Hardware(options.use_cudnn, tiles, self._gpu.processors)
        plan = compile_model(model, options.precision, hardware)
        return CudaRunner(self._gpu, hardware, self._cudnn if options.use_cudnn else None, model, plan, options)

    def verify(self) -> None:
        """Raise if CUDA has met an error from which only a new process recovers: every later call repeats it."""
        self._gpu.device.use()
        self._gpu.serving.synchronize()

    def tidy(self) -> None:
        """Give the driver back the memory of the runners that have gone."""
        with self._gpu.capturing:
            self._gpu.device.use()
            cupy.get_default_memory_pool().free_all_blocks()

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
