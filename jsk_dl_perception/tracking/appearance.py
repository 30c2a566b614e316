"""What an object looks like, as a few mean colours. They tell apart objects that cross, without a second network."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.geometry3d.camera import Floats

# Where a box's colours are sampled, as fractions of its size. Its edges are mostly background.
_SAMPLE_X = np.linspace(0.3, 0.7, 4)
_SAMPLE_Y = np.linspace(0.1, 0.9, 16)
_FRACTIONS = np.stack(np.meshgrid(_SAMPLE_X, _SAMPLE_Y), axis=-1).ravel()
# A box times this is the x and the y of each of those points, row by row.
_TO_POINTS = np.tile(np.eye(2), (2, len(_FRACTIONS) // 2)) * np.repeat([1 - _FRACTIONS, _FRACTIONS], 2, axis=0)
_BANDS = 4
_SAMPLES_PER_BAND = len(_SAMPLE_X) * len(_SAMPLE_Y) // _BANDS
_MEAN_WEIGHTS = np.full(_SAMPLES_PER_BAND, 1 / _SAMPLES_PER_BAND)
APPEARANCE_SIZE = 3 * _BANDS
_NO_MAP: Any = None


def appearance_features(pixels: NDArray[np.uint8], boxes: Floats) -> Floats:
    """Return [N, APPEARANCE_SIZE]: the mean colour of four bands of each box, from top to bottom."""
    if not len(boxes):
        return np.zeros((0, APPEARANCE_SIZE))
    points = np.einsum("nk,kp->np", boxes, _TO_POINTS).astype(np.int16)
    # NumPy's indexing would take a fifth of the tracker's time.
    samples = cv2.remap(pixels, points.reshape(len(boxes), -1, 2), _NO_MAP, cv2.INTER_NEAREST)
    means = _MEAN_WEIGHTS @ samples.reshape(len(boxes) * _BANDS, _SAMPLES_PER_BAND, -1)
    colours = means[:, :3] if means.shape[1] > 2 else means[:, [0, 0, 0]]
    return np.asarray(colours).reshape(-1, APPEARANCE_SIZE)


def colour_distance(first: Floats, second: Floats) -> Floats:
    """Return the mean difference, in grey levels, of each pair of features."""
    return np.asarray(np.abs(first - second).sum(axis=1) / APPEARANCE_SIZE)
