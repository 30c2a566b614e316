"""Surface boxes leave out the table, the background and what stands in front, with no knowledge of where up is."""

import tracemalloc
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from jsk_dl_perception import Detections
from jsk_dl_perception.geometry3d.boxes3d import locate_boxes
from jsk_dl_perception.geometry3d.camera import Pose
from jsk_dl_perception.geometry3d.points import object_points
from jsk_dl_perception.geometry3d.sampling import DepthImage
from jsk_dl_perception.geometry3d.upright import locate_upright
from support.scenes import BARREL, FISHEYE, Lens
from support.tabletop import Box, Cylinder, Sphere, Viewpoint
from support.tabletop_views import TABLE, detections, look, person, with_finger

ON_TABLE = (0, 0, TABLE)
SOLIDS = {
    "can": Cylinder(ON_TABLE, 0.033, 0.12),
    "box": Box(ON_TABLE, (0.12, 0.08, 0.12), 30),
    "ball": Sphere(ON_TABLE, 0.06),
    "sheet": Box(ON_TABLE, (0.15, 0.1, 0.001)),
}
DEPTH_LENS = Lens((424, 320), 300.0)
with_and_without_masks = pytest.mark.parametrize("with_masks", [False, True], ids=["box", "mask"])


@cache
def scene(name, elevation=45, roll=0):
    image, view = look(Viewpoint.above(SOLIDS[name].centre, 0.8, elevation, roll=roll), SOLIDS[name])
    return image, replace(view, to_target=Pose())


def depth_of(found, view):
    return locate_boxes(found, view).centres_3d[0, 2]


@pytest.mark.parametrize(("elevation", "roll"), [(20, 0), (45, 0), (70, 130)])
@pytest.mark.parametrize("name", ["can", "box", "ball"])
def test_the_table_is_left_out(name, elevation, roll):
    image, view = scene(name, elevation, roll)
    front, median, back = np.quantile(image.metres[image.mask(0)], (0.05, 0.5, 0.95))
    for with_masks, grow in ((False, 0), (False, 6), (True, 0), (True, 4)):
        located = locate_boxes(detections(image.mask(0), with_masks=with_masks, grow=grow), view)
        assert located.centres_3d[0, 2] == pytest.approx(median, abs=0.005)
        assert located.sizes_3d[0, 2] == pytest.approx(back - front, abs=0.02)


@with_and_without_masks
@pytest.mark.parametrize("shape", ["side", "across", "tip", "diagonal"])
@pytest.mark.parametrize("name", SOLIDS)
def test_a_finger_does_not_move_the_position(name, shape, with_masks):
    image, view = scene(name)
    found = detections(image.mask(0), with_masks=with_masks)
    for turns, (share, gap) in enumerate([(0.21, 0.32), (0.21, 0.05), (0.1, 0.32), (0.33, 0.2)]):
        hidden_view, covered = with_finger(view, found.boxes[0], shape, share, gap, turns)
        rest = image.metres[image.mask(0) & ~covered]
        located = locate_boxes(found, hidden_view)
        # The median jumps where a finger parts two halves.
        assert np.quantile(rest, 0.45) - 0.008 < located.centres_3d[0, 2] < np.quantile(rest, 0.55) + 0.008
        assert located.sizes_3d[0, 2] < np.ptp(rest) + 0.015


@pytest.mark.parametrize("side", [-1, 1])
def test_a_finger_that_another_camera_sees_elsewhere(side):
    can = SOLIDS["can"]
    eye = Viewpoint.above(can.centre, 0.8, 40)
    finger = Box(tuple(can.centre + 0.4 * (eye.position - can.centre) + (0, side * 0.1, 0)), (0.012, 0.22, 0.012))
    image, view = look(eye, can, finger, depth_lens=DEPTH_LENS)
    found = detections(image.mask(0), with_masks=False)
    left, top, right, bottom = found.boxes[0].astype(int)
    assert 0.1 < image.mask(1)[top:bottom, left:right].mean() < 0.3
    expected = np.median(image.metres[image.mask(0)])
    assert depth_of(found, replace(view, to_target=Pose())) == pytest.approx(expected, abs=0.01)


