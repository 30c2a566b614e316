"""Reaching the worker of a device. The supervisor, and with it the worker, is started if need be."""

import os
import signal
import socket
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from jsk_dl_perception.processes import last_output_line, start_child, stop_child, timeout_scale
from jsk_dl_perception.worker.protocol import (
    WorkerFaultError,
    peer_process_id,
    resource_error,
    socket_path,
    try_connect,
)
from jsk_dl_perception.worker.supervisor.spare import wants_spare

_SUPERVISOR_MODULE = "jsk_dl_perception.worker.supervisor.main"
_START_TRIES = 3


def connect(device: str, environment: Mapping[str, str], last_path: Path | None = None) -> tuple[socket.socket, Path]:
    """Connect to the worker for `cpu` or `cuda:N`, and return the connection and the socket's path.

    The worker at `last_path` is taken while it is there. Raises WorkerFaultError if none can be started or reached,
    or ResourceError. No lock is taken, so a client that stalls here holds up no other.
    """
    path = last_path
    output = b""
    try:
        if path and path.exists() and (connection := try_connect(path)):
            return connection, path
        # Looked up anew, since this thread's priority or limits may not be those that led to the last one.
        path = socket_path(device, environment)
        if connection := try_connect(path):
            return connection, path
        for _ in range(_START_TRIES):
            output = _start_supervisor(device, path, environment)
            if connection := try_connect(path):
                return connection, path
    except OSError as error:
        if shortage := resource_error(error):
            raise shortage from None
        output = str(error).encode()
    raise WorkerFaultError(f"cannot start or reach the {device} worker at {path}{last_output_line(output)}")


def _start_supervisor(device: str, path: Path, environment: Mapping[str, str]) -> bytes:
    """Start a supervisor, wait until it listens or has failed, and return the errors that it has printed."""
    # A bad value is refused here, where the error reaches the user.
    timeout_scale()
    wants_spare(device)
    with start_child(
        _SUPERVISOR_MODULE,
        device,
        path,
        env=environment,
        cwd="/",
        # Linux's autogroups give each session one thread's share of the cores. That speeds up the GPU's worker, which
        # serves on one thread, and slows down the CPU's.
        start_new_session=device != "cpu",
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    ) as launcher:
        try:
            return launcher.communicate()[1]
        finally:
            # The supervisor itself is a fork of this process, and goes on.
            stop_child(launcher, 1)


def resume_supervisor(connection: socket.socket) -> None:
    """Let a supervisor that a signal has stopped go on. It watches the worker, and only its clients can watch it."""
    with suppress(OSError):
        pid = peer_process_id(connection)
        # The state follows the process's name, which is in brackets.
        is_stopped = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].startswith(b" T")
        if is_stopped and _SUPERVISOR_MODULE.encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
            os.kill(pid, signal.SIGCONT)
