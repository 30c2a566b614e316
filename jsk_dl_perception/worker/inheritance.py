"""What a worker inherits from the client that starts it, and how later clients are kept from paying for that.

The supervisor undoes what a process may undo: soft limits, the I/O class and, as clients come, a narrow set of cores
and a nice value. What cannot be undone is part of the worker's identity, so other clients start a worker of their own.
"""

import ctypes
import os
import platform
import re
import resource
import sys
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress

# They decide which libraries, which GPU and which limits a worker gets.
_WORKER_VARIABLES = re.compile(
    r"CUDA_(DEVICE_ORDER|HOME|PATH|VISIBLE_DEVICES)|CUDNN_.*|CUPY_.*|CONDA_PREFIX|JSK_DL_TIMEOUT_SCALE|PYTHONHOME"
)
# So do these lists of paths. Each has the characters that separate its entries.
_SEARCH_PATHS = {"LD_LIBRARY_PATH": "[:;]", "LD_PRELOAD": "[: ]", "PYTHONPATH": ":"}

_UNLIMITED = sys.maxsize
# As much as a worker can use. Above that, a user's services and terminals differ, and must still share a worker.
_WANTED_LIMITS = {
    resource.RLIMIT_AS: _UNLIMITED,
    resource.RLIMIT_CPU: _UNLIMITED,
    resource.RLIMIT_DATA: _UNLIMITED,
    resource.RLIMIT_FSIZE: _UNLIMITED,
    resource.RLIMIT_NOFILE: 4096,
    resource.RLIMIT_NPROC: 4096,
    resource.RLIMIT_STACK: 8 << 20,
}
# Neither Python nor the C library has a function for this system call.
_IOPRIO_SET = {"x86_64": 251, "aarch64": 30}
_IOPRIO_WHO_PROCESS = 1
_IOPRIO_DEFAULT = 0


def lasting_inheritance(environment: Mapping[str, str]) -> list[object]:
    """Return what a worker would have for life if this thread started it, in a form that can be compared."""
    variables = sorted((name, value) for name, value in environment.items() if _WORKER_VARIABLES.fullmatch(name))
    search_paths = [_effective_entries(re.split(at, environment.get(name, ""))) for name, at in _SEARCH_PATHS.items()]
    limits = [min(_limits(kind)[1], wanted) for kind, wanted in _WANTED_LIMITS.items()]
    # A policy from `chrt` is not passed round like a nice value: others' work must not run in real time.
    policy = (os.sched_getscheduler(0), os.sched_getparam(0).sched_priority)
    return [variables, search_paths, limits, policy, _lasting_nice_value()]


def _effective_entries(entries: Iterable[str]) -> list[str]:
    """Return a search path without the entries in which nothing can be found. Each import of OpenCV adds some."""
    effective = []
    for entry in filter(None, entries):
        # Only the loader knows where a bare name or `$ORIGIN` leads.
        if not os.path.isabs(entry) or "$" in entry:
            effective.append(entry)
        elif os.path.exists(entry):
            effective.append(os.path.realpath(entry))
    return list(dict.fromkeys(effective))


def _lasting_nice_value() -> int:
    """Return this thread's nice value if it is above 0 and may not be lowered to that, or else 0."""
    nice_value = os.getpriority(os.PRIO_PROCESS, 0)
    if nice_value <= 0:
        return 0
    permitted = threading.Event()

    def try_to_lower() -> None:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, 0)
            permitted.set()

    # Capabilities, limits and namespaces all have a say. Each thread has its own value, so a spare one can try.
    thread = threading.Thread(target=try_to_lower, name="nice", daemon=True)
    with suppress(RuntimeError):
        thread.start()
        thread.join()
    return 0 if permitted.is_set() else nice_value


def _limits(kind: int) -> tuple[int, ...]:
    """Return the soft and the hard limit, as numbers that can be compared."""
    return tuple(_UNLIMITED if limit == resource.RLIM_INFINITY else limit for limit in resource.getrlimit(kind))


def reset_limits() -> None:
    """Raise this process's soft limits as far as a worker needs and may, and give it the default I/O class."""
    for kind, wanted in _WANTED_LIMITS.items():
        soft, hard = _limits(kind)
        limits = (max(soft, min(wanted, hard)), hard)
        new_soft, new_hard = (resource.RLIM_INFINITY if limit == _UNLIMITED else limit for limit in limits)
        resource.setrlimit(kind, (new_soft, new_hard))
    if system_call := _IOPRIO_SET.get(platform.machine()):
        ctypes.CDLL(None).syscall(system_call, _IOPRIO_WHO_PROCESS, 0, _IOPRIO_DEFAULT)


def match_client(client_id: int, worker_ids: Iterable[int]) -> None:
    """Give this process and its workers the cores and the priority of a client's process, where those are better.

    So a worker whose clients are all pinned, or all nice, stays so. A client in another PID namespace has the id 0.
    """
    with suppress(OSError):
        own_cores = os.sched_getaffinity(0)
        own_nice_value = os.getpriority(os.PRIO_PROCESS, 0)
        # A client that cannot be seen is taken to be like the first process of the machine or the container.
        cores = own_cores | os.sched_getaffinity(client_id or 1)
        nice_value = min(own_nice_value, os.getpriority(os.PRIO_PROCESS, client_id or 1))
        if (cores, nice_value) == (own_cores, own_nice_value):
            return
        done: set[int] = set()
        for worker_id in worker_ids:
            # Both belong to each thread, and the worker may be starting more threads.
            while threads := set(map(int, os.listdir(f"/proc/{worker_id}/task"))) - done:
                for thread in threads:
                    _schedule(thread, cores, nice_value)
                done |= threads
        _schedule(0, cores, nice_value)


def _schedule(thread: int, cores: set[int], nice_value: int) -> None:
    # The thread may have ended, and a nice value below 0 may be forbidden.
    with suppress(OSError):
        os.sched_setaffinity(thread, cores)
        os.setpriority(os.PRIO_PROCESS, thread, nice_value)
