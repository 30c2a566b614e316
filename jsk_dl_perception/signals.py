"""SIGINT and SIGTERM: one orderly stop, which further signals cannot spoil and nothing can hold up for long."""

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
_CLOSING_SECONDS = 10.0


class _State:
    stopping = pending = False
    shields = 0


#: What must be called for the output files to be whole. Any thread may call them, more than once.
CLEANUP_CALLBACKS: set[Callable[[], None]] = set()


def stop_requested() -> bool:
    """Whether a signal has come. An interrupt inside a library may come out as any error."""
    return _State.stopping


@contextmanager
def defer_stop() -> Iterator[None]:
    """Put a stop off until the end of the block. It is for the main thread."""
    _State.shields += 1
    try:
        yield
    finally:
        _State.shields -= 1
        if _State.pending and not _State.shields:
            _State.pending = False
            raise KeyboardInterrupt


def run_until_stopped(body: Callable[[], int], status: int) -> int:
    """The status that `body` gives, or `status` if a signal has raised KeyboardInterrupt in it."""
    reader, writer = os.pipe2(os.O_CLOEXEC)
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    threading.Thread(target=_enforce, args=(reader, status), name="stop", daemon=True).start()
    try:
        try:
            # Also in a script's background job, which starts with SIGINT ignored.
            for number in _SIGNALS:
                signal.signal(number, _stop)
            return body()
        finally:
            _State.shields += 1
    except BaseException:
        if _State.stopping:
            return status
        raise
    finally:
        _close()
        # At exit Python would wait for a reader that never comes, and by then no thread could end it.
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)


def _stop(*_: object) -> None:
    # On Ctrl-C the terminal and launch may each send one, and people press it twice.
    if _State.stopping:
        return
    _State.stopping = True
    # An interrupt that lands in a destructor is printed and lost. `_enforce` then does its work.
    sys.unraisablehook = lambda _: None
    if _State.shields:
        _State.pending = True
    else:
        raise KeyboardInterrupt


def _close() -> None:
    for close in list(CLEANUP_CALLBACKS):
        with suppress(Exception):
            close()


def _enforce(reader: int, status: int) -> None:
    """End a process whose main thread is stuck where Python handles no signal, as in reading a dead camera."""
    os.read(reader, 1)
    time.sleep(_GRACE_SECONDS)
    closing = threading.Thread(target=_close, daemon=True)
    closing.start()
    closing.join(_CLOSING_SECONDS)
    os._exit(status)
