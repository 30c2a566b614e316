"""The thread that adds 3D boxes to each frame's detections, so that 2D never waits for depth or TF."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from rclpy.node import Node
from std_msgs.msg import Header
from tf2_msgs.msg import TFMessage

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.geometry3d.boxes3d import locate_boxes
from jsk_dl_perception.geometry3d.camera import Floats
from jsk_dl_perception.geometry3d.sampling import DepthView
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.processor import FrameProcessor
from jsk_dl_perception.ros.depth.colour_camera import ColourCamera
from jsk_dl_perception.ros.depth.inputs import DepthInputs, DepthMatch, NoMatchingDepthError
from jsk_dl_perception.ros.depth.outputs import (
    DETECTIONS_3D_TOPIC,
    KEYPOINTS_3D_TOPIC,
    OPTIONAL_3D_TOPICS,
    POINTS_TOPIC,
    LocatedResult,
    transforms_message,
)
from jsk_dl_perception.ros.depth.transforms import StampedFrameId
from jsk_dl_perception.ros.diagnostics import DepthDiagnostics, ThrottledLogger, describe_error
from jsk_dl_perception.ros.inputs.subscription import NotYetAvailableError
from jsk_dl_perception.ros.outputs import FrameResult, Outcome, ResultPublishers
from jsk_dl_perception.settings import NodeSettings
from jsk_dl_perception.tracking.camera_motion import Viewpoint
from jsk_dl_perception.tracking.states import Motions

# How long a frame's boxes wait for their depth and transforms, and how often they are tried when nothing comes.
_TIMEOUT_SECONDS = 1.0
_RETRY_SECONDS = 0.05
# A frame is dropped once so many newer ones are ready too, so that a slow machine does not fall behind.
_MAX_BACKLOG = 3
# Up to so many objects are located by the thread that has detected them. Another would take a third longer.
_MAX_OBJECTS_AT_ONCE = 32
_TF_QUEUE_DEPTH = 100
#: Takes when a frame arrived and how it ended, which is None if it was passed over.
OnOutcome = Callable[[float, Outcome | None], None]


@dataclass(eq=False)
class _Job:
    """A frame's detections that wait for their 3D boxes."""

    found: Detections
    header: Header
    frame_size: tuple[int, int]
    #: Kept only for the colours of `~/points`.
    frame: Frame | None
    seconds: float
    depth_match: DepthMatch
    processor: FrameProcessor
    settings: NodeSettings
    submitted_at: float = field(default_factory=time.monotonic)
    #: Set once its boxes are out.
    result: LocatedResult | None = None


