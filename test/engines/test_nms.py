import cv2
import numpy as np
import pytest

from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError
from jsk_dl_perception.engines.nms import postprocess
from jsk_dl_perception.models.model import NmsRules

TWINS = np.float32([[0, 0, 10, 10], [1, 0, 11, 10]])


@pytest.mark.parametrize("threshold", [0.1, 0.45, 0.7])
def test_nms_agrees_with_opencv(threshold):
    random = np.random.default_rng(0)
    corners = random.uniform(0, 99, (400, 2))
    sizes = random.uniform(5, 60, (400, 2))
    scores = random.random((400, 5), "f4")
    found = postprocess(
        np.float32(np.hstack([corners, corners + sizes])), scores, DetectionParams(0.6, threshold, 1000)
    )
    kept = cv2.dnn.NMSBoxesBatched(
        np.hstack([corners, sizes]).tolist(), scores.max(1).tolist(), scores.argmax(1).tolist(), 0.6, threshold
    )
    assert 20 < len(found) < 390
    np.testing.assert_array_equal(found["score"], scores.max(1)[list(kept)])


def test_boxes_of_different_classes_do_not_suppress_each_other():
    assert postprocess(TWINS, np.float32([[0.9, 0], [0, 0.8]]), DetectionParams(0.5, 0.5, 10))["class_id"].tolist() == [
        0,
        1,
    ]
    assert postprocess(TWINS, np.float32([[0.9, 0], [0.8, 0]]), DetectionParams(0.5, 0.5, 10))["class_id"].tolist() == [
        0
    ]


def test_a_box_whose_best_class_is_filtered_out_is_not_given_its_second():
    scores = np.float32([[0.9, 0.6]])
    assert len(postprocess(TWINS[:1], scores, DetectionParams(0.5, 0.5, 10, classes=[1]))) == 0
    assert postprocess(TWINS[:1], scores, DetectionParams(0.5, 0.5, 10, multi_label=True, classes=[1]))[
        "class_id"
    ].tolist() == [1]


def test_diou_nms_spares_a_box_whose_centre_is_far_enough():
    # IoU 0.5385, less (9 / 269) ** 0.6, which is 0.1302.
    boxes = np.float32([[0, 0, 10, 10], [3, 0, 13, 10]])
    scores = np.float32([[0.9], [0.8]])
    kept = [len(postprocess(boxes, scores, DetectionParams(0.5, limit, 10), NmsRules(0.6))) for limit in (0.407, 0.409)]
    assert kept == [1, 2]


def test_nan_is_an_error():
    with pytest.raises(NotFiniteError, match="check its weights"):
        postprocess(TWINS, np.float32([[np.nan], [0.1]]), DetectionParams(0.5, 0.5, 10))
