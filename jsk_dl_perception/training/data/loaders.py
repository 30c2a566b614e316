"""Processes that make batches ahead of the GPU.

Threads would take the GIL from the one that feeds the GPU, and PyTorch's loaders need more /dev/shm than a container
has. Each of these paints into a memory file without a name, and ends with its pipe.
"""

import math
import mmap
import subprocess
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from itertools import count, cycle
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import cv2
import numpy as np

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.processes import child_command, child_environment, describe_exit, memory_file
from jsk_dl_perception.training.data.batches import Batch, Batches

_LEAST = 4
_PIXELS_FOR_ONE = 200_000


def loaders_for(batches: Batches, most: int) -> int:
    """How many keep up with a GPU. Large images spend their time being decoded."""
    pixels = sum(math.prod(each.size) for each in batches.examples) // len(batches.examples)
    return min(most, max(_LEAST, pixels // _PIXELS_FOR_ONE))


def stream(batches: Batches, seen: int, loaders: int) -> Generator[Batch, None, None]:
    """The batches from `seen` on, without end. With no loaders, this process makes each as it is asked for."""
    starts = count(seen, batches.batch_size)
    if not loaders:
        yield from map(batches.make, starts)
    with ExitStack() as stack:
        crew = [stack.enter_context(closing(_Loader(batches))) for _ in range(loaders)]
        for loader in crew:
            loader.send(batches)
            loader.send(next(starts))
        for loader in cycle(crew):
            batch = loader.take()
            loader.send(next(starts))
            yield batch


class _Loader:
    def __init__(self, batches: Batches) -> None:
        self._pipe, theirs = Pipe()
        size = math.prod(batches.shape(0))
        with theirs, open(memory_file("jsk_dl_batch"), "r+b") as file:
            # Written now, so that memory does not seem to grow later.
            file.write(bytes(size))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            shared = file.fileno()
            command = child_command(__name__, theirs.fileno(), shared)
            # Out of the terminal's reach: on Ctrl-C the trainer must not find its loaders gone.
            self._process = subprocess.Popen(
                command, env=child_environment(), pass_fds=[theirs.fileno(), shared], start_new_session=True
            )

    def send(self, message: object) -> None:
        # `take` finds out that it has gone.
        with suppress(OSError):
            self._pipe.send(message)

    def take(self) -> Batch:
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise ChildProcessError(f"a process that loads images {describe_exit(self._process.wait())}") from None
        if isinstance(answer, Exception):
            raise answer
        shape, objects = answer
        return Batch(np.ndarray(shape, np.uint8, self._memory).copy(), objects)

    def close(self) -> None:
        self._pipe.close()
        self._process.kill()
        self._process.wait()


def main(pipe: str, shared: str) -> None:
    """Take the `Batches`, and then answer each `seen`."""
    cv2.setNumThreads(1)
    memory = memoryview(mmap.mmap(int(shared), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    with suppress(EOFError, OSError), Connection(int(pipe)) as connection:
        batches = connection.recv()
        while True:
            try:
                batch = batches.make(connection.recv(), memory)
            except (InputError, MemoryError) as error:
                connection.send(error)
            else:
                connection.send((batch.pixels.shape, batch.objects))
