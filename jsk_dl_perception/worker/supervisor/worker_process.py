"""A worker, as its supervisor sees it: starting it, noticing its faults, and ending it."""

import json
import mmap
import os
import select
import socket
import time
from contextlib import ExitStack, suppress
from enum import Enum, auto
from typing import NamedTuple

from jsk_dl_perception.processes import (
    QUOTED_OUTPUT_BYTES,
    TICK_SECONDS,
    RunningTime,
    describe_exit,
    last_output_line,
    open_memory_file,
    start_child,
)
from jsk_dl_perception.worker.faults import PAGE_BYTES, Blocklist, Watchdog
from jsk_dl_perception.worker.protocol import receive, send

SERVER_MODULE = "jsk_dl_perception.worker.server.main"
_SPARE_MODULE = "jsk_dl_perception.worker.server.spare"
# Waiting for a killed worker lets the next one have its GPU memory, but one that is stuck in the driver never ends.
_KILL_SECONDS = 2.0
_KILL_POLL_SECONDS = 0.002
# A spare that is still loading its libraries may answer in this time. Otherwise it is taken to hang.
_PROMOTION_SECONDS = 1.5


class FaultKind(Enum):
    """How a worker has failed."""

    EXITED = auto()
    STOPPED = auto()
    HUNG = auto()


class Fault(NamedTuple):
    """A failure of the worker."""

    kind: FaultKind
    #: The time limit that a hung worker has overrun.
    limit_seconds: float = 0.0


class WorkerProcess:
    """A running worker, with its watchdog and the end of what it has printed."""

    def __init__(self, device: str, blocklist: Blocklist | None) -> None:
        """Start the worker, or without a blocklist a spare. Raises OSError, and then leaves nothing open."""
        self._device = device
        self._output = b""
        self._clock = RunningTime()
        self._unchecked_seconds = 0.0
        self._was_stopped = False
        with ExitStack() as close_always, ExitStack() as close_on_failure:
            self.control, worker_control = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            close_on_failure.enter_context(self.control)
            close_always.enter_context(worker_control)
            #: The connection on which its loading thread speaks to the `CompiledModelStore`.
            self.store, worker_store = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            close_on_failure.enter_context(self.store)
            close_always.enter_context(worker_store)
            self.output_pipe, output_writer = os.pipe()
            close_on_failure.callback(os.close, self.output_pipe)
            close_always.callback(os.close, output_writer)
            page = close_always.enter_context(open_memory_file("jsk_dl_watchdog"))
            page.truncate(PAGE_BYTES)
            self.watchdog = Watchdog(close_on_failure.enter_context(mmap.mmap(page.fileno(), 0)))
            descriptors = [worker_control.fileno(), page.fileno(), worker_store.fileno()]
            self._process = start_child(
                _SPARE_MODULE if blocklist is None else SERVER_MODULE,
                device,
                os.getpid(),
                *descriptors,
                *([] if blocklist is None else [json.dumps(blocklist)]),
                env=os.environ,
                pass_fds=descriptors,
                stdout=output_writer,
                stderr=output_writer,
            )
            close_on_failure.pop_all()
        self.process_id = self._process.pid

    def preload(self, backend_name: str) -> None:
        """Have a spare load the libraries of a back end."""
        # If it has ended, its output shows that.
        with suppress(OSError):
            send(self.control, json.dumps({"backend": backend_name}).encode())

    def promote(self, blocklist: Blocklist) -> bool:
        """Tell a spare to serve, and return whether it has answered in time."""
        poll = select.poll()
        poll.register(self.control, select.POLLIN)
        with suppress(OSError):
            send(self.control, json.dumps({"blocklist": blocklist}).encode())
            return not self._is_stopped() and bool(poll.poll(_PROMOTION_SECONDS * 1000) and receive(self.control))
        return False

    def read_output(self) -> Fault | None:
        """Keep what the worker has printed. Return a fault if it has ended."""
        printed = os.read(self.output_pipe, 1 << 16)
        self._output = (self._output + printed)[-QUOTED_OUTPUT_BYTES:]
        return None if printed else Fault(FaultKind.EXITED)

    def check_progress(self) -> Fault | None:
        """Return a fault if the worker has been stopped or has hung. It must be called at least once a tick."""
        self._unchecked_seconds += self._clock.lap()
        if self._unchecked_seconds < TICK_SECONDS / 2:
            return None
        elapsed_seconds = self._unchecked_seconds
        self._unchecked_seconds = 0.0

        is_stopped = self._is_stopped()
        # Twice, since after a pause of both processes this one may go on first.
        if is_stopped and self._was_stopped:
            return Fault(FaultKind.STOPPED)
        self._was_stopped = is_stopped
        limit_seconds = self.watchdog.overrun_limit(elapsed_seconds)
        return Fault(FaultKind.HUNG, limit_seconds) if limit_seconds else None

    def kill(self) -> int | None:
        """End the worker, and return its return code, or None if it does not end."""
        # It holds nothing that the kernel does not free, and a teardown of CUDA can hang or abort.
        self._process.kill()
        # Popen's own wait would look only every 50 ms, during which no frame flows.
        deadline = time.monotonic() + _KILL_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(_KILL_POLL_SECONDS)
        self.control.close()
        self.store.close()
        os.close(self.output_pipe)
        return self._process.returncode

    def describe(self, fault: Fault) -> str:
        """Return, after `kill`, how the worker has failed and what it was doing."""
        tasks = self.watchdog.suspected_tasks()
        during = f" while {' and '.join(tasks)}" if tasks else ""
        worker = f"the {self._device} worker"
        if fault.kind is FaultKind.HUNG:
            return f"{worker} hung for {fault.limit_seconds:.3g} s{during}"
        if fault.kind is FaultKind.STOPPED:
            return f"{worker} was stopped by a signal{during}"
        code = self._process.returncode
        ending = "cannot be ended" if code is None else describe_exit(code)
        return f"{worker} {ending}{during}{last_output_line(self._output)}"

    def _is_stopped(self) -> bool:
        state = os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return state is not None and state.si_code == os.CLD_STOPPED
