"""Where boxes will be: a constant-velocity Kalman filter whose steps are seconds, not frames."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Variances, in squared box sizes. They are DeepSORT's, which ByteTrack keeps, restated from frames at 30 Hz to seconds.
_MEASURED, _FIRST_PLACE, _FIRST_SPEED = (1 / 20) ** 2, (2 / 20) ** 2, (10 * 30 / 160) ** 2
_PLACE_A_SECOND, _SPEED_A_SECOND = 30 * (1 / 20) ** 2, 30 * (30 / 160) ** 2
_CROWDED = 30


class KalmanFilter:
    """A box is its centre, width and height. The four do not depend on each other, so no matrix is needed."""

    def __init__(self) -> None:
        # For each box and each of its four: the value, its speed, their variances, and their covariance.
        self._state: Floats = np.zeros((5, 0, 4))

    @property
    def boxes(self) -> Floats:
        """The corners."""
        centres, halves = self._state[0, :, :2], _sizes(self._state[0])[:, :2] / 2
        return np.concatenate([centres - halves, centres + halves], axis=1)

    def add(self, boxes: Floats) -> None:
        """Append boxes, at rest."""
        new = np.zeros((5, len(boxes), 4))
        new[0] = _centred(boxes)
        scale = _sizes(new[0]) ** 2
        new[2], new[3] = _FIRST_PLACE * scale, _FIRST_SPEED * scale
        self._state = np.concatenate([self._state, new], axis=1)

    def keep(self, kept: NDArray[np.bool_]) -> None:
        """Forget the others."""
        self._state = self._state[:, kept]

    def advance(self, seconds: float) -> None:
        """Move every box on. It keeps its size, since one that shrinks is mostly being hidden, and not going away."""
        value, speed, of_value, of_speed, of_both = self._state
        speed[:, 2:] = 0
        scale = _sizes(value) ** 2 * seconds
        value += speed * seconds
        of_value += (2 * of_both + of_speed * seconds) * seconds
        of_value += (_PLACE_A_SECOND + _SPEED_A_SECOND * seconds**2 / 3) * scale
        of_both += (of_speed + _SPEED_A_SECOND * scale / 2) * seconds
        of_speed += _SPEED_A_SECOND * scale

    def correct(self, which: NDArray[np.intp], boxes: Floats, crowding: Floats) -> None:
        """Take in where these were seen. `crowding` is each box's IoU with a neighbour, which bends its edges."""
        value, speed, of_value, of_speed, of_both = state = self._state[:, which]
        noise = _MEASURED * (1 + _CROWDED * crowding[:, None]) * _sizes(value) ** 2
        surprise, spread = _centred(boxes) - value, of_value + noise
        trust, pull = of_value / spread, of_both / spread
        value += trust * surprise
        speed += pull * surprise
        of_speed -= pull * of_both
        of_both *= 1 - trust
        of_value *= 1 - trust
        self._state[:, which] = state


def _centred(boxes: Floats) -> Floats:
    return np.concatenate([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], axis=1)


def _sizes(centred: Floats) -> Floats:
    """Width, height, width, height."""
    return np.maximum(centred[:, [2, 3, 2, 3]], 1e-3)
