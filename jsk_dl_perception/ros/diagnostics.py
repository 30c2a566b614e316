"""How a node reports its health: the statuses on /diagnostics, and a throttled log of the frames that fail."""

import math
import statistics
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from diagnostic_msgs.msg import DiagnosticStatus, KeyValue

from jsk_dl_perception.detector import Detector
from jsk_dl_perception.errors import DetectorError

_THROTTLE_SECONDS = 5.0
_RECENT_SECONDS = 3.0


class _Summary(NamedTuple):
    """The level and the message of a DiagnosticStatus."""

    level: bytes
    message: str


class Losses(NamedTuple):
    """The frames of a topic that have not reached the node."""

    total: int
    #: Set if some have been lost since the last report.
    warning: str | None


_NO_SUBSCRIBERS = _Summary(DiagnosticStatus.OK, "resting, since nobody listens")


def describe_error(error: Exception) -> str:
    """Return an error as a message. The package's own errors explain themselves, and any other needs its type."""
    return str(error) if isinstance(error, DetectorError) else f"{type(error).__name__}: {error}"


class ThrottledLogger:
    """Logs errors that frames may bring many times a second.

    Each kind of error is throttled apart, so that a frequent one cannot hide another.
    """

    def __init__(self, logger: Any, prefix: str) -> None:
        self._logger = logger
        self._prefix = prefix
        self._logged_at: dict[str, float] = {}

    def error(self, message: str) -> None:
        """Log an error, unless one that differs only in its numbers has just been logged."""
        kind = "".join(filter(str.isalpha, message))
        now = time.monotonic()
        self._logged_at = {other: at for other, at in self._logged_at.items() if now - at < _THROTTLE_SECONDS}
        if kind not in self._logged_at:
            self._logged_at[kind] = now
            self._logger.error(f"{self._prefix}: {message}")


