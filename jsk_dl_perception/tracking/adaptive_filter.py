"""A constant-velocity Kalman filter for many points in 3D, which learns its noise from the measurements.

How noisy a position is, and how much an object accelerates, differ a hundredfold between cameras and objects. Fixed
values would give covariances that are far too large or too small. So each axis of each point runs a bank of filters,
which differ in the ratio of the two noises. The size of the noise comes from a filter's innovations, and the result
is the mean of the filters, weighted by how well each has predicted (multiple-model adaptive estimation).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.geometry3d.camera import Floats

# The acceleration's noise density over the measurement's variance, in 1/s^3: from a steady motion to an erratic one.
_NOISE_RATIOS = np.array([0.01, 1, 10, 100, 1e3, 1e4, 1e5])
# Until the innovations say otherwise, each is a quarter as likely as the one before.
_LOG_PRIORS = -np.log(4) * np.arange(len(_NOISE_RATIOS))
# Innovations are forgotten with this time constant, but the last twenty always count.
_MEMORY_SECONDS = 2.0
_MAX_FORGETTING = 1 / 20
# The guess of the noise counts as one innovation, and each real one halves that.
_GUESS_DECAY = 0.5
# The standard deviation of a new point's velocity, in m/s.
_INITIAL_SPEED = 2.0
# A measurement is an outlier beyond so many standard deviations, plus what this change of speed in m/s explains.
_OUTLIER_SIGMAS = 5
_MAX_SPEED_CHANGE = 3.0

_BANK = (3, len(_NOISE_RATIOS))
#: The state of one point. An array of them is what the functions here take.
FILTER = np.dtype(
    [
        ("seconds", "f8"),
        ("measurements", "i8"),
        ("position", "f8", _BANK),
        ("velocity", "f8", _BANK),
        # In units of the measurement's variance, which makes them the same for the three axes.
        ("position_variance", "f8", _BANK[1:]),
        ("velocity_variance", "f8", _BANK[1:]),
        ("covariance", "f8", _BANK[1:]),
        # Sums over the innovations, in which older ones fade: of 1, of their normalised squares, and of log variances.
        ("count", "f8"),
        ("squares", "f8", _BANK),
        ("log_variances", "f8", _BANK[1:]),
        # A guess of the measurement's variance, and the least that it can be.
        ("guess", "f8"),
        ("floor", "f8"),
        # Each filter's estimate of the measurement's variance, and its weight.
        ("noise", "f8", _BANK),
        ("weights", "f8", _BANK),
    ],
    align=True,
)
Filters = NDArray[np.void]


class Estimate(NamedTuple):
    """Positions and velocities [N, 3], and the variance of each."""

    positions: Floats
    velocities: Floats
    position_variances: Floats
    velocity_variances: Floats


def start(positions: Floats, seconds: float, guessed_sigmas: Floats, min_sigmas: Floats) -> Filters:
    """Return the filters of new points. The sigmas [N] are a guess of the measurements' noise, and its least value."""
    filters = np.zeros(len(positions), FILTER)
    filters["seconds"] = seconds
    filters["measurements"] = 1
    filters["position"] = positions[:, :, None]
    filters["position_variance"] = 1
    filters["velocity_variance"] = (_INITIAL_SPEED / guessed_sigmas[:, None]) ** 2
    filters["guess"] = guessed_sigmas**2
    filters["floor"] = min_sigmas**2
    _weigh(filters)
    return filters


def predict(filters: Filters, seconds: float) -> None:
    """Move the points to a later time."""
    step = np.maximum(seconds - filters["seconds"], 0)[:, None]
    filters["seconds"] += step[:, 0]
    filters["position"] += filters["velocity"] * step[:, None]
    drift = _NOISE_RATIOS * step
    velocity_variance = filters["velocity_variance"]
    filters["position_variance"] += (2 * filters["covariance"] + (velocity_variance + drift / 3) * step) * step
    filters["covariance"] += (velocity_variance + drift / 2) * step
    velocity_variance += drift


def are_outliers(filters: Filters, measured: Floats, elapsed: Floats) -> NDArray[np.bool_]:
    """Return which measurements no object could have reached in the seconds since its last one."""
    weights = filters["weights"]
    expected = (weights * filters["position"]).sum(axis=2)
    variance = (weights * filters["noise"] * (1 + filters["position_variance"][:, None])).sum(axis=2)
    limit = _OUTLIER_SIGMAS * np.sqrt(variance) + _MAX_SPEED_CHANGE * elapsed[:, None]
    return np.asarray((np.abs(measured - expected) > limit).any(axis=1))


def correct(filters: Filters, measured: Floats, elapsed: Floats, min_sigmas: Floats) -> None:
    """Update the points with their measured positions, which come so many seconds after their last ones."""
    innovation = measured[:, :, None] - filters["position"]
    variance = 1 + filters["position_variance"]
    velocity_gain = filters["covariance"] / variance
    filters["position"] += (filters["position_variance"] / variance)[:, None] * innovation
    filters["velocity"] += velocity_gain[:, None] * innovation
    filters["velocity_variance"] -= velocity_gain * filters["covariance"]
    filters["covariance"] /= variance
    filters["position_variance"] /= variance

    # The second measurement only gives the velocity, and says nothing about the noise.
    counts = filters["measurements"] > 1
    kept = 1 - np.minimum(elapsed / _MEMORY_SECONDS, _MAX_FORGETTING)
    squares = innovation**2 / variance[:, None]
    filters["count"] = kept * filters["count"] + counts
    filters["squares"] = kept[:, None, None] * filters["squares"] + counts[:, None, None] * squares
    filters["log_variances"] = kept[:, None] * filters["log_variances"] + counts[:, None] * np.log(variance)
    filters["measurements"] += 1
    filters["floor"] = min_sigmas**2
    _weigh(filters)


def estimate(filters: Filters) -> Estimate:
    """Return the weighted mean of each point's filters. Its variance includes their disagreement."""
    weights = filters["weights"]
    means = []
    variances = []
    for name in ("position", "velocity"):
        mean = (weights * filters[name]).sum(axis=2)
        own_variances = filters["noise"] * filters[f"{name}_variance"][:, None]
        means.append(mean)
        variances.append((weights * (own_variances + (filters[name] - mean[:, :, None]) ** 2)).sum(axis=2))
    return Estimate(*means, *variances)


def _weigh(filters: Filters) -> None:
    """Estimate each filter's noise, and weight it by the likelihood of its innovations with that noise."""
    count = filters["count"][:, None, None]
    guess_weight = _GUESS_DECAY**count
    noise = (filters["squares"] + guess_weight * filters["guess"][:, None, None]) / (count + guess_weight)
    noise = np.maximum(noise, filters["floor"][:, None, None])
    log_weights = (
        _LOG_PRIORS - (filters["log_variances"][:, None] + count * np.log(noise) + filters["squares"] / noise) / 2
    )
    weights = np.exp(log_weights - log_weights.max(axis=2, keepdims=True))
    filters["noise"] = noise
    filters["weights"] = weights / weights.sum(axis=2, keepdims=True)
