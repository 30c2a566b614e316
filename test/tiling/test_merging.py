"""Merging what a perfect detector would see in each view of scenes whose objects are known."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detections
from jsk_dl_perception.images.tiles import tile_views
from jsk_dl_perception.masks import PackedMasks
from jsk_dl_perception.oriented_boxes import corners, enclosing_boxes, oriented_iou
from jsk_dl_perception.tiling.merging import merge_views

SIZE = (520, 360)
# Columns start at 0, 160 and 320, and rows at 0 and 160. So view 1 is the upper left tile, and view 2 the next.
VIEWS = np.array(tile_views(SIZE, 200))
WHOLE = 0


def detections(boxes, scores, class_ids, **arrays):
    labels = [str(class_id) for class_id in class_ids]
    return Detections(np.float32(boxes).reshape(-1, 4), np.float32(scores), np.int32(class_ids), labels, **arrays)


def merged(*rows, agnostic_nms=False, **arrays):
    """Merge rows of a view, a box, a score and a class id."""
    view_ids, boxes, scores, class_ids = zip(*rows, strict=True)
    return merge_views(detections(boxes, scores, class_ids, **arrays), np.array(view_ids), VIEWS, 0.7, agnostic_nms)


def pieces(shapes, whole_sees):
    """Yield the view, the object's index and the visible pixels of each piece of these masks."""
    for view_id, (left, top, right, bottom) in enumerate(VIEWS):
        for index, shape in enumerate(shapes):
            visible = np.zeros_like(shape)
            visible[top:bottom, left:right] = shape[top:bottom, left:right]
            if visible.any() and (view_id != WHOLE or whole_sees[index]):
                yield view_id, index, visible


def box_of(mask):
    left, top, width, height = cv2.boundingRect(mask.view("u1"))
    return [left, top, left + width, top + height]


def drawn(draw, *arguments):
    return draw(np.zeros(SIZE[::-1], np.uint8), *arguments).view(bool)


def assert_recovers(shapes, whole_sees, random):
    view_ids, _, masks = zip(*pieces(shapes, whole_sees), strict=True)
    scores = random.uniform(0.4, 0.9, len(masks))
    packed = PackedMasks.from_full(np.array(masks))
    found = detections(list(map(box_of, masks)), scores, [0] * len(masks), packed_masks=packed)
    objects = merge_views(found, np.array(view_ids), VIEWS, nms_thresh=1, agnostic_nms=False)
    assert sorted(objects.boxes.tolist()) == sorted(map(box_of, shapes))
    assert (np.diff(objects.scores) <= 0).all()
    by_box = {tuple(box_of(shape)): shape for shape in shapes}
    for box, mask in zip(objects.boxes.tolist(), objects.masks, strict=True):
        assert np.array_equal(mask, by_box[tuple(box)])


@pytest.mark.parametrize("seed", range(12))
def test_touching_objects_of_one_class_and_every_size_come_out_whole_and_apart(seed):
    random = np.random.default_rng(seed)
    cells = [(0, 0, *SIZE)]
    for _ in range(2 * seed):
        left, top, right, bottom = cells.pop(0)
        if right - left > bottom - top:
            middle = int(left + random.uniform(0.3, 0.7) * (right - left))
            cells += [(left, top, middle, bottom), (middle, top, right, bottom)]
        else:
            middle = int(top + random.uniform(0.3, 0.7) * (bottom - top))
            cells += [(left, top, right, middle), (left, middle, right, bottom)]
    shapes = []
    for left, top, right, bottom in cells:
        ellipse = (((left + right - 1) / 2, (top + bottom - 1) / 2), (right - left - 1, bottom - top - 1), 0)
        shapes.append(drawn(cv2.ellipse, ellipse, 1, -1))
    assert_recovers(shapes, random.random(len(shapes)) < 0.5, random)


@pytest.mark.parametrize("whole_sees", [False, True])
def test_thin_slanted_objects_side_by_side(whole_sees):
    shapes = [drawn(cv2.line, (10, top), (510, top + 90), 1, 5) for top in (10, 35, 240)]
    for seed in range(5):
        assert_recovers(shapes, [whole_sees] * 3, np.random.default_rng(seed))


def test_the_whole_frames_mask_fills_a_tile_that_has_found_nothing():
    shape = drawn(cv2.rectangle, (30, 30), (330, 330), 1, -1)
    seen = [(view_id, mask) for view_id, _, mask in pieces([shape], [True]) if view_id not in (3, 5, 6)]
    rows = [(view_id, box_of(mask), 0.5 if view_id == WHOLE else 0.9, 0) for view_id, mask in seen]
    found = merged(*rows, packed_masks=PackedMasks.from_full(np.array([mask for _, mask in seen])))
    assert np.array_equal(found.masks, [shape])


def test_an_object_has_its_best_score_and_the_box_that_no_seam_has_cut():
    found = merged(
        (1, [170, 20, 200, 60], 0.9, 0), (2, [171, 21, 230, 61], 0.6, 0), (WHOLE, [168, 18, 234, 64], 0.5, 0)
    )
    assert (found.boxes.tolist(), found.scores.tolist()) == ([[171, 21, 230, 61]], [np.float32(0.9)])


