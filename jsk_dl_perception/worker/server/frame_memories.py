"""The clients' `FrameMemory`s in the worker. Each is mapped and pinned once, however many connections use it."""

import os
from dataclasses import dataclass

import numpy as np

from jsk_dl_perception.engines.base import Engine
from jsk_dl_perception.images.encodings import Pixels
from jsk_dl_perception.worker.frame_memory import MAX_ARRAY_BYTES, FileMapping
from jsk_dl_perception.worker.shared_buffer import is_sealed

# A process may have 65,530 mappings, and pinned memory cannot be swapped out. Beyond these, frames are copied.
_MAX_COUNT = 1024
_MAX_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8


@dataclass(eq=False)
class MappedMemory:
    """One memory file, and how many connections use it."""

    #: The client's key and the file's inode. The one could be a lie, and the other's numbers wrap around.
    identity: tuple[int, int]
    content: Pixels
    engine: Engine
    users: int = 0


class FrameMemories:
    """All that are mapped. It belongs to the serving thread."""

    def __init__(self) -> None:
        self._mapped: dict[tuple[int, int], MappedMemory] = {}
        self._bytes = 0

    def acquire(self, key: int, descriptor: int, engine: Engine) -> MappedMemory | None:
        """Start to use a memory file. Return None if there is no room. Raises ValueError or OSError for a bad file."""
        status = os.fstat(descriptor)
        if not is_sealed(descriptor) or not 0 < status.st_size <= MAX_ARRAY_BYTES:
            raise ValueError("the frames' memory is not sealed, or has a wrong size")
        identity = (key, status.st_ino)
        if identity not in self._mapped:
            if len(self._mapped) >= _MAX_COUNT or self._bytes + status.st_size > _MAX_BYTES:
                return None
            try:
                content = np.asarray(FileMapping(descriptor, status.st_size))
            except OSError:
                return None
            engine.pin(content)
            self._mapped[identity] = MappedMemory(identity, content, engine)
            self._bytes += len(content)
        memory = self._mapped[identity]
        memory.users += 1
        return memory

    def release(self, memory: MappedMemory) -> None:
        """End one use. After the last, the memory is unpinned, and unmapped as soon as no frame shows it."""
        memory.users -= 1
        if not memory.users:
            del self._mapped[memory.identity]
            self._bytes -= len(memory.content)
            memory.engine.unpin(memory.content)
