"""Each object's own points, against the ray tracer's record of which pixel shows what."""

from functools import cache

import numpy as np
import pytest

from jsk_dl_perception.geometry3d import points
from jsk_dl_perception.geometry3d.points import object_points
from support.scenes import BARREL, Lens
from support.tabletop import Box, Cylinder, Sphere, Viewpoint
from support.tabletop_views import TABLE, detections, look

OBJECTS = [
    Sphere((0, 0.16, TABLE), 0.05),
    Cylinder((0, 0, TABLE), 0.033, 0.12),
    Box((0.02, -0.17, TABLE), (0.1, 0.06, 0.14), 30),
]
WALL = Box((0.2, 0, 0), (0.1, 3, 2))
FINGER = Box((-0.15, 0.02, TABLE + 0.18), (0.012, 0.2, 0.012))


@cache
def scene(**cameras):
    return look(Viewpoint.above(OBJECTS[1].centre, 0.8, 40, roll=10), *OBJECTS, WALL, FINGER, **cameras)


@pytest.mark.parametrize(("with_masks", "grow"), [(False, 0), (False, 4), (True, 0), (True, 4)])
@pytest.mark.parametrize(
    "cameras", [{}, {"lens": BARREL}, {"depth_lens": Lens()}], ids=["aligned", "barrel", "unaligned"]
)
def test_the_points_are_the_objects_own_and_nearly_all_of_them(cameras, with_masks, grow):
    image, view = scene(**cameras)
    found = detections(*map(image.mask, range(3)), with_masks=with_masks, grow=grow)
    left, top, right, bottom = found.boxes[1].astype(int)
    assert image.mask(4)[top:bottom, left:right].mean() > 0.08
    cloud = object_points(found, view)
    assert cloud.points.dtype == np.float32
    shown = image.instances[cloud.pixels[:, 1], cloud.pixels[:, 0]]
    for index, solid in enumerate(OBJECTS):
        own = cloud.instances == index
        # Another camera sees past the finger, and does not see all that this one does.
        assert (shown[own] == index).mean() > (0.9 if "depth_lens" in cameras else 0.97)
        assert (shown[own] == index).sum() > (0.7 if "depth_lens" in cameras else 0.9) * image.mask(index).sum()
        distances = np.linalg.norm(cloud.points[own] - solid.centre, axis=1)
        assert np.quantile(distances, 0.999) < np.linalg.norm(solid.size) / 2 + 0.01
    radii = np.linalg.norm(cloud.points[cloud.instances == 0] - OBJECTS[0].centre, axis=1)
    assert np.abs(radii - 0.05).mean() < 0.002


def test_a_mask_keeps_the_bottom_of_a_bowl_and_all_of_a_sheet():
    bowl = Cylinder((0, 0.12, TABLE), 0.06, 0.04, top_radius=0.08, is_open=True)
    sheet = Box((0, -0.12, TABLE), (0.15, 0.1, 0.001), 30)
    image, view = look(Viewpoint.above((0, 0, TABLE), 0.8, 60), bowl, sheet)
    cloud = object_points(detections(image.mask(0), image.mask(1)), view)
    assert np.bincount(cloud.instances) == pytest.approx([image.mask(0).sum(), image.mask(1).sum()], rel=0.1)


def test_too_many_points_are_thinned_out_evenly(monkeypatch):
    monkeypatch.setattr(points, "_MAX_PIXELS", 20_000)
    image, view = scene()
    counts = np.bincount(object_points(detections(image.mask(0))[[0] * 30], view).instances)
    assert len(counts) == 30 and np.ptp(counts) == 0 and 5000 < counts.sum() < 20_000
