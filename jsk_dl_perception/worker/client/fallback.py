"""A model on the best back end that works: falling back after a failure, and retrying the better ones later."""

import logging
import math
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jsk_dl_perception.doctor.diagnosis import explain_failure
from jsk_dl_perception.engines.backends import Backend
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.results import Result
from jsk_dl_perception.errors import BackendError, DetectorError, GpuUnavailableError
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.worker.client.client import Client, CopyHolder, PendingRequest
from jsk_dl_perception.worker.faults import FORGET_SECONDS, back_off
from jsk_dl_perception.worker.messages import LoadRequest, ModelInfo
from jsk_dl_perception.worker.protocol import WorkerFaultError, resource_error

_LOG = logging.getLogger(__name__)
# While the last back end is out no frame is answered, so trying it again can cost nothing.
_MAX_OUTAGE_SECONDS = 60.0


@dataclass(eq=False)
class _Candidate:
    """One back end that the model may run on, and how it has fared there. Times are on the monotonic clock."""

    backend: Backend
    client: Client
    failure: BackendError | None = None
    failures_in_a_row: int = 0
    retry_at: float = -math.inf
    active_since: float = math.inf
    max_wait_seconds: float = math.inf

    def record_failure(self, error: BackendError) -> None:
        """Unload the model, and decide when this back end may be tried again."""
        now = time.monotonic()
        if now - self.active_since > FORGET_SECONDS:
            self.failures_in_a_row = 0
        self.failures_in_a_row += 1
        wait_seconds = min(back_off(self.failures_in_a_row), self.max_wait_seconds)
        self.retry_at = math.inf if error.permanent else now + wait_seconds
        # A copy, since the traceback would keep a frame's memory.
        self.failure = BackendError(str(error), caused_by_machine=error.caused_by_machine)
        self.active_since = math.inf
        self.client.unload()


class _Loaded(NamedTuple):
    candidate: _Candidate
    info: ModelInfo


@dataclass(frozen=True)
class ActiveBackend:
    """The back end in use."""

    model_info: ModelInfo
    #: Why it is not the first choice, or None if it is.
    fallback_reason: str | None


@dataclass
class FaultLog:
    """Counts and logs the workers that were lost with a model.

    The clients call it and not the `FallbackClient`, so that one which is dropped is in no cycle and is freed at once.
    """

    model_name: str
    count: int = 0

    def add(self, fault: WorkerFaultError) -> None:
        """Count and log one fault."""
        self.count += 1
        # As text, since a handler that keeps the record would keep the frame's memory with the error.
        _LOG.warning("%s. Loading %s again", str(fault), self.model_name)


