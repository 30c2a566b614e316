"""Messages between a client and the worker: one JSON object a packet, with shared memory as a file descriptor.

A connection carries one request at a time. Its first request is `load`, and every later one is `detect`.
"""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from jsk_dl_perception.errors import BackendError, DetectorError, GpuUnavailableError, InputError, one_line

Message = dict[str, Any]
_SHORT = 1 << 10
_LARGEST = 1 << 16
_AT_ONCE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class WorkerFaultError(DetectorError):
    """The worker ended or cannot be reached. A new one may succeed."""


_ERRORS: dict[str, type[DetectorError]] = {
    "input": InputError,
    "gpu": GpuUnavailableError,
    "rung": BackendError,
    "fault": WorkerFaultError,
    "other": DetectorError,
}


def encode(message: Message) -> bytes:
    """For a message that is sent many times."""
    return json.dumps(message).encode()


def send(connection: socket.socket, message: Message | bytes, descriptor: int | None = None) -> None:
    """Send one message. It never blocks, so a peer that does not read cannot stall the sender."""
    data = message if isinstance(message, bytes) else encode(message)
    rights = [] if descriptor is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptor.to_bytes(4, "little"))]
    connection.sendmsg([data], rights, _AT_ONCE)


def receive(connection: socket.socket) -> tuple[Message, int | None]:
    """The next message, and the descriptor that came with it. Raises OSError at the end or for nonsense.

    A short message that comes again is the same object again, so it must not be changed.
    """
    data, descriptors, _, _ = socket.recv_fds(connection, _LARGEST, 1)
    message = (_decode if len(data) < _SHORT else _decode.__wrapped__)(data)
    if isinstance(message, dict) and len(descriptors) <= 1:
        return message, descriptors[0] if descriptors else None
    for descriptor in descriptors:
        os.close(descriptor)
    raise ConnectionError("its message cannot be read" if data else "it closed the connection")


@lru_cache(maxsize=256)
def _decode(data: bytes) -> object:
    try:
        return json.loads(data)
    except (RecursionError, ValueError):
        return None


def error_reply(error: DetectorError) -> Message:
    """The reply that raises this error in the client."""
    name = next(name for name, kind in _ERRORS.items() if isinstance(error, kind))
    details = {"stack": error.stack, "lasting": error.lasting} if isinstance(error, BackendError) else {}
    return {"error": name, "text": str(error)[:4000], "details": details}


def raise_if_error(reply: Message) -> None:
    """Raise what `error_reply` wrote."""
    if "error" in reply:
        raise _ERRORS[reply["error"]](reply["text"], **reply["details"])


@contextmanager
def reading_reply() -> Iterator[None]:
    """Count a reply that makes no sense as a fault of the worker."""
    try:
        yield
    except DetectorError:
        raise
    except (LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise WorkerFaultError(f"the worker's reply cannot be read: {one_line(error)}") from None
