import numpy as np
import pytest

from jsk_dl_perception.boxes import iou, overlapping_pairs, pairwise_iou


def test_iou_agrees_with_pycocotools():
    masks = pytest.importorskip("pycocotools.mask")
    corners, sizes = np.random.default_rng(0).uniform(0, 50, (2, 40, 2))
    boxes = np.hstack([corners, corners + sizes])
    as_coco = np.hstack([corners, sizes])
    is_crowd = np.arange(30) % 3 == 0
    expected = masks.iou(as_coco[:10], as_coco[10:], is_crowd.astype("u1"))
    assert 0 < np.count_nonzero(expected) < expected.size
    np.testing.assert_allclose(pairwise_iou(boxes[:10], boxes[10:], is_crowd), expected)
    np.testing.assert_allclose(iou(boxes[:10, None], boxes[10:])[:, ~is_crowd], expected[:, ~is_crowd])


@pytest.mark.parametrize("count", [0, 1, 700])
def test_overlapping_pairs_are_those_with_an_iou(count):
    random = np.random.default_rng(0)
    corners = random.integers(0, 300, (count, 2))
    boxes = np.hstack([corners, corners + random.integers(1, 60, (count, 2))])
    class_ids = random.integers(0, 3, count)
    overlap = np.triu(pairwise_iou(boxes, boxes) > 0, 1)
    for given, expected in [(None, overlap), (class_ids, overlap & (class_ids[:, None] == class_ids))]:
        assert sorted(np.column_stack(overlapping_pairs(boxes, given)).tolist()) == np.argwhere(expected).tolist()


def test_boxes_without_area_do_not_overlap():
    point = np.float32([[3, 3, 3, 3]])
    assert iou(point, point).tolist() == [0]
    assert pairwise_iou(point, point).tolist() == [[0]]
