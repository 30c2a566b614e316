"""Finding near duplicates among frames.

Noise, compression and a change of light leave a frame the same. A change in any small part of it does not.
"""

import math
from collections.abc import Callable
from functools import cached_property

import cv2
import numpy as np

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.images.encodings import Frame, to_colour

# A thumbnail's cell is the mean of so many pixels a side at least, which takes away most noise.
_MIN_CELL_PIXELS = 4
_MAX_CELLS = 192
# The light may change by this factor in the whole frame, and by the second more in a part of it.
_MAX_GAIN = 2.0
_MAX_LOCAL_GAIN = 1.25
# Light is taken to be even over this share of the longer side.
_LIGHT_WINDOW = 1 / 6
# A cell has changed if it differs by this many times the median difference, within these limits in grey levels.
_NOISE_FACTOR = 10
_CHANGE_LIMITS = (14, 30)
# At an edge it may also differ by this share of the contrast, since a camera trembles and JPEG rings.
_EDGE_SHARE = 0.5
# And by this share of the change of light, which is not linear where a camera saturates.
_LIGHT_SHARE = 0.5
_NEIGHBOURS = np.ones((3, 3), np.uint8)

_DESCRIPTOR_SIZE = (32, 24)
_DESCRIPTOR_BLUR = 4
# In grey levels. What has less contrast is noise, and is not scaled up.
_MIN_CONTRAST = 2
#: The distance between the descriptors of unrelated frames.
UNRELATED = math.sqrt(2)
# Frames that are further apart are no duplicates, though a soft enough difference would pass for one of light.
_MAX_DISTANCE = 0.4 * UNRELATED
# So many of the nearest descriptors are looked at closely.
_NEAREST_COUNT = 4


class Thumbnail:
    """A frame at a size at which a small object still shows."""

    def __init__(self, frame: Frame) -> None:
        self._frame_size = frame.size
        cell = max(_MIN_CELL_PIXELS, math.ceil(max(frame.size) / _MAX_CELLS))
        size = [max(1, round(side / cell)) for side in frame.size]
        self._cells = cv2.resize(to_colour(frame, "bgr"), size, interpolation=cv2.INTER_AREA)

    @cached_property
    def descriptor(self) -> Array:
        """A vector of length 1 or less for its coarse structure, whatever the light."""
        grey = cv2.cvtColor(self._cells, cv2.COLOR_BGR2GRAY).astype(np.float32)
        coarse = cv2.resize(grey, _DESCRIPTOR_SIZE, interpolation=cv2.INTER_AREA)
        detail = (coarse - cv2.GaussianBlur(coarse, (0, 0), _DESCRIPTOR_BLUR)).ravel()
        return np.asarray(detail / max(float(np.linalg.norm(detail)), _MIN_CONTRAST * math.sqrt(detail.size)))

    def is_like(self, other: "Thumbnail") -> bool:
        """Return whether the two frames are near duplicates."""
        if self._frame_size != other._frame_size or np.linalg.norm(self.descriptor - other.descriptor) > _MAX_DISTANCE:
            return False
        cells = self._cells.astype(np.float32)
        other_cells = other._cells.astype(np.float32)
        expected = _in_light_of(other_cells, cells)
        difference = np.abs(cells - expected)
        limit = np.clip(_NOISE_FACTOR * np.median(difference[::3, ::3]), *_CHANGE_LIMITS)
        # An object that has come or gone has its edges in only one of the two.
        contrast = np.minimum(_local_contrast(cells), _local_contrast(expected))
        light_change = cv2.dilate(np.abs(expected - other_cells), _NEIGHBOURS)
        return not (difference > limit + _EDGE_SHARE * contrast + _LIGHT_SHARE * light_change).any()


def _in_light_of(cells: Array, target: Array) -> Array:
    """Return the cells with the gain and offset that fit the target best round each, as a guided filter does."""
    side = max(3, round(_LIGHT_WINDOW * max(cells.shape)))

    def local_mean(values: Array) -> Array:
        return cv2.blur(values, (side, side))

    spread, target_spread = (cv2.meanStdDev(each)[1].ravel() + _MIN_CONTRAST for each in (cells, target))
    overall_gain = np.clip(target_spread / spread, 1 / _MAX_GAIN, _MAX_GAIN).astype(np.float32)
    mean = local_mean(cells)
    target_mean = local_mean(target)
    variance = local_mean(cells * cells) - mean * mean
    covariance = local_mean(cells * target) - mean * target_mean
    gain = np.clip(covariance / np.maximum(variance, 1), overall_gain / _MAX_LOCAL_GAIN, overall_gain * _MAX_LOCAL_GAIN)
    return np.asarray(np.clip(gain * (cells - mean) + target_mean, 0, 255))


def _local_contrast(cells: Array) -> Array:
    return cv2.morphologyEx(cells, cv2.MORPH_GRADIENT, _NEIGHBOURS)


def distances(descriptors: Array, descriptor: Array) -> Array:
    """Return the distance from each row to one descriptor."""
    squares = np.einsum("ij,ij->i", descriptors, descriptors) - 2 * descriptors @ descriptor + descriptor @ descriptor
    return np.asarray(np.sqrt(squares.clip(0)))


class Gallery:
    """Frames among which a near duplicate is looked for."""

    def __init__(self) -> None:
        self._loaders: list[Callable[[], Thumbnail | None]] = []
        self._descriptors = np.zeros((1, math.prod(_DESCRIPTOR_SIZE)), np.float32)

    def add(self, thumbnail: Thumbnail, reload: Callable[[], Thumbnail | None] | None = None) -> None:
        """Add a frame. With `reload`, only its descriptor stays in memory."""
        count = len(self._loaders)
        if count == len(self._descriptors):
            self._descriptors = np.concatenate([self._descriptors, self._descriptors])
        self._descriptors[count] = thumbnail.descriptor
        self._loaders.append(reload or (lambda: thumbnail))

    def distance_to(self, thumbnail: Thumbnail) -> float:
        """Return the distance to the nearest descriptor, which is at most UNRELATED."""
        return float(self._distances(thumbnail).min(initial=UNRELATED))

    def has_duplicate_of(self, thumbnail: Thumbnail) -> bool:
        """Return whether one of the frames is a near duplicate of this one."""
        to_each = self._distances(thumbnail)
        nearest = [index for index in np.argsort(to_each)[:_NEAREST_COUNT].tolist() if to_each[index] <= _MAX_DISTANCE]
        others = (self._loaders[index]() for index in nearest)
        return any(other and thumbnail.is_like(other) for other in others)

    def _distances(self, thumbnail: Thumbnail) -> Array:
        return distances(self._descriptors[: len(self._loaders)], thumbnail.descriptor)
