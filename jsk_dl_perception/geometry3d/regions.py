"""The part of the image that gives an object its depth: its mask, or else its oriented box, or else its box."""

import math
from typing import Protocol

import cv2
import numpy as np

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.geometry3d.camera import Floats
from jsk_dl_perception.masks import Mask
from jsk_dl_perception.oriented_boxes import enclosing_boxes, from_upright

# How much less a depth at a box's edge counts than one at its centre.
_EDGE_DISCOUNT = 0.75
# A mask's edge is taken to be this uncertain, as a share of the frame's longer side: one cell of YOLO's masks.
_MASK_EDGE_SHARE = 1 / 160
# A large mask is thinned out to about this many pixels.
_MAX_MASK_PIXELS = 128 * 128


class Region(Protocol):
    """Where an object is in the colour image."""

    #: [4]: the upright box round it.
    bounds: Floats
    #: In pixels.
    area: float
    #: The oriented box [5] whose sides the object touches.
    extent: Floats
    #: Whether nearly all of it is the object.
    is_tight: bool

    def weights(self, pixels: Floats) -> Floats:
        """Return how much the depth at each of these points [N, 2] in `bounds` counts, from 0 to 1."""


def region_of(found: Detections, index: int) -> Region:
    """Return one detection's region. A mask without a pixel says nothing, so the box takes its place."""
    masks = found.packed_masks
    if masks is not None and (crop := masks.crop(index)).any():
        return _MaskRegion(crop, masks.windows[index, :2].astype(np.float64), max(masks.frame_size) * _MASK_EDGE_SHARE)
    if found.oriented_boxes is not None:
        return _OrientedRegion(found.oriented_boxes[index].astype(np.float64))
    return _BoxRegion(found.boxes[index].astype(np.float64))


class _BoxRegion:
    """An upright box, whose middle counts most."""

    is_tight = False

    def __init__(self, box: Floats) -> None:
        self.bounds = box
        self.extent = from_upright(box)
        self.area = float(self.extent[2] * self.extent[3])

    def weights(self, pixels: Floats) -> Floats:
        # A pixel of a smaller depth image may have its centre just outside a small box.
        return np.asarray(1 - _EDGE_DISCOUNT * np.minimum(_off_centre(self.extent, pixels), 1) ** 2)


class _OrientedRegion:
    """A rotated box, whose middle counts most."""

    is_tight = False

    def __init__(self, box: Floats) -> None:
        self.bounds = enclosing_boxes(box)
        self.extent = box
        self.area = float(box[2] * box[3])

    def weights(self, pixels: Floats) -> Floats:
        off_centre = _off_centre(self.extent, pixels)
        return np.where(off_centre <= 1, 1 - _EDGE_DISCOUNT * off_centre**2, 0)


class _MaskRegion:
    """A mask whose top left corner is at `origin`. Its rim, which bleeds onto what is round it, does not count."""

    is_tight = True

    def __init__(self, crop: Mask, origin: Floats, rim_width: float) -> None:
        left, top, width, height = cv2.boundingRect(crop.view(np.uint8))
        self.bounds = np.tile(origin, 2) + np.array([left, top, left + width, top + height])
        self.extent = from_upright(self.bounds)
        self.area = float(np.count_nonzero(crop))
        self._step = max(1, math.isqrt(int(self.area) // _MAX_MASK_PIXELS))
        start = self._step // 2
        thinned = crop[top + start : top + height : self._step, left + start : left + width : self._step]
        #: Each pixel's distance from the edge, with a border of one pixel.
        self._insets = self._step * cv2.distanceTransform(np.pad(thinned, 1).view(np.uint8), cv2.DIST_L2, 3)
        # A thin object keeps its middle.
        self._rim_width = min(rim_width, max(1, float(self._insets.max())) / 2)

    def weights(self, pixels: Floats) -> Floats:
        height, width = self._insets.shape
        cells = np.floor((pixels - self.bounds[:2]) / self._step).astype(int) + 1
        columns, rows = np.clip(cells, 0, (width - 1, height - 1)).T
        return np.asarray(np.clip(self._insets[rows, columns] / self._rim_width - 1, 0, 1), np.float64)


def _off_centre(box: Floats, pixels: Floats) -> Floats:
    """Return how far points are from an oriented box's centre: 0 there, and 1 on its edge."""
    centre_x, centre_y, width, height, angle = box.tolist()
    x = pixels[:, 0] - centre_x
    y = pixels[:, 1] - centre_y
    along_width = x * math.cos(angle) + y * math.sin(angle)
    along_height = y * math.cos(angle) - x * math.sin(angle)
    return np.asarray(2 * np.maximum(np.abs(along_width / width), np.abs(along_height / height)))
