"""Frames to calibrate a quantised model on, and what it gains and loses on others."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from jsk_dl_perception.boxes import greedy_match, pairwise_iou
from jsk_dl_perception.datasets.playback import RecordedFrame, open_playback
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.detector import Detector
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.progress import with_progress

_SAME_OBJECT = 0.5


@dataclass
class Sample:
    """Frames spread evenly over the recordings. They go in turn to calibration and to the trial."""

    recordings: Sequence[Recording]
    topic: str | None
    most: int

    def __post_init__(self) -> None:
        total = sum(1 for _ in self._shots())
        if total < 2:
            raise InputError(f"it takes one frame to calibrate and one to try the result, but there is {total}")
        self._places = np.linspace(0, total - 1, min(total, 2 * self.most)).round().astype(int).tolist()
        #: How many frames each part has given.
        self.used = {"calibration": 0, "trial": 0}

    def frames(self, part: str) -> Iterator[Frame]:
        """Those of `calibration` or `trial` that can be read, one at a time."""
        places = set(self._places[part == "trial" :: 2])
        for shot in with_progress((shot for at, shot in enumerate(self._shots()) if at in places), part, len(places)):
            with suppress(InputError):
                frame = shot.frame()
                self.used[part] += 1
                yield frame
        if not self.used[part]:
            raise InputError(f"none of the {len(places)} frames for the {part} can be read")

    def _shots(self) -> Iterator[RecordedFrame]:
        for recording in self.recordings:
            with open_playback(recording, self.topic) as playback:
                yield from playback.shots()


def trial(original: Detector, quantized: Detector, frames: Iterator[Frame]) -> dict[str, Any]:
    """Run both on each frame, taking turns, and compare their times and their boxes."""
    times = list[list[float]]()
    counts = np.zeros(2, int)
    pairs = list[tuple[float, float]]()
    size = None
    for frame in frames:
        if frame.size != size:
            # A new size may need a load.
            size = frame.size
            for detector in (original, quantized):
                detector.detect(frame.pixels, frame.layout)
        before, first = _timed(original, frame)
        after, second = _timed(quantized, frame)
        times.append([first, second])
        counts += len(before), len(after)
        overlap = pairwise_iou(before.boxes, after.boxes) * (before.class_ids[:, None] == after.class_ids)
        pairs += [
            (overlap[a, b], abs(before.scores[a] - after.scores[b])) for a, b in greedy_match(overlap, _SAME_OBJECT)
        ]
    slow, fast = np.median(times, axis=0).tolist()
    iou, moved = np.mean(pairs, axis=0).round(4).tolist() if pairs else (None, None)
    return {
        "latency_ms": {"original": round(slow, 3), "quantized": round(fast, 3)},
        "speedup": round(slow / fast, 3),
        "boxes": {"original": int(counts[0]), "quantized": int(counts[1]), "common": len(pairs)},
        "mean_iou": iou,
        "mean_score_change": moved,
    }


def _timed(detector: Detector, frame: Frame) -> tuple[Detections, float]:
    start = time.perf_counter()
    return detector.detect(frame.pixels, frame.layout), 1000 * (time.perf_counter() - start)
