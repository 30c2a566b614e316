"""What the worker and the capability check need in order to run the package in processes of their own."""

import ctypes
import os
import signal
import site
import sys
from pathlib import Path

from jsk_dl_perception.errors import InputError

PACKAGE_PARENT = Path(os.path.abspath(__file__)).parents[1]
_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2


def child_environment() -> dict[str, str]:
    """The environment in which a child imports this copy of the package, however this process found it."""
    search = [] if str(PACKAGE_PARENT) in site.getsitepackages() else [str(PACKAGE_PARENT)]
    search += [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search), "OPENBLAS_NUM_THREADS": "1"}


def child_command(module: str, *arguments: object) -> list[str]:
    """Calls a module's `main` with the arguments. With `-m`, a file in the user's folder could hide a module."""
    code = f"import sys; sys.path[:] = filter(None, sys.path); from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-c", code, *map(str, arguments)]


def die_with_parent(parent: int) -> None:
    """Have the kernel end this process when its parent ends, even while it is stuck inside a library."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def memory_file(name: str) -> int:
    """The descriptor of a new file in memory, which can be sealed. Conda's Python 3.10 has no `os.memfd_create`."""
    descriptor = int(ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def describe_exit(code: int) -> str:
    """A child's return code, in words."""
    return f"ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"ended with status {code}"


def last_output_line(printed: bytes) -> str:
    """The end of a message about a child: the last line that it printed, or nothing."""
    line = printed.decode(errors="replace").strip("=\n\t ").rpartition("\n")[2].strip()
    return f": {line[:700]}" if line else ""


def timeout_scale() -> float:
    """The factor on every limit after which a process counts as hung."""
    given = os.environ.get("JSK_DL_TIMEOUT_SCALE") or "1"
    try:
        if 0 < float(given) <= 1e6:
            return float(given)
    except ValueError:
        pass
    raise InputError(f"JSK_DL_TIMEOUT_SCALE must be a number above 0 and up to a million, not {given!r}")
