"""Finding the depth on given rays of the colour camera, in an image that another camera took.

Where a ray's surface is in the depth image depends on the very depth that is sought. So a thinned-out copy of the image
is registered first, which gives each ray a guess. The depth that is read at the guess is the next guess.
"""

import math
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.geometry3d.camera import Camera, Pose
from jsk_dl_perception.geometry3d.lens_tables import Floats32, pixels_at, rays_at
from jsk_dl_perception.images.depth import Depth, read_metres, read_pixels

# The thinned-out copy has about so many pixels.
_COARSE_PIXELS = 16000
_MAX_COARSE_SIDE = 400
# A depth is the ray's if it is found within so many pixels of where it should be. Else the ray's surface is hidden.
_MAX_PARALLAX_ERROR = 1.5
# The inverse depth that stands for "far away".
_FAR = 1e-3


class Registration:
    """One depth image, whose `pose` takes its points to the frame of the `colour` camera."""

    def __init__(self, metres: Depth, camera: Camera, pose: Pose, colour: Camera) -> None:
        self._metres = metres
        self._camera = camera
        self._rotation = pose.matrix.astype(np.float32)
        self._translation = np.array(pose.translation, np.float32)
        #: Where the colour camera is, in the depth camera's frame.
        self._origin = -self._translation @ self._rotation
        self._parallax = math.hypot(*pose.translation) * max(camera.focal_length)
        self._register_coarsely(colour)

    def depths_on(self, x: Floats32, y: Floats32) -> Floats32:
        """Return the depths along the colour camera's z axis on its rays, or NaN."""
        directions = [row[0] * x + row[1] * y + row[2] for row in self._rotation.T]
        guess = np.maximum(self._guesses.take(self._coarse_cells(x, y)), _FAR)
        first = self._read(directions, guess)
        guess = np.where(first > 0, first, guess)
        second = self._read(directions, guess)
        is_consistent = np.abs(second - guess) * self._parallax <= _MAX_PARALLAX_ERROR
        return np.where(is_consistent & (second > 0), 1 / second, np.float32(np.nan))

    def _read(self, directions: list[Floats32], inverse_depths: Floats32) -> Floats32:
        """Look where the rays would be at these inverse depths, and return the inverse depths that are there."""
        x, y, z = (
            direction + start * inverse_depths for direction, start in zip(directions, self._origin, strict=True)
        )
        depths = read_pixels(self._metres, *pixels_at(self._camera, x / z, y / z))
        return np.asarray(directions[2] / (depths - self._origin[2]))

    def _register_coarsely(self, colour: Camera) -> None:
        """Make a small image of the nearest inverse depth round each ray of the colour camera."""
        indices, rays, step = _coarse_pixels(self._camera)
        low, high = colour.field_of_view
        self._cell_size = np.float32(max(step / min(self._camera.focal_length), *(high - low) / _MAX_COARSE_SIDE))
        # The outermost cells take all that is out of view.
        self._low = (low - 3 * self._cell_size).astype(np.float32)
        self._columns, self._rows = ((high - low) / self._cell_size + 7).astype(int).tolist()
        inverse_depths = 1 / read_metres(self._metres, indices)
        x, y, z = (
            row[0] * rays[0] + row[1] * rays[1] + row[2] + shift * inverse_depths
            for row, shift in zip(self._rotation, self._translation, strict=True)
        )
        cells = self._coarse_cells(x / z, y / z)
        inverse_depths = np.fmax(inverse_depths / z, 0)
        image = np.zeros(self._rows * self._columns, np.float32)
        image[cells] = inverse_depths
        # Of two surfaces that fall into one cell, the nearer hides the other.
        nearer = np.flatnonzero(inverse_depths > image.take(cells))
        image[cells[nearer]] = inverse_depths[nearer]
        self._guesses = cv2.dilate(image.reshape(self._rows, -1), np.ones((3, 3), np.uint8)).astype("f4", copy=False)

    def _coarse_cells(self, x: Floats32, y: Floats32) -> NDArray[np.int32]:
        # A NaN becomes some integer, which is then clipped like any other.
        columns = ((x - self._low[0]) / self._cell_size).astype(np.int32).view(np.uint32)
        rows = ((y - self._low[1]) / self._cell_size).astype(np.int32).view(np.uint32)
        cells = np.minimum(rows, self._rows - 1) * self._columns + np.minimum(columns, self._columns - 1)
        return np.asarray(cells, np.intp)


@lru_cache(maxsize=16)
def _coarse_pixels(camera: Camera) -> tuple[NDArray[np.intp], tuple[Floats32, Floats32], int]:
    """Return the flat indices and the rays of one pixel in each square of an image, and the squares' side."""
    width, height = camera.size
    step = max(1, round(math.sqrt(width * height / _COARSE_PIXELS)))
    rows, columns = np.indices((max(1, height // step), max(1, width // step))).reshape(2, -1)
    # They are staggered, so that a thin pole cannot stand between them.
    x = np.minimum(columns * step + rows * (step // 2 | 1) % step, width - 1)
    y = np.minimum(rows * step + columns * (step // 2 | 1) % step, height - 1)
    return y * width + x, rays_at(camera, (x + 0.5).astype(np.float32), (y + 0.5).astype(np.float32)), step
