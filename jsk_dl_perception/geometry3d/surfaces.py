"""Grouping the depths of several objects at once: by the gaps in their histograms, and into connected components."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.geometry3d.lens_tables import Floats32

Bools = NDArray[np.bool_]
Labels = NDArray[np.intp]
# The histogram has bins of 1.5%, and is blurred by 3%. Surfaces a tenth of their distance apart stay apart.
_BIN_WIDTH = 0.015
_BLUR = np.exp(-0.5 * (np.arange(-6, 7) / 2) ** 2)[None]
# A valley is a gap if it is at most this share of the highest peak on either side.
_GAP_HEIGHT = 0.5


def label_surfaces(depths: NDArray[Any], weights: NDArray[Any] | None = None) -> Labels:
    """Return the number of each depth's surface, from 1 for the nearest in its row of [N, S]. NaN gets 0.

    Surfaces are the peaks of a histogram of the depths' logarithms. A slanted or bumpy object stays whole.
    """
    positions = np.log(depths) / _BIN_WIDTH
    # Bin 0 takes the NaNs.
    first = np.floor(np.fmin.reduce(positions, axis=None)) - 2
    bins = np.fmax(positions - first, 0).astype(np.intp)
    bin_count = int(bins.max()) + 2
    bins += np.arange(len(bins))[:, None] * bin_count
    weights = np.ones(depths.shape) if weights is None else weights
    counts = np.bincount(bins.ravel(), weights.ravel(), len(bins) * bin_count).reshape(len(bins), bin_count)
    counts[:, 0] = 0
    heights = cv2.filter2D(counts, -1, _BLUR, borderType=cv2.BORDER_CONSTANT)

    peak_before = np.maximum.accumulate(heights, axis=1)
    peak_after = np.maximum.accumulate(heights[:, ::-1], axis=1)[:, ::-1]
    is_low = heights < _GAP_HEIGHT * np.minimum(peak_before, peak_after)
    rises = heights[:, 1:] > heights[:, :-1]
    starts = np.zeros(heights.shape, np.bool_)
    starts[:, 1:-1] = ~rises[:, :-1] & rises[:, 1:] & is_low[:, 1:-1]
    starts[:, 1] = True
    return np.asarray(starts.cumsum(axis=1).take(bins))


def label_components(members: Bools, joins_right: Bools, joins_below: Bools) -> tuple[Labels, int]:
    """Return the connected component of each member of square grids [N, G * G], or else 0, and the number of labels.

    The other two arrays say which members are joined to their neighbour.
    """
    side = math.isqrt(members.shape[1])
    # OpenCV joins all pixels that touch, so each joint gets a pixel between its two samples.
    image = np.empty((len(members) * side, 2, side), "<u2")
    image[:, 0] = (members + (joins_right.astype(np.uint16) << 8)).reshape(-1, side)
    image[:, 1] = joins_below.reshape(-1, side)
    # With 16-bit labels it uses no other thread.
    pixels = image.view(np.uint8).reshape(-1, 2 * side)
    label_count, labels = cv2.connectedComponents(pixels, connectivity=4, ltype=cv2.CV_16U)
    return labels[::2, ::2].astype(np.intp).reshape(members.shape), label_count


def count_true(members: Bools) -> NDArray[np.int32]:
    """Return the number of members in each row of [N, S]."""
    return np.asarray(np.add.reduce(members.view(np.uint8), axis=1, dtype=np.int32))


def quantiles(values: Floats32, members: Bools, shares: Sequence[float] | NDArray[Any]) -> Floats32:
    """Return [len(shares), N]: quantiles of the members of each row of [N, S], or NaN if it has none."""
    ordered = np.where(members, values, np.float32(np.inf))
    ordered.sort(axis=1)
    counts = count_true(members)
    ranks = (np.multiply.outer(shares, counts - 1) + 0.5).astype(np.intp)
    return np.where(counts > 0, ordered[np.arange(len(values)), ranks], np.float32(np.nan))
