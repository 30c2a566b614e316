"""Graceful shutdown on SIGINT and SIGTERM: further signals are ignored, and a stuck process is ended."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_GRACE_SECONDS = 1.5
# A file that opens is worth more than a prompt exit, but a dead disk must not make the process immortal.
_CLEANUP_SECONDS = 10.0


class _State:
    stop_requested = False
    #: How many `defer_stop` blocks are open, and whether a signal came inside one.
    deferrals = 0
    interrupt_pending = False


#: Callbacks that finish the output files before the process ends. Any thread may call them, more than once.
CLEANUP_CALLBACKS: set[Callable[[], None]] = set()


def stop_requested() -> bool:
    """Return whether a signal has come. An interrupt inside a library may come out as any error."""
    return _State.stop_requested


@contextmanager
def defer_stop() -> Iterator[None]:
    """Hold back the KeyboardInterrupt of a signal until the block ends. It is for the main thread."""
    _State.deferrals += 1
    try:
        yield
    finally:
        _State.deferrals -= 1
        if _State.interrupt_pending and not _State.deferrals:
            _State.interrupt_pending = False
            raise KeyboardInterrupt


def run_until_stopped(body: Callable[[], int], status: int) -> int:
    """Run `body` and return its exit status, or `status` if a signal has interrupted it."""
    reader, writer = os.pipe2(os.O_CLOEXEC)
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    threading.Thread(target=_force_exit, args=(reader, status), name="stop", daemon=True).start()
    try:
        try:
            # Also in a script's background job, which starts with SIGINT ignored.
            for number in _SIGNALS:
                signal.signal(number, _on_signal)
            return body()
        finally:
            _State.deferrals += 1
    except BaseException:
        if _State.stop_requested:
            return status
        raise
    finally:
        _run_cleanup()
        # At exit Python would wait for a reader that never comes, and by then no thread could end it.
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)


def _on_signal(*_: object) -> None:
    # On Ctrl-C the terminal and launch may each send one, and people press it twice.
    if _State.stop_requested:
        return
    _State.stop_requested = True
    # An interrupt that lands in a destructor is printed and lost. `_force_exit` then does its work.
    sys.unraisablehook = lambda _: None
    if _State.deferrals:
        _State.interrupt_pending = True
    else:
        raise KeyboardInterrupt


def _run_cleanup() -> None:
    for callback in list(CLEANUP_CALLBACKS):
        with suppress(Exception):
            callback()


def _force_exit(reader: int, status: int) -> None:
    """End a process whose main thread is stuck where Python handles no signal, as in reading a dead camera."""
    os.read(reader, 1)
    time.sleep(_GRACE_SECONDS)
    cleanup = threading.Thread(target=_run_cleanup, daemon=True)
    cleanup.start()
    cleanup.join(_CLEANUP_SECONDS)
    os._exit(status)
