"""Finding the depth on given rays of the colour camera, in an image that another camera took.

Where a ray's surface is in the depth image depends on the very depth that is sought. So a thinned-out copy of the image
is registered first, which gives each ray a guess. The depth that is read at the guess is the next guess.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np

from jsk_dl_perception.geometry3d.camera import Camera, Floats, Pose
from jsk_dl_perception.geometry3d.lens_tables import Floats32, pixels_at, rays_at
from jsk_dl_perception.images.depth import Depth, read_pixels

# The thinned-out copy has about so many pixels.
_COARSE_PIXELS = 6400
_MAX_COARSE_SIDE = 200
_NEIGHBOURHOOD = np.ones((3, 3), np.uint8)
# A depth is the ray's if it is found within so many pixels of where it should be. Else the ray's surface is hidden.
_MAX_PARALLAX_ERROR = 1.5


def smallest_area(camera: Camera) -> float:
    """Return the area at z = 1 of the smallest object that a `Registration` is sure to find."""
    return 2 * _coarse_step(camera) ** 2 / math.prod(camera.focal_length)


class Registration:
    """A depth image with its camera, as the `colour` camera sees it. `pose` takes points to that camera's frame."""

    def __init__(self, metres: Depth, camera: Camera, pose: Pose, colour: Camera) -> None:
        self._metres = metres
        self._camera = camera
        self._coarse = _coarse_layout(camera, colour)
        self._nearest = _register_coarsely(metres, pose, self._coarse)
        self._origin = pose.apply_inverse(np.zeros((1, 3)))[0].tolist()
        self._rotation = pose.matrix.T.tolist()
        self._parallax = math.hypot(*pose.translation) * max(camera.focal_length)

    def depths_on(self, x: Floats32, y: Floats32) -> Floats32:
        """Return the depths, or NaN, on rays [N, S] of the colour camera."""
        coarse = self._coarse
        columns = x * coarse.scale + coarse.centre[0]
        guess: Any = cv2.remap(self._nearest, columns, y * coarse.scale + coarse.centre[1], cv2.INTER_NEAREST)

        # In the depth camera's frame, a ray's point at inverse depth w lies along its direction + w * origin.
        origin_x, origin_y, origin_z = self._origin
        along_x, along_y, along_z = (a * x + b * y + c for a, b, c in self._rotation)

        def read_at(inverse_depths: Floats32) -> Floats32:
            z = along_z + origin_z * inverse_depths
            rays = (along_x + origin_x * inverse_depths) / z, (along_y + origin_y * inverse_depths) / z
            columns, rows = pixels_at(self._camera, *rays)
            return np.asarray(along_z / (read_pixels(self._metres, columns - 0.5, rows - 0.5) - origin_z))

        first = read_at(guess)
        np.copyto(guess, first, where=first > 0)
        second = read_at(guess)
        is_consistent = np.abs(second - guess) * self._parallax <= _MAX_PARALLAX_ERROR
        return np.where(is_consistent & (second > 0), 1 / second, np.float32(np.nan))


class _CoarseLayout(NamedTuple):
    """The depth pixels that are registered first, and the small image of the colour camera's rays that takes them."""

    columns: Floats32
    rows: Floats32
    #: [..., 3]: their rays at z = 1.
    rays: Floats32
    #: The small image's height and width, its focal length and its principal point.
    shape: tuple[int, int]
    scale: float
    centre: tuple[float, float]


def _coarse_step(camera: Camera) -> int:
    return max(1, round(math.sqrt(math.prod(camera.size) / _COARSE_PIXELS)))


@lru_cache(maxsize=16)
def _coarse_layout(camera: Camera, colour: Camera) -> _CoarseLayout:
    width, height = camera.size
    step = _coarse_step(camera)
    down, across = np.indices((max(1, height // step), max(1, width // step)))
    # They are staggered, so that a thin pole cannot stand between them.
    stagger = next(shift for shift in range(max(1, round(0.38 * step)), step + 1) if math.gcd(shift, step) == 1)
    columns = (across * step + down * stagger % step).astype(np.float32)
    rows = (down * step + across * stagger % step).astype(np.float32)
    rays = np.dstack([*rays_at(camera, columns + 0.5, rows + 0.5), np.ones_like(rows)])
    low, high = colour.field_of_view
    scale = 1 / float(max(step / min(camera.focal_length), *(high - low) / _MAX_COARSE_SIDE))
    # There is a border of two pixels.
    shape = ((high - low)[::-1] * scale + 5).astype(int)
    return _CoarseLayout(columns, rows, rays, tuple(shape.tolist()), scale, tuple((2 - low * scale).tolist()))


def _register_coarsely(metres: Depth, pose: Pose, coarse: _CoarseLayout) -> Any:
    """Return a small image of the greatest inverse depth round each ray of the colour camera, or 0."""
    points = coarse.rays.copy()
    points[..., 2] = 1 / read_pixels(metres, coarse.columns, coarse.rows)
    # Points that have no depth come out as all zero.
    columns, rows, inverse_depths = cv2.perspectiveTransform(points, _homography(pose, coarse)).reshape(-1, 3).T
    height, width = coarse.shape
    # As unsigned numbers, all that are out of view are too large, and so go to the border.
    cells = np.minimum(rows.astype(np.int32).view(np.uint32), np.uint32(height - 1)).astype(np.intp) * width
    cells += np.minimum(columns.astype(np.int32).view(np.uint32), np.uint32(width - 1))
    image = np.zeros(height * width, np.float32)
    image[cells] = inverse_depths
    # Of two surfaces that fall into one pixel, the nearer hides the other.
    (nearer,) = (inverse_depths > image.take(cells)).nonzero()
    image[cells[nearer]] = inverse_depths[nearer]
    return cv2.dilate(image.reshape(coarse.shape), _NEIGHBOURHOOD)


def _homography(pose: Pose, coarse: _CoarseLayout) -> Floats:
    """Return the matrix [4, 4] from a depth ray's x, y and inverse depth to the small image's column, row and value."""
    x, y, z = ((a, b, shift, c) for (a, b, c), shift in zip(pose.matrix.tolist(), pose.translation, strict=True))
    matrix = np.array([x, y, (0, 0, 1, 0), z])
    matrix[:2] = coarse.scale * matrix[:2] + np.add(coarse.centre, 0.5)[:, None] * matrix[3]
    return matrix
