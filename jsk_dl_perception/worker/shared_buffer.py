"""Shared memory for one frame and its answer. It has no name, so a killed process leaves none behind."""

import fcntl
import math
import mmap
import os
import struct

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.base import COLUMNS, Rows
from jsk_dl_perception.images.encodings import MAX_PIXELS
from jsk_dl_perception.processes import memory_file

# The answer has its own part, so that the pixels outlast a worker that dies while it answers.
_ANSWER_BYTES = 1 << 20
_NOTE = struct.Struct("128p")
# Linux's numbers, which a Python that was built for an old system does not name.
_ADD_SEALS, _GET_SEALS = 1033, 1034
_SEAL, _SHRINK, _GROW = 1, 2, 4


class SharedBuffer:
    """A mapping of a memory file. It is unmapped with its last view."""

    def __init__(self, descriptor: int) -> None:
        # Reading a file that has shrunk raises SIGBUS, with which one client could end the worker.
        if not fcntl.fcntl(descriptor, _GET_SEALS) & _SHRINK:
            raise ValueError("the slot is not sealed")
        # Pinning makes all of it resident, so a larger one could take the machine's memory.
        if os.fstat(descriptor).st_size > _ANSWER_BYTES + 4 * MAX_PIXELS:
            raise ValueError("the slot is too large")
        self.memory: NDArray[np.uint8] = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        if self.capacity < 0:
            raise ValueError("the slot is too small")

    @staticmethod
    def create(capacity: int) -> int:
        """The descriptor of a new memory file for this many bytes of pixels."""
        descriptor = memory_file("jsk_dl_frame")
        os.ftruncate(descriptor, _ANSWER_BYTES + -(-capacity // mmap.PAGESIZE) * mmap.PAGESIZE)
        fcntl.fcntl(descriptor, _ADD_SEALS, _SHRINK | _GROW | _SEAL)
        return descriptor

    @property
    def capacity(self) -> int:
        """The bytes of pixels that fit."""
        return len(self.memory) - _ANSWER_BYTES

    def pixels(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """A view of the frame."""
        return self.memory[_ANSWER_BYTES : _ANSWER_BYTES + math.prod(shape)].reshape(shape)

    def answer(self, size: int) -> NDArray[np.uint8]:
        """A view of an answer of this many bytes."""
        return self.memory[_NOTE.size : _ANSWER_BYTES][:size]

    @property
    def note(self) -> str:
        """What the worker is doing about a request that takes long."""
        return str(_NOTE.unpack_from(self.memory.data)[0].decode(errors="replace"))

    @note.setter
    def note(self, text: str) -> None:
        _NOTE.pack_into(self.memory.data, 0, text.encode())

    def rows(self, count: int) -> Rows:
        """A view of the answer as detections."""
        return self.answer(count * COLUMNS * 4).view(np.float32).reshape(count, COLUMNS)
