"""The flow of frames through an active node."""

import threading
import time

from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.serialization import deserialize_message

from ..detector import Detector
from ..errors import DetectorError
from .health import Health
from .image_input import Arrival, ImageInput
from .mailbox import Mailbox
from .messages import read_image
from .outputs import Outputs
from .rewinds import Rewinds

# Neither timers nor log throttles may stop with a paused simulation.
STEADY = Clock(clock_type=ClockType.STEADY_TIME)
_FOLLOW_SECONDS = 0.2
_REPEAT_SECONDS = 5.0


class Stream:
    """Detection has a thread of its own, so that services and newer frames are taken while a frame runs."""

    def __init__(self, node: Node, detector: Detector, outputs: Outputs, health: Health, max_rate: float) -> None:
        self._node, self._detector, self._outputs, self._health = node, detector, outputs, health
        self.mailbox: Mailbox[Arrival] = Mailbox(max_rate)
        self._rewinds = Rewinds()
        self.input = ImageInput(node, self._receive)
        self._timer = node.create_timer(_FOLLOW_SECONDS, self.input.follow, clock=STEADY)
        self._publishing, self._open = threading.Lock(), True
        self._logged: dict[str, float] = {}
        threading.Thread(target=self._work, name="detect", daemon=True).start()

    def close(self) -> None:
        """Stop at once. A frame that is still running publishes nothing."""
        self._node.destroy_timer(self._timer)
        self.input.close()
        self.mailbox.close()
        with self._publishing:
            self._open = False

    def _receive(self, arrival: Arrival) -> None:
        self._health.received(self.mailbox.put(arrival, afresh=self._rewinds.is_rewind(arrival.data)))

    def _work(self) -> None:
        while arrival := self.mailbox.take():
            try:
                self._process(arrival)
            # Whatever went wrong with one frame, the next one must be served.
            except Exception as error:
                self._report(str(error) if isinstance(error, DetectorError) else f"{type(error).__name__}: {error}")

    def _process(self, arrival: Arrival) -> None:
        message = deserialize_message(arrival.data, arrival.kind)
        frame = read_image(message)
        found = self._detector.detect(frame.pixels, frame.layout)
        with self._publishing:
            if self._open:
                self._outputs.publish(found, message.header)
                self._health.processed(time.monotonic() - arrival.at)
                self._outputs.publish_overlay(frame, found, message.header)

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