class Locator:
    """Queues each frame's detections until their depth and transforms have come, and publishes their 3D boxes."""

    def __init__(
        self,
        node: Node,
        settings: NodeSettings,
        colour: ColourCamera,
        wants_depth: Callable[[], bool],
        on_outcome: OnOutcome,
    ) -> None:
        self._node = node
        self._node_name = node.get_fully_qualified_name()
        self._colour = colour
        self._on_outcome = on_outcome
        self._tf_publisher: Any = None
        self.publishers = ResultPublishers(node, DETECTIONS_3D_TOPIC, OPTIONAL_3D_TOPICS)
        self.diagnostics = DepthDiagnostics()
        self._jobs: deque[_Job] = deque()
        self._lock = threading.Lock()
        # Held while a frame's results go out. `submit` does not take it, so 2D never waits for a point cloud.
        self._publish_lock = threading.Lock()
        self._wake_up = threading.Event()
        self._closed = False
        self._drop_before = 0.0
        #: Returns whether depth should be subscribed to now.
        self.wants_depth = wants_depth
        self.inputs = DepthInputs(node, settings, colour, wants_depth, self.on_input)
        self._error_log = ThrottledLogger(node.get_logger(), "no 3D result for a frame")
        self._thread = threading.Thread(target=self._locate_loop, name="locate", daemon=True)
        self._thread.start()

    def configure(self, settings: NodeSettings) -> None:
        """Advertise /tf if these settings need it."""
        if settings.publish_tf and not self._tf_publisher:
            self._tf_publisher = self._node.create_publisher(TFMessage, "/tf", _TF_QUEUE_DEPTH)

    def rewind(self, stamp: int, received_at: float) -> None:
        """Forget what came before the colour images went back to this stamp."""
        self.drop_frames_before(received_at)
        self.inputs.synchronizer.rewind(stamp)

    def start_matching(self, stamp: int, received_at: float) -> DepthMatch | None:
        """Start looking for the depth of a colour frame that has just arrived. Return None if no 3D is wanted."""
        return self.inputs.synchronizer.start_matching(stamp, received_at) if self.wants_depth() else None

    def locate_now(
        self, match: DepthMatch, frame_id: str, viewpoint: Viewpoint, settings: NodeSettings, found: Detections
    ) -> Floats:
        """Return the detections' positions in a viewpoint's fixed frame, or NaN if the depth has yet to come."""
        try:
            view = self.inputs.gather(match, frame_id, viewpoint.camera.size, settings)
            centres = locate_boxes(found, view).centres_3d
        except DetectorError:
            return np.full((len(found), 3), np.nan)
        assert centres is not None
        return viewpoint.pose.apply(view.to_target.apply_inverse(centres))

    def submit(
        self,
        result: FrameResult,
        seconds: float,
        depth_match: DepthMatch,
        processor: FrameProcessor,
        settings: NodeSettings,
    ) -> None:
        """Queue a frame's detections, with the processor and the settings that made them. It waits for no input.

        If all inputs are there already, and the objects are few, it publishes their boxes itself.
        """
        with self._lock:
            if depth_match.received_at < self._drop_before:
                self.diagnostics.count_dropped()
                return
            job = _Job(
                found=result.found,
                header=result.header,
                frame_size=result.frame.size,
                frame=result.frame if self.publishers.is_subscribed(POINTS_TOPIC.name) else None,
                seconds=seconds,
                depth_match=depth_match,
                processor=processor,
                settings=settings,
            )
            if depth_match.view and not self._jobs and len(job.found) <= _MAX_OBJECTS_AT_ONCE:
                # What fails here is tried again on the locator's thread, and reported there.
                with suppress(Exception):
                    self._publish_boxes(job, self._locate(job))
            self._jobs.append(job)
        self._wake_up.set()

    def drop_frames_before(self, received_at: float) -> None:
        """Publish nothing for the frames that arrived before this time on the steady clock."""
        with self._publish_lock, self._lock:
            self.diagnostics.count_dropped(len(self._jobs))
            self._drop_before = received_at
            self._jobs.clear()

    def close(self) -> None:
        """Stop, and withdraw the topics."""
        self.drop_frames_before(time.monotonic())
        self._closed = True
        self._wake_up.set()
        self._thread.join()
        self.inputs.close()
        self.publishers.close()
        if self._tf_publisher:
            self._node.destroy_publisher(self._tf_publisher)

    def on_input(self) -> None:
        """Try the waiting frames again, since a depth image, a calibration or a transform has come."""
        if self._jobs:
            self._wake_up.set()

    def _locate_loop(self) -> None:
        while True:
            self._wake_up.clear()
            if self._closed:
                return
            with self._lock:
                jobs = list(self._jobs)
            if not (jobs and self._try_oldest(jobs)):
                self._wake_up.wait(_RETRY_SECONDS if jobs else None)

    def _try_oldest(self, jobs: list[_Job]) -> bool:
        """Publish, drop or fail the oldest job. Return False if it has to wait instead."""
        job = jobs[0]
        try:
            if len(jobs) > _MAX_BACKLOG and self._is_ready(jobs[_MAX_BACKLOG]):
                self._finish(job, partial(self._pass_over, job))
                return True
            self._finish(job, partial(self._publish, job, job.result or self._locate(job)))
        # Whatever went wrong with one frame, the next one must be served.
        except Exception as error:
            if isinstance(error, NotYetAvailableError) and time.monotonic() < job.submitted_at + _TIMEOUT_SECONDS:
                return False
            self._finish(job, partial(self._report_failure, job, error))
        return True

    def _locate(self, job: _Job) -> LocatedResult:
        view = self._gather(job)
        is_upright = job.settings.box_3d == "upright"
        wants_keypoints = self.publishers.is_subscribed(KEYPOINTS_3D_TOPIC.name)
        located = job.processor.locate(job.found, view, upright=is_upright, keypoints=wants_keypoints)
        header = Header(stamp=job.header.stamp, frame_id=job.settings.target_frame or job.header.frame_id)
        return LocatedResult(located, header, view, is_upright, job.frame, self._node_name)

    def _filter_tracks(self, job: _Job, result: LocatedResult) -> Motions:
        """Update the tracks' positions and velocities, in the camera's fixed frame if TF has one."""
        view = result.view
        viewpoint = Viewpoint(view.camera, view.to_target, result.header.frame_id)
        if job.settings.target_frame:
            with suppress(DetectorError):
                image = StampedFrameId(job.header.frame_id, job.depth_match.stamp)
                viewpoint = self._colour.viewpoint(image, job.frame_size)
        return job.processor.filter_tracks(result.found, view, viewpoint, job.seconds, result.is_upright)

    def _gather(self, job: _Job) -> DepthView:
        return self.inputs.gather(job.depth_match, job.header.frame_id, job.frame_size, job.settings)

    def _is_ready(self, job: _Job) -> bool:
        try:
            self._gather(job)
        except Exception:
            return False
        return True

    def _finish(self, job: _Job, report_outcome: Callable[[], None]) -> None:
        """Report a job's outcome and take it off the queue, unless it has been dropped meanwhile."""
        with self._publish_lock:
            if self._jobs and self._jobs[0] is job:
                report_outcome()
                with self._lock:
                    self._jobs.popleft()

    def _publish_boxes(self, job: _Job, result: LocatedResult) -> None:
        if not job.result:
            self.publishers.publish_detections(result)
            job.result = result

    def _publish(self, job: _Job, result: LocatedResult) -> None:
        self._publish_boxes(job, result)
        if job.settings.track:
            motions = self._filter_tracks(job, result)
            result = result._replace(motions=motions)
            if job.settings.publish_tf and len(motions.track_ids):
                self._tf_publisher.publish(transforms_message(result, motions))
        self.publishers.publish_optional(result)
        box_count = len(result.found.boxes_3d())
        self.diagnostics.count_processed(boxes_without_depth=len(result.found) - box_count)
        self._on_outcome(job.depth_match.received_at, Outcome.published(box_count, result.header))

    def _pass_over(self, job: _Job) -> None:
        self.diagnostics.count_dropped()
        self._on_outcome(job.depth_match.received_at, None)

    def _report_failure(self, job: _Job, error: Exception) -> None:
        # Depth that is slower than colour leaves frames without a match, which is no fault.
        if isinstance(error, NoMatchingDepthError) and self.diagnostics.has_recent_result():
            self._pass_over(job)
        else:
            self.diagnostics.count_failed(describe_error(error))
            self._error_log.error(describe_error(error))
            # A frame without depth is no answer, as long as another may have some.
            outcome = None if isinstance(error, NoMatchingDepthError) else Outcome(False, describe_error(error))
            self._on_outcome(job.depth_match.received_at, outcome)
