"""Keypoints in 3D, on a ray-traced stick figure that fills little of its box."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from jsk_dl_perception import Detections
from jsk_dl_perception.geometry3d.camera import Pose
from jsk_dl_perception.geometry3d.keypoints3d import locate_keypoints
from jsk_dl_perception.geometry3d.sampling import DepthImage, DepthView
from support.calibrations import camera, depth_from_beside
from support.scenes import BARREL, Board, Lens, bounding_box, render

PLAIN = Lens()
FIGURE = [
    Board((0, -0.2, 3.0), (0.25, 0.9)),
    # One arm is before the body, and the other behind it.
    Board((0.45, -0.4, 2.6), (0.7, 0.06)),
    Board((-0.45, -0.4, 3.2), (0.7, 0.06)),
    Board((0.08, 0.55, 3.0), (0.07, 0.7)),
]
# The head, the hip, two wrists and an ankle.
JOINTS = np.array([(0, -0.6, 3.0), (0, 0.2, 3.0), (0.75, -0.4, 2.6), (-0.75, -0.4, 3.2), (0.08, 0.85, 3.0)])
WRIST = 2


@cache
def scene(lens=PLAIN, wall=5.0):
    """Return the figure's detection, and the metres that the lens sees."""
    pixels, metres = render(lens, *FIGURE, wall=wall)
    x, y = lens.distort(*(JOINTS[:, :2] / JOINTS[:, 2:]).T)
    fx, _, cx, _, fy, cy, *_ = lens.k
    keypoints = np.float32([x * fx + cx + 0.5, y * fy + cy + 0.5, np.ones(len(x))]).T
    found = Detections(
        bounding_box(pixels)[None], np.ones(1, "f4"), np.zeros(1, "i4"), ["figure"], keypoints=keypoints[None]
    )
    return found, metres


def placed(found, metres):
    return locate_keypoints(found, DepthView(camera(PLAIN), DepthImage(metres))).keypoints_3d[0]


def round_wrist(found, radius):
    x, y = found.keypoints[0, WRIST, :2].astype(int)
    return np.s_[y - radius : y + radius + 1, x - radius : x + radius + 1]


@pytest.mark.parametrize("lens", [PLAIN, BARREL], ids=["plain", "barrel"])
@pytest.mark.parametrize("registered", [False, True])
def test_each_keypoint_has_its_own_place_in_the_target_frame(lens, registered):
    found, metres = scene(lens)
    depth = depth_from_beside(*FIGURE) if registered else DepthImage(metres)
    located = locate_keypoints(found, DepthView(camera(lens), depth, Pose((-0.5, 0.5, -0.5, 0.5), (0, 0, 1))))
    right, down, forward = JOINTS.T
    assert located.keypoints_3d[0] == pytest.approx(np.transpose([forward, -right, 1 - down]), abs=0.002)


@pytest.mark.parametrize("wall", [3.3, 3.6, 5.0])
def test_a_keypoint_beside_its_limb_is_not_on_the_wall(wall):
    found, metres = scene(wall=wall)
    keypoints = found.keypoints.copy()
    keypoints[0, WRIST, 1] += 10
    keypoints[0, -1, 0] -= 10
    assert all(metres[int(y), int(x)] == np.float32(wall) for x, y, _ in keypoints[0, [WRIST, -1]])
    assert placed(replace(found, keypoints=keypoints), metres)[:, 2] == pytest.approx(JOINTS[:, 2])


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_a_keypoint_on_a_hole_takes_its_limbs_depth(value):
    found, metres = scene()
    metres = metres.copy()
    metres[round_wrist(found, 6)] = value
    assert placed(found, metres) == pytest.approx(JOINTS, abs=0.002)


@pytest.mark.parametrize("wall", [3.7, 5.0])
def test_a_keypoint_whose_limb_has_no_depth_has_no_place(wall):
    found, metres = scene(wall=wall)
    points = placed(found, np.where(metres < 2.7, 0, metres))
    assert np.isnan(points[WRIST]).all()
    assert np.delete(points, WRIST, axis=0) == pytest.approx(np.delete(JOINTS, WRIST, axis=0), abs=0.002)


def test_noise_and_flying_pixels_move_a_keypoint_little():
    found, metres = scene()
    random = np.random.default_rng(0)
    noisy = metres + random.normal(0, 0.01, metres.shape).astype("f4")
    flying = random.random(metres.shape) < 0.05
    noisy[flying] = random.uniform(0.3, 5, flying.sum())
    assert placed(found, noisy) == pytest.approx(JOINTS, abs=0.03)


def test_there_is_no_place_outside_the_frame_or_without_depth():
    found, metres = scene()
    keypoints = found.keypoints.copy()
    keypoints[0, :3, 0] = (-4, 700, np.nan)
    assert (
        np.isnan(placed(replace(found, keypoints=keypoints), metres)).all(axis=1).tolist() == [True] * 3 + [False] * 2
    )
    assert np.isnan(placed(found, metres * 0)).all()
    keypoints[0, :3, 0] = (0, 640, 639.5)
    points = placed(replace(found, keypoints=keypoints), np.full_like(metres, 3))
    assert np.isnan(points[:3, 2]).tolist() == [True, True, False]
    assert locate_keypoints(found[:0], DepthView(camera(PLAIN), DepthImage(metres))).keypoints_3d.shape == (0, 5, 3)


def test_a_keypoint_out_of_range_has_no_place():
    found, metres = scene()
    view = DepthView(camera(PLAIN), DepthImage(metres), min_depth=2.8, max_depth=3.1)
    depths = locate_keypoints(found, view).keypoints_3d[0, :, 2]
    assert depths == pytest.approx([3, 3, np.nan, np.nan, 3], nan_ok=True)
