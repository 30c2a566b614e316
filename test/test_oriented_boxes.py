import cv2
import numpy as np
import pytest

from jsk_dl_perception.oriented_boxes import corners, enclosing_boxes, oriented_iou


def in_opencv(box):
    return tuple(box[:2]), tuple(box[2:4]), np.degrees(box[4])


def random_boxes(count):
    return np.random.default_rng(0).uniform([0, 0, 5, 5, -4], [60, 60, 70, 70, 4], (count, 5))


def test_corners_and_extents_are_those_of_opencv():
    for box in random_boxes(20):
        points = cv2.boxPoints(in_opencv(box))
        assert np.roll(points, -1, axis=0) == pytest.approx(corners(box), abs=1e-3)
        assert enclosing_boxes(box) == pytest.approx([*points.min(axis=0), *points.max(axis=0)], abs=1e-3)


def test_iou_is_that_of_opencv():
    boxes = random_boxes(25)
    ious = oriented_iou(boxes[:12, None], corners(boxes[12:]))
    for row, first in enumerate(boxes[:12]):
        for column, second in enumerate(boxes[12:]):
            shared, _ = cv2.intersectConvexConvex(cv2.boxPoints(in_opencv(first)), cv2.boxPoints(in_opencv(second)))
            union = first[2] * first[3] + second[2] * second[3] - shared
            assert ious[row, column] == pytest.approx(shared / union, abs=1e-4)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ((10, 10, 8, 4, 0), 1),
        ((10, 10, 4, 8, np.pi / 2), 1),
        ((14, 10, 8, 4, np.pi), 1 / 3),
        ((18, 10, 8, 4, 0), 0),
        ((10, 10, 0, 0, 0), 0),
    ],
)
def test_iou_of_boxes_whose_sides_coincide(other, expected):
    assert oriented_iou(np.array([10, 10, 8, 4, 0]), corners(np.array(other))) == pytest.approx(expected, abs=1e-12)


def test_iou_with_no_box():
    assert oriented_iou(random_boxes(3)[:, None], corners(np.zeros((0, 5)))).shape == (3, 0)
