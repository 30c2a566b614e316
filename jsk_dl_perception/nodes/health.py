"""The counts behind /diagnostics."""

import statistics
import threading
import time

from diagnostic_msgs.msg import DiagnosticStatus, KeyValue

from ..detector import Detector


class Health:
    """Totals since the node was configured; rate and latency since the last report."""

    def __init__(self, model: str, detector: Detector) -> None:
        self._model, self._detector = model, detector
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(("received", "processed", "dropped", "failed"), 0)
        self._latencies: list[float] = []
        self._since = time.monotonic()
        self._failure: str | None = None
        self._failing = False
        # The worker's faults as of the last report, and of the last result.
        self._reported_faults = self._survived_faults = 0

    def received(self, dropped_another: bool) -> None:
        """Count a frame that has arrived."""
        with self._lock:
            self._counts["received"] += 1
            self._counts["dropped"] += dropped_another

    def processed(self, latency: float) -> None:
        """Count a frame whose detections went out this many seconds after it arrived."""
        with self._lock:
            self._counts["processed"] += 1
            self._latencies.append(latency)
            self._survived_faults = self._detector.worker_faults
            self._failing = False

    def failed(self, reason: str) -> None:
        """Count a frame that got no result."""
        with self._lock:
            self._counts["failed"] += 1
            self._failure, self._failing = reason, True

    def report(self, name: str, idle_because: str | None) -> DiagnosticStatus:
        """The status, and the start of the next period."""
        detector, now = self._detector, time.monotonic()
        with self._lock:
            latencies, seconds, counts, failure = self._latencies, now - self._since, dict(self._counts), self._failure
            # A failure is reported at least once, and for as long as no frame has succeeded after it.
            self._latencies, self._since, self._failure = [], now, failure if self._failing else None
        faults, earlier = detector.worker_faults, self._reported_faults
        self._reported_faults = faults
        if failure:
            level, message = DiagnosticStatus.ERROR, failure
        elif idle_because:
            level, message = DiagnosticStatus.WARN, idle_because
        elif faults > self._survived_faults:
            level, message = DiagnosticStatus.WARN, "the worker has had a fault, and the model is being loaded again"
        elif detector.stepped_down:
            rung = "the CPU" if detector.device == "cpu" else detector.rung
            level, message = DiagnosticStatus.WARN, f"on {rung}: {detector.rung_reason}"
        elif faults > earlier:
            level, message = DiagnosticStatus.WARN, "the worker was replaced after a fault"
        else:
            level, message = DiagnosticStatus.OK, f"on {detector.device}"
        values = {
            "model": self._model,
            "device": detector.device,
            "precision": detector.precision,
            "fallback_reason": detector.fallback_reason or "",
            "rung": detector.rung,
            "rung_reason": detector.rung_reason,
            "worker_faults": str(faults),
            "rate_hz": f"{len(latencies) / seconds:.1f}",
            "latency_ms": f"{statistics.median(latencies) * 1000 if latencies else float('nan'):.1f}",
            **{f"frames_{key}": str(count) for key, count in counts.items()},
        }
        pairs = [KeyValue(key=key, value=value) for key, value in values.items()]
        return DiagnosticStatus(level=level, name=name, message=message, hardware_id=detector.device, values=pairs)