@with_and_without_masks
@pytest.mark.parametrize("thickness", [0.001, 0.008, 0.02])
def test_a_flat_thing_on_a_wall_or_a_table_keeps_its_place(thickness, with_masks):
    picture = Box((0, 0, 1), (thickness, 0.4, 0.3))
    wall = Box((0.05 + thickness / 2, 0, 0), (0.1, 5, 3))
    book = Box(ON_TABLE, (0.2, 0.14, thickness), 25)
    for solids, distance, elevation in (([picture, wall], 1.5, 0), ([book], 0.8, 40)):
        image, view = look(Viewpoint.above(solids[0].centre, distance, elevation), *solids)
        depth = depth_of(detections(image.mask(0), with_masks=with_masks), replace(view, to_target=Pose()))
        assert depth == pytest.approx(np.median(image.metres[image.mask(0)]), abs=0.008)


@with_and_without_masks
@pytest.mark.parametrize(("distance", "wall_gap", "noise"), [(3, 0.2, 0.01), (8, 0.6, 0.05), (15, 3, 0.2)])
def test_a_person_before_a_wall(distance, wall_gap, noise, with_masks):
    wall = Box((distance + 0.17 + wall_gap, 0, 0), (0.1, 40, 5))
    image, view = look(Viewpoint((0, 0, 1), (1, 0, 0.95)), *person(distance, 0.4), wall, ground=0, noise=noise)
    located = locate_boxes(detections(image.mask(*range(6)), with_masks=with_masks), view)
    assert located.centres_3d[0, :2] == pytest.approx((distance - 0.1, 0.4), abs=0.05 + noise / 2)


@with_and_without_masks
@pytest.mark.parametrize("depth_lens", [None, DEPTH_LENS], ids=["aligned", "registered"])
@pytest.mark.parametrize("returns", [np.s_[3::16, ::2], np.s_[::7, ::7]], ids=["scan lines", "dots"])
def test_depth_from_a_lidar(returns, depth_lens, with_masks):
    wall = Box((6, 0, 0), (0.1, 40, 5))
    eye = Viewpoint((0, 0, 1), (1, 0, 0.95))
    image, view = look(eye, *person(4, 0.4), wall, ground=0, noise=0.01, depth_lens=depth_lens)
    sparse = np.zeros(view.depth.metres.shape, "f4")
    sparse[returns] = view.depth.metres[returns]
    view = replace(view, depth=replace(view.depth, metres=sparse))
    found = detections(image.mask(*range(6)), with_masks=with_masks)
    assert locate_boxes(found, view).centres_3d[0, :2] == pytest.approx((3.9, 0.4), abs=0.07)
    upright = locate_upright(found, view)
    assert upright.centres_3d[0] == pytest.approx((4, 0.4, 0.875), abs=0.13)
    points = object_points(found, view).points
    assert len(points) > 50 and np.abs(points[:, 0] - 4).max() < 0.35


@with_and_without_masks
def test_an_object_out_of_range_gets_nothing_and_one_in_range_is_as_before(with_masks):
    board = Box((3, 0, 0), (0.02, 0.6, 1.2))
    image, view = look(Viewpoint((0, 0, 1), (3, 0, 0.5)), board, Box((5, 0, 0), (0.1, 9, 3)), ground=0)
    metres = image.metres.copy()
    metres[230:236, 320:326] = 1
    view = replace(view, depth=DepthImage(metres))
    # The loose box also holds some floor that is nearer than 2.85 m, and some wall.
    found = detections(image.mask(0), with_masks=with_masks, grow=3 if with_masks else 14)
    for locate in (locate_boxes, locate_upright):
        within = locate(found, replace(view, min_depth=2, max_depth=4)).centres_3d
        assert within == pytest.approx(locate(found, view).centres_3d, abs=0.005)
        assert not locate(found, replace(view, max_depth=2.85)).boxes_3d()
        assert not locate(found, replace(view, min_depth=3.5)).boxes_3d()
    assert not len(object_points(found, replace(view, max_depth=2.85)).points)
    cut = view.to_target.apply_inverse(object_points(found, replace(view, min_depth=2.95, max_depth=3.1)).points)
    assert (cut[:, 2].min(), cut[:, 2].max()) == pytest.approx((2.95, 3.1), abs=0.002)


