"""Classify the errors of CUDA and its libraries, so that no decision rests on a message.

It loads no library, since the doctor uses it where NumPy may be broken.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import TYPE_CHECKING

from jsk_dl_perception.errors import BackendError, GpuUnavailableError, InputError, one_line
from jsk_dl_perception.graph.onnx_runtime import OnnxRuntimeError

if TYPE_CHECKING:
    from jsk_dl_perception.engines.base import Engine


class ErrorKind(str, Enum):
    """The failures that have a remedy of their own."""

    OUT_OF_MEMORY = "out_of_memory"
    DEVICE_BUSY = "device_busy"
    #: The driver cannot compile the PTX that NVRTC has made.
    UNSUPPORTED_PTX = "unsupported_ptx"
    WRONG_VALUES = "wrong_values"
    LIBRARY_NOT_LOADED = "library_not_loaded"
    ILLEGAL_INSTRUCTION = "illegal_instruction"
    ABORTED = "aborted"


#: The kind of a crash, by the return code of its process.
KIND_OF_RETURN_CODE = {-signal.SIGILL: ErrorKind.ILLEGAL_INSTRUCTION, -signal.SIGABRT: ErrorKind.ABORTED}
# CUDA's driver and its runtime use the same numbers for these.
_KIND_OF_STATUS = {
    2: ErrorKind.OUT_OF_MEMORY,  # CUDA_ERROR_OUT_OF_MEMORY
    46: ErrorKind.DEVICE_BUSY,  # CUDA_ERROR_DEVICE_UNAVAILABLE
    218: ErrorKind.UNSUPPORTED_PTX,  # CUDA_ERROR_INVALID_PTX
    221: ErrorKind.UNSUPPORTED_PTX,  # CUDA_ERROR_JIT_COMPILER_NOT_FOUND
    222: ErrorKind.UNSUPPORTED_PTX,  # CUDA_ERROR_UNSUPPORTED_PTX_VERSION
    223: ErrorKind.UNSUPPORTED_PTX,  # CUDA_ERROR_JIT_COMPILATION_DISABLED
}
# The homes of CuPy's CUDADriverError and CUDARuntimeError. Its other errors number their statuses differently.
_CUPY_API_MODULES = ("cupy_backends.cuda.api.driver", "cupy_backends.cuda.api.runtime")


class DriverError(Exception):
    """A direct call of libcuda has failed. The message is the name of the status."""

    def __init__(self, name: str, status: int) -> None:
        super().__init__(name)
        self.status = status


class WrongValuesError(ArithmeticError):
    """A device has computed other values than the CPU."""


class OutOfMemoryError(GpuUnavailableError):
    """The GPU has no room, and a lower back end on it would need no less."""


class BrokenGpuError(BaseException):
    """This process can no longer be trusted with the GPU. No handler for ordinary errors may keep it alive."""


def error_kind(error: BaseException) -> ErrorKind | None:
    """Return the kind of an error, or None if it has no remedy of its own."""
    if isinstance(error, DriverError) or type(error).__module__ in _CUPY_API_MODULES:
        return _KIND_OF_STATUS.get(getattr(error, "status", 0))
    if isinstance(error, MemoryError | OutOfMemoryError):
        return ErrorKind.OUT_OF_MEMORY
    if isinstance(error, OnnxRuntimeError):
        return KIND_OF_RETURN_CODE.get(error.return_code)
    if isinstance(error, WrongValuesError):
        return ErrorKind.WRONG_VALUES
    # The cuDNN frontend and NVRTC's compiler pass CUDA's error on as text alone.
    if "out of memory" in one_line(error).lower():
        return ErrorKind.OUT_OF_MEMORY
    # This is what ctypes raises for a library that it cannot open.
    return ErrorKind.LIBRARY_NOT_LOADED if type(error) is OSError else None


@contextmanager
def as_backend_errors(engine: "Engine", what_failed: str, *, caused_by_machine: bool = False) -> Iterator[None]:
    """Turn a library's error into a BackendError whose message starts with `what_failed`.

    Raises BrokenGpuError instead if the error has left the device unusable for this process.
    """
    try:
        yield
    except (InputError, BackendError):
        raise
    except Exception as error:
        try:
            engine.check_health()
        except Exception as sticky_error:
            raise BrokenGpuError(one_line(sticky_error)) from None
        if error_kind(error) is ErrorKind.OUT_OF_MEMORY:
            message = f"{what_failed} for lack of memory: {one_line(error)}"
            raise OutOfMemoryError(message, caused_by_machine=caused_by_machine) from None
        raise BackendError(f"{what_failed}: {one_line(error)}", caused_by_machine=caused_by_machine) from None
