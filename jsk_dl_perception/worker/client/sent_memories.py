"""Bringing `FrameMemory`s to the worker, and taking them back."""

import os
import socket
import threading
import weakref
from contextlib import suppress
from functools import partial

from jsk_dl_perception.worker.frame_memory import FrameMemory
from jsk_dl_perception.worker.messages import MemoryAction, MemoryHeader
from jsk_dl_perception.worker.protocol import send

# So few that the socket has room for the packets that unmap them all. Frames in any other are copied.
_MAX_MEMORIES = 128


class SentMemories:
    """The `FrameMemory`s that one connection has brought to the worker, which is told when one is collected."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sent: dict[int, weakref.ref[FrameMemory]] = {}
        #: The keys of those for which the worker has had no room.
        self.refused: set[int] = set()
        self._process_id = os.getpid()
        # Any thread may collect a memory, at any step, and must not write to a descriptor that is being closed.
        self._lock = threading.RLock()

    def offer(self, memory: FrameMemory) -> bool:
        """Send the worker a memory unless that has been done. Return whether a request may name it."""
        key = memory.key
        if key in self._sent:
            return key not in self.refused
        if len(self._sent) >= _MAX_MEMORIES:
            return False
        try:
            send(self._socket, MemoryHeader(MemoryAction.MAP, key).encode(), [memory.descriptor])
        except OSError:
            return False
        # Through a proxy, so that a connection that is dropped is in no cycle and ends at once.
        self._sent[key] = weakref.ref(memory, partial(SentMemories._withdraw, weakref.proxy(self), key))
        return True

    def close(self) -> None:
        """Send no more. The worker lets go of all when the connection ends."""
        with self._lock:
            self._sent.clear()

    def _withdraw(self, key: int, _: object) -> None:
        # After a fork, the connection is still the parent's.
        if self._process_id != os.getpid():
            return
        with self._lock, suppress(OSError):
            self.refused.discard(key)
            if self._sent.pop(key, None):
                send(self._socket, MemoryHeader(MemoryAction.UNMAP, key).encode())
