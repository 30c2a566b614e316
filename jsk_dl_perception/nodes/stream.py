"""The flow of frames through an active node."""

import threading
import time

from rclpy.node import Node

from ..detector import Detector
from ..errors import DetectorError
from .health import Health
from .image_input import Arrival, ImageInput
from .mailbox import Mailbox
from .messages import read_serialised
from .outputs import Outputs
from .rewinds import Rewinds

_REPEAT_SECONDS = 5.0
_YIELD_SECONDS = 0.005


class Stream:
    """Detection has a thread of its own, so that services and newer frames are taken while a frame runs."""

    def __init__(self, node: Node, detector: Detector, outputs: Outputs, health: Health, max_rate: float) -> None:
        self._node, self._detector, self._outputs, self._health = node, detector, outputs, health
        self.mailbox: Mailbox[Arrival] = Mailbox(max_rate)
        self._rewinds, self._arrived_at = Rewinds(), 0.0
        self.input = ImageInput(node, self._receive)
        self._publishing, self._open = threading.Lock(), True
        self._logged: dict[str, float] = {}
        threading.Thread(target=self._work, name="detect", daemon=True).start()

    def close(self) -> None:
        """Stop at once. A frame that is still running publishes nothing."""
        self.input.close()
        self.mailbox.close()
        with self._publishing:
            self._open = False

    def _receive(self, arrival: Arrival) -> None:
        replaced = self.mailbox.put(arrival, afresh=self._rewinds.is_rewind(arrival.data))
        self._health.received(replaced)
        before, self._arrived_at = self._arrived_at, arrival.at
        # Back in the executor this thread would hold the GIL for as long as a GPU takes over the frame. Frames that
        # come thick and fast must not queue up behind it, though.
        if not replaced and arrival.at - before > 2 * _YIELD_SECONDS:
            self.mailbox.await_idle(_YIELD_SECONDS)

    def _work(self) -> None:
        while arrival := self.mailbox.take():
            try:
                self._process(arrival)
            # Whatever went wrong with one frame, the next one must be served.
            except Exception as error:
                self._report(str(error) if isinstance(error, DetectorError) else f"{type(error).__name__}: {error}")

    def _process(self, arrival: Arrival) -> None:
        frame, header = read_serialised(arrival.data, arrival.kind)
        found = self._detector.detect(frame.pixels, frame.layout)
        with self._publishing:
            if self._open:
                self._outputs.publish(found, header)
                self._health.processed(time.monotonic() - arrival.at)
                self._outputs.publish_overlay(frame, found, header)

    def _report(self, reason: str) -> None:
        # Each kind of failure is throttled apart, so that a frequent one cannot hide another.
        kind, now = "".join(filter(str.isalpha, reason)), time.monotonic()
        self._logged = {other: at for other, at in self._logged.items() if now - at < _REPEAT_SECONDS}
        with self._publishing:
            if not self._open:
                return
            self._health.failed(reason)
            if kind not in self._logged:
                self._logged[kind] = now
                self._node.get_logger().error(f"no result for a frame on {self.input.topic}: {reason}")
