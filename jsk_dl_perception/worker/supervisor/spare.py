"""When the supervisor has a spare worker: the process that takes over after a fault, with its libraries loaded."""

import math
import os
import select
import time

from jsk_dl_perception.engines.backends import fallback_order
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.worker.faults import FORGET_SECONDS, Blocklist, back_off
from jsk_dl_perception.worker.supervisor.worker_process import WorkerProcess

# It starts this long after a model has loaded, so that it takes no core from the first frames.
_START_DELAY_SECONDS = 0.2


def wants_spare(device: str) -> bool:
    """Return whether a device's worker gets a spare. Raises InputError if the environment's choice is unclear."""
    given = os.environ.get("JSK_DL_SPARE_WORKER", "")
    if given not in ("", "0", "1"):
        raise InputError(f"JSK_DL_SPARE_WORKER must be 0 or 1, not {given!r}")
    # The CPU has no errors that need a new process, and a spare would worsen the usual cause: a lack of memory.
    return given == "1" if given else not fallback_order(device)[0].is_last_resort


class Spare:
    """Starts the spare once the worker has a model, and again, after a back-off, if it ends. It is never a fault."""

    def __init__(self, device: str, poll: select.poll) -> None:
        """The process's output is registered with `poll`, and `read_output` must be called when it can be read."""
        self.process: WorkerProcess | None = None
        self._device = device
        self._poll = poll
        self._is_wanted = wants_spare(device)
        # Those on which the present worker has loaded a model.
        self._backend_names: list[str] = []
        self._start_at = -math.inf
        self._failures = 0
        self._retry_at = -math.inf

    def model_loaded(self, backend_name: str) -> None:
        """Take note of a back end that works, whose libraries the spare should have."""
        self._start_at = max(self._start_at, time.monotonic() + _START_DELAY_SECONDS)
        if backend_name not in self._backend_names:
            self._backend_names.append(backend_name)
            if self.process:
                self.process.preload(backend_name)

    def start_if_due(self) -> None:
        """Start the spare, unless there is one or it is too early."""
        if self.process or not (self._is_wanted and self._backend_names) or time.monotonic() < self._start_at:
            return
        try:
            self.process = WorkerProcess(self._device, blocklist=None)
        except OSError:
            self._record_failure()
            return
        self._poll.register(self.process.output_pipe, select.POLLIN)
        for backend_name in self._backend_names:
            self.process.preload(backend_name)

    def read_output(self) -> None:
        """Read what the spare has printed, and notice if it has ended."""
        if self.process and self.process.read_output():
            self.stop()
            self._record_failure()

    def promote(self, blocklist: Blocklist) -> WorkerProcess | None:
        """Make the spare the worker, and return it. Return None if there is none, or it does not answer."""
        self._backend_names = []
        if not (self.process and self.process.promote(blocklist)):
            self.stop()
            return None
        return self._release()

    def stop(self) -> None:
        """End the spare, if there is one."""
        if process := self._release():
            process.kill()

    def _release(self) -> WorkerProcess | None:
        process = self.process
        self.process = None
        if process:
            self._poll.unregister(process.output_pipe)
        return process

    def _record_failure(self) -> None:
        now = time.monotonic()
        self._failures = self._failures + 1 if now < self._retry_at + FORGET_SECONDS else 1
        self._retry_at = now + back_off(self._failures)
        self._start_at = self._retry_at
