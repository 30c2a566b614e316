"""The NMS kernels against the CPU engine."""

import math
from dataclasses import replace

import cv2
import numpy as np
import pytest

from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.models.extras import ORIENTED_BOX
from jsk_dl_perception.models.model import ExtraOutput, Model, NmsRules, finish_graph
from jsk_dl_perception.oriented_boxes import enclosing_boxes
from support.networks import KEEP_ALL, Network, assert_agrees, noise, prepare
from support.oracle import table_of


def crowded_model(nan_in=None):
    """Return a model of 300 overlapping boxes with scores for 7 classes, many of them equal."""
    net = Network()
    corners = net.random.uniform(0, 50, (300, 2))
    scores = net.random.integers(0, 40, (300, 7)) / 40
    outputs = {"boxes": np.hstack([corners, corners + net.random.uniform(5, 40, (300, 2))]), "scores": scores}
    if nan_in:
        outputs[nan_in][scores.argmax() // 7, 0] = np.nan
    return net.model(net.constant(outputs["boxes"]), net.constant(scores), class_count=7)


@pytest.mark.parametrize("rules", [NmsRules(), NmsRules(distance_power=0.6, class_limit=40), NmsRules(max_iou=0.3)])
def test_it_keeps_the_same_boxes_as_the_cpu_engine(where, rules):
    model = replace(crowded_model(), nms_rules=rules)
    runner = prepare(where, model)
    for params in [
        DetectionParams(0.25, 0.45, 100),
        DetectionParams(0.9, 0.45, 100, multi_label=True),
        DetectionParams(0.0, 0.1, 500, multi_label=True),
        DetectionParams(0.5, 0.0, 100),
        DetectionParams(0.5, 1.0, 3),
        DetectionParams(0.5, 0.6, 100, classes=[0, 6]),
        DetectionParams(0.5, 0.6, 100, multi_label=True, classes=[3]),
        DetectionParams(0.25, 0.45, 100, agnostic_nms=True),
        DetectionParams(0.5, 0.2, 100, multi_label=True, classes=[2, 3], agnostic_nms=True),
    ]:
        assert_agrees(runner, model, params=params, tolerance=0)
    assert table_of(runner.run(noise(), DetectionParams(1, 0.5, 100))).shape == (0, 6)


@pytest.mark.parametrize("output", ["boxes", "scores"])
def test_nan_is_an_error_and_not_an_empty_scene(where, output):
    with pytest.raises(NotFiniteError, match="not finite"):
        prepare(where, crowded_model(output)).run(noise(), DetectionParams(0.5, 0.5, 10))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fp16_overflow_names_the_remedy(where):
    net = Network()
    huge = net.op("Conv", net.conv(net.op("Mul", net.image, 1e4), 3, 8), net.normal(8, 8, 1, 1) * 1e3)
    model = net.values_as_boxes(net.op("Clip", net.conv(huge, 8, 4), 0.0, 6.0))
    with pytest.raises(NotFiniteError, match="too large for fp16"):
        prepare(where, model, "fp16").run(noise(), KEEP_ALL)


def test_a_box_for_each_class_is_kept_as_on_the_cpu(where):
    net = Network()
    corners = net.random.uniform(0, 50, (300, 2))
    boxes = np.hstack([corners, corners + net.random.uniform(5, 40, (300, 2))])
    model = net.model(net.constant(boxes), net.constant(net.random.random((100, 3))), class_count=3)
    model = replace(model, nms_rules=NmsRules(box_per_class=True))
    runner = prepare(where, model)
    assert_agrees(runner, model, params=DetectionParams(0.3, 0.4, 300), tolerance=0)
    assert_agrees(runner, model, params=DetectionParams(0.3, 0.4, 300, agnostic_nms=True), tolerance=0)
    assert sorted(runner.run(noise(), KEEP_ALL)["box"].tolist()) == sorted(np.float32(boxes).tolist())


def iou_by_opencv(first, second):
    _, points = cv2.rotatedRectangleIntersection(first, second)
    shared = 0 if points is None else cv2.contourArea(cv2.convexHull(points))
    return shared / (math.prod(first[1]) + math.prod(second[1]) - shared)


def test_oriented_boxes_are_suppressed_by_their_rotated_overlap_as_in_opencv(where):
    net = Network()
    oriented = net.random.uniform([0, 0, 20, 3, -1], [90, 90, 60, 15, 3], (200, 5)).astype("f4")
    # Upright ones and their copies have sides that coincide.
    oriented[:20, 4] = np.float32([0, np.pi / 2]).repeat(10)
    oriented[20:40] = oriented[:20]
    scores = net.random.random((200, 1), "f4")
    class_ids = np.arange(200) % 3
    class_scores = net.constant(scores * np.eye(3)[class_ids])
    extras = {ORIENTED_BOX: ExtraOutput(net.constant(oriented), (5,))}
    graph = finish_graph(net, net.canvas, net.constant(enclosing_boxes(oriented)), class_scores, extras)
    model = Model(graph, net.canvas, class_count=3, nms_thresh=0.5, extras={ORIENTED_BOX: (5,)})
    rectangles = [((x, y), (width, height), np.degrees(angle)) for x, y, width, height, angle in oriented.tolist()]
    for runner in (prepare(where, model), CpuRunner(model, 1)):
        for nms_thresh, agnostic in [(0, True), (0.2, True), (0.5, True), (0.2, False)]:
            # Not OpenCV's NMSBoxesRotated, to which a box inside another has an IoU of 1.
            kept = []
            for row in np.argsort(-scores[:, 0]):
                rivals = [other for other in kept if agnostic or class_ids[other] == class_ids[row]]
                if all(iou_by_opencv(rectangles[row], rectangles[other]) <= nms_thresh for other in rivals):
                    kept.append(row)
            result = runner.run(noise(), DetectionParams(0, nms_thresh, 200, agnostic_nms=agnostic))
            np.testing.assert_array_equal(result[ORIENTED_BOX], oriented[kept])
        assert len(runner.run(noise(), KEEP_ALL)) == 200
