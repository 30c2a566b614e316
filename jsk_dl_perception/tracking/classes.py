"""Settling each track's class by the scores of its detections."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.tracking.overlaps import Indices

# Another class takes over once its votes lead by this much. A detection's vote is its score.
_LEAD = 1.0
# Each detection shrinks its track's earlier votes by this factor, so a long track can still be corrected.
_DECAY = 0.98


class ClassVotes:
    """The votes of all tracks. Classes are numbered by name, so that tracks outlast a change of model."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._numbers: dict[str, int] = {}
        #: The number of each track's class.
        self.settled: Indices = np.zeros(0, np.intp)
        # [tracks, classes]
        self._votes: NDArray[np.float32] = np.zeros((0, 0), np.float32)

    def numbers_of(self, labels: Sequence[str]) -> Indices:
        """Return the number of each label, and number those that are new."""
        numbers = np.array([self._numbers.setdefault(label, len(self._numbers)) for label in labels], np.intp)
        if new_count := len(self._numbers) - len(self.names):
            self.names = list(self._numbers)
            self._votes = np.pad(self._votes, ((0, 0), (0, new_count)))
        return numbers

    def add(self, classes: Indices) -> None:
        """Append tracks of these classes, without votes."""
        self.settled = np.concatenate([self.settled, classes])
        self._votes = np.concatenate([self._votes, np.zeros((len(classes), len(self.names)), np.float32)])

    def keep(self, mask: NDArray[np.bool_]) -> None:
        """Remove the tracks that the mask does not select."""
        self.settled = self.settled[mask]
        self._votes = self._votes[mask]

    def vote(self, tracks: Indices, classes: Indices, scores: NDArray[np.float32]) -> None:
        """Count a frame's detections. A track may have several, of different classes."""
        self._votes[tracks] *= _DECAY
        self._votes[tracks, classes] += scores
        leads = self._votes[tracks, classes] > self._votes[tracks, self.settled[tracks]] + _LEAD
        self.settled[tracks[leads]] = classes[leads]
