"""The back ends on which a model can run, best first, and the engines behind them.

Inference and training both fall back along `BACKENDS`. To add an engine, write a class that follows `base.GpuEngine`,
and give it an `EngineSpec` and its entries in that list.

No library is loaded here until an engine is asked for, so clients and the supervisor can import this module.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

#: The first compute capability with tensor cores, without which FP16 gains nothing.
TENSOR_CORES = (7, 0)
CUDNN = "cuDNN"


@dataclass(frozen=True)
class EngineSpec:
    """What is known about an engine without loading it."""

    #: Its name in messages.
    title: str
    #: `cuda` for the devices `cuda:N`.
    device_type: str
    #: Where its class is, as `module:name`.
    class_path: str
    #: The library that it is built on: the name in messages, and the module.
    library: str
    library_module: str
    #: What a user is told while it prepares a model.
    preparing_message: str

    def import_class(self) -> Any:
        """Import and return the engine's class, which takes the index of a device."""
        return resolve_name(self.class_path)


CUDA_ENGINE = EngineSpec(
    title="CUDA",
    device_type="cuda",
    class_path="jsk_dl_perception.engines.cuda.runtime.engine:CudaEngine",
    library="CuPy",
    library_module="cupy",
    preparing_message="compiling and testing its kernels",
)
CPU_ENGINE = EngineSpec(
    title="the CPU",
    device_type="cpu",
    class_path="jsk_dl_perception.engines.cpu:CpuEngine",
    library="ONNX Runtime",
    library_module="onnxruntime",
    preparing_message="preparing the model",
)


@dataclass(frozen=True)
class Backend:
    """One way to run a model: an engine, and how it computes. Users know the name as the `rung`."""

    name: str
    engine: EngineSpec
    #: `fp16`, `fp32`, or `auto` until the GPU is known.
    precision: str
    #: The name of a library that it needs beyond the engine's own.
    library: str | None = None

    @property
    def use_cudnn(self) -> bool:
        """Whether cuDNN runs the convolutions."""
        return self.library == CUDNN

    @property
    def is_last_resort(self) -> bool:
        """Whether there is no back end below this one. It is trusted, and the others are checked against it."""
        return self == BACKENDS[-1]

    def device(self, requested: str) -> str:
        """Return the device on which this back end runs, when the user has asked for `requested`."""
        return requested if device_type(requested) == self.engine.device_type else self.engine.device_type

    def resolve(self, capability: tuple[int, ...]) -> "Backend":
        """Return the back end that this one stands for on a GPU of this compute capability. Only `auto` changes."""
        if self.precision != "auto":
            return self
        precision = "fp16" if capability >= TENSOR_CORES else "fp32"
        return next(
            other
            for other in BACKENDS
            if other.engine == self.engine and other.library == self.library and other.precision == precision
        )


BACKENDS = (
    Backend("cudnn-auto", CUDA_ENGINE, "auto", library=CUDNN),
    Backend("cudnn-fp16", CUDA_ENGINE, "fp16", library=CUDNN),
    Backend("cudnn-fp32", CUDA_ENGINE, "fp32", library=CUDNN),
    Backend("cuda-auto", CUDA_ENGINE, "auto"),
    Backend("cuda-fp16", CUDA_ENGINE, "fp16"),
    Backend("cuda-fp32", CUDA_ENGINE, "fp32"),
    Backend("cpu", CPU_ENGINE, "fp32"),
)
_BY_NAME = {backend.name: backend for backend in BACKENDS}


def backend_named(name: str) -> Backend:
    """Return the back end of this name. Raises KeyError if there is none."""
    return _BY_NAME[name]


CPU = backend_named("cpu")


def fallback_order(
    device: str, precision: str = "auto", use_cudnn: bool = True, cpu_fallback: bool = True
) -> list[Backend]:
    """Return the back ends to try for these settings: the one that they ask for, and then each lower one in FP32."""
    allowed = [
        backend
        for backend in BACKENDS
        if (backend.device(device) == device or (cpu_fallback and backend == CPU))
        and (use_cudnn or not backend.use_cudnn)
    ]
    first = next(backend for backend in allowed if backend.precision in (precision, "fp32"))
    lower = allowed[allowed.index(first) + 1 :]
    return [first, *(backend for backend in lower if backend.precision == "fp32")]


def device_type(device: str) -> str:
    """Return `cuda` for `cuda:N`, and `cpu` for `cpu`."""
    return device.partition(":")[0]


def device_index(device: str) -> int:
    """Return N for `cuda:N`, and 0 for a device without a number."""
    return int(device.partition(":")[2] or 0)
