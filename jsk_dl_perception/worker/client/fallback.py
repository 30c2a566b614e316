"""A model on the best rung that works: cuDNN in FP16, cuDNN in FP32, CUDA without cuDNN, the CPU."""

import logging
import math
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from jsk_dl_perception.doctor.explain import explain_failure
from jsk_dl_perception.engines.base import DetectionParams, EngineOptions, Result
from jsk_dl_perception.errors import BackendError, DetectorError, GpuUnavailableError
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.worker.client.client import Client, PendingRequest
from jsk_dl_perception.worker.faults import FORGET_SECONDS, back_off
from jsk_dl_perception.worker.messages import LoadRequest, ModelInfo
from jsk_dl_perception.worker.protocol import WorkerFaultError

_LOG = logging.getLogger(__name__)
# While the last rung is out no frame is answered, so trying it again can cost nothing.
_LONGEST_OUTAGE_SECONDS = 60.0


@dataclass(eq=False)
class _Rung:
    client: Client
    failure: BackendError | None = None
    failures: int = 0
    retry_at: float = -math.inf
    taken_at: float = math.inf
    longest_wait: float = math.inf

    def fail(self, error: BackendError) -> None:
        now = time.monotonic()
        self.failures = 1 if now - self.taken_at > FORGET_SECONDS else self.failures + 1
        self.retry_at = math.inf if error.lasting else now + min(back_off(self.failures), self.longest_wait)
        # Its traceback would keep a frame's memory.
        self.failure = BackendError(str(error), stack=error.stack)
        self.taken_at = math.inf
        self.client.rest()


@dataclass(frozen=True)
class ActiveBackend:
    """The rung in use. `fallback_reason` is why it is not the first, or None."""

    model_info: ModelInfo
    fallback_reason: str | None


@dataclass
class FaultLog:
    """Counts the workers that were lost with a model. Apart from the ladder, so that a dropped one is freed at once."""

    name: str
    count: int = 0

    def add(self, fault: WorkerFaultError) -> None:
        """Count and log one."""
        self.count += 1
        # As text, since a handler that keeps the record would keep the frame's memory with the error.
        _LOG.warning("%s. Loading %s again", str(fault), self.name)


