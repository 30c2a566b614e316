"""The CUDA engine: the owner of the context, the streams and the cuDNN handle."""

# ruff: noqa: E402
from jsk_dl_perception.engines.cuda.runtime.libraries import open_kernel_cache, prefer_cuda_of_cupy, preload_cudnn

# Importing CuPy fails if it cannot create the folder for its compiled kernels.
open_kernel_cache()
prefer_cuda_of_cupy()

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import cupy
from cupy.cuda import nvrtc, runtime
from numpy.typing import NDArray

from jsk_dl_perception.engines.backends import Backend
from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.lowering import fixed_canvas_size
from jsk_dl_perception.engines.cuda.compiler.tuning import TuningResult, read_tuning, tuning_path
from jsk_dl_perception.engines.cuda.runtime.compiled_model import CompiledModel
from jsk_dl_perception.engines.cuda.runtime.gpu import Cudnn, Gpu
from jsk_dl_perception.engines.cuda.runtime.runner import CudaRunner
from jsk_dl_perception.engines.cuda.runtime.tuner import Tuner
from jsk_dl_perception.models.model import Model
from jsk_dl_perception.writing import naming_write_errors, write_atomically

# The first compute capability that has the instructions of the tiled FP16 convolution.
_TILED_CONVOLUTION = (8, 0)


class CudaEngine:
    """Runs models on one GPU. Raises LookupError if there is no GPU of this index."""

    def __init__(self, index: int) -> None:
        count = runtime.getDeviceCount()
        if index >= count:
            raise LookupError(f"there is no cuda:{index}: CUDA sees {count} {'device' if count == 1 else 'devices'}")
        self._gpu = Gpu(index)
        # CuPy writes 8.6 as "86".
        self._capability = divmod(int(self._gpu.device.compute_capability), 10)
        self._cudnn: Cudnn | None = None

    @staticmethod
    def preload(backend: Backend) -> None:
        """Load NVRTC, and cuDNN if the back end uses it, without starting CUDA."""
        # It must compile nothing, for which it would open the GPU.
        nvrtc.getVersion()
        if backend.use_cudnn:
            preload_cudnn()

    def resolve(self, backend: Backend) -> Backend:
        """Return the back end with `auto` replaced by the best precision for this GPU."""
        return backend.resolve(self._capability)

    def load_libraries(self, backend: Backend) -> None:
        """Load cuDNN and create its handle, if the back end uses it and that has not been done."""
        self._gpu.device.use()
        if backend.use_cudnn and self._cudnn is None:
            self._cudnn = Cudnn(self._gpu.loading_stream.ptr)

    def compile(self, model: Model, backend: Backend) -> CompiledModel:
        """Return the model with its plan for this GPU."""
        backend = self.resolve(backend)
        hardware = replace(self._hardware(backend), tuning=read_tuning(self._tuning_path(model, backend)))
        return CompiledModel.of(model, backend.precision, hardware)

    def tune(self, model: Model, backend: Backend, on_progress: Callable[[str], None]) -> TuningResult:
        """Time a model's kernels on this GPU, and store the fastest for every later `compile`."""
        backend = self.resolve(backend)
        self.load_libraries(backend)
        path = self._tuning_path(model, backend)
        with naming_write_errors(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
        cudnn = self._cudnn if backend.use_cudnn else None
        tuning, untuned, tuned = Tuner(self._gpu, cudnn, self._hardware(backend), model, backend).run(on_progress)
        write_atomically(path, tuning.encode())
        return TuningResult(str(path), tuned.batch_size, untuned.alone, tuned.alone, untuned.batch, tuned.batch)

    def prepare(self, model: Model, backend: Backend, cpu_threads: int = 1, defer_batches: bool = False) -> CudaRunner:
        """Compile a model unless that has been done, and capture its CUDA graphs."""
        backend = self.resolve(backend)
        self.load_libraries(backend)
        if not isinstance(model, CompiledModel):
            model = self.compile(model, backend)
        cudnn = self._cudnn if backend.use_cudnn else None
        runner = CudaRunner(self._gpu, model.hardware, cudnn, model, model.plan, backend, cpu_threads)
        while not defer_batches and runner.add_batch_size():
            pass
        return runner

    def check_health(self) -> None:
        """Raise if CUDA has met a sticky error, which every later call repeats. Only a new process recovers."""
        self._gpu.device.use()
        self._gpu.serving_stream.synchronize()

    def release_memory(self) -> None:
        """Give the driver back the memory of the runners that have been dropped."""
        with self._gpu.capture_lock:
            self._gpu.device.use()
            cupy.get_default_memory_pool().free_all_blocks()

    def pin(self, memory: NDArray[Any]) -> None:
        """Let the GPU read the memory directly. Where that is refused, uploads are only slower."""
        with self._gpu.capture_lock, suppress(runtime.CUDARuntimeError):
            self._gpu.device.use()
            runtime.hostRegister(memory.ctypes.data, memory.nbytes, 0)

    def unpin(self, memory: NDArray[Any]) -> None:
        """Undo `pin`."""
        with self._gpu.capture_lock, suppress(runtime.CUDARuntimeError):
            self._gpu.device.use()
            runtime.hostUnregister(memory.ctypes.data)

    def _hardware(self, backend: Backend) -> Hardware:
        self._gpu.device.use()
        use_tiles = backend.precision == "fp16" and self._capability >= _TILED_CONVOLUTION
        return Hardware(
            use_cudnn=backend.use_cudnn,
            use_tiles=use_tiles,
            use_wgmma=use_tiles and self._gpu.has_wgmma,
            multiprocessor_count=self._gpu.multiprocessor_count,
            shared_bytes=self._gpu.shared_bytes,
        )

    def _tuning_path(self, model: Model, backend: Backend) -> Path:
        # Jetson modules share a name, and differ in their multiprocessors.
        gpu_name = f"{self._gpu.name} {self._gpu.multiprocessor_count}"
        return tuning_path(gpu_name, backend.name, model, fixed_canvas_size(model) or model.canvas.size)
