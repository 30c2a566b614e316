"""Where a worker listens: one socket for each user, device, package version and environment."""

import fcntl
import hashlib
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import __version__
from ..errors import DetectorError

PACKAGE_PARENT = Path(os.path.abspath(__file__)).parents[2]
# They decide which libraries and which GPU a worker gets.
_VARIABLES = ("CUDA_DEVICE_ORDER", "CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "PYTHONPATH")
_LONGEST_SOCKET_PATH = 107


def socket_path(device: str) -> Path:
    """The socket of the worker that this process would start for a device."""
    identity = [__version__, str(PACKAGE_PARENT), sys.prefix, sys.version, *map(os.environ.get, _VARIABLES)]
    return (
        _runtime_folder() / f"{device.replace(':', '')}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}.sock"
    )


def _runtime_folder() -> Path:
    # Not XDG_RUNTIME_DIR or TMPDIR: they differ between a user's services and terminals, which must share a worker.
    private = f"jsk_dl-{os.getuid()}"
    given = os.environ.get("JSK_DL_RUNTIME_DIR")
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


@contextmanager
def locked(path: Path) -> Iterator[str]:
    """Hold the lock under which a socket is created, connected to and removed. Yields the socket's address."""
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield str(path) if len(bytes(path)) <= _LONGEST_SOCKET_PATH else f"/proc/self/fd/{folder}/{path.name}"
    finally:
        # A fork in another thread may hold a copy of the descriptor, so closing alone would not unlock it.
        fcntl.flock(folder, fcntl.LOCK_UN)
        os.close(folder)
