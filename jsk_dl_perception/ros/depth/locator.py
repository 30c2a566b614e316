"""The thread that adds 3D boxes to each frame's detections, so that 2D never waits for depth or TF."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from rclpy.node import Node
from std_msgs.msg import Header

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.geometry3d.sampling import DepthView
from jsk_dl_perception.processor import FrameProcessor
from jsk_dl_perception.ros.depth.inputs import DepthInputs, DepthMatch, NoMatchingDepthError
from jsk_dl_perception.ros.depth.outputs import (
    DETECTIONS_3D_TOPIC,
    KEYPOINTS_3D_TOPIC,
    OPTIONAL_3D_TOPICS,
    LocatedResult,
)
from jsk_dl_perception.ros.diagnostics import DepthDiagnostics, ThrottledLogger, describe_error
from jsk_dl_perception.ros.inputs.subscription import NotYetAvailableError
from jsk_dl_perception.ros.inputs.timeline import FrameTime
from jsk_dl_perception.ros.outputs import FrameResult, ResultPublishers
from jsk_dl_perception.settings import DepthSettings

# How long a frame's boxes wait for their depth and transforms, and how often they are tried when nothing comes.
_TIMEOUT_SECONDS = 1.0
_RETRY_SECONDS = 0.05
# A frame is dropped once so many newer ones are ready too, so that a slow machine does not fall behind.
_MAX_BACKLOG = 3
#: Says whether the node takes an input now, given a way to ask whether the outputs that need it have subscribers.
WantsInput = Callable[[Callable[[], bool]], bool]


@dataclass(frozen=True, eq=False)
class _Job:
    """A frame's detections that wait for their 3D boxes. The frame's pixels are not kept."""

    found: Detections
    header: Header
    frame_size: tuple[int, int]
    depth_match: DepthMatch
    processor: FrameProcessor
    settings: DepthSettings
    submitted_at: float = field(default_factory=time.monotonic)


class Locator:
    """Queues each frame's detections until their depth and transforms have come, and publishes their 3D boxes."""

    def __init__(self, node: Node, settings: DepthSettings, wants_input: WantsInput) -> None:
        self.publishers = ResultPublishers(node, DETECTIONS_3D_TOPIC, OPTIONAL_3D_TOPICS)
        self.diagnostics = DepthDiagnostics()
        self._jobs: deque[_Job] = deque()
        self._lock = threading.Lock()
        self._wake_up = threading.Event()
        self._closed = False
        self._drop_before = 0.0
        self._wants_input = wants_input
        self.inputs = DepthInputs(node, settings, self.wants_depth, self._on_input)
        self._error_log = ThrottledLogger(node.get_logger(), "no 3D result for a frame")
        self._thread = threading.Thread(target=self._locate_loop, name="locate", daemon=True)
        self._thread.start()

    def wants_depth(self) -> bool:
        """Return whether depth should be subscribed to now."""
        return self._wants_input(self.publishers.has_subscribers)

    def start_matching(self, frame_time: FrameTime, received_at: float) -> DepthMatch | None:
        """Start looking for the depth of a colour frame that has just arrived. Return None if no 3D is wanted."""
        if frame_time.rewound:
            self.drop_frames_before(received_at)
            self.inputs.rewind(frame_time.stamp)
        return self.inputs.synchronizer.start_matching(frame_time.stamp, received_at) if self.wants_depth() else None

    def submit(
        self, result: FrameResult, depth_match: DepthMatch, processor: FrameProcessor, settings: DepthSettings
    ) -> None:
        """Queue a frame's detections, with the processor and the settings that made them. It returns at once."""
        with self._lock:
            if depth_match.received_at < self._drop_before:
                self.diagnostics.count_dropped()
                return
            job = _Job(
                found=result.found,
                header=result.header,
                frame_size=result.frame.size,
                depth_match=depth_match,
                processor=processor,
                settings=settings,
            )
            self._jobs.append(job)
        self._wake_up.set()

    def drop_frames_before(self, received_at: float) -> None:
        """Publish nothing for the frames that arrived before this time on the steady clock."""
        with self._lock:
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

    def _on_input(self) -> None:
        if self._jobs:
            self._wake_up.set()

    def _locate_loop(self) -> None:
        while True:
            self._wake_up.clear()
            if self._closed:
                return
            with self._lock:
                jobs = list(self._jobs)
            if not jobs:
                self._wake_up.wait()
            elif not self._try_oldest(jobs):
                self._wake_up.wait(_RETRY_SECONDS)

    def _try_oldest(self, jobs: list[_Job]) -> bool:
        """Publish, drop or fail the oldest job. Return False if it has to wait instead."""
        job = jobs[0]
        try:
            if len(jobs) > _MAX_BACKLOG and self._is_ready(jobs[_MAX_BACKLOG]):
                self._finish(job, self.diagnostics.count_dropped)
                return True
            wants_keypoints = self.publishers.is_subscribed(KEYPOINTS_3D_TOPIC.name)
            located = job.processor.locate(job.found, self._gather(job), keypoints=wants_keypoints)
            header = Header(stamp=job.header.stamp, frame_id=job.settings.target_frame or job.header.frame_id)
            self._finish(job, partial(self._publish, LocatedResult(located, header)))
        # Whatever went wrong with one frame, the next one must be served.
        except Exception as error:
            if isinstance(error, NotYetAvailableError) and time.monotonic() < job.submitted_at + _TIMEOUT_SECONDS:
                return False
            self._finish(job, partial(self._report_failure, error))
        return True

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
        with self._lock:
            if self._jobs and self._jobs[0] is job:
                report_outcome()
                self._jobs.popleft()

    def _publish(self, result: LocatedResult) -> None:
        self.publishers.publish_detections(result)
        self.publishers.publish_optional(result)
        self.diagnostics.count_processed(boxes_without_depth=len(result.found) - len(result.found.boxes_3d()))

    def _report_failure(self, error: Exception) -> None:
        # Depth that is slower than colour leaves frames without a match, which is no fault.
        if isinstance(error, NoMatchingDepthError) and self.diagnostics.has_recent_result():
            self.diagnostics.count_dropped()
        else:
            self.diagnostics.count_failed(describe_error(error))
            self._error_log.error(describe_error(error))
