"""Child processes: starting and stopping them, and running work that may crash or hang in one."""

import ctypes
import json
import os
import select
import signal
import site
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

from jsk_dl_perception.errors import InputError

PACKAGE_PARENT = Path(os.path.abspath(__file__)).parents[1]
#: How often a parent looks for a hang.
TICK_SECONDS = 0.2
#: How much of the end of a child's output to keep for `last_output_line`.
QUOTED_OUTPUT_BYTES = 2000
#: One JSON object from a child.
Report = dict[str, Any]
_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
# Conda's Python 3.10 has no `os.memfd_create`.
_memfd_create = ctypes.CDLL(None, use_errno=True).memfd_create
# The descriptor gets its owner within the call, so that no KeyboardInterrupt can come between the two and leak it.
_memfd_create.restype = partial(FileIO, mode="r+")
# The current folder leaves the search path first. With `-m`, a file of the user's could hide a module.
_CALL_MAIN = (
    "import sys; sys.path[:] = filter(None, sys.path); import importlib; "
    "importlib.import_module(sys.argv[1]).main(*sys.argv[2:])"
)


def child_environment() -> dict[str, str]:
    """Return the environment in which a child imports this copy of the package, however this process found it."""
    search = [] if str(PACKAGE_PARENT) in site.getsitepackages() else [str(PACKAGE_PARENT)]
    search += [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search), "OPENBLAS_NUM_THREADS": "1"}


def start_child(
    module: str, *arguments: object, env: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Start a Python process that calls `main` of a module with the arguments, as text. `options` go to Popen."""
    command = [sys.executable, "-c", _CALL_MAIN, module, *map(str, arguments)]
    return subprocess.Popen(command, env=env or child_environment(), stdin=subprocess.DEVNULL, **options)


def stop_child(process: subprocess.Popen[bytes], seconds: float, number: int = signal.SIGKILL) -> int | None:
    """Signal a child and return its return code, or None if it has not ended in time, as when stuck in the driver."""
    process.send_signal(number)
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode


class RunningTime:
    """Measures the time in which this process ran, so that a suspended run or a paused container is no hang."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def lap(self) -> float:
        """Return the seconds since the last call, which must have been at most TICK_SECONDS of running time ago."""
        before = self._last
        self._last = time.monotonic()
        return min(self._last - before, 2 * TICK_SECONDS)


class MonitoredChild:
    """A child that runs work which may crash or hang, and reports its progress. Use it in a `with` block.

    Its `main` gets one more argument, before the others, from which it makes a `Reporter`.
    """

    def __init__(self, module: str, *arguments: object, pass_fds: Sequence[int] = (), **options: Any) -> None:
        self._reader, writer = os.pipe()
        try:
            self.process = start_child(
                module, f"{os.getpid()}:{writer}", *arguments, pass_fds=[writer, *pass_fds], **options
            )
        except BaseException:
            os.close(self._reader)
            raise
        finally:
            os.close(writer)
        self._limit: float | None = None
        self._waited = 0.0

    def set_time_limit(self, seconds: float | None) -> None:
        """Count the child as hung unless this is called again within `seconds`. None lifts the limit."""
        self._limit = None if seconds is None else seconds * timeout_scale()
        self._waited = 0.0

    def reports(self) -> Iterator[Report]:
        """Yield the child's reports until it ends. Raises TimeoutError, which says `hung for N s`, at the limit."""
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        clock = RunningTime()
        unfinished = b""
        while self._limit is None or self._waited <= self._limit:
            readable = poll.poll(TICK_SECONDS * 1000)
            self._waited += clock.lap()
            if readable:
                data = os.read(self._reader, 1 << 16)
                if not data:
                    return
                *lines, unfinished = (unfinished + data).split(b"\n")
                yield from map(json.loads, lines)
        raise TimeoutError(f"hung for {self._limit:.3g} s")

    def __enter__(self) -> "MonitoredChild":
        return self

    def __exit__(self, *_: object) -> None:
        """Kill the child, unless it has ended."""
        stop_child(self.process, 1)
        os.close(self._reader)


class Reporter:
    """The child's side of a `MonitoredChild`. Once it exists, the child ends with its parent."""

    def __init__(self, argument: str) -> None:
        parent, self._pipe = map(int, argument.split(":"))
        die_with_parent(parent)

    def send(self, report: Report) -> None:
        """Send one report to the parent."""
        with open(self._pipe, "w", closefd=False) as pipe:
            print(json.dumps(report), file=pipe)


def die_with_parent(parent: int) -> None:
    """Have the kernel end this process when its parent ends, even while it is stuck inside a library."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def open_memory_file(name: str) -> FileIO:
    """Return a new memory file, which can be sealed. Raises OSError."""
    try:
        file: FileIO = _memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    except ValueError:
        # FileIO has refused the -1 that stands for a failure.
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno())) from None
    return file


def memory_file(name: str) -> int:
    """Return the descriptor of a new memory file, which the caller must close. Raises OSError."""
    with open_memory_file(name) as file:
        return os.dup(file.fileno())


def describe_exit(code: int) -> str:
    """Return a child's return code in words."""
    return f"ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"ended with status {code}"


def last_output_line(output: bytes) -> str:
    """Return `: ` and the last line that a child printed, to end a message with, or nothing."""
    # The output is only quoted, and may have been cut inside a character.
    line = output.decode(errors="replace").strip("=\n\t ").rpartition("\n")[2].strip()
    return f": {line[:700]}" if line else ""


def timeout_scale() -> float:
    """Return the factor on every limit after which a process counts as hung. Raises InputError for a bad one."""
    given = os.environ.get("JSK_DL_TIMEOUT_SCALE") or "1"
    with suppress(ValueError):
        if 0 < float(given) <= 1e6:
            return float(given)
    raise InputError(f"JSK_DL_TIMEOUT_SCALE must be a number above 0 and up to a million, not {given!r}")