class _Diagnostics:
    """Counts frames since the node was configured, and remembers the latest failure. Any thread may count."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._processed = 0
        self._dropped = 0
        self._failed = 0
        self._failure: str | None = None
        self._last_frame_failed = False

    def count_failed(self, reason: str) -> None:
        """Count a frame that got no result."""
        with self._lock:
            self._failed += 1
            self._failure = reason
            self._last_frame_failed = True

    def _totals(self) -> dict[str, int]:
        return {"frames_processed": self._processed, "frames_dropped": self._dropped, "frames_failed": self._failed}

    def _status(self, name: str, warning: str | None, summary: _Summary, values: Mapping[str, str]) -> DiagnosticStatus:
        """Return the status. A failure takes the place of `warning`, and `warning` that of `summary`."""
        with self._lock:
            # A failure is reported at least once, and for as long as no frame has succeeded after it.
            failure = self._failure
            if not self._last_frame_failed:
                self._failure = None
            pairs = [KeyValue(key=key, value=str(value)) for key, value in {**values, **self._totals()}.items()]
        if failure:
            summary = _Summary(DiagnosticStatus.ERROR, failure)
        elif warning:
            summary = _Summary(DiagnosticStatus.WARN, warning)
        return DiagnosticStatus(
            level=summary.level, name=name, message=summary.message, hardware_id=values.get("device", ""), values=pairs
        )


class DetectionDiagnostics(_Diagnostics):
    """The `detection` status: the model, its back end, the worker's faults, and the rate and latency of results."""

    def __init__(self) -> None:
        super().__init__()
        self._received = 0
        self._model = ""
        self._detector: Detector | None = None
        self._latencies: list[float] = []
        self._period_start = time.monotonic()
        self._faults_of_earlier_models = 0
        self._faults_at_last_report = 0
        self._faults_at_last_result = 0

    def set_detector(self, model: str, detector: Detector) -> None:
        """Report on this detector from now on."""
        with self._lock:
            if self._detector and self._detector is not detector:
                self._faults_of_earlier_models += self._detector.worker_faults
            self._model = model
            self._detector = detector

    def count_received(self, is_dropped: bool) -> None:
        """Count a frame that has arrived. `is_dropped` says that it, or one that it replaces, gets no result."""
        with self._lock:
            self._received += 1
            if is_dropped:
                self._dropped += 1

    def count_processed(self, latency: float) -> None:
        """Count a frame whose detections went out this many seconds after it arrived."""
        with self._lock:
            self._processed += 1
            self._latencies.append(latency)
            self._faults_at_last_result = self._worker_faults()
            self._last_frame_failed = False

    def report(self, name: str, warning: str | None, wants_frames: bool, losses: Losses) -> DiagnosticStatus:
        """Return the status, with the rate and the latency since the last report. `warning` says why none come."""
        detector = self._detector
        assert detector
        now = time.monotonic()
        with self._lock:
            latencies = self._latencies
            seconds = now - self._period_start
            self._latencies = []
            self._period_start = now
        faults = self._worker_faults()
        summary = self._summarise(detector, faults, wants_frames)
        if losses.warning and summary.level == DiagnosticStatus.OK:
            summary = _Summary(DiagnosticStatus.WARN, losses.warning)
        self._faults_at_last_report = faults
        latency = statistics.median(latencies) if latencies else math.nan
        values = {
            "model": self._model,
            "device": detector.device,
            "precision": detector.precision,
            "fallback_reason": detector.fallback_reason or "",
            "rung": detector.rung,
            "rung_reason": detector.rung_reason,
            "worker_faults": str(faults),
            "rate_hz": f"{len(latencies) / seconds:.1f}",
            "latency_ms": f"{latency * 1000:.1f}",
            "frames_lost": str(losses.total),
        }
        return self._status(name, warning, summary, values)

    def _summarise(self, detector: Detector, faults: int, wants_frames: bool) -> _Summary:
        if faults > self._faults_at_last_result:
            return _Summary(DiagnosticStatus.WARN, "the worker has had a fault, and the model is being loaded again")
        if detector.stepped_down:
            backend = "the CPU" if detector.device == "cpu" else detector.rung
            return _Summary(DiagnosticStatus.WARN, f"on {backend}: {detector.rung_reason}")
        if faults > self._faults_at_last_report:
            return _Summary(DiagnosticStatus.WARN, "the worker was replaced after a fault")
        return _Summary(DiagnosticStatus.OK, f"on {detector.device}") if wants_frames else _NO_SUBSCRIBERS

    def _worker_faults(self) -> int:
        return self._faults_of_earlier_models + (self._detector.worker_faults if self._detector else 0)

    def _totals(self) -> dict[str, int]:
        return {"frames_received": self._received, **super()._totals()}


class DepthDiagnostics(_Diagnostics):
    """The `3D` status."""

    def __init__(self) -> None:
        super().__init__()
        self._boxes_without_depth = 0
        self._processed_at = -math.inf

    def count_processed(self, boxes_without_depth: int) -> None:
        """Count a frame whose 3D boxes went out."""
        with self._lock:
            self._processed += 1
            self._boxes_without_depth += boxes_without_depth
            self._processed_at = time.monotonic()
            self._last_frame_failed = False

    def count_dropped(self, frames: int = 1) -> None:
        """Count frames that were passed over, through no fault."""
        with self._lock:
            self._dropped += frames

    def has_recent_result(self) -> bool:
        """Return whether a frame has had a 3D result in the last few seconds."""
        return time.monotonic() - self._processed_at < _RECENT_SECONDS

    def report(self, name: str, warning: str | None, wants_depth: bool, losses: Losses) -> DiagnosticStatus:
        """Return the status. `warning` says why no depth comes."""
        summary = _Summary(DiagnosticStatus.OK, "ready") if wants_depth else _NO_SUBSCRIBERS
        return self._status(name, warning or losses.warning, summary, {"depth_images_lost": str(losses.total)})

    def _totals(self) -> dict[str, int]:
        return {**super()._totals(), "boxes_without_depth": self._boxes_without_depth}
