"""The shared memory for one frame and its answer, and the copying of a frame into it.

The memory has no name, so a killed process leaves none behind. It has four parts:

    | progress text | answer | masks | pixels |

The answer has a part of its own, so that the pixels outlast a worker that dies while it answers. Masks that do not
fit into theirs go in a memory file that comes with the reply.
"""

import fcntl
import math
import mmap
import os
import queue
import struct
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from io import FileIO
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.results import result_dtype
from jsk_dl_perception.images.encodings import MAX_PIXELS, Pixels
from jsk_dl_perception.processes import open_memory_file
from jsk_dl_perception.settings import MAX_DETECTIONS

_PROGRESS = struct.Struct("128p")
# Eighteen masks that each fill a 720p frame.
_MASK_BYTES = 2 << 20
_MAX_FRAME_BYTES = 4 * MAX_PIXELS
# Linux's numbers, which a Python that was built for an old system does not name.
_F_ADD_SEALS = 1033
_F_GET_SEALS = 1034
_F_SEAL_SEAL = 1
_F_SEAL_SHRINK = 2
_F_SEAL_GROW = 4
_F_SEAL_WRITE = 8

# With a smaller frame or fewer cores, waking a copying thread costs more than it saves. A third thread gained nothing.
_MIN_PARALLEL_BYTES = 1_500_000
_CORES_PER_THREAD = 2
_MAX_COPY_THREADS = 2


class AnswerFormat(NamedTuple):
    """What a buffer's answer consists of. Both sides know it, so it is not stored in the buffer."""

    dtype: np.dtype[np.generic]
    max_count: int
    #: The room for packed masks, which is 0 for a model without masks.
    mask_bytes: int = 0

    @classmethod
    def of_detections(cls, extras: Mapping[str, Sequence[int]], has_masks: bool = False) -> "AnswerFormat":
        """Return the format for the frames of a model with these extra outputs."""
        return cls(result_dtype(extras, has_masks), MAX_DETECTIONS, _MASK_BYTES if has_masks else 0)

    @property
    def mask_offset(self) -> int:
        """Where the masks start."""
        return _round_up_to_pages(_PROGRESS.size + self.max_count * self.dtype.itemsize)

    @property
    def pixel_offset(self) -> int:
        """Where the pixels start."""
        return self.mask_offset + self.mask_bytes


#: The format of the buffer that comes with a `LoadMessage`, whose answer is a `ModelInfo` as JSON.
MODEL_INFO_FORMAT = AnswerFormat(np.dtype(np.uint8), (1 << 20) - _PROGRESS.size)


def _round_up_to_pages(size: int) -> int:
    return (size + mmap.PAGESIZE - 1) // mmap.PAGESIZE * mmap.PAGESIZE


def seal(descriptor: int, read_only: bool = False) -> None:
    """Fix a memory file's size for good, and with `read_only` its content too."""
    seals = _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL
    fcntl.fcntl(descriptor, _F_ADD_SEALS, seals | _F_SEAL_WRITE if read_only else seals)


def is_sealed(descriptor: int) -> bool:
    """Return whether a memory file cannot shrink. Raises OSError for another kind of file."""
    # Reading a mapped file that has shrunk raises SIGBUS, with which one client could end the worker.
    return bool(fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK)


def create_buffer_file(answer_format: AnswerFormat, pixel_bytes: int = 0) -> FileIO:
    """Return a new memory file for a `SharedBuffer`. Raises OSError."""
    file = open_memory_file("jsk_dl_frame")
    try:
        file.truncate(answer_format.pixel_offset + _round_up_to_pages(pixel_bytes))
        seal(file.fileno())
    except BaseException:
        file.close()
        raise
    return file


class SharedBuffer:
    """A mapping of a memory file, which is unmapped with its last view. Raises ValueError for an unsafe file."""

    def __init__(self, descriptor: int, answer_format: AnswerFormat) -> None:
        if not is_sealed(descriptor):
            raise ValueError("the shared buffer is not sealed")
        #: The bytes of pixels that fit.
        self.capacity = os.fstat(descriptor).st_size - answer_format.pixel_offset
        if self.capacity < 0:
            raise ValueError("the shared buffer is too small")
        # Pinning makes all of it resident, so a larger one could take the machine's memory.
        if self.capacity > _MAX_FRAME_BYTES:
            raise ValueError("the shared buffer is too large")
        mapping = mmap.mmap(descriptor, answer_format.pixel_offset + self.capacity)
        self.memory: NDArray[np.uint8] = np.frombuffer(mapping, np.uint8)
        #: All the room for the answer. A reply says how much of it is in use.
        self.answer: NDArray[Any] = np.frombuffer(
            mapping, answer_format.dtype, count=answer_format.max_count, offset=_PROGRESS.size
        )
        #: All the room for the bits of the answer's masks.
        self.mask_bits = self.memory[answer_format.mask_offset : answer_format.pixel_offset]
        #: All the room for the frame.
        self.pixel_bytes = self.memory[answer_format.pixel_offset :]

    def pixels(self, shape: tuple[int, ...]) -> Pixels:
        """Return a view of the frame. Raises ValueError if one of this shape does not fit."""
        return self.pixel_bytes[: math.prod(shape)].reshape(shape)

    @property
    def progress(self) -> str:
        """What the worker is doing about a request that takes long."""
        (text,) = _PROGRESS.unpack_from(self.memory.data)
        # It is only quoted, and may be read while it is written.
        return str(text.decode(errors="replace"))

    @progress.setter
    def progress(self, text: str) -> None:
        _PROGRESS.pack_into(self.memory.data, 0, text.encode())


class _CopyJob(NamedTuple):
    #: The target and the source of each part that no thread has taken yet.
    parts: list[tuple[Pixels, Pixels]]
    #: Gets one item for each part that has been copied.
    finished: queue.SimpleQueue[None]


def copy_in_parallel(target: Pixels, source: Pixels) -> None:
    """Copy between arrays of one shape. One core takes longer over that than a GPU over the network, so several do it.

    The caller copies any part that no other thread has begun in time.
    """
    jobs, thread_count = _copy_threads(os.getpid()) if source.nbytes >= _MIN_PARALLEL_BYTES else (None, 0)
    if jobs is None or not thread_count:
        np.copyto(target, source)
        return
    # The caller starts first, so it takes the last part, which has three shares where the others have two.
    shares = 2 * thread_count + 3
    tops = [len(source) * 2 * index // shares for index in range(thread_count + 1)]
    parts = [(target[top:bottom], source[top:bottom]) for top, bottom in pairwise([*tops, None])]
    job = _CopyJob(parts, queue.SimpleQueue())
    for _ in range(thread_count):
        jobs.put(job)
    _copy_parts(job)
    for _ in tops:
        job.finished.get()


def _copy_parts(job: _CopyJob) -> None:
    with suppress(IndexError):
        while True:
            np.copyto(*job.parts.pop())
            job.finished.put(None)


@cache
def _copy_threads(_process_id: int) -> tuple[queue.SimpleQueue[_CopyJob], int]:
    """Start the copying threads, and return their queue and number. A fork copies no thread, so each process must."""
    jobs: queue.SimpleQueue[_CopyJob] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            _copy_parts(jobs.get())

    # The caller is one of the threads that copy.
    count = min(_MAX_COPY_THREADS, len(os.sched_getaffinity(0)) // _CORES_PER_THREAD - 1)
    for _ in range(count):
        threading.Thread(target=serve, name="copy", daemon=True).start()
    return jobs, max(count, 0)
