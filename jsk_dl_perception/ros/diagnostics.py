"""The counts behind /diagnostics."""

import math
import statistics
import threading
import time
from collections.abc import Mapping

from diagnostic_msgs.msg import DiagnosticStatus, KeyValue

from jsk_dl_perception.detector import Detector

_UNHEARD = "resting, since nobody listens"
_FLOWING_SECONDS = 3.0


class _Counts:
    """Totals since the node was configured, and the latest failure."""

    def __init__(self, *names: str) -> None:
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(names, 0)
        self._failure: str | None = None
        self._failing = False

    def failed(self, reason: str) -> None:
        """Count a frame that got no result."""
        with self._lock:
            self._counts["frames_failed"] += 1
            self._failure = reason
            self._failing = True

    def _status(
        self, name: str, idle_because: str | None, otherwise: tuple[bytes, str], values: Mapping[str, str]
    ) -> DiagnosticStatus:
        with self._lock:
            # A failure is reported at least once, and for as long as no frame has succeeded after it.
            failure = self._failure
            self._failure = self._failure if self._failing else None
            pairs = [KeyValue(key=key, value=str(value)) for key, value in {**values, **self._counts}.items()]
        level, message = (DiagnosticStatus.WARN, idle_because) if idle_because else otherwise
        if failure:
            level = DiagnosticStatus.ERROR
            message = failure
        device = values.get("device", "")
        return DiagnosticStatus(level=level, name=name, message=message, hardware_id=device, values=pairs)


class Health(_Counts):
    """Of detection. Rate and latency are since the last report."""

    def __init__(self) -> None:
        super().__init__("frames_received", "frames_processed", "frames_dropped", "frames_failed")
        self._model = ""
        self._detector: Detector | None = None
        self._latencies: list[float] = []
        self._since = time.monotonic()
        # The worker's faults under earlier models, as of the last report, and as of the last result.
        self._earlier_faults = self._reported_faults = self._survived_faults = 0

    def watch(self, model: str, detector: Detector) -> None:
        """Report on this one from now on."""
        with self._lock:
            if self._detector and self._detector is not detector:
                self._earlier_faults += self._detector.worker_faults
            self._model = model
            self._detector = detector

    def _faults(self) -> int:
        return self._earlier_faults + (self._detector.worker_faults if self._detector else 0)

    def received(self, dropped_another: bool) -> None:
        """Count a frame that has arrived."""
        with self._lock:
            self._counts["frames_received"] += 1
            self._counts["frames_dropped"] += dropped_another

    def processed(self, latency: float) -> None:
        """Count a frame whose detections went out this many seconds after it arrived."""
        with self._lock:
            self._counts["frames_processed"] += 1
            self._latencies.append(latency)
            self._survived_faults = self._faults()
            self._failing = False

    def report(self, name: str, idle_because: str | None, awake: bool) -> DiagnosticStatus:
        """The status, and the start of the next period."""
        detector = self._detector
        now = time.monotonic()
        assert detector
        with self._lock:
            latencies = self._latencies
            seconds = now - self._since
            self._latencies = []
            self._since = now
        faults = self._faults()
        earlier = self._reported_faults
        self._reported_faults = faults
        if faults > self._survived_faults:
            state = DiagnosticStatus.WARN, "the worker has had a fault, and the model is being loaded again"
        elif detector.stepped_down:
            rung = "the CPU" if detector.device == "cpu" else detector.rung
            state = DiagnosticStatus.WARN, f"on {rung}: {detector.rung_reason}"
        elif faults > earlier:
            state = DiagnosticStatus.WARN, "the worker was replaced after a fault"
        else:
            state = DiagnosticStatus.OK, f"on {detector.device}" if awake else _UNHEARD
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
        }
        return self._status(name, idle_because, state, values)


class DepthHealth(_Counts):
    """Of 3D."""

    def __init__(self) -> None:
        super().__init__("frames_processed", "frames_dropped", "frames_failed", "boxes_without_depth")
        self._processed_at = -math.inf

    def processed(self, boxes_without_depth: int) -> None:
        """Count a frame whose 3D boxes went out."""
        with self._lock:
            self._counts["frames_processed"] += 1
            self._counts["boxes_without_depth"] += boxes_without_depth
            self._processed_at = time.monotonic()
            self._failing = False

    def dropped(self, frames: int) -> None:
        """Count frames that were passed over, through no fault."""
        with self._lock:
            self._counts["frames_dropped"] += frames

    def is_flowing(self) -> bool:
        """Whether there has been a result lately."""
        return time.monotonic() - self._processed_at < _FLOWING_SECONDS

    def report(self, name: str, idle_because: str | None, awake: bool) -> DiagnosticStatus:
        """The status."""
        return self._status(name, idle_because, (DiagnosticStatus.OK, "ready" if awake else _UNHEARD), {})
