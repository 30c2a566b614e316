"""The tutorial's recordings: a camera that wanders over scikit-image's photos `chelsea` and `coffee`, both CC0."""

import cv2
import numpy as np
from skimage import data

from support import bags

FRAME_SIZE = (640, 480)
_HALF = (480, 360)


def _scene():
    halves = [cv2.resize(photo[..., ::-1], _HALF) for photo in (data.coffee(), data.chelsea())]
    return np.hstack(halves)


def views(count, seed):
    """Yield frames that pan from the cup to the cat, with a zoom and a roll that drift."""
    scene = _scene()
    phases = np.random.default_rng(seed).uniform(0, 2 * np.pi, 3)
    for progress in np.linspace(0, 1, count):
        zoom, roll, rise = np.sin(progress * np.array([19, 13, 29]) + phases)
        centre = np.array([_HALF[0] * (0.7 + 0.6 * progress), _HALF[1] * (0.5 + 0.15 * rise)])
        matrix = cv2.getRotationMatrix2D(centre, 12 * roll, 0.75 + 0.15 * zoom)
        matrix[:, 2] += np.divide(FRAME_SIZE, 2) - centre
        yield cv2.warpAffine(scene, matrix, FRAME_SIZE, borderValue=(70, 80, 90))


def record(path, count, seed, hold=3):
    """Write a bag of so many views, in each of which the camera stays for `hold` frames."""
    frames = [view for view in views(count, seed) for _ in range(hold)]
    stamps = [bags.stamp(number + seed * 100_000) for number in range(len(frames))]
    messages = [bags.compressed(frame, at, form="jpeg") for frame, at in zip(frames, stamps, strict=True)]
    return bags.mcap_file(path, [(bags.CAMERA, at, message) for at, message in zip(stamps, messages, strict=True)])
