"""The worker's socket: where it listens, the packets on it, and the replies in them. The requests are in `messages`.

A packet holds one JSON object, and may bring a shared buffer as a file descriptor. A connection carries one request at
a time: first a `LoadMessage`, and then only `FrameRequest`s. The supervisor replies too, so no NumPy is needed here.
"""

import fcntl
import hashlib
import json
import os
import re
import socket
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from enum import Enum
from functools import lru_cache
from pathlib import Path

from jsk_dl_perception.errors import BackendError, DetectorError, GpuUnavailableError, InputError, one_line
from jsk_dl_perception.processes import PACKAGE_PARENT

# They decide which libraries, which GPU and which limits a worker gets.
_WORKER_VARIABLES = re.compile(
    r"CUDA_(DEVICE_ORDER|HOME|PATH|VISIBLE_DEVICES)|CUDNN_.*|CUPY_.*|CONDA_PREFIX|JSK_DL_TIMEOUT_SCALE"
    r"|LD_LIBRARY_PATH|LD_PRELOAD|PYTHONHOME|PYTHONPATH"
)
_MAX_SOCKET_PATH_BYTES = 107

#: What decoding raises for a packet that breaks the protocol.
DECODING_ERRORS = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)
_MAX_PACKET_BYTES = 1 << 16
_MAX_ERROR_CHARACTERS = 4000
_SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def _code_checksum() -> str:
    digest = hashlib.sha256()
    package = Path(__file__).parents[1]
    for path in sorted(path for path in package.rglob("*") if path.suffix in (".py", ".cu", ".cuh")):
        with suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


#: Identifies the package's code as this process imported it. The version will not do, since commits can share one.
CODE_CHECKSUM = _code_checksum()


def socket_path(device: str, environment: Mapping[str, str]) -> Path:
    """Return the socket of the worker that this process would start for a device, in this environment.

    Raises DetectorError if there is no private folder for it.
    """
    variables = sorted((name, value) for name, value in environment.items() if _WORKER_VARIABLES.fullmatch(name))
    identity = repr([CODE_CHECKSUM, str(PACKAGE_PARENT), sys.prefix, sys.version, variables])
    digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
    return _runtime_folder(environment.get("JSK_DL_RUNTIME_DIR")) / f"{device.replace(':', '')}-{digest}.sock"


def _runtime_folder(given: str | None) -> Path:
    """Return a folder that only this user can enter: the given one, or one inside it."""
    # Not XDG_RUNTIME_DIR or TMPDIR: they differ between a user's services and terminals, which must share a worker.
    private = f"jsk_dl-{os.getuid()}"
    candidates = [Path(given).expanduser(), Path(given, private).expanduser()] if given else [Path("/tmp", private)]
    for folder in candidates:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.lstat()
        except OSError as error:
            raise DetectorError(f"cannot create {folder}: {error.strerror}; set JSK_DL_RUNTIME_DIR") from None
        open_to_others = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not open_to_others:
            return folder.absolute()
    raise DetectorError(f"{folder} must be your own folder with mode 0700; change it, or set JSK_DL_RUNTIME_DIR")


def try_connect(path: Path) -> socket.socket | None:
    """Return a connection to the socket, or None if nobody listens on it."""
    with _open_folder(path) as (_, address), ExitStack() as close_on_failure:
        connection = close_on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        with suppress(ConnectionRefusedError, FileNotFoundError):
            connection.connect(address)
            close_on_failure.pop_all()
            return connection
    return None


def listen(path: Path) -> socket.socket | None:
    """Create the socket, in place of a stale one, and return it. Return None if another process listens on it."""
    with socket_lock(path) as address:
        if connection := try_connect(path):
            connection.close()
            return None
        path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        return listener


@contextmanager
def socket_lock(path: Path) -> Iterator[str]:
    """Hold the lock under which supervisors create and remove their sockets. Yields the socket's address."""
    with _open_folder(path) as (folder, address):
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield address


@contextmanager
def _open_folder(path: Path) -> Iterator[tuple[int, str]]:
    """Yield a file descriptor of the socket's folder, and an address of the socket that is short enough to use."""
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fits = len(bytes(path)) <= _MAX_SOCKET_PATH_BYTES
        yield folder, str(path) if fits else f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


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
