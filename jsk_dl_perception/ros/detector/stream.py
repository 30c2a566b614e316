"""The way of frames through a configured node: from the camera's topic, through the processor, to the outputs."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from rclpy.node import Node

from jsk_dl_perception.detector import Detector
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.processor import FrameProcessor, TimedFrame
from jsk_dl_perception.ros.depth.inputs import DepthMatch
from jsk_dl_perception.ros.diagnostics import DetectionDiagnostics, ThrottledLogger, describe_error
from jsk_dl_perception.ros.inputs.subscription import ImageSubscription
from jsk_dl_perception.ros.inputs.timeline import FrameTime, Timeline
from jsk_dl_perception.ros.messages import RawMessage, read_frame
from jsk_dl_perception.ros.outputs import (
    DETECTIONS_TOPIC,
    OPTIONAL_TOPICS,
    FrameResult,
    ModelInfoPublishers,
    ResultPublishers,
)
from jsk_dl_perception.settings import NodeSettings

Item = TypeVar("Item")
# A tiny `max_rate` would ask for a timeout that is too long for a lock.
_MAX_WAIT_SECONDS = 60

if TYPE_CHECKING:
    from jsk_dl_perception.ros.depth.locator import Locator

# For how long the executor's thread leaves the GIL to the detection of a new frame.
_YIELD_SECONDS = 0.005


class Mailbox(Generic[Item]):
    """Holds one item, which a newer one replaces. It gives out at most `max_rate` a second, where that is above 0."""

    def __init__(self, max_rate: float) -> None:
        self._max_rate = max_rate
        self._changed = threading.Condition()
        self._item: Item | None = None
        self._closed = False
        self._taken_at = -math.inf
        self._consumer_idle = threading.Event()

    def put(self, item: Item, reset_rate_limit: bool = False) -> bool:
        """Leave an item, and return whether it replaced one that was never taken."""
        with self._changed:
            if reset_rate_limit:
                self._taken_at = -math.inf
            replaced = self._item is not None
            self._item = item
            self._consumer_idle.clear()
            self._changed.notify()
        return replaced

    def take(self) -> Item | None:
        """Wait until there is an item and the rate allows it, and return it. Return None once the mailbox is closed."""
        with self._changed:
            while not self._closed:
                delay = self._taken_at + 1 / self._max_rate - time.monotonic() if self._max_rate else 0
                if self._item is not None and delay <= 0:
                    item = self._item
                    self._item = None
                    self._taken_at = time.monotonic()
                    return item
                self._consumer_idle.set()
                self._changed.wait(None if self._item is None else min(delay, _MAX_WAIT_SECONDS))
        return None

    def wait_for_idle_consumer(self, timeout: float) -> None:
        """Wait until the other thread is waiting in `take`, for at most this many seconds."""
        self._consumer_idle.wait(timeout)

    def set_max_rate(self, max_rate: float) -> None:
        """Change the rate, also for the item that is waiting."""
        with self._changed:
            self._max_rate = max_rate
            self._changed.notify()

    def close(self) -> None:
        """Make `take` return None."""
        with self._changed:
            self._closed = True
            self._changed.notify()


@dataclass(frozen=True)
class StreamConfig:
    """A node's settings and the processor made from them. It is replaced whole, so no frame sees half of a change."""

    processor: FrameProcessor
    settings: NodeSettings

    @property
    def detector(self) -> Detector:
        """The processor's detector."""
        return self.processor.detector


class _WaitingFrame(NamedTuple):
    message: RawMessage
    time: FrameTime
    #: None if the frame needs no 3D.
    depth_match: DepthMatch | None


