"""Hand compiled models to the supervisor, and take over those of the previous worker.

A model is pickled into a sealed memory file. The worker then uses the weights in that file, so it costs no memory. No
file comes from a client, and none is given to one.
"""

import hashlib
import mmap
import pickle
import socket
import struct
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from io import FileIO
from typing import NamedTuple

from jsk_dl_perception.images.preprocess import Canvas
from jsk_dl_perception.models.model import Model
from jsk_dl_perception.processes import open_memory_file
from jsk_dl_perception.worker.messages import LoadRequest
from jsk_dl_perception.worker.protocol import receive, send
from jsk_dl_perception.worker.shared_buffer import seal
from jsk_dl_perception.worker.supervisor.compiled_models import Action, ModelMessage

# A file is a list of parts: the pickle, and then each array. A part starts with its length, and is padded.
_ALIGNMENT = 16
_LENGTH = struct.Struct("=Q8x")


class Compiled(NamedTuple):
    """The result of all the work on a model that needs no GPU."""

    #: What the engine's `compile` has returned.
    model: Model
    #: The canvas that clients are told of. With `match_aspect` it is not the model's.
    canvas: Canvas
    #: The file that holds all this, if one does. Whoever has got it closes it.
    file: FileIO | None = None


def in_memory_file(compiled: Compiled) -> Compiled:
    """Return a copy that lies in a memory file, or the original if there is no room for one."""
    arrays: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps((compiled.model, compiled.canvas), protocol=5, buffer_callback=arrays.append)
    with suppress(OSError), ExitStack() as close_on_failure:
        file = close_on_failure.enter_context(open_memory_file("jsk_dl_compiled"))
        # A buffered writer, unlike a plain one, writes all that it is given or raises.
        with open(file.fileno(), "wb", closefd=False) as target:
            for part in (memoryview(pickled), *(array.raw() for array in arrays)):
                target.writelines([_LENGTH.pack(len(part)), part, bytes(-len(part) % _ALIGNMENT)])
        seal(file.fileno(), read_only=True)
        compiled = _read(file)
        close_on_failure.pop_all()
    return compiled


def _read(file: FileIO) -> Compiled:
    """Return the model in a file, whose arrays are views of it. Raises OSError."""
    # Before Linux 6.7, a file that is sealed against writing cannot be mapped as shared. No page is copied either way.
    content = memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ))
    parts = []
    start = 0
    while start < len(content):
        (length,) = _LENGTH.unpack_from(content, start)
        start += _LENGTH.size
        parts.append(content[start : start + length])
        start += length + -length % _ALIGNMENT
    model, canvas = pickle.loads(parts[0], buffers=parts[1:])
    return Compiled(model, canvas, file)


class SupervisorStore:
    """The loading thread's way to the supervisor's store. A failure here only makes the next recovery slower."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def take(self, request: LoadRequest) -> Compiled | None:
        """Return the model as an earlier worker has compiled and run it, or None."""
        with suppress(OSError), ExitStack() as close_on_failure:
            self._send(Action.TAKE, request)
            _, files = receive(self._connection)
            if files:
                compiled = _read(close_on_failure.enter_context(files[0]))
                close_on_failure.pop_all()
                return compiled
        return None

    def report_loaded(self, request: LoadRequest, compiled: Compiled) -> None:
        """Say that a model has passed its checks, and hand its file over."""
        with suppress(OSError):
            self._send(Action.LOADED, request, [compiled.file.fileno()] if compiled.file else [])

    def report_freed(self, request: LoadRequest) -> None:
        """Say that a model is no longer used."""
        with suppress(OSError):
            self._send(Action.FREED, request)

    def _send(self, action: Action, request: LoadRequest, descriptors: Sequence[int] = ()) -> None:
        key = hashlib.sha256(ascii(request).encode()).hexdigest()
        send(self._connection, ModelMessage(action, key, request.backend.name).encode(), descriptors)
