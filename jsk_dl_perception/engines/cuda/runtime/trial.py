"""Device memory in which one convolution can be tried out or timed on its own."""

from functools import cache
from typing import Any

import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from jsk_dl_perception.engines.cuda.compiler.plan import Convolution
from jsk_dl_perception.engines.cuda.runtime.gpu import allocate, upload

# A prime, so that the noise repeats in step with no axis.
_NOISE_PERIOD = 65521


class TrialMemory:
    """A step's buffers for a batch: its own weights, the same noise in every frame's inputs, and an output of NaN."""

    def __init__(self, step: Convolution, batch_size: int, stream: Any) -> None:
        self._output = step.output
        self._stream = stream
        self._memory = {buffer: allocate(buffer.allocation_size(batch_size)) for buffer in step.buffers}
        self.addresses = {buffer: memory.ptr for buffer, memory in self._memory.items()}
        for buffer, address in self.addresses.items():
            if buffer is step.output:
                runtime.memsetAsync(address, 0xFF, buffer.allocation_size(batch_size), stream.ptr)
            elif buffer.data is not None:
                upload(address, buffer.data, stream)
            else:
                values = np.resize(_noise(buffer.dtype), buffer.count)
                for frame in range(batch_size):
                    upload(address + frame * buffer.batch_stride, values, stream)

    def read_output(self, frame_count: int) -> NDArray[np.uint8]:
        """Wait for the stream, and return the bytes of the first frames' outputs, a row for each."""
        rows = np.empty((frame_count, self._output.batch_stride), np.uint8)
        address = self.addresses[self._output]
        runtime.memcpyAsync(rows.ctypes.data, address, rows.nbytes, runtime.memcpyDeviceToHost, self._stream.ptr)
        self._stream.synchronize()
        return rows[:, : self._output.size]


@cache
def _noise(dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.random.default_rng(0).standard_normal(_NOISE_PERIOD).astype(dtype)
