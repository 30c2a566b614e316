"""Upright boxes round whole objects, in ray-traced scenes and on a real table."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detector
from jsk_dl_perception.geometry3d.camera import Camera, Pose
from jsk_dl_perception.geometry3d.points import object_points
from jsk_dl_perception.geometry3d.sampling import DepthImage, DepthView
from jsk_dl_perception.geometry3d.upright import locate_upright
from support.machine import shared
from support.scenes import BARREL, FISHEYE, Lens
from support.tabletop import Box, Cylinder, Sphere, Viewpoint
from support.tabletop_views import TABLE, detections, look, person, random_scene, upright_errors

# Of the centre and of a side in metres, and of the yaw in degrees.
LIMITS = (0.01, 0.015, 5)
ON_TABLE = (0, 0, TABLE)
SOLIDS = {
    "can": Cylinder(ON_TABLE, 0.033, 0.12),
    "box": Box(ON_TABLE, (0.12, 0.07, 0.1), 25),
    "ball": Sphere(ON_TABLE, 0.05),
}
#: What else is in the scene, and the height of the ground. The camera looks along x.
SURROUNDINGS = {
    "wall": ([Box((0.14, 0, 0), (0.1, 3, 2))], TABLE),
    "edge": ([Box((-0.42, 0.42, 0), (1, 1, TABLE))], 0),
    "stacked": ([Box((0, 0, TABLE - 0.06), (0.18, 0.18, 0.06), 10)], TABLE - 0.06),
    "neighbours": ([Cylinder((x, y, TABLE), 0.035, 0.14) for x, y in ((0.11, 0.05), (0, -0.11), (-0.03, 0.13))], TABLE),
    "finger": ([Box((-0.15, 0.1, TABLE + 0.17), (0.015, 0.2, 0.015))], TABLE),
}


def assert_fits(solid, image, view, grow=0):
    for with_masks in (False, True):
        located = locate_upright(detections(image.mask(0), with_masks=with_masks, grow=grow), view)
        errors = upright_errors(located, solid)
        assert np.less(errors, LIMITS).all(), (errors, with_masks)
        assert located.rotations_3d[0, :2].tolist() == [0, 0]


def bottoms(located):
    return located.centres_3d[:, 2] - located.sizes_3d[:, 2] / 2


@pytest.mark.parametrize("elevation", [20, 45, 70])
@pytest.mark.parametrize("name", SOLIDS)
def test_a_can_a_box_and_a_ball_with_boxes_and_masks_that_are_a_little_off(name, elevation):
    solid = SOLIDS[name]
    image, view = look(Viewpoint.above(solid.centre, 0.8, elevation), solid)
    for grow in (-3, 0, 3):
        assert_fits(solid, image, view, grow)


@pytest.mark.extended
@pytest.mark.parametrize(
    "cameras",
    [{}, {"lens": BARREL}, {"lens": FISHEYE}, {"depth_lens": Lens((848, 480), 425.0)}],
    ids=["plain", "barrel", "fisheye", "unaligned"],
)
@pytest.mark.parametrize("kind", SOLIDS)
def test_any_size_place_and_roll(kind, cameras):
    random = np.random.default_rng(len(str(cameras)))
    for seed in range(8):
        solid, eye = random_scene(random, kind)
        assert_fits(solid, *look(eye, solid, seed=seed, **cameras))


@pytest.mark.parametrize("surroundings", SURROUNDINGS)
@pytest.mark.parametrize(("name", "elevation"), [("can", 60), ("box", 30), ("ball", 40)])
def test_other_things_are_left_out(name, elevation, surroundings):
    solid = SOLIDS[name]
    others, ground = SURROUNDINGS[surroundings]
    assert_fits(solid, *look(Viewpoint.above(solid.centre, 0.8, elevation), solid, *others, ground=ground))


@pytest.mark.parametrize(
    ("solid", "distance", "elevation"),
    [
        pytest.param(Cylinder(ON_TABLE, 0.03, 0.1, top_radius=0.042, is_open=True), 0.45, 25, id="cup"),
        pytest.param(Cylinder(ON_TABLE, 0.035, 0.065, top_radius=0.077, is_open=True), 0.45, 22, id="bowl"),
        pytest.param(Cylinder(ON_TABLE, 0.07, 0.05, top_radius=0.09, is_open=True), 0.7, 65, id="dish"),
        pytest.param(Cylinder(ON_TABLE, 0.04, 0.3, top_radius=0.015), 0.9, 5, id="bottle with its top unseen"),
        pytest.param(Box(ON_TABLE, (0.19, 0.06, 0.28), 40), 0.9, 5, id="box with its top unseen"),
        pytest.param(Box(ON_TABLE, (0.2, 0.1, 0.1), 0), 0.8, 20, id="box seen end on"),
        pytest.param(Box(ON_TABLE, (0.15, 0.07, 0.015), 60), 0.7, 50, id="phone"),
        pytest.param(SOLIDS["can"], 0.7, 89, id="can from straight above"),
    ],
)
def test_other_shapes_and_views(solid, distance, elevation):
    assert_fits(solid, *look(Viewpoint.above(solid.centre, distance, elevation), solid))


@pytest.mark.parametrize("yaw", [-80, -30, 0, 45, 75])
def test_the_x_axis_runs_along_the_longer_side(yaw):
    box = replace(SOLIDS["box"], yaw=yaw)
    image, view = look(Viewpoint.above(box.centre, 0.8, 50, azimuth=200), box)
    located = locate_upright(detections(image.mask(0)), view)
    assert located.sizes_3d[0] == pytest.approx(box.size, abs=0.01)
    assert located.rotations_3d[0, 2:] == pytest.approx(
        (np.sin(np.radians(yaw / 2)), np.cos(np.radians(yaw / 2))), abs=0.03
    )


@pytest.mark.parametrize("lift", [0.06, 0.3])
def test_a_held_object_is_not_stretched_to_the_table(lift):
    can = SOLIDS["can"]
    assert_fits(can, *look(Viewpoint.above(can.centre, 0.8, 30), can, ground=TABLE - lift))


def test_a_picture_does_not_slide_down_its_wall():
    picture = Box((0, 0, 1), (0.004, 0.4, 0.3))
    image, view = look(Viewpoint.above(picture.centre, 1.5, 10, 20), picture, Box((0.052, 0, 0), (0.1, 5, 3)), ground=0)
    assert np.less(upright_errors(locate_upright(detections(image.mask(0)), view), picture), LIMITS).all()


def test_an_object_whose_foot_is_hidden_stands_on_the_table():
    can = SOLIDS["can"]
    image, view = look(Viewpoint.above(can.centre, 0.8, 25), can, Box((-0.13, 0, TABLE), (0.04, 0.12, 0.08)))
    assert not image.mask(0)[265:].any()
    assert_fits(can, image, view)


@pytest.mark.parametrize("with_masks", [False, True])
def test_a_person_stands_on_the_floor_unless_the_feet_are_out_of_view(with_masks):
    wall = Box((4, 0, 0), (0.1, 20, 4))
    image, view = look(Viewpoint((0, 0, 1.2), (3, 0, 0.9)), *person(3, 0.3), wall, ground=0, noise=0.01)
    located = locate_upright(detections(image.mask(*range(6)), with_masks=with_masks), view)
    assert located.centres_3d[0] == pytest.approx((3, 0.3, 0.875), abs=0.08)
    assert bottoms(located)[0] == pytest.approx(0, abs=0.01)
    assert sorted(located.sizes_3d[0])[1:] == pytest.approx((0.57, 1.75), abs=0.04)

    image, view = look(Viewpoint((1.3, 0, 1.2), (3, 0, 1.2)), *person(3, 0.3), wall, ground=0, noise=0.005)
    located = locate_upright(detections(image.mask(*range(6)), with_masks=with_masks), view)
    assert bottoms(located)[0] == pytest.approx(0.43, abs=0.06)


def real_view(frame):
    """Return a frame of rgbd_tabletop. The target frame's z axis is the normal of the table, which is at TABLE."""
    folder = shared("data/rgbd_tabletop")
    numbers = json.loads((folder / "camera_params.json").read_text())
    camera = Camera((640, 480), (numbers["fx"], numbers["fy"]), (numbers["x_offset"] + 0.5, numbers["y_offset"] + 0.5))
    metres = cv2.imread(str(folder / f"{frame}-depth.png"), cv2.IMREAD_UNCHANGED).astype("f4") / 1000
    rows, columns = (each[::50] for each in np.nonzero(metres))
    rays = camera.unproject(np.column_stack([columns, rows]) + 0.5)
    points = np.column_stack([rays, np.ones(len(rays))]) * metres[rows, columns, None]
    planes = np.linalg.pinv(np.random.default_rng(0).choice(points, (100, 3))).sum(axis=2)
    on_table = max((np.abs(points @ plane - 1) < 0.01 for plane in planes), key=np.count_nonzero)
    plane = np.linalg.pinv(points[on_table]).sum(axis=1)
    height = 1 / np.linalg.norm(plane)
    x, y, z = -plane * height
    # The shortest turn that takes the normal to z.
    to_target = Pose((y, -x, 0, 1 + z), (0, 0, TABLE + height))
    return cv2.imread(str(folder / f"{frame}-color.png")), DepthView(camera, DepthImage(metres), to_target)


@pytest.mark.extended
@pytest.mark.parametrize("model", ["yolov8n", "yolov8n-seg"])
def test_real_boxes_stand_on_the_table_and_hold_their_objects(model):
    checked = 0
    with Detector(shared(f"models/onnx/{model}.onnx"), device="cpu", score_thresh=0.25) as detector:
        for frame in ("000000", "000003", "000007"):
            pixels, view = real_view(frame)
            found = detector.detect(pixels)
            found = found[np.isin(found.labels, ["cup", "bowl", "bottle", "book"])]
            located = locate_upright(found, view)
            cloud = object_points(found, view)
            assert bottoms(located) == pytest.approx(TABLE, abs=0.01)
            for index, centre, size, rotation in located.boxes_3d():
                in_box = Pose(rotation, centre).apply_inverse(cloud.points[cloud.instances == index])
                # The rest are flying pixels, and the wrong depths of a clear bottle.
                assert (np.abs(in_box) < np.array(size) / 2 + 0.01).all(axis=1).mean() > 0.8
                # None of the objects is wider than 17 cm or taller than 27 cm.
                assert np.less(size, (0.19, 0.19, 0.28)).all() and min(size) > 0.035
                checked += 1
    assert checked >= 14
