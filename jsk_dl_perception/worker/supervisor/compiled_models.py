"""The worker's compiled models, which the supervisor holds so that the next worker need not compile them again.

Each is a sealed memory file. They pass only between the supervisor and its workers, and the supervisor reads none.
"""

import json
import math
import socket
from contextlib import suppress
from enum import Enum
from io import FileIO
from typing import NamedTuple

from jsk_dl_perception.worker.faults import FORGET_SECONDS
from jsk_dl_perception.worker.protocol import FilesDroppedError, receive, send


class Action(str, Enum):
    """What a worker's loading thread tells its supervisor."""

    #: It is about to load a model. The reply brings the compiled model, if there is one.
    TAKE = "take"
    #: A model has been loaded and has passed its checks. Its compiled form, if it has one, comes with the message.
    LOADED = "loaded"
    FREED = "freed"


class ModelMessage(NamedTuple):
    """A packet from the loading thread."""

    action: Action
    #: Stands for the load request.
    key: str
    backend_name: str

    def encode(self) -> bytes:
        """Return the packet."""
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, packet: bytes) -> "ModelMessage":
        """Undo `encode`."""
        action, key, backend_name = json.loads(packet)
        return cls(Action(action), key, backend_name)


class _Entry(NamedTuple):
    file: FileIO
    expires_at: float = math.inf


class CompiledModelStore:
    """Holds the files. A worker takes one out and brings it back, so one that fails to load is not tried again."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def read_message(self, connection: socket.socket) -> ModelMessage:
        """Act on a worker's next message, and return it. Raises OSError if the worker has ended."""
        try:
            packet, files = receive(connection)
        except FilesDroppedError as error:
            packet, files = error.packet, []
        message = ModelMessage.decode(packet)
        entry = self._entries.pop(message.key, None)
        if message.action is Action.TAKE:
            _reply(connection, packet, entry.file if entry else None)
        elif files:
            self._entries[message.key] = _Entry(files[0])
        if entry:
            entry.file.close()
        return message

    def worker_ended(self, now: float) -> None:
        """Start to wait for the models to be taken. One whose clients leave meanwhile never is."""
        for key, entry in self._entries.items():
            self._entries[key] = _Entry(entry.file, min(entry.expires_at, now + FORGET_SECONDS))

    def drop_expired(self, now: float) -> None:
        """Free the models that no worker has taken in time."""
        for key in [key for key, entry in self._entries.items() if entry.expires_at < now]:
            self._entries.pop(key).file.close()


def _reply(connection: socket.socket, packet: bytes, file: FileIO | None) -> None:
    # The worker waits for a reply, even if the file cannot be sent.
    with suppress(OSError):
        send(connection, packet, [file.fileno()] if file else [])
        return
    send(connection, packet)