def test_a_box_of_noise_does_not_shape_an_object():
    found = merged(
        (1, [100, 20, 200, 60], 0.9, 0), (2, [160, 20, 260, 60], 0.1, 0), (WHOLE, [90, 20, 500, 60], 0.11, 0)
    )
    assert found.boxes.tolist() == [[100, 20, 200, 60]]


def test_what_only_one_view_finds_stays_unless_it_is_a_sliver_at_a_seam():
    rows = [(WHOLE, [20, 20, 50, 50], 0.9, 0), (6, [400, 300, 520, 360], 0.8, 0), (1, [60, 80, 200, 120], 0.7, 0)]
    found = merged(*rows, (1, [185, 20, 200, 60], 0.6, 0))
    assert found.boxes.tolist() == [box for _, box, _, _ in rows]


def test_pieces_of_a_large_object_go_even_if_they_are_taken_for_something_else():
    bus = (WHOLE, [50, 20, 330, 140], 0.8, 0)
    passenger = (1, [70, 40, 90, 70], 0.4, 2)
    halves = [(1, [50, 20, 200, 140], 0.7, 1), (2, [160, 20, 330, 140], 0.6, 1)]
    for others in (halves, halves[:1]):
        assert merged(bus, passenger, *others).class_ids.tolist() == [0, 2]


def test_a_coarse_box_round_two_small_objects_goes():
    found = merged((1, [20, 20, 30, 60], 0.8, 0), (1, [34, 20, 44, 60], 0.7, 0), (WHOLE, [19, 19, 45, 61], 0.4, 0))
    assert found.boxes.tolist() == [[20, 20, 30, 60], [34, 20, 44, 60]]


def test_a_loose_box_from_the_whole_frame_goes_only_for_a_better_one():
    tight = (1, [30, 40, 45, 80], 0.6, 0)
    assert merged(tight, (WHOLE, [20, 20, 60, 100], 0.5, 0)).boxes.tolist() == [tight[1]]
    assert len(merged(tight, (WHOLE, [20, 20, 60, 100], 0.7, 0))) == 2


def test_classes_are_merged_only_with_agnostic_nms():
    halves = [(1, [100, 20, 200, 60], 0.6, 0), (2, [160, 20, 260, 60], 0.7, 1)]
    twice = [(4, [165, 250, 190, 280], 0.5, 0), (5, [165, 250, 191, 280], 0.4, 1)]
    assert len(merged(*halves, *twice)) == 4
    found = merged(*halves, *twice, agnostic_nms=True)
    assert (found.boxes.tolist(), found.labels) == ([[100, 20, 260, 60], [165, 250, 190, 280]], ["1", "0"])


def test_each_keypoint_comes_from_the_fragment_that_shows_it():
    halves = [(1, [100, 20, 200, 60], 0.9, 0), (2, [160, 20, 260, 60], 0.8, 0)]
    keypoints = np.float32([[(110, 30, 1), (200, 40, 1), (180, 50, 0.3)], [(160, 30, 1), (250, 40, 1), (182, 52, 0.5)]])
    found = merged(*halves, keypoints=keypoints)
    assert found.keypoints.tolist() == [[[110, 30, 1], [250, 40, 1], [182, 52, 0.5]]]
    pose = np.float32([[(111, 31, 1), (251, 41, 1), (181, 51, 1)]])
    found = merged(*halves, (WHOLE, [99, 19, 261, 61], 0.5, 0), keypoints=np.vstack([keypoints, pose]))
    assert found.keypoints.tolist() == pose.tolist()


def test_slanted_ships_that_lie_side_by_side_are_joined_by_their_oriented_boxes():
    ships = np.float32([[180, y, 190, 14, 0.4] for y in (60, 78, 96)])
    shapes = [drawn(cv2.fillConvexPoly, corners(ship).round().astype("i4"), 1) for ship in ships]
    view_ids = []
    oriented = []
    for view_id, _, mask in pieces(shapes, [False] * 3):
        centre, size, degrees = cv2.minAreaRect(cv2.findNonZero(mask.view("u1")))
        view_ids.append(view_id)
        oriented.append([*centre, *size, np.radians(degrees)])
    boxes = enclosing_boxes(oriented).clip(np.tile(VIEWS[view_ids, :2], 2), np.tile(VIEWS[view_ids, 2:], 2))
    found = detections(boxes, np.linspace(0.9, 0.5, len(boxes)), [0] * len(boxes))
    found = merge_views(replace(found, oriented_boxes=np.float32(oriented)), np.array(view_ids), VIEWS, 0.5, False)
    assert (len(view_ids), len(found)) == (6, 3)
    assert (oriented_iou(found.oriented_boxes, corners(ships)) > 0.8).all()
    np.testing.assert_allclose(found.boxes, enclosing_boxes(found.oriented_boxes), atol=1e-3)
