"""Grouping depths into surfaces, which are the peaks of a histogram of their logarithms."""

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.geometry3d.camera import Floats

# The histogram has bins of 1%, and is blurred by 3%. Surfaces a tenth of their distance apart stay apart.
_BIN_WIDTH = 0.01
_BLUR = np.exp(-0.5 * (np.arange(-9, 10) / 3) ** 2)
# A valley is a gap if it is at most this share of the highest peak on either side.
_GAP_HEIGHT = 0.5
# A surface that is nearer than the object, but has less of the weight than this, is taken for an occluder.
_MIN_FOREGROUND_SHARE = 0.25


def label_surfaces(depths: Floats, weights: Floats | None = None, *, at_gaps_only: bool) -> NDArray[np.intp]:
    """Return the number of each depth's surface, counting from the nearest.

    Any valley parts two surfaces, even an object from the floor that it stands on. With `at_gaps_only`, a slanted or
    bumpy object stays whole.
    """
    margin = len(_BLUR) // 2
    bins = (np.log(depths / depths.min()) / _BIN_WIDTH).astype(int) + margin
    heights = np.convolve(np.bincount(bins, weights), _BLUR)[margin:]
    slope = np.diff(heights)
    valleys = np.flatnonzero((slope[:-1] <= 0) & (slope[1:] > 0)) + 1
    if at_gaps_only:
        lower_peak = np.minimum(np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1])
        valleys = valleys[heights[valleys] <= _GAP_HEIGHT * lower_peak[valleys]]
    return np.asarray(valleys.searchsorted(bins, "right"))


def foreground(depths: Floats, weights: Floats, *, at_gaps_only: bool) -> tuple[float, float]:
    """Return the median depth and the thickness of the nearest large surface."""
    order = np.argsort(depths)
    depths = depths[order]
    weights = weights[order]
    surfaces = label_surfaces(depths, weights, at_gaps_only=at_gaps_only)
    shares = np.bincount(surfaces, weights) / weights.sum()
    chosen = surfaces == np.argmax(shares >= min(_MIN_FOREGROUND_SHARE, shares.max()))
    cumulative = np.cumsum(weights[chosen])
    front, median, back = depths[chosen][cumulative.searchsorted(cumulative[-1] * np.array([0.05, 0.5, 0.95]))]
    return float(median), float(back - front)
