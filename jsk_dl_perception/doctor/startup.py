"""The trials that stand between a worker and its device. They run at every start, and they alone decide."""

from collections.abc import Callable
from importlib.util import find_spec

from jsk_dl_perception.doctor.guard import Watched, WatchedOnGpu, blaming
from jsk_dl_perception.doctor.probe import check_convolution
from jsk_dl_perception.doctor.survey import TRIAL_SECONDS
from jsk_dl_perception.engines.base import Engine, EngineOptions, GpuEngine
from jsk_dl_perception.engines.cpu import CpuEngine
from jsk_dl_perception.engines.cuda.runtime.libraries import open_kernel_cache
from jsk_dl_perception.errors import BackendError, GpuUnavailableError, one_line
from jsk_dl_perception.models.model import Model

# Called before work that may crash or hang, with its subject and the seconds that it may take. It raises BackendError
# for a subject that has done so too often.
Begin = Callable[[str, float], None]


class CpuGate:
    """The CPU has nothing to pass but the model's own first frame."""

    def __init__(self) -> None:
        self.engine: Engine = CpuEngine()

    def open(self, options: EngineOptions) -> str:
        """The name of the rung."""
        return "cpu"

    def prepare(self, model: Model, options: EngineOptions) -> Watched:
        """Make a model ready."""
        return Watched(self.engine.prepare(model, options))


class GpuGate:
    """Lets models onto a rung once a real convolution has come out right on it."""

    def __init__(self, device: str, begin: Begin) -> None:
        self._index = int(device.partition(":")[2])
        self._begin = begin
        self.engine: GpuEngine = self._start_cuda()
        self._passed: set[str] = set()

    def open(self, options: EngineOptions) -> str:
        """The name of the rung that the options come to. Raises BackendError unless it works."""
        options = self.engine.settle(options)
        if options.rung in self._passed:
            return options.rung
        if options.use_cudnn:
            self._begin("starting cuDNN", TRIAL_SECONDS)
            with blaming(self.engine, "cuDNN cannot be started", stack=True):
                self.engine.start_cudnn()
        self._begin(f"testing {options.rung}", TRIAL_SECONDS)
        with blaming(self.engine, f"a test convolution failed on {options.rung}", stack=True):
            check_convolution(self.engine, options)
        self._passed.add(options.rung)
        return options.rung

    def prepare(self, model: Model, options: EngineOptions) -> Watched:
        """Make a model ready. Raises BackendError if it fails on this rung."""
        with blaming(self.engine, f"the model failed on {self.engine.settle(options).rung}"):
            return WatchedOnGpu(self.engine, self.engine.prepare(model, options))

    def _start_cuda(self) -> GpuEngine:
        if find_spec("cupy") is None:
            raise GpuUnavailableError("CuPy is not installed", stack=True, lasting=True)
        what = "CuPy cannot be imported"
        try:
            self._begin("starting CUDA", TRIAL_SECONDS)
            open_kernel_cache()
            from jsk_dl_perception.engines.cuda.runtime.engine import CudaEngine

            what = "CUDA cannot be started"
            return CudaEngine(self._index)
        except Exception as error:
            text = str(error) if isinstance(error, BackendError) else f"{what}: {one_line(error)}"
            raise GpuUnavailableError(text, stack=True) from None


Gate = CpuGate | GpuGate


def open_gate(device: str, begin: Begin) -> Gate:
    """The gate of `cpu` or `cuda:N`. Raises GpuUnavailableError if CUDA cannot be started."""
    return CpuGate() if device == "cpu" else GpuGate(device, begin)
