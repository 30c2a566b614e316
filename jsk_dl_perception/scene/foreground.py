"""Telling an object from what is seen past it, by the depths inside its box."""

import numpy as np

from .motion import Floats

# Depths are counted in steps of 1%, and blurred by 3%. Surfaces about a tenth of their distance apart then stay apart.
_STEP, _BLUR = 0.01, np.exp(-0.5 * (np.arange(-9, 10) / 3) ** 2)
# What is nearer than the object but has less of the box than this is taken to be in its way.
_LEAST_SHARE = 0.25
# How much less a point at the box's edge counts than one at its centre.
_EDGE = 0.75


def foreground(depths: Floats, outward: Floats) -> tuple[float, float]:
    """The median depth of the nearest large surface, and how deep that surface is.

    `outward` says where each depth was seen: from 0 at the box's centre to 1 on its edge.
    """
    order = np.argsort(depths)
    depths, weights = depths[order], 1 - _EDGE * outward[order] ** 2
    steps = (np.log(depths / depths[0]) / _STEP).astype(int) + len(_BLUR) // 2
    slope = np.diff(np.convolve(np.bincount(steps, weights), _BLUR))[len(_BLUR) // 2 :]
    valleys = np.flatnonzero((slope[:-1] <= 0) & (slope[1:] > 0)) + 1
    surfaces = valleys.searchsorted(steps, "right")
    shares = np.bincount(surfaces, weights) / weights.sum()
    chosen = surfaces == np.argmax(shares >= min(_LEAST_SHARE, shares.max()))
    so_far = np.cumsum(weights[chosen])
    front, middle, back = depths[chosen][so_far.searchsorted(so_far[-1] * np.array([0.05, 0.5, 0.95]))]
    return float(middle), float(back - front)
