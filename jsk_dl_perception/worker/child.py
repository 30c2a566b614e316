"""The worker process, as its supervisor sees it."""

import json
import mmap
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

from ..processes import how_it_ended, last_words, memory_file
from .faults import Bars
from .watchdog import PAGE_BYTES, Watchdog

TICK_SECONDS = 0.2
_KEPT_OUTPUT = 2000


class Child:
    """The engine process, its watchdog, and the end of what it has printed."""

    def __init__(self, device: str, bars: Bars) -> None:
        self.control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.output, writer = os.pipe()
        page = memory_file("jsk_dl_watchdog")
        os.ftruncate(page, PAGE_BYTES)
        self.watchdog = Watchdog(mmap.mmap(page, 0))
        self._printed, self._looked_at, self._was_stopped = b"", time.monotonic(), False
        arguments = device, os.getpid(), theirs.fileno(), page, json.dumps(bars)
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.server", *map(str, arguments)],
            pass_fds=[theirs.fileno(), page],
            stdout=writer,
            stderr=writer,
        )
        theirs.close()
        os.close(writer)
        os.close(page)

    def read_output(self) -> bool:
        """Keep what it printed. False once it has ended."""
        printed = os.read(self.output, 1 << 16)
        self._printed = (self._printed + printed)[-_KEPT_OUTPUT:]
        return bool(printed)

    def trouble(self) -> str | None:
        """How it has stopped making progress, if it has. To be called at least once a tick."""
        now = time.monotonic()
        if now - self._looked_at < TICK_SECONDS / 2:
            return None
        # Time in which this process did not run either, as in a paused container, is not the worker's fault.
        elapsed, self._looked_at = min(now - self._looked_at, 2 * TICK_SECONDS), now
        state = os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        stopped = state is not None and state.si_code == os.CLD_STOPPED
        if stopped and self._was_stopped:
            return "was stopped by a signal"
        self._was_stopped = stopped
        limit = self.watchdog.overdue(elapsed)
        return f"hung for {limit:.3g} s" if limit else None

    def stop(self) -> tuple[int | None, str, str]:
        """End it. Gives its return code, how it ended, and its last words."""
        # It holds nothing that the kernel does not free, and a teardown of CUDA can hang or abort.
        self._process.kill()
        # Waiting lets the next worker have its GPU memory, but one that is stuck in the driver never ends.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self.control.close()
        os.close(self.output)
        code = self._process.returncode
        return code, "cannot be ended" if code is None else how_it_ended(code), last_words(self._printed)
