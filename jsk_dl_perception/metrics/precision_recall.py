"""Precision, recall and F1 at a threshold, and the threshold that is best."""

from typing import Any

import numpy as np

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.metrics import voc


class PrecisionRecall:
    """The marked detections of one class, or of all together."""

    def __init__(self, scores: Array, outcomes: Array, objects: int) -> None:
        self._hits = np.sort(scores[outcomes == voc.TRUE_POSITIVE])
        self._alarms = np.sort(scores[outcomes == voc.FALSE_POSITIVE])
        self._objects = objects

    def at(self, threshold: float) -> dict[str, Any]:
        """The figures for the detections that score above it. One that would divide by 0 is None."""
        hits, alarms = (
            len(scores) - int(np.searchsorted(scores, np.float32(threshold), side="right"))
            for scores in (self._hits, self._alarms)
        )
        return {
            "score_thresh": threshold,
            "precision": _share(hits, hits + alarms),
            "recall": _share(hits, self._objects),
            "f1": _share(2 * hits, hits + alarms + self._objects),
            "hits": hits,
            "misses": self._objects - hits,
            "false_alarms": alarms,
        }

    def best(self, floor: float) -> dict[str, Any] | None:
        """The figures at the best F1, if anything was found. Nothing is known of scores below `floor`."""
        if not len(self._hits):
            return None
        hits, alarms = (len(scores) - np.searchsorted(scores, self._hits) for scores in (self._hits, self._alarms))
        lowest = self._hits[(hits / (hits + alarms + self._objects)).argmax()]
        below = max(
            float(scores[: np.searchsorted(scores, lowest)].max(initial=floor)) for scores in (self._hits, self._alarms)
        )
        # Halfway to the next score, with as few digits as keep it between the two.
        middles = (round((below + float(lowest)) / 2, digits) for digits in range(2, 10))
        return self.at(next((middle for middle in middles if np.float32(below) <= np.float32(middle) < lowest), below))


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
