"""The packets between a client and the worker, and the replies in them. The requests are in `messages`.

A packet holds one JSON object, and may bring a shared buffer as a file descriptor. A connection carries one request at
a time: first a `LoadMessage`, and then only `FrameRequest`s. The supervisor replies too, so no NumPy is needed here.
"""

import json
import os
import socket
from dataclasses import asdict, dataclass
from enum import Enum
from functools import lru_cache

from jsk_dl_perception.errors import BackendError, DetectorError, GpuUnavailableError, InputError, one_line

#: What decoding raises for a packet that breaks the protocol.
DECODING_ERRORS = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)
_MAX_PACKET_BYTES = 1 << 16
_MAX_ERROR_CHARACTERS = 4000
_SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class WorkerFaultError(DetectorError):
    """The worker has ended or cannot be reached. A new one may succeed."""


class UnreadableReplyError(WorkerFaultError):
    """The worker's reply makes no sense, which counts as a fault."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"the worker's reply cannot be read: {one_line(cause)}")


def send(connection: socket.socket, packet: bytes, descriptor: int | None = None) -> None:
    """Send one packet. It never blocks, so a peer that does not read cannot stall the sender. Raises OSError."""
    rights = [] if descriptor is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptor.to_bytes(4, "little"))]
    connection.sendmsg([packet], rights, _SEND_FLAGS)


def receive(connection: socket.socket) -> tuple[bytes, int | None]:
    """Return the next packet, and the file descriptor that came with it. Raises OSError if there is no packet."""
    packet, descriptors, _, _ = socket.recv_fds(connection, _MAX_PACKET_BYTES, 1)
    if packet and len(descriptors) <= 1:
        return packet, descriptors[0] if descriptors else None
    for descriptor in descriptors:
        os.close(descriptor)
    raise ConnectionError("its message cannot be read" if packet else "it closed the connection")


@dataclass(frozen=True)
class SuccessReply:
    """Says that the answer is in the shared buffer."""

    #: The answer's length: the bytes of a `ModelInfo`, or the number of a frame's detections.
    count: int


def encode_success(count: int) -> bytes:
    """Return the packet of a `SuccessReply`. It is written by hand, since there is one for every frame."""
    return b'{"count": %d}' % count


class ErrorCode(str, Enum):
    """The classes of error that pass from one process to another."""

    INPUT = "input"
    GPU_UNAVAILABLE = "gpu_unavailable"
    BACKEND = "backend"
    WORKER_FAULT = "worker_fault"
    OTHER = "other"


# A subclass comes before its base.
_ERROR_CLASSES: dict[ErrorCode, type[DetectorError]] = {
    ErrorCode.INPUT: InputError,
    ErrorCode.GPU_UNAVAILABLE: GpuUnavailableError,
    ErrorCode.BACKEND: BackendError,
    ErrorCode.WORKER_FAULT: WorkerFaultError,
    ErrorCode.OTHER: DetectorError,
}


@dataclass(frozen=True)
class ErrorReply:
    """Carries an error to the client."""

    code: ErrorCode
    text: str
    #: As in a BackendError.
    caused_by_machine: bool = False
    permanent: bool = False

    @property
    def error_class(self) -> type[DetectorError]:
        """The class of the error."""
        return _ERROR_CLASSES[self.code]

    def to_error(self) -> DetectorError:
        """Return the error to raise."""
        error_class = self.error_class
        if issubclass(error_class, BackendError):
            return error_class(self.text, caused_by_machine=self.caused_by_machine, permanent=self.permanent)
        return error_class(self.text)


def encode_error(error: DetectorError) -> bytes:
    """Return the packet of the `ErrorReply` that raises this error in the client."""
    code = next(code for code, error_class in _ERROR_CLASSES.items() if isinstance(error, error_class))
    text = str(error)[:_MAX_ERROR_CHARACTERS]
    if isinstance(error, BackendError):
        reply = ErrorReply(code, text, caused_by_machine=error.caused_by_machine, permanent=error.permanent)
    else:
        reply = ErrorReply(code, text)
    return json.dumps(asdict(reply)).encode()


# The same few replies come again and again.
@lru_cache(maxsize=256)
def decode_reply(packet: bytes) -> SuccessReply | ErrorReply:
    """Return the reply in a packet. Raises UnreadableReplyError if it holds none."""
    try:
        fields = json.loads(packet)
        if "code" in fields:
            return ErrorReply(
                ErrorCode(fields["code"]),
                str(fields["text"]),
                caused_by_machine=bool(fields["caused_by_machine"]),
                permanent=bool(fields["permanent"]),
            )
        count = fields["count"]
        if not isinstance(count, int) or count < 0:
            raise ValueError(f"{count!r} is no count")
        return SuccessReply(count)
    except DECODING_ERRORS as error:
        raise UnreadableReplyError(error) from None
