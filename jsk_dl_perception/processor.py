"""The way of one frame: detect, track, locate in 3D. The nodes, replay, evaluation and the command line all use it."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.detector import Detector
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.geometry3d.boxes3d import locate_boxes
from jsk_dl_perception.geometry3d.keypoints3d import locate_keypoints
from jsk_dl_perception.geometry3d.sampling import DepthView
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.settings import ProcessorSettings
from jsk_dl_perception.tracking.tracker import MIN_TRACKED_SCORE, Tracker


class TimedFrame(NamedTuple):
    """A frame, when it was taken, and the sequence that it belongs to. Tracks end when the sequence changes."""

    frame: Frame
    seconds: float = 0.0
    sequence: Hashable = None


class FrameProcessor:
    """Runs frames through a detector and, if the settings ask for it, a tracker.

    Its settings are fixed, so that no frame sees half of a change. To change them, make a new processor with the same
    detector and tracker. Raises InputError if the settings name a class that the model does not have.
    """

    def __init__(
        self, detector: Detector, settings: ProcessorSettings, tracker: Tracker | None = None, priority: int = 0
    ) -> None:
        self.detector = detector
        self.settings = settings
        self._tracker = tracker or Tracker()
        #: What the worker is asked for each frame.
        self.params = detector.detection_params(settings, priority)
        if settings.track:
            # A box that scores too low to be reported can still carry its track through an occlusion.
            self.params = replace(self.params, score_thresh=min(settings.score_thresh, MIN_TRACKED_SCORE))

    def process(self, timed: TimedFrame) -> Detections:
        """Detect and track the objects of one frame. Without tracking, any number of threads may call it at once."""
        return self.track(self.detector.detect_frame(timed.frame, self.params), timed)

    def process_many(self, frames: Iterable[TimedFrame]) -> Iterator[Detections]:
        """Yield what `process` returns for each frame, reading one frame ahead. The frames' pixels must not change."""
        in_flight: deque[TimedFrame] = deque()

        def jobs() -> Iterator[tuple[Frame, DetectionParams]]:
            for timed in frames:
                in_flight.append(timed)
                yield timed.frame, self.params

        for found in self.detector.detect_frames(jobs()):
            yield self.track(found, in_flight.popleft())

    def locate(self, found: Detections, view: DepthView, keypoints: bool = True) -> Detections:
        """Add 3D boxes to a frame's detections and, if `keypoints` is set, place their keypoints in 3D too.

        It is a step of its own, so that 2D never waits for depth or TF.
        """
        located = locate_boxes(found, view)
        return locate_keypoints(located, view) if keypoints else located

    def track(self, found: Detections, timed: TimedFrame) -> Detections:
        """Track the detections of the next frame, if the settings ask for it, and return those to report."""
        if not self.settings.track:
            return found
        self._tracker.settings = self.settings
        tracked = self._tracker.update(found, timed.frame.pixels, timed.seconds, sequence=timed.sequence)
        return tracked[tracked.scores > np.float32(self.settings.score_thresh)]