class FallbackClient:
    """Steps down when a rung fails. While frames flow, it tries the rungs above again in the background."""

    def __init__(self, name: str, order: LoadRequest, device: str, cpu_fallback: bool) -> None:
        self._name = name
        self._device = device
        options = order.options
        self.faults = FaultLog(name)
        places = [] if device == "cpu" else [(device, each) for each in options.downward()]
        if device == "cpu" or cpu_fallback:
            places.append(("cpu", EngineOptions(cpu_threads=options.cpu_threads)))
        self._rungs = [_Rung(Client(where, replace(order, options=how), self.faults.add)) for where, how in places]
        self._rungs[-1].longest_wait = _LONGEST_OUTAGE_SECONDS
        self._current: _Rung | None = None
        self._climb_at = math.inf
        self._climbing = False
        self._held = False
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._explained: dict[tuple[str, ...], str] = {}
        self.active: ActiveBackend
        try:
            self._settle()
        except BaseException:
            self.close()
            raise

    def submit(self, frame: Frame, query: DetectionParams) -> PendingRequest:
        """Start on a frame, whose pixels the caller may then change. Every ticket must be collected."""
        if self._process != os.getpid():
            # A fork copies no thread, so none would release the lock or finish the climb.
            self._lock = threading.Lock()
            self._process = os.getpid()
            self._climbing = False
            self._plan_climb()
        rung = self._current or self._settle()
        if time.monotonic() >= self._climb_at:
            self._start_climbing()
        while True:
            try:
                return rung.client.submit(frame, query)
            except BackendError as error:
                rung = self._settle(rung.client, error)

    def collect(self, ticket: PendingRequest) -> Result:
        """Wait for a frame's detections. A frame that fails on one rung is run again on the next."""
        while True:
            try:
                return ticket.client.collect(ticket)
            except BackendError as error:
                # With no rung to go to, one bad frame must not cost the next ones.
                if ticket.client is self._rungs[-1].client:
                    raise DetectorError(str(error)) from None
                self._settle(ticket.client, error)
            ticket = self.submit(ticket.frame, ticket.query)

    def fix_backend(self) -> None:
        """Keep the rung that is in use: a frame that fails on it is an error. Call it before the first frame."""
        with self._lock:
            assert self._current
            for rung in self._rungs:
                if rung is not self._current:
                    rung.client.close()
            self._rungs = [self._current]
            self._climb_at = math.inf
            self._held = True

    def close(self) -> None:
        """Release the model. Threads that are waiting get a DetectorError."""
        for rung in self._rungs:
            rung.client.close()

    def _settle(self, failed: Client | None = None, error: BackendError | None = None) -> _Rung:
        """The rung to use, after leaving that of `failed` unless another thread has done so."""
        with self._lock:
            rungs = self._rungs
            if error and self._current and self._current.client is failed:
                rungs = rungs[rungs.index(self._current) :]
                self._current = None
                _fail(rungs, error)
            if self._current is None:
                return self._take(*(_first_that_loads(rungs) or self._give_up()))
            return self._current

    def _take(self, rung: _Rung, loaded: ModelInfo) -> _Rung:
        above = self._rungs[: self._rungs.index(rung)]
        backend = loaded.backend
        trouble = self._trouble(above) if above else None
        if trouble and backend.device == "cpu":
            _LOG.warning("%s cannot run on %s: %s. Using the CPU", self._name, self._device, trouble)
        elif trouble:
            _LOG.warning("%s cannot run on its first rung: %s. Using %s", self._name, trouble, backend.rung)
        _LOG.info("%s is ready on %s, rung %s: %s", self._name, backend.device, backend.rung, backend.summary)
        if backend.cpu_part:
            _LOG.log(logging.WARNING if backend.cpu_convolutions else logging.INFO, "%s", backend.cpu_part)
        rung.failure = None
        rung.taken_at = time.monotonic()
        self.active = ActiveBackend(loaded, trouble)
        self._current = rung
        self._plan_climb()
        return rung

    def _give_up(self) -> NoReturn:
        last = self._rungs[-1]
        if last.client.device == "cpu":
            raise DetectorError(f"{self._name} cannot run on the CPU: {self._trouble([last])}") from None
        reason = f"{self._name} cannot run on {self._device}: {self._trouble(self._rungs)}"
        raise DetectorError(reason + ". cpu_fallback is false, so the CPU is not used" * (not self._held)) from None

    def _trouble(self, rungs: Sequence[_Rung]) -> str:
        """What went wrong on these rungs, and where the machine is to blame, the cause and the remedy."""
        failures = [rung.failure for rung in rungs if rung.failure]
        text = "; ".join(dict.fromkeys(map(str, failures)))
        if not any(failure.stack for failure in failures):
            return text
        key = tuple(str(failure) for failure in failures if failure.stack)
        if key not in self._explained:
            self._explained = {key: explain_failure(rungs[0].client.device)}
        return f"{text}. {self._explained[key]}"

    def _plan_climb(self) -> None:
        above = self._rungs[: self._rungs.index(self._current)] if self._current else []
        self._climb_at = min((rung.retry_at for rung in above), default=math.inf)

    def _start_climbing(self) -> None:
        with self._lock:
            self._climb_at = math.inf
            if self._current and not self._climbing:
                self._climbing, above = True, self._rungs[: self._rungs.index(self._current)]
                threading.Thread(target=self._climb, args=[above], name="climb", daemon=True).start()

    def _climb(self, above: Sequence[_Rung]) -> None:
        found = None
        try:
            found = _first_that_loads(above)
        except DetectorError as error:
            for rung in above:
                rung.fail(rung.failure or BackendError(str(error)))
        with self._lock:
            self._climbing = False
            old = self._current
            if found and found[0] is not old:
                better = old is None or self._rungs.index(found[0]) < self._rungs.index(old)
                if better:
                    self._take(*found)
                if unused := old if better else found[0]:
                    unused.client.rest()
            self._plan_climb()


def _first_that_loads(rungs: Sequence[_Rung]) -> tuple[_Rung, ModelInfo] | None:
    for index, rung in enumerate(rungs):
        if time.monotonic() < rung.retry_at:
            continue
        try:
            return rung, rung.client.load()
        except BackendError as error:
            _fail(rungs[index:], error)
        except WorkerFaultError as error:
            _fail(rungs[index:], GpuUnavailableError(str(error)))
    return None


def _fail(rungs: Sequence[_Rung], error: BackendError) -> None:
    """Fail the first rung, or all on its device if the error rules that out."""
    for rung in rungs if isinstance(error, GpuUnavailableError) else rungs[:1]:
        if rung.client.device == rungs[0].client.device:
            rung.fail(error)
