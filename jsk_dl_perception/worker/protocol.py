"""The worker's socket: where it listens, the packets on it, and the replies in them. The requests are in `messages`.

A packet holds one JSON object, and may bring memory files: a shared buffer, and then a copy of a model. A connection
carries one request at a time: first a `LoadMessage`, and then only `FrameRequest`s. A packet about a `FrameMemory`
starts with a `MemoryHeader`. The supervisor replies too, so no NumPy is needed here.
"""

import errno
import fcntl
import hashlib
import json
import os
import socket
import stat
import struct
import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from enum import Enum
from functools import lru_cache
from io import FileIO
from pathlib import Path

from jsk_dl_perception.errors import BackendError, DetectorError, GpuUnavailableError, InputError, one_line
from jsk_dl_perception.processes import PACKAGE_PARENT
from jsk_dl_perception.worker.inheritance import lasting_inheritance

_MAX_SOCKET_PATH_BYTES = 107

#: What decoding raises for a packet that breaks the protocol.
DECODING_ERRORS = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)
_MAX_PACKET_BYTES = 1 << 16
_MAX_ERROR_CHARACTERS = 4000
_SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
# A shared buffer, weights and a config, and room for one more to notice that there are too many.
_MAX_FILES = 3
_ANCILLARY_BYTES = socket.CMSG_LEN((_MAX_FILES + 1) * array("i").itemsize)
_RECEIVE_FLAGS = int(socket.MSG_CMSG_CLOEXEC)
_FILES_DROPPED = int(socket.MSG_CTRUNC)
# C's `struct ucred`: process, user and group.
_PEER_CREDENTIALS = struct.Struct("3i")

_NO_DESCRIPTORS = "has run out of file descriptors; close some files or detectors, or raise `ulimit -n`"
_NO_MEMORY = "has run out of memory; free some, use smaller frames, or raise `ulimit -v`"
_SHORTAGES = {
    errno.EMFILE: _NO_DESCRIPTORS,
    errno.ETOOMANYREFS: _NO_DESCRIPTORS,
    errno.ENFILE: "has run out of file descriptors, as has the whole machine; raise fs.file-max",
    errno.ENOMEM: _NO_MEMORY,
    errno.ENOBUFS: _NO_MEMORY,
    errno.EFBIG: "may not make a memory file as large as a frame's buffer; raise `ulimit -f`",
}


def code_checksum() -> str:
    """Return the checksum of the package's code as it is on disk now."""
    digest = hashlib.sha256()
    package = Path(__file__).parents[1]
    for path in sorted(path for path in package.rglob("*") if path.suffix in (".py", ".cu", ".cuh")):
        with suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


#: Identifies the package's code as this process imported it. The version will not do, since commits can share one.
CODE_CHECKSUM = code_checksum()


def socket_path(device: str, environment: Mapping[str, str]) -> Path:
    """Return the socket of the worker that this thread would start for a device, in this environment.

    Raises DetectorError if there is no private folder for it.
    """
    identity = repr([CODE_CHECKSUM, str(PACKAGE_PARENT), sys.prefix, sys.version, lasting_inheritance(environment)])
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
    with _short_address(path) as address, ExitStack() as close_on_failure:
        connection = close_on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        with suppress(ConnectionRefusedError, FileNotFoundError):
            connection.connect(address)
            close_on_failure.pop_all()
            return connection
    return None


def listen(path: Path) -> socket.socket | None:
    """Create the socket, in place of a stale one, and return it. Return None if another process listens on it."""
    with socket_lock(path), _short_address(path) as address:
        if connection := try_connect(path):
            connection.close()
            return None
        path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        return listener


def peer_process_id(connection: socket.socket) -> int:
    """Return the id of the process that made a connection's other end, or 0 if that is in another PID namespace."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    return int(_PEER_CREDENTIALS.unpack(credentials)[0])


@contextmanager
def socket_lock(path: Path) -> Iterator[None]:
    """Hold the lock under which supervisors create and remove their sockets."""
    with _open_folder(path) as folder:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield


@contextmanager
def _short_address(path: Path) -> Iterator[str]:
    """Yield an address of the socket that is short enough to use."""
    if len(bytes(path)) <= _MAX_SOCKET_PATH_BYTES:
        yield str(path)
        return
    with _open_folder(path) as folder:
        yield f"/proc/self/fd/{folder}/{path.name}"


@contextmanager
def _open_folder(path: Path) -> Iterator[int]:
    """Yield a file descriptor of the socket's folder."""
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield folder
    finally:
        os.close(folder)


class WorkerFaultError(DetectorError):
    """The worker has ended or cannot be reached. A new one may succeed."""


