"""`IgnoreMask`: the image of the `ignore_mask` setting, and which detections lie on its white part."""

import logging
import stat
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.boxes import area
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.images.encodings import MAX_PIXELS, decode_values
from jsk_dl_perception.masks import Mask, PackedMasks
from jsk_dl_perception.oriented_boxes import points_inside

_LOG = logging.getLogger(__name__)
Shares = NDArray[np.float64]
# The largest frame, uncompressed and with alpha.
_MAX_FILE_BYTES = 4 * MAX_PIXELS + (1 << 20)
_JPEG_START = b"\xff\xd8"
# White is the first of these that no pixel exceeds, since programs also save masks of 0 and 1, or 0 and 255 in 16 bits.
_WHITE_VALUES = (1, 255, 65535)
# A detection is dropped if more than this share of it is on white.
_MAX_SHARE = 0.5
# Cameras round their sizes: 848x480 passes for 16:9.
_ASPECT_TOLERANCE = 0.01
_SAMPLES_PER_SIDE = 16
# A box without area has no white share. This is far above the rounding errors of the largest sums.
_MIN_AREA = 1e-4


class IgnoreMask:
    """Which pixels of an image are white. It serves frames of any size that have the image's aspect ratio."""

    def __init__(self, path: Path, white: Mask) -> None:
        self.path = path
        self._white = white
        self._size = (white.shape[1], white.shape[0])
        self._integral = cv2.integral(white.view(np.uint8))
        self._last_resized = white

    def check_fits(self, frame_size: tuple[int, int]) -> None:
        """Raise InputError unless a frame of this width and height has the mask's aspect ratio."""
        width, height = self._size
        frame_width, frame_height = frame_size
        expected_height = width * frame_height / frame_width
        expected_width = height * frame_width / frame_height
        is_rounded = min(abs(height - expected_height), abs(width - expected_width)) < 1
        if not is_rounded and abs(height / expected_height - 1) > _ASPECT_TOLERANCE:
            raise InputError(
                f"ignore_mask {self.path} is {width}x{height}, which is not the aspect ratio of the "
                f"{frame_width}x{frame_height} frame; paint it on a whole frame of this camera"
            )

    def covers(self, found: Detections, frame_size: tuple[int, int]) -> NDArray[np.bool_]:
        """Return which detections lie mostly on white: by their masks or oriented boxes, or else by their boxes."""
        scale = np.divide(self._size, frame_size)
        shares = self._box_shares((found.boxes * np.tile(scale, 2)).clip(0, self._size * 2))
        if found.packed_masks is not None:
            for index in np.flatnonzero(shares > 0).tolist():
                shares[index] = self._mask_share(found.packed_masks, index, shares[index])
        elif found.oriented_boxes is not None:
            shares = self._point_shares(points_inside(found.oriented_boxes, _SAMPLES_PER_SIDE) * scale)
        return shares > _MAX_SHARE

    def _box_shares(self, boxes: NDArray[np.float64]) -> Shares:
        """Return the white share of boxes in the mask's pixels, whatever their size, from the integral image."""
        x = boxes[:, [0, 2, 0, 2]]
        y = boxes[:, [1, 1, 3, 3]]
        columns = np.minimum(x.astype(np.intp), self._size[0] - 1)
        rows = np.minimum(y.astype(np.intp), self._size[1] - 1)
        # Interpolating it is exact, which matters for a mask that is much smaller than the frame.
        upper, lower = (
            self._integral[row, columns] * (columns + 1 - x) + self._integral[row, columns + 1] * (x - columns)
            for row in (rows, rows + 1)
        )
        sums = upper * (rows + 1 - y) + lower * (y - rows)
        shares = (sums[:, 0] - sums[:, 1] - sums[:, 2] + sums[:, 3]) / np.maximum(area(boxes), _MIN_AREA)
        # So that rounding errors neither make a black box grey nor tip one that is exactly half white.
        return np.asarray(shares.round(5))

    def _mask_share(self, masks: PackedMasks, index: int, box_share: float) -> float:
        """Return the white share of one object's mask, or of its box if the mask is empty."""
        crop = masks.crop(index)
        pixel_count = np.count_nonzero(crop)
        if not pixel_count:
            return box_share
        return float(np.count_nonzero(crop & self._resized(masks.frame_size)[masks.window(index)]) / pixel_count)

    def _point_shares(self, points: NDArray[np.float64]) -> Shares:
        """Return the white share of each row of points [N, P, 2] in the mask's pixels, of those that are inside it."""
        inside = np.asarray(((points >= 0) & (points < self._size)).all(axis=2))
        pixels = np.where(inside[..., None], points, 0).astype(np.intp)
        on_white = self._white[pixels[..., 1], pixels[..., 0]] & inside
        return np.asarray(on_white.sum(axis=1) / np.maximum(inside.sum(axis=1), 1))

    def _resized(self, frame_size: tuple[int, int]) -> Mask:
        white = self._last_resized
        if white.shape[::-1] != frame_size:
            resized = cv2.resize(self._white.view(np.uint8), frame_size, interpolation=cv2.INTER_NEAREST_EXACT)
            white = resized.view(np.bool_)
            self._last_resized = white
        return white


def ignore_mask_files(given: str | None) -> list[Path]:
    """Return the file that the setting names, if any, for a command's list of inputs."""
    return [expand_path(given)] if given else []


def read_ignore_mask(given: str) -> IgnoreMask:
    """Return the mask in an image file, which is read again only if it has changed. Raises InputError."""
    path = expand_path(given)
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"ignore_mask {path} is not a file")
        if status.st_size > _MAX_FILE_BYTES:
            raise InputError(f"ignore_mask {path} is larger than the limit of {_MAX_FILE_BYTES >> 20} MiB")
        return _read(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError as error:
        raise InputError(f"cannot read ignore_mask {path}: {error.strerror}") from None


# A program may pass each of its cameras' masks in turn.
@lru_cache(maxsize=8)
def _read(path: Path, _version: object) -> IgnoreMask:
    data = path.read_bytes()
    # OpenCV either keeps alpha, which a JPEG cannot have, or follows the EXIF rotation, as it does for frames.
    flags = cv2.IMREAD_COLOR if data.startswith(_JPEG_START) else cv2.IMREAD_UNCHANGED
    pixels = np.atleast_3d(decode_values(data, f"ignore_mask {path}", flags))
    white = _white_pixels(pixels)
    if not white.any():
        _LOG.warning("ignore_mask %s has no white part, so nothing is ignored", path)
    return IgnoreMask(path, white)


def _white_pixels(pixels: NDArray[Any]) -> Mask:
    """Return where a grey, BGR or BGRA image is nearer to white than to black. What is transparent is not white."""
    has_alpha = pixels.shape[2] in (2, 4)
    colours = pixels[..., :-1] if has_alpha else pixels
    white = _is_bright(colours)
    # A program that draws with three values on four channels leaves all of the alpha at 0.
    if has_alpha and pixels[..., -1].any():
        white &= _is_bright(pixels[..., -1:])
    return white


def _is_bright(channels: NDArray[Any]) -> Mask:
    brightest = channels.max()
    full_scale = next((value for value in _WHITE_VALUES if brightest <= value), brightest)
    return np.asarray(channels.mean(axis=2, dtype=np.float32) > full_scale / 2)
