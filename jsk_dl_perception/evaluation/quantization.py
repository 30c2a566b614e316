"""Choose the frames on which a quantised model is calibrated, and measure on others what it gains and loses."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypedDict

import numpy as np

from jsk_dl_perception.boxes import greedy_match, pairwise_iou
from jsk_dl_perception.datasets.playback import RecordedFrame, open_playback
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.encodings import Frame, to_frame
from jsk_dl_perception.processor import FrameProcessor, TimedFrame
from jsk_dl_perception.progress import with_progress
from jsk_dl_perception.settings import PixelRange

Split = Literal["calibration", "trial"]
_SAME_OBJECT_IOU = 0.5


class FrameSample:
    """Frames spread evenly over the recordings, which go in turn to calibration and to the trial.

    Raises InputError if the recordings have fewer than two frames.
    """

    def __init__(
        self,
        recordings: Sequence[Recording],
        topic: str | None,
        frames_per_split: int,
        pixel_range: PixelRange = "auto",
    ) -> None:
        self._pixel_range = pixel_range
        self._recordings = recordings
        self._topic = topic
        total = sum(1 for _ in self._all_frames())
        if total < 2:
            raise InputError(f"it takes one frame to calibrate and one to try the result, but there is {total}")
        positions = np.linspace(0, total - 1, min(total, 2 * frames_per_split)).round().astype(int).tolist()
        self._positions = {"calibration": set(positions[0::2]), "trial": set(positions[1::2])}
        #: How many frames each split has yielded.
        self.counts: dict[Split, int] = {"calibration": 0, "trial": 0}

    def frames(self, split: Split) -> Iterator[Frame]:
        """Yield those of a split's frames that can be decoded. Raises InputError if none can."""
        positions = self._positions[split]
        chosen = (recorded for position, recorded in enumerate(self._all_frames()) if position in positions)
        for recorded in with_progress(chosen, split, len(positions)):
            try:
                frame = recorded.decode(self._pixel_range)
            except InputError:
                continue
            self.counts[split] += 1
            yield frame
        if not self.counts[split]:
            raise InputError(f"none of the {len(positions)} frames for the {split} can be read")

    def _all_frames(self) -> Iterator[RecordedFrame]:
        for recording in self._recordings:
            with open_playback(recording, self._topic) as playback:
                yield from playback.frames()


class TrialSummary(TypedDict):
    """How a quantised model compares with its original. The keys are public, in the JSON of `jsk-dl quantize`."""

    #: The medians of `original` and `quantized`.
    latency_ms: dict[str, float]
    speedup: float
    #: The counts of `original`, `quantized` and `common`.
    boxes: dict[str, int]
    #: Over the common boxes, if there are any.
    mean_iou: float | None
    mean_score_change: float | None


def run_trial(original: FrameProcessor, quantized: FrameProcessor, frames: Iterable[Frame]) -> TrialSummary:
    """Run both models on each frame, taking turns, and compare their latencies and their boxes."""
    original_times = []
    quantized_times = []
    original_count = 0
    quantized_count = 0
    ious = []
    score_changes = []
    last_size = None
    for frame in frames:
        if frame.size != last_size:
            # A new size may need a load, which must not be timed.
            last_size = frame.size
            _detect_and_time(original, frame)
            _detect_and_time(quantized, frame)
        before, original_ms = _detect_and_time(original, frame)
        after, quantized_ms = _detect_and_time(quantized, frame)
        original_times.append(original_ms)
        quantized_times.append(quantized_ms)
        original_count += len(before)
        quantized_count += len(after)
        same_class_iou = pairwise_iou(before.boxes, after.boxes) * (before.class_ids[:, None] == after.class_ids)
        for row, column in greedy_match(same_class_iou, _SAME_OBJECT_IOU):
            ious.append(float(same_class_iou[row, column]))
            score_changes.append(float(abs(before.scores[row] - after.scores[column])))

    original_median = float(np.median(original_times))
    quantized_median = float(np.median(quantized_times))
    return TrialSummary(
        latency_ms={"original": round(original_median, 3), "quantized": round(quantized_median, 3)},
        speedup=round(original_median / quantized_median, 3),
        boxes={"original": original_count, "quantized": quantized_count, "common": len(ious)},
        mean_iou=_rounded_mean(ious),
        mean_score_change=_rounded_mean(score_changes),
    )


def _detect_and_time(processor: FrameProcessor, frame: Frame) -> tuple[Detections, float]:
    """Return a frame's detections, and the milliseconds that they took."""
    start = time.perf_counter()
    found = processor.process(TimedFrame(to_frame(frame.pixels, frame.layout)))
    return found, 1000 * (time.perf_counter() - start)


def _rounded_mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values).round(4)) if values else None
