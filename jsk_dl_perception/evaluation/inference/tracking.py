"""Tracking the frames of a recording, at the times that `jsk-dl detect` gives files and a node gives messages."""

from collections.abc import Hashable
from pathlib import Path

from jsk_dl_perception.datasets.playback import NO_STAMP, RecordedFrame
from jsk_dl_perception.datasets.recordings import stated_frame_rate
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.evaluation.inference.detector import FixedBackendDetector
from jsk_dl_perception.images.encodings import Frame, to_frame
from jsk_dl_perception.images.files import Source, SourceFrame
from jsk_dl_perception.processor import TimedFrame
from jsk_dl_perception.stamps import RewindDetector

_FRAME_RATE_OF_IMAGES = 30.0


class RecordingTracker:
    """The tracker of one recording."""

    def __init__(self, detector: FixedBackendDetector) -> None:
        tracking = detector.info.identity.tracking
        self._processor = detector.new_tracking_processor()
        self._clock = FrameClock(tracking.frame_rate if tracking else None)

    def track(self, recorded: RecordedFrame, detected: tuple[Frame, Detections] | None) -> Detections | None:
        """Return what a node would report for the next frame. One that cannot be decoded only takes its time."""
        seconds, sequence = self._clock.advance(recorded)
        if detected is None:
            return None
        frame, found = detected
        return self._processor.track(found, TimedFrame(to_frame(frame.pixels, frame.layout), seconds, sequence))


class FrameClock:
    """Gives each frame of a recording its time, and its sequence: a folder of images, or a bag between rewinds."""

    def __init__(self, frame_rate: float | None) -> None:
        self._given_rate = frame_rate
        self._sequence = 0
        self._index = -1
        self._folder: Path | None = None
        self._folder_rate = _FRAME_RATE_OF_IMAGES
        self._last_message: tuple[int, int] | None = None
        self._rewinds = RewindDetector()
        self._stalled_seconds = 0.0

    def advance(self, recorded: RecordedFrame) -> tuple[float, Hashable]:
        """Return the next frame's seconds and sequence. Raises InputError for a bad seqinfo.ini."""
        self._index += 1
        content = recorded.content
        if isinstance(content, Source):
            self._enter_folder(content.path.parent)
            seconds = self._index / self._folder_rate
        elif isinstance(content, SourceFrame):
            seconds = self._index / (self._given_rate or content.rate)
        else:
            stamped = self._follow_stamps(recorded)
            seconds = self._index / self._given_rate if self._given_rate else stamped
        return seconds, self._sequence

    def _enter_folder(self, folder: Path) -> None:
        if folder != self._folder:
            self._folder = folder
            self._folder_rate = self._given_rate or stated_frame_rate(folder) or _FRAME_RATE_OF_IMAGES
            self._sequence += 1
            self._index = 0

    def _follow_stamps(self, recorded: RecordedFrame) -> float:
        """Return a message's time. While the stamps stand still, as with a driver that sets none, the bag's counts."""
        stamp = recorded.stamp
        if stamp == NO_STAMP:
            return 0.0
        if self._rewinds.update(stamp):
            self._sequence += 1
        last_stamp, last_time = self._last_message or (None, 0)
        if stamp == last_stamp:
            self._stalled_seconds += (recorded.time - last_time) * 1e-9
        self._last_message = stamp, recorded.time
        return stamp * 1e-9 + self._stalled_seconds
