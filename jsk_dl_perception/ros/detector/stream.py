"""The way of frames through a configured node: from the camera's topic, through the processor, to the outputs."""

import threading
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from rclpy.node import Node

from jsk_dl_perception.detector import Detector
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.processor import FrameProcessor, TimedFrame
from jsk_dl_perception.ros.depth.colour_camera import ColourCamera
from jsk_dl_perception.ros.depth.inputs import DepthMatch
from jsk_dl_perception.ros.depth.transforms import StampedFrameId
from jsk_dl_perception.ros.detector.detect_once import DetectOnceService
from jsk_dl_perception.ros.detector.mailbox import Mailbox
from jsk_dl_perception.ros.diagnostics import DetectionDiagnostics, ThrottledLogger, describe_error
from jsk_dl_perception.ros.inputs.frame_pool import FramePool
from jsk_dl_perception.ros.inputs.subscription import ImageSubscription
from jsk_dl_perception.ros.inputs.timeline import FrameTime, Timeline
from jsk_dl_perception.ros.messages import RawMessage, read_frame
from jsk_dl_perception.ros.outputs import (
    DETECTIONS_TOPIC,
    OPTIONAL_TOPICS,
    FrameResult,
    ModelInfoPublishers,
    Outcome,
    ResultPublishers,
)
from jsk_dl_perception.settings import NodeSettings
from jsk_dl_perception.tracking.camera_motion import Viewpoint

