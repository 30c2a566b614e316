"""The ray tracer's lenses as the package's cameras, and depth from a second camera."""

import numpy as np

from jsk_dl_perception.geometry3d.camera import Calibration, Pose
from jsk_dl_perception.geometry3d.sampling import DepthImage
from support.scenes import Lens, render

DEPTH_LENS = Lens((424, 320), 300.0)


def calibration(lens):
    return Calibration("/info", lens.size, lens.k, d=lens.d, model=lens.model)


def camera(lens):
    return calibration(lens).camera(lens.size, False)


def depth_from_beside(*boards, **options):
    """Return the depth that a smaller camera sees from 6 cm to the right, which has to be registered."""
    place = (0.06, 0.01, -0.02)
    angle = 0.04
    metres = render(DEPTH_LENS, *boards, place=place, angle=angle, **options)[1]
    return DepthImage(metres, camera(DEPTH_LENS), Pose((0, np.sin(angle / 2), 0, np.cos(angle / 2)), place))