class UnreadableReplyError(WorkerFaultError):
    """The worker's reply makes no sense, which counts as a fault."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"the worker's reply cannot be read: {one_line(cause)}")


class ModelChangedError(DetectorError):
    """A model's files are not the ones that were asked for."""


class ResourceError(DetectorError):
    """A process has run out of file descriptors or memory. It is no fault, and the same request may succeed later."""


class MemoryNotMappedError(DetectorError):
    """The worker has had no room for the `FrameMemory` that a request names, so the frame must be copied."""


def resource_error(error: OSError, process: str = "this process") -> ResourceError | None:
    """Return the error that says what a process has run out of, or None if `error` has another cause."""
    shortage = _SHORTAGES.get(error.errno or 0)
    return ResourceError(f"{process} {shortage} ({error.strerror})") if shortage else None


def send(connection: socket.socket, packet: bytes, descriptors: Sequence[int] = ()) -> None:
    """Send one packet. It never blocks, so a peer that does not read cannot stall the sender. Raises OSError."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
    connection.sendmsg([packet], rights, _SEND_FLAGS)


class FilesDroppedError(OSError):
    """A packet has come without its files, since this process has no file descriptors left for them."""

    def __init__(self, packet: bytes) -> None:
        super().__init__(errno.EMFILE, os.strerror(errno.EMFILE))
        self.packet = packet


def receive(connection: socket.socket) -> tuple[bytes, list[FileIO]]:
    """Return the next packet, and the files that came with it. Raises OSError if there is no whole packet."""
    packet, descriptors = receive_descriptors(connection)
    return packet, list(map(FileIO, descriptors))


def receive_descriptors(connection: socket.socket) -> tuple[bytes, Sequence[int]]:
    """Return what `receive` does, with file descriptors that the caller must close."""
    packet, ancillary, flags, _ = connection.recvmsg(_MAX_PACKET_BYTES, _ANCILLARY_BYTES, _RECEIVE_FLAGS)
    descriptors = array("i", ancillary[0][2]) if ancillary else ()
    is_valid = packet and len(descriptors) <= _MAX_FILES
    if is_valid and not flags & _FILES_DROPPED:
        return packet, descriptors
    for descriptor in descriptors:
        os.close(descriptor)
    if is_valid:
        raise FilesDroppedError(packet)
    raise ConnectionError("its message cannot be read" if packet else "it closed the connection")


@dataclass(frozen=True)
class SuccessReply:
    """Says that the answer is in the shared buffer."""

    #: The answer's length: the bytes of a `ModelInfo`, or the number of a frame's detections.
    count: int
    #: For a tiled frame, how many of them each view has.
    view_counts: tuple[int, ...] = ()
    #: Whether so many processes use the worker that they have no core to spare.
    crowded: bool = False


def encode_success(count: int, view_counts: Sequence[int] = (), crowded: bool = False) -> bytes:
    """Return the packet of a `SuccessReply`. The usual one is written by hand, since there is one for every frame."""
    if view_counts:
        return json.dumps({"count": count, "view_counts": view_counts, "crowded": crowded}).encode()
    return b'{"count": %d, "crowded": %d}' % (count, crowded)


class ErrorCode(str, Enum):
    """The classes of error that pass from one process to another."""

    INPUT = "input"
    GPU_UNAVAILABLE = "gpu_unavailable"
    BACKEND = "backend"
    WORKER_FAULT = "worker_fault"
    MODEL_CHANGED = "model_changed"
    RESOURCE = "resource"
    NOT_MAPPED = "not_mapped"
    OTHER = "other"


# A subclass comes before its base.
_ERROR_CLASSES: dict[ErrorCode, type[DetectorError]] = {
    ErrorCode.INPUT: InputError,
    ErrorCode.GPU_UNAVAILABLE: GpuUnavailableError,
    ErrorCode.BACKEND: BackendError,
    ErrorCode.WORKER_FAULT: WorkerFaultError,
    ErrorCode.MODEL_CHANGED: ModelChangedError,
    ErrorCode.RESOURCE: ResourceError,
    ErrorCode.NOT_MAPPED: MemoryNotMappedError,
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
        view_counts = tuple(fields.get("view_counts", ()))
        for each in (count, *view_counts):
            if not isinstance(each, int) or each < 0:
                raise ValueError(f"{each!r} is no count")
        if view_counts and sum(view_counts) != count:
            raise ValueError(f"the views' counts do not add up to {count}")
        return SuccessReply(count, view_counts, bool(fields.get("crowded")))
    except DECODING_ERRORS as error:
        raise UnreadableReplyError(error) from None
