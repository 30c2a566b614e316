"""Which box continues which track: overlap says which pairs are possible, and colour helps to choose among them."""

from typing import Any

import cv2
import lap
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.images.encodings import Pixels
from jsk_dl_perception.tracking.kalman import Floats

Flags = NDArray[np.bool_]
# Boxes are compared with this much of their size added on each side, since at a robot's rates they may not touch.
_REACH = 0.3
# How much that counts in a pair's worth, beside the overlap of the boxes as they are.
_OF_REACH = 0.1
# A difference of so many grey levels divides a pair's worth by e.
_GREY_LEVELS = 20
# Where a box's colours are read. Its edges are mostly background.
_ACROSS, _DOWN, _BANDS = np.linspace(0.3, 0.7, 4), np.linspace(0.1, 0.9, 16), 4
COLOURS, _IN_A_BAND = 3 * _BANDS, len(_ACROSS) * len(_DOWN) // _BANDS
_MEAN = np.full(_IN_A_BAND, 1 / _IN_A_BAND)
_NO_MAP: Any = None


def colours_of(pixels: Pixels, boxes: Floats) -> Floats:
    """For each box, the mean colour of four bands from top to bottom. The boxes must be inside the frame."""
    if not len(boxes):
        return np.zeros((0, COLOURS))
    left, top, right, bottom = boxes.T[:, :, None]
    places = np.empty((len(boxes), len(_DOWN), len(_ACROSS), 2), np.int16)
    places[..., 0] = (left + (right - left) * _ACROSS)[:, None]
    places[..., 1] = (top + (bottom - top) * _DOWN)[:, :, None]
    # NumPy's indexing would take a fifth of the tracker's time.
    samples = cv2.remap(pixels, places.reshape(len(boxes), -1, 2), _NO_MAP, cv2.INTER_NEAREST)
    means = _MEAN @ samples.reshape(-1, len(_MEAN), pixels.shape[2])
    return np.asarray(means[:, :3] if pixels.shape[2] > 2 else means[:, [0, 0, 0]]).reshape(-1, COLOURS)


def crowding_of(boxes: Floats, counted: Flags) -> Floats:
    """Each box's greatest IoU with another of those that are counted."""
    edges = np.ascontiguousarray(boxes.T)
    overlap = _overlaps(edges[:, :, None], edges) * counted
    np.fill_diagonal(overlap, 0)
    return np.asarray(overlap.max(axis=1, initial=0))


class Association:
    """One frame's boxes, and the tracks where they are expected. Each is given once, over any number of rounds."""

    def __init__(self, tracks: tuple[Floats, Floats], boxes: tuple[Floats, Floats], allowed: Flags) -> None:
        """Each side comes as its corners and its colours. `allowed` has a row for each track."""
        (expected, known), (found, colours) = tracks, boxes
        near = _overlaps(_grown(expected)[:, :, None], _grown(found)) * allowed
        self._tracks, self._boxes = rows, columns = np.nonzero(near)
        self._near, plain = near[rows, columns], _overlaps(expected[rows].T, found[columns].T)
        likeness = np.exp(np.abs(known[rows] - colours[columns]).sum(axis=1) / (-_GREY_LEVELS * COLOURS))
        self._worth = (_OF_REACH * self._near + (1 - _OF_REACH) * plain) * likeness
        #: For each track its box, and for each box its track; -1 for none.
        self.box_of, self.track_of = np.full(len(expected), -1), np.full(len(found), -1)

    def pair(self, tracks: Flags, boxes: Flags, least: float) -> None:
        """Make the pairs among these that are worth most in all. Each must overlap by more than `least`."""
        free = (tracks & (self.box_of < 0))[self._tracks] & (boxes & (self.track_of < 0))[self._boxes]
        if not len(possible := (free & (self._near > least)).nonzero()[0]):
            return
        rows, columns = self._tracks[possible], self._boxes[possible]
        # Most pairs have no rival, and the solver's time grows with the cube of its size.
        alone = (np.bincount(rows)[rows] == 1) & (np.bincount(columns)[columns] == 1)
        self._join(rows[alone], columns[alone])
        if not alone.all():
            self._join(*_best(rows[~alone], columns[~alone], self._worth[possible[~alone]]))

    def _join(self, tracks: Any, boxes: Any) -> None:
        self.box_of[tracks], self.track_of[boxes] = boxes, tracks


def _best(rows: Any, columns: Any, worth: Floats) -> tuple[Any, Any]:
    tracks, boxes = np.bincount(rows).nonzero()[0], np.bincount(columns).nonzero()[0]
    cost = np.zeros((len(tracks), len(boxes)))
    cost[tracks.searchsorted(rows), boxes.searchsorted(columns)] = -worth
    _, chosen, _ = lap.lapjv(cost, extend_cost=True)
    real = (chosen >= 0) & (cost[np.arange(len(tracks)), chosen] < 0)
    return tracks[real], boxes[chosen[real]]


def _grown(boxes: Floats) -> Floats:
    """With the edges on the first axis."""
    edges = boxes.T.copy()
    reach = (edges[2:] - edges[:2]) * _REACH
    edges[:2] -= reach
    edges[2:] += reach
    return edges


def _overlaps(these: Floats, those: Floats) -> Floats:
    """The IoU of boxes whose four edges are on the first axis."""
    (left, top, right, bottom), (x1, y1, x2, y2) = these, those
    common = np.maximum(np.minimum(right, x2) - np.maximum(left, x1), 0)
    common *= np.maximum(np.minimum(bottom, y2) - np.maximum(top, y1), 0)
    return np.asarray(common / ((right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - common))
