"""A connection to a device's worker, which is started if there is none."""

import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..processes import last_words, timeout_scale
from .address import dial, socket_path
from .protocol import WorkerFaultError

_SUPERVISOR = f"{__package__}.supervisor"
_TRIES = 3


def connect(device: str, environment: Mapping[str, str]) -> socket.socket:
    """Connect to the worker for `cpu` or `cuda:N`. No lock is taken, so a client that stalls here holds up no other."""
    path, printed = socket_path(device, environment), b""
    try:
        if connection := dial(path):
            return connection
        for _ in range(_TRIES):
            printed = _start_supervisor(device, path, environment)
            if connection := dial(path):
                return connection
    except OSError as error:
        printed = str(error).encode()
    raise WorkerFaultError(f"cannot start or reach the {device} worker at {path}{last_words(printed)}")


def wake_supervisor(connection: socket.socket) -> None:
    """Let a supervisor that a signal has stopped go on. It watches the worker, and only its clients can watch it."""
    with suppress(OSError):
        pid, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        stopped = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].startswith(b" T")
        if stopped and _SUPERVISOR.encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
            os.kill(pid, signal.SIGCONT)


def _start_supervisor(device: str, path: Path, environment: Mapping[str, str]) -> bytes:
    """Return once a supervisor listens or has failed, with what it printed."""
    # A bad value is refused here, where the error reaches the user.
    timeout_scale()
    return subprocess.run(
        [sys.executable, "-m", _SUPERVISOR, device, str(path)],
        env=environment,
        cwd="/",
        # Its own session spares it the Ctrl-C that is meant for one of its clients.
        start_new_session=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        check=False,
    ).stderr