class FallbackClient:
    """Uses the first back end that works. While frames flow, it retries the better ones in the background."""

    def __init__(self, model_name: str, request: LoadRequest, device: str, backends: Sequence[Backend]) -> None:
        """Load the model, trying each of `backends` in the request. Raises DetectorError if it runs on none."""
        self._model_name = model_name
        self._device = device
        self.faults = FaultLog(model_name)
        self._holder = CopyHolder()
        self._candidates: list[_Candidate] = []
        for backend in backends:
            client = Client(backend.device(device), replace(request, backend=backend), self._holder, self.faults.add)
            self._candidates.append(_Candidate(backend, client))
        self._candidates[-1].max_wait_seconds = _MAX_OUTAGE_SECONDS
        self._current: _Candidate | None = None
        self._retry_at = math.inf
        self._is_retrying = False
        self._is_fixed = False
        self._lock = threading.Lock()
        self._process_id = os.getpid()
        # The doctor's last explanation, and the failures that it is for.
        self._explained_failures: list[str] = []
        self._explanation = ""
        self.active: ActiveBackend
        try:
            self._choose_backend()
        except BaseException:
            self.close()
            raise
        if not self._holder.copy:
            _LOG.warning("the worker has no room for a copy of %s, so its files must stay as they are", model_name)

    def submit(self, frame: Frame, params: DetectionParams, owner: object) -> PendingRequest:
        """Start on a frame, whose pixels the caller may then change. It must be collected, or its owner released."""
        if self._process_id != os.getpid():
            self._reset_after_fork()
        candidate = self._current or self._choose_backend()
        if time.monotonic() >= self._retry_at:
            self._start_retry()
        while True:
            try:
                return candidate.client.submit(frame, params, owner)
            except BackendError as error:
                candidate = self._choose_backend(candidate.client, error)

    def collect(self, pending: PendingRequest) -> Result:
        """Wait for a frame's detections and return them. A frame that fails on one back end is run on the next."""
        while True:
            try:
                return pending.client.collect(pending)
            except BackendError as error:
                # With no back end to go to, one bad frame must not cost the next ones.
                if pending.client is self._candidates[-1].client:
                    raise DetectorError(str(error)) from None
                self._choose_backend(pending.client, error)
            pending = self.submit(pending.frame, pending.params, pending.owner)

    def release(self, owner: object) -> None:
        """Give up the frames that a call has submitted and not collected."""
        for candidate in self._candidates:
            candidate.client.release(owner)

    def fix_backend(self) -> None:
        """Keep the back end that is in use: a frame that fails on it is an error. Call it before the first frame."""
        with self._lock:
            assert self._current
            for candidate in self._candidates:
                if candidate is not self._current:
                    candidate.client.close()
            self._candidates = [self._current]
            self._retry_at = math.inf
            self._is_fixed = True

    def close(self) -> None:
        """Release the model. Threads that are waiting get a DetectorError."""
        for candidate in self._candidates:
            candidate.client.close()
        self._holder.copy = None

    def _reset_after_fork(self) -> None:
        # A fork copies no thread, so none would release the lock or finish the retry.
        self._lock = threading.Lock()
        self._process_id = os.getpid()
        self._is_retrying = False
        self._schedule_retry()

    def _better_than(self, candidate: _Candidate) -> list[_Candidate]:
        return self._candidates[: self._candidates.index(candidate)]

    def _choose_backend(self, failed: Client | None = None, error: BackendError | None = None) -> _Candidate:
        """Return the back end to use, after leaving that of the `failed` client unless another thread has done so."""
        with self._lock:
            candidates = self._candidates
            if error and self._current and self._current.client is failed:
                candidates = candidates[candidates.index(self._current) :]
                self._current = None
                _record_failure(candidates, error)
            if self._current:
                return self._current
            loaded = _load_first(candidates)
            if loaded is None:
                raise DetectorError(self._describe_outage()) from None
            self._activate(loaded)
            return loaded.candidate

    def _activate(self, loaded: _Loaded) -> None:
        candidate, info = loaded
        better = self._better_than(candidate)
        reason = self._describe_failures(better) if better else None
        self._log_activation(candidate, info, reason)
        candidate.failure = None
        candidate.active_since = time.monotonic()
        self.active = ActiveBackend(info, reason)
        self._current = candidate
        self._schedule_retry()

    def _log_activation(self, candidate: _Candidate, info: ModelInfo, fallback_reason: str | None) -> None:
        model = self._model_name
        backend = info.backend
        if fallback_reason and candidate.client.device != self._device:
            engine = candidate.backend.engine.title
            _LOG.warning("%s cannot run on %s: %s. Using %s", model, self._device, fallback_reason, engine)
        elif fallback_reason:
            _LOG.warning("%s cannot run on its first rung: %s. Using %s", model, fallback_reason, backend.name)
        _LOG.info("%s is ready on %s, rung %s: %s", model, backend.device, backend.name, backend.summary)
        if backend.cpu_part:
            _LOG.log(logging.WARNING if backend.cpu_convolutions else logging.INFO, "%s", backend.cpu_part)

    def _describe_outage(self) -> str:
        """Return why the model runs on no back end."""
        last = self._candidates[-1]
        if last.backend.is_last_resort:
            return f"{self._model_name} cannot run on {last.backend.engine.title}: {self._describe_failures([last])}"
        message = f"{self._model_name} cannot run on {self._device}: {self._describe_failures(self._candidates)}"
        return message if self._is_fixed else f"{message}. cpu_fallback is false, so the CPU is not used"

    def _describe_failures(self, candidates: Sequence[_Candidate]) -> str:
        """Return what went wrong on these back ends, and where the machine is at fault, the cause and the remedy."""
        failures = [candidate.failure for candidate in candidates if candidate.failure]
        text = "; ".join(dict.fromkeys(map(str, failures)))
        machine_failures = [str(failure) for failure in failures if failure.caused_by_machine]
        if not machine_failures:
            return text
        # Looking at the machine takes seconds.
        if machine_failures != self._explained_failures:
            try:
                self._explanation = explain_failure(candidates[0].client.device)
            except OSError as error:
                return f"{text}. The machine cannot be examined: {resource_error(error) or error}"
            self._explained_failures = machine_failures
        return f"{text}. {self._explanation}"

    def _schedule_retry(self) -> None:
        better = self._better_than(self._current) if self._current else []
        self._retry_at = min((candidate.retry_at for candidate in better), default=math.inf)

    def _start_retry(self) -> None:
        with self._lock:
            self._retry_at = math.inf
            if self._current and not self._is_retrying:
                self._is_retrying = True
                better = self._better_than(self._current)
                threading.Thread(target=self._retry, args=[better], name="retry", daemon=True).start()

    def _retry(self, better: Sequence[_Candidate]) -> None:
        """Load the model on the best of these back ends that works, and switch to it. It runs on its own thread."""
        loaded = None
        try:
            loaded = _load_first(better)
        except DetectorError as error:
            for candidate in better:
                candidate.record_failure(candidate.failure or BackendError(str(error)))
        with self._lock:
            self._is_retrying = False
            if loaded:
                self._switch_if_better(loaded)
            self._schedule_retry()

    def _switch_if_better(self, loaded: _Loaded) -> None:
        # Another thread may have changed the back end while this one loaded.
        current = self._current
        if current is None:
            self._activate(loaded)
        elif loaded.candidate in self._better_than(current):
            self._activate(loaded)
            current.client.unload()
        elif loaded.candidate is not current:
            loaded.candidate.client.unload()


def _load_first(candidates: Sequence[_Candidate]) -> _Loaded | None:
    """Load the model on the first back end that is due for a try and works. Return None if there is none."""
    for index, candidate in enumerate(candidates):
        if time.monotonic() < candidate.retry_at:
            continue
        try:
            return _Loaded(candidate, candidate.client.load())
        except BackendError as error:
            _record_failure(candidates[index:], error)
        except WorkerFaultError as error:
            _record_failure(candidates[index:], GpuUnavailableError(str(error)))
    return None


def _record_failure(candidates: Sequence[_Candidate], error: BackendError) -> None:
    """Record an error on the first back end, or on all that share its device if the error rules that device out."""
    affected = candidates if isinstance(error, GpuUnavailableError) else candidates[:1]
    for candidate in affected:
        if candidate.client.device == candidates[0].client.device:
            candidate.record_failure(error)
