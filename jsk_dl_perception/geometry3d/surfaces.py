"""Grouping the depths of several objects at once: by the gaps in their histograms, and into connected components."""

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
    is_valid = ~np.isnan(positions)
    # Bin 0 takes the NaNs.
    first = np.floor(np.fmin.reduce(positions, axis=None, initial=np.inf)) - 2
    bins = np.fmax(positions - first, 0).astype(np.intp)
    bin_count = int(bins.max()) + 2
    bins += np.arange(len(bins))[:, None] * bin_count
    weights = is_valid if weights is None else weights * is_valid
    counts = np.bincount(bins.ravel(), weights.ravel(), len(bins) * bin_count).reshape(len(bins), bin_count)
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
    """Return the connected component of each member of grids [N, G, G], or else 0, and the number of labels.

    `joins_right` [N, G, G - 1] and `joins_below` [N, G - 1, G] say which members are joined to the next.
    """
    count, side, _ = members.shape
    # OpenCV joins all pixels that touch, so each joint gets a pixel between its two samples.
    image = np.zeros((count, 2 * side, 2 * side), np.bool_)
    image[:, ::2, ::2] = members
    image[:, ::2, 1:-1:2] = joins_right
    image[:, 1:-1:2, ::2] = joins_below
    # With 16-bit labels it uses no other thread.
    label_count, labels = cv2.connectedComponents(
        image.view(np.uint8).reshape(-1, 2 * side), connectivity=4, ltype=cv2.CV_16U
    )
    return labels.reshape(image.shape)[:, ::2, ::2].astype(np.intp), label_count


def quantiles(values: Floats32, members: Bools, shares: Sequence[float]) -> Floats32:
    """Return [len(shares), N]: quantiles of the members of each row of [N, ...], or NaN if it has none."""
    members = members.reshape(len(values), -1)
    ordered = np.where(members, values.reshape(members.shape), np.float32(np.inf))
    ordered.sort(axis=1)
    counts = members.sum(axis=1)
    ranks = (np.multiply.outer(shares, counts - 1) + 0.5).astype(np.intp)
    return np.where(counts > 0, ordered[np.arange(len(values)), ranks], np.float32(np.nan))
