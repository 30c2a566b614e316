"""Where a worker listens: one socket for each user, device, package version and environment."""

import fcntl
import hashlib
import os
import re
import socket
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.processes import PACKAGE_PARENT

# They decide which libraries, which GPU and which limits a worker gets.
_VARIABLES = re.compile(
    r"CUDA_(DEVICE_ORDER|HOME|PATH|VISIBLE_DEVICES)|CUDNN_.*|CUPY_.*|CONDA_PREFIX|JSK_DL_TIMEOUT_SCALE"
    r"|LD_LIBRARY_PATH|LD_PRELOAD|PYTHONHOME|PYTHONPATH"
)
_LONGEST_SOCKET_PATH = 107


def _read_edition() -> str:
    digest = hashlib.sha256()
    package = Path(__file__).parents[1]
    for path in sorted(path for path in package.rglob("*") if path.suffix in (".py", ".cu", ".cuh")):
        with suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


#: The package's code as this process imported it. Two commits can share a version number, so that will not do.
CODE_CHECKSUM = _read_edition()


def socket_path(device: str, environment: Mapping[str, str]) -> Path:
    """The socket of the worker that this process would start for a device, in this environment."""
    variables = sorted(item for item in environment.items() if _VARIABLES.fullmatch(item[0]))
    identity = repr([CODE_CHECKSUM, str(PACKAGE_PARENT), sys.prefix, sys.version, variables])
    name = f"{device.replace(':', '')}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}.sock"
    return _runtime_folder(environment.get("JSK_DL_RUNTIME_DIR")) / name


def _runtime_folder(given: str | None) -> Path:
    # Not XDG_RUNTIME_DIR or TMPDIR: they differ between a user's services and terminals, which must share a worker.
    private = f"jsk_dl-{os.getuid()}"
    candidates = [Path(given).expanduser(), Path(given, private).expanduser()] if given else [Path("/tmp", private)]
    for folder in candidates:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.lstat()
        except OSError as error:
            raise DetectorError(f"cannot create {folder}: {error.strerror}; set JSK_DL_RUNTIME_DIR") from None
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
            return folder.absolute()
    raise DetectorError(f"{folder} must be your own folder with mode 0700; change it, or set JSK_DL_RUNTIME_DIR")


def dial(path: Path) -> socket.socket | None:
    """A connection to the socket, or None if nobody listens on it."""
    with _opened(path) as (_, address), ExitStack() as unless_connected:
        connection = unless_connected.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        with suppress(ConnectionRefusedError, FileNotFoundError):
            connection.connect(address)
            unless_connected.pop_all()
            return connection
    return None


def listen(path: Path) -> socket.socket | None:
    """Create the socket, in place of a stale one. None if another process listens on it."""
    with locked(path) as address:
        if connection := dial(path):
            connection.close()
            return None
        path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        return listener


@contextmanager
def locked(path: Path) -> Iterator[str]:
    """Hold the lock under which supervisors create and remove their sockets. Yields the socket's address."""
    with _opened(path) as (folder, address):
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield address


@contextmanager
def _opened(path: Path) -> Iterator[tuple[int, str]]:
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield folder, str(path) if len(bytes(path)) <= _LONGEST_SOCKET_PATH else f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
