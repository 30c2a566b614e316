"""The part of the image that gives an object its depth: its mask, or else its oriented box, or else its box."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.geometry3d.camera import Floats
from jsk_dl_perception.geometry3d.lens_tables import Floats32
from jsk_dl_perception.geometry3d.surfaces import Bools
from jsk_dl_perception.masks import WORD_PIXELS, PackedMasks
from jsk_dl_perception.oriented_boxes import from_upright

# A mask's edge is taken to be this uncertain, as a share of the frame's longer side: one cell of YOLO's masks.
_RIM_SHARE = 1 / 160
# A small mask's rim is at most this share of its shorter side.
_MAX_RIM_SHARE = 0.2
# A large mask is thinned out to about this many pixels.
_MAX_MASK_PIXELS = 128 * 128


class Regions(NamedTuple):
    """Where the objects are in the colour image."""

    #: [N, 5]: the oriented boxes whose sides they touch.
    extents: Floats
    #: [N]. A mask without a pixel says nothing, so the box takes its place.
    has_mask: Bools
    masks: PackedMasks | None

    @classmethod
    def of(cls, found: Detections) -> "Regions":
        """Return the regions of these detections."""
        extents = from_upright(found.boxes) if found.oriented_boxes is None else found.oriented_boxes.astype(np.float64)
        if found.packed_masks is None:
            return cls(extents, np.zeros(len(found), np.bool_), None)
        mask_extents = _mask_extents(found.packed_masks)
        has_mask = mask_extents[:, 2] > 0
        return cls(np.where(has_mask[:, None], mask_extents, extents), has_mask, found.packed_masks)

    def select(self, rows: NDArray[np.intp]) -> "Regions":
        """Return some of them."""
        return Regions(self.extents[rows], self.has_mask[rows], None if self.masks is None else self.masks[rows])

    def are_in_masks(self, x: Floats32, y: Floats32) -> Bools:
        """Return which of each object's points [N, S] lie in its mask."""
        assert self.masks is not None
        left, top, right, bottom = self.masks.windows.T[..., None]
        columns = np.floor(x).astype(np.int32) - left
        rows = np.floor(y).astype(np.int32) - top
        inside = ((columns | rows) >= 0) & (columns < right - left) & (rows < bottom - top)
        offsets = rows * _row_bytes(right - left) + (columns >> 3) + self.masks.starts[:, None]
        octets = self.masks.bits.take(offsets * inside)
        return np.asarray(inside & (octets >> (columns & 7) & 1).astype(np.bool_))

    def rim_widths(self) -> Floats:
        """Return [N]: how far each mask may bleed onto what is round it, in pixels."""
        assert self.masks is not None
        widest = max(self.masks.frame_size) * _RIM_SHARE
        return np.asarray(np.minimum(_MAX_RIM_SHARE * self.extents[:, 2:4].min(axis=1), widest))

    def mask_insets(self, index: int, x: Floats32, y: Floats32) -> Floats32:
        """Return how far points are inside one mask, in widths of its rim, or 0 outside it.

        The rim of a thin object is its outer half.
        """
        assert self.masks is not None
        crop = self.masks.crop(index)
        step = max(1, math.isqrt(np.count_nonzero(crop) // _MAX_MASK_PIXELS))
        thinned = _with_border(crop.view(np.uint8)[step // 2 :: step, step // 2 :: step])
        insets = step * cv2.distanceTransform(thinned, cv2.DIST_L2, 3)
        rim_width = min(max(self.masks.frame_size) * _RIM_SHARE, max(1, float(insets.max())) / 2)
        height, width = crop.shape
        # Whether a pixel is in the mask is known exactly, even if its inset is not.
        insets = insets[1:, 1:].repeat(step, axis=0).repeat(step, axis=1)[:height, :width]
        image = _with_border(np.maximum(insets, 1) * crop / np.float32(rim_width))
        left, top = (self.masks.windows[index, :2] - 1).tolist()
        columns = (x - left).astype(np.int32).clip(0, width + 1)
        rows = (y - top).astype(np.int32).clip(0, height + 1)
        return np.asarray(image.take((rows * (width + 2) + columns).astype(np.intp)), np.float32)


def _with_border(image: NDArray[Any]) -> NDArray[Any]:
    """Return an image with one pixel of zeros all round. It is many times as fast as `np.pad`."""
    bordered = np.zeros((image.shape[0] + 2, image.shape[1] + 2), image.dtype)
    bordered[1:-1, 1:-1] = image
    return bordered


def _row_bytes(width: Any) -> Any:
    return (width + (WORD_PIXELS - 1)) // WORD_PIXELS * (WORD_PIXELS // 8)


def _mask_extents(masks: PackedMasks) -> Floats:
    """Return the box [N, 5] round each mask's pixels, without unpacking it. It is all zero for an empty one."""
    extents = []
    for (left, top, right, bottom), start in zip(masks.windows.tolist(), masks.starts.tolist(), strict=True):
        row_bytes = _row_bytes(right - left)
        rows = masks.bits[start : start + (bottom - top) * row_bytes].reshape(bottom - top, row_bytes)
        # One bit for each column that has a pixel, the leftmost lowest.
        columns = int.from_bytes(np.bitwise_or.reduce(rows.view(np.uint32)).tobytes(), "little")
        columns &= (1 << (right - left)) - 1
        _, first_row, _, height = cv2.boundingRect(rows) if columns else (0, 0, 0, 0)
        first_column = (columns & -columns).bit_length() - 1
        width = columns.bit_length() - first_column
        extent = (left + first_column + width / 2, top + first_row + height / 2, width, height, 0)
        extents.append(extent if columns else (0, 0, 0, 0, 0))
    return np.array(extents, np.float64).reshape(-1, 5)
