"""The 3D half of a node. It has a thread of its own, so that 2D never waits for depth or TF."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from rclpy.node import Node
from std_msgs.msg import Header

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.geometry3d.boxes3d import DepthView
from jsk_dl_perception.processor import FrameProcessor
from jsk_dl_perception.ros.depth.inputs import DepthInputs, UnpairedError
from jsk_dl_perception.ros.depth.outputs import SolidOutputs
from jsk_dl_perception.ros.depth.synchronizer import Claim
from jsk_dl_perception.ros.depth.transforms import NotYetError
from jsk_dl_perception.ros.diagnostics import DepthHealth
from jsk_dl_perception.ros.inputs.timeline import Moment
from jsk_dl_perception.ros.process import ThrottledLogger, reason_of
from jsk_dl_perception.settings import NodeSettings

# How long a frame's boxes wait for their depth and transforms, and how often they look when nothing comes.
_PATIENCE_SECONDS = 1.0
_LOOK_SECONDS = 0.05
# A frame is dropped once so many newer ones are ready too, so that a slow machine does not fall behind.
_BACKLOG = 3


@dataclass(frozen=True, eq=False)
class _Job:
    claim: Claim
    header: Header
    size: tuple[int, int]
    found: Detections
    processor: FrameProcessor
    settings: NodeSettings
    since: float = field(default_factory=time.monotonic)


class Locator:
    """It takes depth while `wanted`, which is given whether a 3D topic has a subscriber."""

    def __init__(self, node: Node, settings: NodeSettings, wanted: Callable[[Callable[[], bool]], bool]) -> None:
        self.outputs = SolidOutputs(node)
        self.health = DepthHealth()
        self._jobs: deque[_Job] = deque()
        self._lock = threading.Lock()
        self._news = threading.Event()
        self._closed = False
        self._oldest = 0.0
        self._wanted = wanted
        self.inputs = DepthInputs(node, settings, self.is_awake, self._wake)
        self._complaints = ThrottledLogger(node.get_logger(), "no 3D result for a frame")
        self._thread = threading.Thread(target=self._work, name="locate", daemon=True)
        self._thread.start()

    def is_awake(self) -> bool:
        """Whether depth is taken now."""
        return self._wanted(self.outputs.is_heard)

    def claim(self, moment: Moment, at: float) -> Claim | None:
        """Call it as each colour frame arrives."""
        if moment.rewound:
            self.forget(at)
            self.inputs.pairing.rewind(moment.stamp)
            self.inputs.transforms.rewind(moment.stamp)
        return self.inputs.pairing.claim(moment.stamp, at) if self.is_awake() else None

    def submit(
        self,
        claim: Claim,
        header: Header,
        size: tuple[int, int],
        found: Detections,
        processor: FrameProcessor,
        settings: NodeSettings,
    ) -> None:
        """Hand over a frame's boxes and their ids. It returns at once."""
        with self._lock:
            if claim.at < self._oldest:
                self.health.dropped(1)
                return
            self._jobs.append(_Job(claim, header, size, found, processor, settings))
        self._news.set()

    def forget(self, before: float) -> None:
        """Publish nothing for the frames that arrived before this time."""
        with self._lock:
            self.health.dropped(len(self._jobs))
            self._oldest = before
            self._jobs.clear()

    def close(self) -> None:
        """Stop, and withdraw the topics."""
        self.forget(time.monotonic())
        self._closed = True
        self._news.set()
        self._thread.join()
        self.inputs.close()
        self.outputs.close()

    def _wake(self) -> None:
        if self._jobs:
            self._news.set()

    def _work(self) -> None:
        while True:
            self._news.clear()
            if self._closed:
                return
            with self._lock:
                jobs = list(self._jobs)
            if not (jobs and self._serve(jobs[0], jobs[_BACKLOG:][:1])):
                self._news.wait(_LOOK_SECONDS if jobs else None)

    def _serve(self, job: _Job, newer: Sequence[_Job]) -> bool:
        """False if it has to wait."""
        try:
            if any(map(self._is_ready, newer)):
                self._finish(job, lambda: self.health.dropped(1))
                return True
            located = job.processor.locate(job.found, self._gather(job))
            header = Header(stamp=job.header.stamp, frame_id=job.settings.target_frame or job.header.frame_id)

            def publish() -> None:
                self.outputs.publish(located, header)
                self.health.processed(len(located) - len(located.boxes_3d()))

            self._finish(job, publish)
        # Whatever went wrong with one frame, the next one must be served.
        except Exception as error:
            if isinstance(error, NotYetError) and time.monotonic() < job.since + _PATIENCE_SECONDS:
                return False
            self._fail(job, error)
        return True

    def _gather(self, job: _Job) -> DepthView:
        return self.inputs.gather(job.claim, job.header, job.size, job.settings)

    def _is_ready(self, job: _Job) -> bool:
        with suppress(Exception):
            return bool(self._gather(job))
        return False

    def _fail(self, job: _Job, error: Exception) -> None:
        def report() -> None:
            # Depth that is slower than colour leaves frames without a partner, which is no fault.
            if isinstance(error, UnpairedError) and self.health.is_flowing():
                self.health.dropped(1)
            else:
                self.health.failed(reason_of(error))
                self._complaints.add(reason_of(error))

        self._finish(job, report)

    def _finish(self, job: _Job, outcome: Callable[[], None]) -> None:
        with self._lock:
            if self._jobs and self._jobs[0] is job:
                outcome()
                self._jobs.popleft()