class DetectionStream:
    """Takes the camera's frames and publishes their results.

    The executor's thread puts each frame in a mailbox. Detection has a thread of its own, so that services and newer
    frames are taken while a frame runs. With depth, it hands its results on to the locator's thread.
    """

    def __init__(self, node: Node, config: StreamConfig) -> None:
        self.config = config
        self.active = False
        #: The latest frame that got a result.
        self.last_frame: Frame | None = None
        self.locator: Locator | None = None
        if config.settings.depth:
            # Imported here, since tf2 and the marker messages would slow the start of every node.
            from jsk_dl_perception.ros.depth import locator

            self.locator = locator.Locator(node, config.settings, self._wants_input)
        self._publishers = ResultPublishers(node, DETECTIONS_TOPIC, OPTIONAL_TOPICS)
        self._all_publishers: list[ResultPublishers[Any]] = [self._publishers]
        if self.locator:
            self._all_publishers.append(self.locator.publishers)
        self._model_info = ModelInfoPublishers(node)
        self.diagnostics = DetectionDiagnostics()
        self._timeline = Timeline()
        self._last_received_at = 0.0
        self._mailbox: Mailbox[_WaitingFrame] = Mailbox(max_rate=0)
        # Held while a frame's outcome goes out, so that none does once `set_active(False)` has returned.
        self._publish_lock = threading.Lock()
        self._active_changed_at = 0.0
        self._frame_done = threading.Event()
        self._frame_done.set()
        self.camera = ImageSubscription(node, "image", self._on_image, self.wants_frames)
        self._error_log = ThrottledLogger(node.get_logger(), f"no result for a frame on {self.camera.topic}")
        self.set_config(config)
        threading.Thread(target=self._detection_loop, name="detect", daemon=True).start()

    def wants_frames(self) -> bool:
        """Return whether the camera should be subscribed to now."""
        return self._wants_input(self._has_subscribers)

    def explain_unserved(self) -> list[str]:
        """Return a warning for each topic that has a subscriber, though the model gives nothing for it."""
        return [warning for publishers in self._all_publishers for warning in publishers.explain_unserved()]

    def set_config(self, config: StreamConfig) -> threading.Event:
        """Run the next frames with this config. Return an event that is set once no frame uses the old one."""
        self.config = config
        settings = config.settings
        self.diagnostics.set_detector(settings.model, config.detector)
        self._model_info.publish(settings.model, config.detector, settings.score_thresh)
        for publishers in self._all_publishers:
            publishers.set_detector(settings.model, config.detector)
        self._mailbox.set_max_rate(settings.max_rate)
        self._update_subscriptions()
        return self._frame_done

    def set_active(self, active: bool) -> None:
        """Start or stop at once. A frame that came before this call publishes nothing."""
        with self._publish_lock:
            self.active = active
            self._active_changed_at = time.monotonic()
        if self.locator:
            self.locator.drop_frames_before(self._active_changed_at)
        self._update_subscriptions()

    def close(self) -> None:
        """Stop, withdraw the topics and free the model."""
        self.set_active(False)
        self.camera.close()
        self._mailbox.close()
        if self.locator:
            self.locator.close()
        self.config.detector.close()
        self._publishers.close()
        self._model_info.close()

    def _wants_input(self, has_subscribers: Callable[[], bool]) -> bool:
        return self.active and (not self.config.settings.lazy or has_subscribers())

    def _has_subscribers(self) -> bool:
        return any(publishers.has_subscribers() for publishers in self._all_publishers)

    def _update_subscriptions(self) -> None:
        if self.locator:
            self.locator.inputs.update_subscriptions(self.config.settings)
        self.camera.update()

    def _on_image(self, message: RawMessage) -> None:
        """Hand a frame to the detection thread. This runs on the executor's."""
        frame_time = self._timeline.update(message)
        depth_match = self.locator.start_matching(frame_time, message.received_at) if self.locator else None
        waiting = _WaitingFrame(message, frame_time, depth_match)
        replaced_another = self._mailbox.put(waiting, reset_rate_limit=frame_time.rewound)
        self.diagnostics.count_received(replaced_another)
        interval = message.received_at - self._last_received_at
        self._last_received_at = message.received_at
        # Back in the executor this thread would hold the GIL for as long as a GPU takes over the frame. Frames that
        # come in quick succession must not queue up behind it, though.
        if not replaced_another and interval > 2 * _YIELD_SECONDS:
            self._mailbox.wait_for_idle_consumer(_YIELD_SECONDS)

    def _detection_loop(self) -> None:
        while waiting := self._mailbox.take():
            # It is in place before the config is read, so `set_config` cannot miss a frame that has the old one.
            self._frame_done = threading.Event()
            try:
                if self._may_publish(waiting):
                    self._process(waiting, self.config)
            # Whatever went wrong with one frame, the next one must be served.
            except Exception as error:
                self._report_failure(waiting, describe_error(error))
            self._frame_done.set()

    def _may_publish(self, waiting: _WaitingFrame) -> bool:
        return self.active and waiting.message.received_at >= self._active_changed_at

    def _process(self, waiting: _WaitingFrame, config: StreamConfig) -> None:
        frame, header = read_frame(waiting.message, config.settings.pixel_range)
        found = config.processor.process(TimedFrame(frame, waiting.time.seconds, waiting.time.sequence))
        result = FrameResult(frame, found, header, config.detector.keypoint_names)
        with self._publish_lock:
            if not self._may_publish(waiting):
                return
            self._publishers.publish_detections(result)
            self.diagnostics.count_processed(latency=time.monotonic() - waiting.message.received_at)
            self.last_frame = frame
            if self.locator and waiting.depth_match:
                self.locator.submit(result, waiting.depth_match, config.processor, config.settings)
            # Last, so that neither the detections nor 3D wait for maps and drawing.
            self._publishers.publish_optional(result)

    def _report_failure(self, waiting: _WaitingFrame, reason: str) -> None:
        with self._publish_lock:
            if self._may_publish(waiting):
                self.diagnostics.count_failed(reason)
                self._error_log.error(reason)
