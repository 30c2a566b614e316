"""Where a worker listens: one socket for each user, device, version of the package and environment."""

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
_WORKER_VARIABLES = re.compile(
    r"CUDA_(DEVICE_ORDER|HOME|PATH|VISIBLE_DEVICES)|CUDNN_.*|CUPY_.*|CONDA_PREFIX|JSK_DL_TIMEOUT_SCALE"
    r"|LD_LIBRARY_PATH|LD_PRELOAD|PYTHONHOME|PYTHONPATH"
)
_MAX_SOCKET_PATH_BYTES = 107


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
