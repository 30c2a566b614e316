"""The check that stands between a worker and its GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from ..engines.base import Engine, Options
from ..engines.cpu import CpuEngine
from ..errors import GpuUnavailableError, InputError
from .probe import check_convolution

_EXTRAS = "install the package's cuda12, cuda13 or jetson extra"
_NO_DRIVER = ("cudaErrorInsufficientDriver", "libcuda.so")


class Gate:
    """Hands out a device's engine, once that has been seen to work with the options asked for."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._engine: Engine | None = CpuEngine() if device == "cpu" else None
        self._passed: set[tuple[str, bool]] = set()

    def engine(self, options: Options) -> Engine:
        """The engine. Raises GpuUnavailableError with the reason if the GPU cannot be used."""
        if self._engine is None:
            self._engine = self._open_gpu()
        if self._device != "cpu" and (options.precision, options.use_cudnn) not in self._passed:
            if options.use_cudnn and find_spec("cudnn") is None:
                raise GpuUnavailableError(f"the cuDNN frontend is not installed; {_EXTRAS}, or set use_cudnn to false")
            with self.blaming_gpu(f"a test convolution {'with' if options.use_cudnn else 'without'} cuDNN failed"):
                check_convolution(self._engine, options)
            self._passed.add((options.precision, options.use_cudnn))
        return self._engine

    def _open_gpu(self) -> Engine:
        if find_spec("cupy") is None:
            raise GpuUnavailableError(f"CuPy is not installed; for an NVIDIA GPU, {_EXTRAS}")
        with self.blaming_gpu("CuPy is installed but cannot be imported"):
            from ..engines.cuda.engine import CudaEngine
        with self.blaming_gpu("CUDA cannot be started"):
            return CudaEngine(int(self._device.partition(":")[2]))

    @contextmanager
    def blaming_gpu(self, what: str) -> Iterator[None]:
        """On a GPU, turn the libraries' many kinds of error into the one that lets a client use the CPU."""
        try:
            yield
        except Exception as error:
            if self._device == "cpu" or isinstance(error, GpuUnavailableError | InputError):
                raise
            detail = " ".join(str(error).split())[:500] or type(error).__name__
            if any(sign in detail for sign in _NO_DRIVER):
                detail = f"there is no NVIDIA driver, or it is too old for this CuPy ({detail})"
            raise GpuUnavailableError(f"{what}: {detail}") from None
