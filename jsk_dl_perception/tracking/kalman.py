"""A constant-velocity Kalman filter for many boxes at once, whose time steps are seconds and not frames."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.geometry3d.camera import Floats

# Variances, in squared box sizes. They are DeepSORT's, which ByteTrack keeps, restated from frames at 30 Hz to seconds.
_MEASUREMENT_NOISE = (1 / 20) ** 2
_INITIAL_POSITION_VARIANCE = (2 / 20) ** 2
_INITIAL_VELOCITY_VARIANCE = (10 * 30 / 160) ** 2
_POSITION_NOISE_PER_SECOND = 30 * (1 / 20) ** 2
_VELOCITY_NOISE_PER_SECOND = 30 * (30 / 160) ** 2
# How much the measurement noise grows with a box's uncertainty.
_UNCERTAINTY_FACTOR = 30
_TO_CORNERS = np.array([(1, 0, 1, 0), (0, 1, 0, 1), (-0.5, 0, 0.5, 0), (0, -0.5, 0, 0.5)])
_TO_CENTRE_AND_SIZE = np.linalg.inv(_TO_CORNERS)
_SIZE_COLUMNS = np.array([2, 3, 2, 3])


class KalmanFilter:
    """Filters each box's centre x, centre y, width and height. The four are independent, so no matrix is needed."""

    def __init__(self) -> None:
        # [5, boxes, 4]: the position, the velocity, the variance of each, and their covariance.
        self._state: Floats = np.zeros((5, 0, 4))

    @property
    def boxes(self) -> Floats:
        """The estimated boxes, as corners."""
        return np.asarray(self._state[0] @ _TO_CORNERS)

    def add(self, boxes: Floats) -> None:
        """Append boxes, at rest."""
        new = np.zeros((5, len(boxes), 4))
        new[0] = _centres_and_sizes(boxes)
        scale = _scales(new[0]) ** 2
        new[2] = _INITIAL_POSITION_VARIANCE * scale
        new[3] = _INITIAL_VELOCITY_VARIANCE * scale
        self._state = np.concatenate([self._state, new], axis=1)

    def keep(self, mask: NDArray[np.bool_]) -> None:
        """Remove the boxes that the mask does not select."""
        self._state = self._state[:, mask]

    def predict(self, seconds: float) -> None:
        """Move every box forward in time."""
        position, velocity, position_variance, velocity_variance, covariance = self._state
        # A box keeps its size, since one that shrinks is mostly being occluded, and not going away.
        velocity[:, 2:] = 0
        scale = _scales(position) ** 2 * seconds
        position += velocity * seconds
        position_variance += (2 * covariance + velocity_variance * seconds) * seconds
        position_variance += (_POSITION_NOISE_PER_SECOND + _VELOCITY_NOISE_PER_SECOND * seconds**2 / 3) * scale
        covariance += (velocity_variance + _VELOCITY_NOISE_PER_SECOND * scale / 2) * seconds
        velocity_variance += _VELOCITY_NOISE_PER_SECOND * scale

    def move(self, selection: NDArray[Any] | slice, boxes: Floats) -> None:
        """Replace the selected boxes, as after a move of the camera. Their velocities stay."""
        self._state[0, selection] = _centres_and_sizes(boxes)

    def stop(self, mask: NDArray[np.bool_]) -> None:
        """Set the velocity of the boxes that the mask selects to zero."""
        self._state[1, mask] = 0

    def correct(self, indices: NDArray[np.intp], measured: Floats, uncertainty: Floats) -> None:
        """Update the boxes at `indices` with their measured corners.

        `uncertainty` raises a box's measurement noise. It is about 1 for a box whose edges are a guess.
        """
        state = self._state[:, indices]
        position, velocity, position_variance, velocity_variance, covariance = state
        noise = _MEASUREMENT_NOISE * (1 + _UNCERTAINTY_FACTOR * uncertainty[:, None]) * _scales(position) ** 2
        innovation = _centres_and_sizes(measured) - position
        innovation_variance = position_variance + noise
        position_gain = position_variance / innovation_variance
        velocity_gain = covariance / innovation_variance
        position += position_gain * innovation
        velocity += velocity_gain * innovation
        velocity_variance -= velocity_gain * covariance
        covariance *= 1 - position_gain
        position_variance *= 1 - position_gain
        self._state[:, indices] = state


def _centres_and_sizes(boxes: Floats) -> Floats:
    return boxes @ _TO_CENTRE_AND_SIZE


def _scales(positions: Floats) -> Floats:
    """Return the length that each coordinate's noise is measured in: width, height, width, height."""
    return np.maximum(positions.take(_SIZE_COLUMNS, axis=1), 1e-3)
