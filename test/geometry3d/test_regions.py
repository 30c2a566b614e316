"""3D boxes from masks and oriented boxes, for objects whose upright box is mostly something else."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detections
from jsk_dl_perception.geometry3d.boxes3d import locate_boxes
from jsk_dl_perception.geometry3d.camera import Pose
from jsk_dl_perception.geometry3d.sampling import DepthImage, DepthView
from jsk_dl_perception.masks import PackedMasks
from support.calibrations import camera, depth_from_beside
from support.scenes import BARREL, Board, Lens, bounding_box, render

PLAIN = Lens()
PLACE = (0.3, -0.2, 2.0)
ROD = Board(PLACE, (0.9, 0.04), turn=0.7)
SCENES = {
    "ring": [Board(PLACE, (0.5, 0.5), hole_radius=0.245)],
    "rod": [ROD],
    "occluded": [Board(PLACE, (0.5, 0.5)), Board((0.15, -0.1, 1.0), (0.17, 0.4), "blue")],
}


def red_object(pixels, bleed=0):
    """Return the detection of all that is red, with a mask that is `bleed` pixels too large all round."""
    mask = cv2.dilate(pixels[..., 2], cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * bleed + 1,) * 2))
    masks = PackedMasks.from_full(mask[None])
    return Detections(
        bounding_box(mask[..., None])[None], np.ones(1, "f4"), np.zeros(1, "i4"), ["red"], packed_masks=masks
    )


@pytest.mark.parametrize("depth_kind", ["aligned", "smaller", "registered"])
@pytest.mark.parametrize("scene", SCENES)
def test_the_position_is_the_masks(scene, depth_kind):
    boards = SCENES[scene]
    pixels, metres = render(PLAIN, *boards)
    depth = DepthImage(metres[1::3, 1::3] if depth_kind == "smaller" else metres)
    view = DepthView(camera(PLAIN), depth_from_beside(*boards) if depth_kind == "registered" else depth)
    for bleed in (0, 5):
        found = red_object(pixels, bleed)
        located = locate_boxes(found, view)
        assert located.centres_3d[0] == pytest.approx(PLACE, abs=0.005)
        assert located.sizes_3d[0, 2] == pytest.approx(0.01)
        if scene == "occluded":
            assert locate_boxes(replace(found, packed_masks=None), view).centres_3d[0, 2] == pytest.approx(1, abs=0.005)


def test_the_size_is_the_masks_whatever_its_box_and_lens():
    pixels, metres = render(BARREL, Board(PLACE, (0.3, 0.4)))
    found = red_object(pixels)
    whole_frame = PackedMasks.from_crops(BARREL.size, [(0, 0, pixels[..., 2] > 0)])
    loose = replace(found, boxes=found.boxes + np.float32([-60, -9, 5, 30]), packed_masks=whole_frame)
    located = locate_boxes(loose, DepthView(camera(BARREL), DepthImage(metres)))
    assert [*located.centres_3d[0], *located.sizes_3d[0]] == pytest.approx([*PLACE, 0.3, 0.4, 0.01], abs=0.01)


def test_an_object_that_slants_away_keeps_its_whole_depth():
    pixels, metres = render(PLAIN, ROD)
    on_rod = pixels[..., 2] > 0
    columns = np.nonzero(on_rod)[1]
    metres[on_rod] = np.interp(columns, (columns.min(), columns.max()), (1.5, 2.5))
    located = locate_boxes(red_object(pixels, bleed=3), DepthView(camera(PLAIN), DepthImage(metres)))
    assert (located.centres_3d[0, 2], located.sizes_3d[0, 2]) == pytest.approx((2, 0.9), abs=0.05)


def test_an_object_without_depth_is_not_put_on_the_wall_round_it():
    pixels, metres = render(PLAIN, Board(PLACE))
    metres[pixels[..., 2] > 0] = 0
    assert not locate_boxes(red_object(pixels, bleed=3), DepthView(camera(PLAIN), DepthImage(metres))).boxes_3d()


@pytest.mark.parametrize("window", [np.s_[200:201, 300:301], np.s_[200:202, 20:620], np.s_[:, :]])
def test_a_mask_of_any_size_has_a_place(window):
    pixels = np.zeros((480, 640, 3), np.uint8)
    pixels[window] = 255
    depth = DepthImage(np.where(pixels[..., 0], 2, 5).astype("f4"))
    assert locate_boxes(red_object(pixels), DepthView(camera(PLAIN), depth)).centres_3d[0, 2] == 2


def test_the_box_stands_in_for_a_mask_without_pixels():
    pixels, metres = render(PLAIN, Board(PLACE))
    found = replace(red_object(pixels), packed_masks=PackedMasks.from_full(np.zeros((1, 480, 640))))
    assert locate_boxes(found, DepthView(camera(PLAIN), DepthImage(metres))).centres_3d[0] == pytest.approx(
        PLACE, abs=0.005
    )


@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("turn", [0.7, -0.4, 2.0])
def test_an_oriented_box_is_sampled_inside_and_turns_the_3d_box(turn, registered):
    rod = replace(ROD, turn=turn)
    pixels, metres = render(PLAIN, rod)
    points = cv2.findNonZero(pixels[..., 2]).reshape(-1, 2) + 0.5
    axes = np.array([(np.cos(turn), np.sin(turn)), (-np.sin(turn), np.cos(turn))])
    oriented = np.float32([[*points.mean(axis=0), *np.ptp(points @ axes.T, axis=0), turn]])
    found = replace(red_object(pixels), packed_masks=None, oriented_boxes=oriented)
    # The target frame's axes are forward, left and up.
    to_target = Pose((-0.5, 0.5, -0.5, 0.5), (0, 0, 1))
    located = locate_boxes(
        found, DepthView(camera(PLAIN), depth_from_beside(rod) if registered else DepthImage(metres), to_target)
    )
    assert located.centres_3d[0] == pytest.approx((2, -0.3, 1.2), abs=0.005)
    assert located.sizes_3d[0] == pytest.approx((0.9, 0.04, 0.01), abs=0.01)
    length_axis, _, depth_axis = Pose(tuple(located.rotations_3d[0])).apply(np.eye(3))
    assert [*length_axis, *depth_axis] == pytest.approx([0, -np.cos(turn), -np.sin(turn), 1, 0, 0], abs=1e-6)
