from dataclasses import replace

import numpy as np
import pytest

from jsk_dl_perception import Detections, InputError
from jsk_dl_perception.geometry3d.boxes3d import locate_boxes
from jsk_dl_perception.geometry3d.camera import Pose
from jsk_dl_perception.geometry3d.sampling import DepthImage, DepthView
from support.calibrations import calibration, camera
from support.scenes import BARREL, FISHEYE, RATIONAL, Board, Lens, bounding_box, render

PLAIN = Lens()
BOARD = Board((0.8, -0.5, 2.0))


def located(pixels, depth, seen_by):
    found = Detections(bounding_box(pixels)[None], np.ones(1, "f4"), np.zeros(1, "i4"), ["board"])
    return locate_boxes(found, DepthView(seen_by, depth))


def centre(pixels, depth, seen_by=None):
    found = located(pixels, depth, seen_by or camera(PLAIN))
    return found.centres_3d[0].tolist() if found.boxes_3d() else None


@pytest.mark.parametrize("lens", [PLAIN, BARREL, RATIONAL, FISHEYE], ids=["plain", "barrel", "rational", "fisheye"])
def test_a_board_has_its_place_and_size_through_any_lens(lens):
    pixels, metres = render(lens, BOARD)
    found = located(pixels, DepthImage(metres), camera(lens))
    assert found.centres_3d[0] == pytest.approx(BOARD.centre, abs=0.005)
    # A lens shears the board, so that the box round it is a little larger.
    assert found.sizes_3d[0] == pytest.approx([0.3, 0.4, 0.01], abs=0.03 if lens.d else 0.005)
    if lens.d:
        assert centre(pixels, DepthImage(metres), camera(replace(PLAIN, focal_length=lens.focal_length)))[0] < 0.77


@pytest.mark.parametrize("colour_lens", [PLAIN, BARREL], ids=["plain", "barrel"])
@pytest.mark.parametrize("depth_lens", [Lens((424, 240), 210.0), FISHEYE], ids=["small", "fisheye"])
@pytest.mark.parametrize("board", [Board((0.5, 0.2, 2.0), (0.05, 0.3)), Board((-0.1, 0, 0.5), (0.05, 0.05))])
def test_depth_from_another_place_is_registered(colour_lens, depth_lens, board):
    place = (0.1, 0.02, -0.05)
    angle = 0.05
    metres = render(depth_lens, board, place=place, angle=angle)[1]
    depth = DepthImage(metres, camera(depth_lens), Pose((0, np.sin(angle / 2), 0, np.cos(angle / 2)), place))
    pixels = render(colour_lens, board)[0]
    assert centre(pixels, depth, camera(colour_lens)) == pytest.approx(board.centre, abs=0.005)
    assert centre(pixels, replace(depth, pose=Pose()), camera(colour_lens))[2] > 4


@pytest.mark.parametrize("lens", [PLAIN, BARREL], ids=["plain", "barrel"])
def test_aligned_depth_is_registered_if_the_camera_has_turned_since(lens):
    pole = Board((0.5, 0.2, 2.0), (0.06, 0.3))
    angle = 0.05
    depth = DepthImage(render(lens, pole, angle=angle)[1][1::2, 1::2], None, Pose((0, np.sin(angle / 2), 0, 1)))
    assert centre(render(lens, pole)[0], depth, camera(lens)) == pytest.approx(pole.centre, abs=0.005)


def test_a_box_outside_the_depth_cameras_view_has_no_place():
    narrow = Lens(focal_length=2000.0)
    depth = DepthImage(render(narrow, BOARD)[1], camera(narrow), Pose(translation=(0.02, 0, 0)))
    assert centre(render(PLAIN, BOARD)[0], depth) is None


@pytest.mark.parametrize(
    ("part", "value"),
    [
        *((np.s_[20:80, 15:60], value) for value in (0, np.nan, np.inf, -np.inf, -1)),
        pytest.param(np.s_[22:78, 17:58], 5, id="30% background in the middle"),
        pytest.param(np.s_[:, :23], 2.3, id="30% near background at the side"),
        pytest.param(np.s_[:, np.r_[:26, 49:75]], 5, id="70% background"),
        pytest.param(np.s_[-18:], 1, id="something in front"),
        pytest.param(np.s_[::3, ::3], 0.3, id="flying pixels"),
    ],
)
def test_the_depth_is_the_foregrounds(part, value):
    pixels, metres = render(PLAIN, BOARD)
    left, top, right, bottom = bounding_box(pixels).astype(int)
    metres += np.random.default_rng(0).normal(0, 0.02, metres.shape).astype("f4")
    metres[top:bottom, left:right][part] = value
    assert centre(pixels, DepthImage(metres)) == pytest.approx(BOARD.centre, abs=0.005)


def test_one_measurement_is_enough_and_none_is_not():
    pixels, metres = render(PLAIN, BOARD)
    left, top, right, bottom = bounding_box(pixels).astype(int)
    metres[top:bottom, left:right] = 0
    assert centre(pixels, DepthImage(metres)) is None
    metres[top + 2, left + 4] = 2
    assert centre(pixels, DepthImage(metres)) == pytest.approx(BOARD.centre, abs=0.005)


def test_aligned_depth_may_be_smaller_but_not_of_another_shape():
    pixels, metres = render(PLAIN, BOARD)
    assert centre(pixels, DepthImage(metres[1::4, 1::4])) == pytest.approx(BOARD.centre, abs=0.005)
    with pytest.raises(InputError, match="depth image is 640x400 and the colour image 640x480, so it needs its own"):
        centre(pixels, DepthImage(metres[:400]))


def test_a_rectified_image_has_p_and_no_distortion():
    pixels, metres = render(PLAIN, BOARD)
    p = np.insert(np.reshape(PLAIN.k, (3, 3)), 3, 0, axis=1).ravel()
    rectified = replace(calibration(FISHEYE), p=tuple(p)).camera(PLAIN.size, True)
    assert centre(pixels, DepthImage(metres), rectified) == pytest.approx(BOARD.centre, abs=0.005)


def test_binning_and_a_region_of_interest():
    pixels, metres = (whole[40:440:2, 100:640:2] for whole in render(BARREL, BOARD))
    binned = replace(calibration(BARREL), roi=(100, 40, 540, 400)).camera((270, 200), False)
    assert centre(pixels, DepthImage(metres), binned) == pytest.approx(BOARD.centre, abs=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": (0,) * 9}, "/info: K is all zero, so the camera is not calibrated"),
        ({"d": (float("nan"),)}, "a value that is no number"),
        ({"size": (1280, 720)}, "the image is 640x480, but /info is for 1280x720"),
        ({"model": "double_sphere"}, "the distortion model 'double_sphere' with 5 numbers is not known"),
    ],
)
def test_a_calibration_that_cannot_be_right_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        replace(calibration(BARREL), **changes).camera((640, 480), False)
