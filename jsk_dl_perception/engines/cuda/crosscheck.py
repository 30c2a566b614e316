"""One of a model's convolutions, on its fast kernel and on our plain one.

The fast kernel is picked for each shape, so a test convolution that passes says little about a model's own.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from .plan import Convolution

# A share of the largest value. Rounding gives about a thousandth in FP16.
_TOLERANCE = 0.05
_SAMPLES = 1 << 16


def crosscheck(
    step: Convolution, who: str, target: int, fast: Callable[[], None], plain: Callable[[], None], stream: Any
) -> None:
    """Run both on the same input, and raise ArithmeticError unless they write nearly the same to `target`."""
    buffer = step.target

    def written_by(run: Callable[[], None]) -> NDArray[np.float32]:
        values = np.empty(buffer.count, buffer.dtype)
        # All bits set is NaN, so a value that is never written shows.
        runtime.memsetAsync(target, 0xFF, buffer.size, stream.ptr)
        run()
        runtime.memcpyAsync(values.ctypes.data, target, buffer.size, runtime.memcpyDeviceToHost, stream.ptr)
        stream.synchronize()
        # An odd stride does not keep to a few channels.
        return values[:: buffer.count // _SAMPLES | 1].astype(np.float32)

    found, expected = written_by(fast), written_by(plain)
    # Values that overflow on both are the model's doing, and the check of its output reports them.
    if not np.isfinite(expected).all():
        return
    error = np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-3)
    if not error <= _TOLERANCE:
        how = f"is off by {error:.0%}" if np.isfinite(error) else "is not finite"
        raise ArithmeticError(f"on {who}, the convolution {step.shape.source} to {step.shape.target} {how}")
