"""Shared memory for a camera's frames, from which the worker reads them with no copy."""

import math
import weakref
from dataclasses import dataclass

import numpy as np

from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.images.encodings import Pixels
from jsk_dl_perception.worker.frame_memory import allocate_frame

# One frame arrives, one waits, one is detected, and the last is kept to try a new model on.
_MAX_BUFFERS = 4
# A message's size changes a little with its header.
_SPARE_BYTES = 4096


@dataclass
class _Buffer:
    memory: Pixels
    #: The array that was last given out, which each of its views keeps alive.
    lent: weakref.ref[Pixels]


class FramePool:
    """Gives one thread arrays, and uses their memory again once no view of them is left.

    If all are in use, or no shared memory can be had, an array is an ordinary one, which the detector copies.
    """

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []

    def allocate(self, shape: int | tuple[int, ...]) -> Pixels:
        """Return an array of bytes, with any content."""
        size = shape if isinstance(shape, int) else math.prod(shape)
        memory = self._take_free(size)
        if memory is None:
            return np.empty(shape, np.uint8)
        # NumPy would tie the views of a plain slice to `memory`, and not to the slice.
        lent = np.frombuffer(memory.data, np.uint8, size)
        self._buffers.append(_Buffer(memory, weakref.ref(lent)))
        return lent.reshape(shape)

    def _take_free(self, size: int) -> Pixels | None:
        """Return the memory that was used last among the free ones that suit this size, or new memory, or None."""
        for index in reversed(range(len(self._buffers))):
            if self._buffers[index].lent() is None:
                memory = self._buffers.pop(index).memory
                if size <= len(memory) <= 2 * size + _SPARE_BYTES:
                    return memory
        if len(self._buffers) >= _MAX_BUFFERS:
            return None
        try:
            return allocate_frame([size + _SPARE_BYTES])
        except DetectorError:
            return None