if TYPE_CHECKING:
    from jsk_dl_perception.ros.depth.locator import Locator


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

    The executor puts each frame in a mailbox. Detection has a thread of its own, so that services and newer
    frames are taken while a frame runs. With depth, it hands its results on to the locator's thread.
    """

    def __init__(self, node: Node, config: StreamConfig, calls: DetectOnceService) -> None:
        self._node = node
        self._calls = calls
        self.config = config
        self.active = False
        #: The latest frame that got a result.
        self.last_frame: Frame | None = None
        self.locator: Locator | None = None
        # Made when 3D or tracking first needs it.
        self._colour: ColourCamera | None = None
        if config.settings.depth:
            # Imported here, since the messages of 3D would slow the start of every node.
            from jsk_dl_perception.ros.depth import locator

            self.locator = locator.Locator(
                node, config.settings, self._colour_camera(), self._wants_depth, calls.report
            )
        self._publishers = ResultPublishers(node, DETECTIONS_TOPIC, OPTIONAL_TOPICS)
        self._all_publishers: list[ResultPublishers[Any]] = [self._publishers]
        if self.locator:
            self._all_publishers.append(self.locator.publishers)
        self._model_info = ModelInfoPublishers(node)
        self.diagnostics = DetectionDiagnostics()
        self._timeline = Timeline()
        self._mailbox: Mailbox[_WaitingFrame] = Mailbox(max_rate=0)
        # Held while a frame's outcome goes out, so that none does once `set_active(False)` has returned.
        self._publish_lock = threading.Lock()
        self._active_changed_at = 0.0
        self._frame_done = threading.Event()
        self._frame_done.set()
        self.camera = ImageSubscription(node, "image", self._on_image, self.wants_frames, FramePool().allocate)
        self._converted_frames = FramePool()
        self._error_log = ThrottledLogger(node.get_logger(), f"no result for a frame on {self.camera.topic}")
        self.set_config(config)
        threading.Thread(target=self._detection_loop, name="detect", daemon=True).start()

    def wants_frames(self) -> bool:
        """Return whether the camera should be subscribed to now."""
        return self.active and (not self.config.settings.lazy or self._has_listeners())

    def explain_unserved(self) -> list[str]:
        """Return a warning for each topic that has a subscriber, though there is nothing for it."""
        return [warning for publishers in self._all_publishers for warning in publishers.explain_unserved()]

    def set_config(self, config: StreamConfig) -> threading.Event:
        """Run the next frames with this config. Return an event that is set once no frame uses the old one."""
        settings = config.settings
        if self.locator:
            self.locator.configure(settings)
        self.config = config
        self.diagnostics.set_detector(settings.model, config.detector)
        self._model_info.publish(config.processor)
        for publishers in self._all_publishers:
            publishers.configure(settings, config.detector)
        self._mailbox.set_max_rate(settings.max_rate)
        self.update_subscriptions()
        return self._frame_done

    def set_active(self, active: bool) -> None:
        """Start or stop at once. A frame that came before this call publishes nothing."""
        with self._publish_lock:
            self.active = active
            self._active_changed_at = time.monotonic()
        if self.locator:
            self.locator.drop_frames_before(self._active_changed_at)
        self._calls.fail("the node was deactivated")
        self.update_subscriptions()

    def close(self) -> None:
        """Stop, withdraw the topics and free the model."""
        self.set_active(False)
        self.camera.close()
        self._mailbox.close()
        if self.locator:
            self.locator.close()
        if self._colour:
            self._colour.close()
        self.config.detector.close()
        self._publishers.close()
        self._model_info.close()

    def update_subscriptions(self) -> None:
        """Subscribe or unsubscribe now, as the settings and the listeners need."""
        if self._colour or self._tracks_by_tf():
            self._colour_camera().update_subscriptions(self.config.settings)
        if self.locator:
            self.locator.inputs.update_subscriptions()
        self.camera.update()

    def _has_listeners(self) -> bool:
        has_subscribers = any(publishers.has_subscribers() for publishers in self._all_publishers)
        return has_subscribers or self._calls.has_calls or self._publishes_tf()

    def _publishes_tf(self) -> bool:
        settings = self.config.settings
        return bool(settings.publish_tf and settings.track and settings.depth)

    def _tracks_by_tf(self) -> bool:
        return bool(self.config.settings.track and self.config.settings.target_frame)

    def _wants_depth(self) -> bool:
        if not (self.active and self.locator):
            return False
        if not self.config.settings.lazy or self.locator.publishers.has_subscribers() or self._publishes_tf():
            return True
        return self._tracks_by_tf() and self._has_listeners()

    def _colour_camera(self) -> ColourCamera:
        if not self._colour:
            self._colour = ColourCamera(self._node, self.config.settings, self._wants_pose, self._on_pose_input)
        return self._colour

    def _wants_pose(self) -> bool:
        return self._wants_depth() or (self._tracks_by_tf() and self.wants_frames())

    def _on_pose_input(self) -> None:
        if self.locator:
            self.locator.on_input()

    def _on_image(self, message: RawMessage) -> None:
        """Hand a frame to the detection thread. It is one of the executor's callbacks."""
        frame_time = self._timeline.update(message)
        if frame_time.rewound:
            self._rewind(frame_time.stamp, message.received_at)
        is_called_for = self._calls.offer_frame(frame_time.stamp, message.received_at)
        if self.config.settings.on_demand and not is_called_for:
            self.diagnostics.count_received(is_dropped=True)
            return
        depth_match = self.locator.start_matching(frame_time.stamp, message.received_at) if self.locator else None
        waiting = _WaitingFrame(message, frame_time, depth_match)
        replaced_another = self._mailbox.put(waiting, reset_rate_limit=frame_time.rewound)
        self.diagnostics.count_received(is_dropped=replaced_another)

    def _rewind(self, stamp: int, received_at: float) -> None:
        if self.locator:
            self.locator.rewind(stamp, received_at)
        if self._colour:
            self._colour.transforms.rewind(stamp)
        self._calls.report(received_at, None)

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
        frame, header = read_frame(waiting.message, config.settings.pixel_range, self._converted_frames.allocate)
        find_viewpoint = partial(self._find_viewpoint, waiting, header.frame_id, frame.size, config.settings)
        timed = TimedFrame(frame, waiting.time.seconds, waiting.time.sequence, find_viewpoint)
        meanwhile = None
        if self.locator and waiting.depth_match:
            gather = self.locator.inputs.gather_early
            meanwhile = partial(gather, waiting.depth_match, header.frame_id, frame.size, config.settings)
        found = config.processor.process(timed, meanwhile)
        result = FrameResult(frame, found, header, config.detector.keypoint_names)
        with self._publish_lock:
            if not self._may_publish(waiting):
                return
            self._publishers.publish_detections(result)
            self.diagnostics.count_processed(latency=time.monotonic() - waiting.message.received_at)
            self.last_frame = frame
            if self.locator and waiting.depth_match:
                self.locator.submit(
                    result, waiting.time.seconds, waiting.depth_match, config.processor, config.settings
                )
            # Last, so that neither the detections nor 3D wait for maps and drawing.
            self._publishers.publish_optional(result)
            if not waiting.depth_match:
                self._calls.report(waiting.message.received_at, Outcome.published(len(found), header))

    def _find_viewpoint(
        self, waiting: _WaitingFrame, frame_id: str, size: tuple[int, int], settings: NodeSettings
    ) -> Viewpoint | None:
        """Return where a frame was taken from, for the tracker, if TF can tell."""
        if not self._colour or settings.target_frame in (None, frame_id):
            return None
        viewpoint = self._colour.await_viewpoint(StampedFrameId(frame_id, waiting.time.stamp), size)
        if not (viewpoint and self.locator and waiting.depth_match):
            return viewpoint
        locate = partial(self.locator.locate_now, waiting.depth_match, frame_id, viewpoint, settings)
        return replace(viewpoint, locate=locate)

    def _report_failure(self, waiting: _WaitingFrame, reason: str) -> None:
        with self._publish_lock:
            if self._may_publish(waiting):
                self.diagnostics.count_failed(reason)
                self._error_log.error(reason)
                self._calls.report(waiting.message.received_at, Outcome(False, reason))
