"""A connection to a device's worker, which is started if there is none."""

import os
import site
import socket
import subprocess
import sys
from pathlib import Path

from .address import PACKAGE_PARENT, locked, socket_path
from .protocol import WorkerFaultError


def connect(device: str) -> socket.socket:
    """Connect to the worker for `cpu` or `cuda:N`."""
    path = socket_path(device)
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        with locked(path) as address:
            try:
                connection.connect(address)
            except (ConnectionRefusedError, FileNotFoundError):
                path.unlink(missing_ok=True)
                # The socket listens before the supervisor runs, so that nobody has to poll for it.
                with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                    listener.bind(address)
                    listener.listen(socket.SOMAXCONN)
                    connection.connect(address)
                    _start_supervisor(device, path, listener)
    except OSError as error:
        connection.close()
        raise WorkerFaultError(f"cannot start or reach the {device} worker at {path}: {error}") from None
    return connection


def _start_supervisor(device: str, path: Path, listener: socket.socket) -> None:
    # This copy of the package must be the one that the worker imports, however this process found it.
    search = [] if str(PACKAGE_PARENT) in site.getsitepackages() else [str(PACKAGE_PARENT)]
    search += [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    started = subprocess.run(
        [sys.executable, "-m", f"{__package__}.supervisor", device, str(path), str(listener.fileno())],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(search), "OPENBLAS_NUM_THREADS": "1"},
        cwd="/",
        pass_fds=[listener.fileno()],
        # Its own session spares it the Ctrl-C that is meant for one of its clients.
        start_new_session=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        check=False,
    )
    if started.returncode:
        raise ChildProcessError(started.stderr.decode(errors="replace").strip()[-500:])
