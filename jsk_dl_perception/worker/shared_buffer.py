"""Shared memory for one frame and its answer. It has no name, so a killed process leaves none behind."""

import fcntl
import math
import mmap
import os
import struct

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.base import Result, result_dtype
from jsk_dl_perception.images.encodings import MAX_PIXELS
from jsk_dl_perception.processes import memory_file
from jsk_dl_perception.settings import MAX_DETECTIONS

# The answer has its own part, so that the pixels outlast a worker that dies while it answers.
_MIN_ANSWER_BYTES = 1 << 20
_BOXES_ONLY = result_dtype({})
_NOTE = struct.Struct("128p")
# Linux's numbers, which a Python that was built for an old system does not name.
_ADD_SEALS = 1033
_GET_SEALS = 1034
_SEAL = 1
_SHRINK = 2
_GROW = 4


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def _answer_bytes(dtype: np.dtype[np.void]) -> int:
    return max(_MIN_ANSWER_BYTES, _whole_pages(_NOTE.size + MAX_DETECTIONS * dtype.itemsize))


class SharedBuffer:
    """A mapping of a memory file. It is unmapped with its last view."""

    def __init__(self, descriptor: int, dtype: np.dtype[np.void] = _BOXES_ONLY) -> None:
        self._dtype = dtype
        self._answer_bytes = _answer_bytes(dtype)
        # Reading a file that has shrunk raises SIGBUS, with which one client could end the worker.
        if not fcntl.fcntl(descriptor, _GET_SEALS) & _SHRINK:
            raise ValueError("the slot is not sealed")
        # Pinning makes all of it resident, so a larger one could take the machine's memory.
        if os.fstat(descriptor).st_size > self._answer_bytes + 4 * MAX_PIXELS:
            raise ValueError("the slot is too large")
        self.memory: NDArray[np.uint8] = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        if self.capacity < 0:
            raise ValueError("the slot is too small")

    @staticmethod
    def create(capacity: int, dtype: np.dtype[np.void] = _BOXES_ONLY) -> int:
        """The descriptor of a new memory file for this many bytes of pixels."""
        descriptor = memory_file("jsk_dl_frame")
        os.ftruncate(descriptor, _answer_bytes(dtype) + _whole_pages(capacity))
        fcntl.fcntl(descriptor, _ADD_SEALS, _SHRINK | _GROW | _SEAL)
        return descriptor

    @property
    def capacity(self) -> int:
        """The bytes of pixels that fit."""
        return len(self.memory) - self._answer_bytes

    def pixels(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """A view of the frame."""
        return self.memory[self._answer_bytes : self._answer_bytes + math.prod(shape)].reshape(shape)

    def answer(self, size: int) -> NDArray[np.uint8]:
        """A view of an answer of this many bytes."""
        return self.memory[_NOTE.size : self._answer_bytes][:size]

    @property
    def note(self) -> str:
        """What the worker is doing about a request that takes long."""
        return str(_NOTE.unpack_from(self.memory.data)[0].decode(errors="replace"))

    @note.setter
    def note(self, text: str) -> None:
        _NOTE.pack_into(self.memory.data, 0, text.encode())

    def result(self, count: int) -> Result:
        """A view of the answer as detections."""
        return self.answer(count * self._dtype.itemsize).view(self._dtype)