def test_min_depth_lets_an_object_be_seen_past_the_robots_own_hand():
    image, view = scene("box")
    found = detections(image.mask(0), with_masks=False)
    hidden_view, covered = with_finger(view, found.boxes[0], "side", 0.7, 0.5)
    assert depth_of(found, hidden_view) < 0.3
    expected = np.median(image.metres[image.mask(0) & ~covered])
    assert depth_of(found, replace(hidden_view, min_depth=0.4)) == pytest.approx(expected, abs=0.01)


def boxes_alone(boxes):
    count = len(boxes)
    return Detections(np.float32(boxes).reshape(-1, 4), np.ones(count, "f4"), np.zeros(count, "i4"), ["box"] * count)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("lens", "depth_lens"), [(Lens(), None), (FISHEYE, None), (BARREL, FISHEYE)])
def test_odd_boxes_and_depths_neither_fail_nor_disturb_the_others(lens, depth_lens):
    can = SOLIDS["can"]
    image, view = look(Viewpoint.above(can.centre, 0.8, 45), can, lens=lens, depth_lens=depth_lens)
    nowhere = [(9, 9, 9, 20), (30, 30, 10, 10), (np.nan, 0, 9, 9), (0, 0, np.inf, 9), (900, 900, 950, 950)]
    odd = [(0, 0, 640, 480), (-50, -50, 700, 500), (300, 400, 300.01, 400.01), (630, 470, 640, 480), (0, 300, 640, 301)]
    found = boxes_alone([image.box(0), *nowhere, *odd])
    for locate in (locate_boxes, locate_upright):
        located = locate(found, view)
        assert located.centres_3d[0] == pytest.approx(locate(found[:1], view).centres_3d[0], abs=1e-4)
        arrays = np.hstack([located.centres_3d, located.sizes_3d, located.rotations_3d])
        assert np.isnan(arrays[1:6]).all() and np.isfinite(arrays[[0, 6, 10]]).all()
        assert (np.isnan(arrays).all(axis=1) | np.isfinite(arrays).all(axis=1)).all()
        assert locate(found[:0], view).centres_3d.shape == (0, 3)
    assert np.isfinite(object_points(found, view).points).all()
    for value in (0, np.nan, np.inf):
        blind = replace(view, depth=replace(view.depth, metres=np.full(view.depth.metres.shape, value, "f4")))
        assert not locate_boxes(found, blind).boxes_3d() and not locate_upright(found, blind).boxes_3d()
        assert object_points(found, blind).points.shape == (0, 3)


@pytest.mark.parametrize("locate", [locate_boxes, locate_upright])
def test_a_thousand_boxes_take_little_memory(locate):
    image, view = scene("can")
    tracemalloc.start()
    try:
        located = locate(boxes_alone([image.box(0)] * 1000), view)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 << 20
    assert np.ptp(located.centres_3d, axis=0).max() < 1e-4


@with_and_without_masks
@pytest.mark.parametrize("size", [(0.02, 0.02), (0.04, 0.04), (0.02, 0.3), (0.3, 0.02)])
def test_small_and_thin_objects_are_found_in_unaligned_depth(size, with_masks):
    boards = [Box((1.5 + step / 20, step / 7 - 0.5, 0.5 + step % 3 / 3), (0.002, *size)) for step in range(8)]
    wall = Box((5, 0, -5), (0.1, 20, 20))
    image, view = look(Viewpoint((0, 0, 1), (1, 0, 1)), *boards, wall, depth_lens=DEPTH_LENS, ground=None)
    located = locate_boxes(detections(*map(image.mask, range(8)), with_masks=with_masks), view)
    assert located.centres_3d[:, 0] == pytest.approx([board.base[0] for board in boards], abs=0.01)
