"""The way of one frame: detect, track, locate in 3D. The nodes, replay, evaluation and the command line all use it."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.detector import Detector
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.geometry3d.boxes3d import locate_boxes
from jsk_dl_perception.geometry3d.keypoints3d import locate_keypoints
from jsk_dl_perception.geometry3d.sampling import DepthView
from jsk_dl_perception.geometry3d.upright import locate_upright
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.settings import ProcessorSettings
from jsk_dl_perception.tracking.camera_motion import Viewpoint
from jsk_dl_perception.tracking.states import Motions
from jsk_dl_perception.tracking.tracker import Tracker, min_tracked_score


class TimedFrame(NamedTuple):
    """A frame, when it was taken, and the sequence that it belongs to. Tracks end when the sequence changes."""

    frame: Frame
    seconds: float = 0.0
    sequence: Hashable = None
    #: Returns where the camera was, if that is known. It is asked after detection, which gives TF time to come.
    find_viewpoint: Callable[[], Viewpoint | None] = lambda: None


class FrameProcessor:
    """Runs frames through a detector and, if the settings ask for it, a tracker.

    Its settings are fixed, so that no frame sees half of a change. To change them, make a new processor with the same
    detector and tracker. Raises InputError if the settings' names or classes do not suit the model.
    """

    def __init__(
        self, detector: Detector, settings: ProcessorSettings, tracker: Tracker | None = None, priority: int = 0
    ) -> None:
        self.detector = detector
        self.settings = settings
        self._tracker = tracker or Tracker()
        #: What the worker is asked for each frame.
        self.params = detector.detection_params(settings, priority)
        #: A detection must score above this to be reported.
        self.score_thresh = self.params.score_thresh
        if settings.track:
            # A box that scores too low to be reported can still carry its track through an occlusion.
            lowest = min(self.score_thresh, min_tracked_score(detector.model_info.thresholds))
            self.params = replace(self.params, score_thresh=lowest)

    def process(self, timed: TimedFrame, meanwhile: Callable[[], object] | None = None) -> Detections:
        """Detect and track the objects of one frame. `meanwhile` is called while the worker has it.

        Without tracking, any number of threads may call it at once.
        """
        return self.track(self.detector.detect_frame(timed.frame, self.params, meanwhile), timed)

    def process_many(self, frames: Iterable[TimedFrame]) -> Iterator[Detections]:
        """Yield what `process` returns for each frame, reading one frame ahead. The frames' pixels must not change."""
        in_flight: deque[TimedFrame] = deque()

        def jobs() -> Iterator[tuple[Frame, DetectionParams]]:
            for timed in frames:
                in_flight.append(timed)
                yield timed.frame, self.params

        for found in self.detector.detect_frames(jobs()):
            yield self.track(found, in_flight.popleft())

    def locate(self, found: Detections, view: DepthView, upright: bool = False, keypoints: bool = True) -> Detections:
        """Add 3D boxes to a frame's detections and, if `keypoints` is set, place their keypoints in 3D too.

        It is a step of its own, so that 2D never waits for depth or TF.
        """
        located = locate_upright(found, view) if upright else locate_boxes(found, view)
        return locate_keypoints(located, view) if keypoints else located

    def filter_tracks(
        self, located: Detections, view: DepthView, viewpoint: Viewpoint, seconds: float, upright: bool = False
    ) -> Motions:
        """Update the tracks' positions and velocities with a frame's 3D boxes, and return them."""
        timeout = self.settings.track_timeout
        return self._tracker.states.update(located, view.to_target, viewpoint, seconds, timeout, not upright)

    def track(self, found: Detections, timed: TimedFrame) -> Detections:
        """Track the detections of the next frame, if the settings ask for it, and return those to report."""
        if not self.settings.track:
            return found
        self._tracker.configure(self.settings, self.params.label_names)
        return self._tracker.report(found, timed.frame.pixels, timed.seconds, timed.sequence, timed.find_viewpoint())
