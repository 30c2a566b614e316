"""Masks on both engines, against OpenCV's resize of whole frames, and on their way to the client."""

import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest
from onnx import TensorProto, helper

from jsk_dl_perception import Detector, InputError
from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.engines.results import to_detections
from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.images.preprocess import fit_to_canvas
from jsk_dl_perception.models.extras import MASK_WEIGHTS
from jsk_dl_perception.models.importers.portable import as_portable
from jsk_dl_perception.models.model import (
    BOX_MASKS,
    KEPT_BOXES,
    KEPT_CLASS_IDS,
    ExtraOutput,
    MaskHead,
    Model,
    NmsRules,
    finish_graph,
)
from support.emulator import EmulatedRunner
from support.networks import Network, noise, prepare

SIDE = 64
ALL = DetectionParams(score_thresh=0, nms_thresh=1, max_detections=100)
RANDOM = np.random.default_rng(0)
PROTOTYPES = RANDOM.normal(size=(5, 16, 16)).astype("f4")
WEIGHTS = RANDOM.normal(size=(100, 5)).astype("f4")
CORNERS = RANDOM.uniform(-8, 56, (100, 2))
# The first is larger than the canvas, the second is under a pixel wide, and the third lies in a wide frame's padding.
BOXES = np.vstack(
    [
        [(-9, -9, 80, 80), (30.1, 20, 30.2, 40), (5, 0, 50, 6)],
        np.hstack([CORNERS, CORNERS + 0.5 * CORNERS[::-1] + 9])[3:],
    ]
)
SCORES = np.linspace(0.99, 0.5, 100)[:, None]
CLASS_MASKS = RANDOM.random((2, 6, 6)).astype("f4")


def prototype_model(prototypes=PROTOTYPES, boxes=BOXES, on_cpu=False):
    net = Network(size=(SIDE, SIDE), resize="letterbox")
    zero = net.op("Mul", net.slice(net.slice(net.slice(net.image, 0, 1), 0, 1, axis=2), 0, 1, axis=3), 0.0)
    if on_cpu:
        # The CUDA compiler has no such operator.
        zero = net.op("CumSum", zero, np.int64(0))
    extras = {MASK_WEIGHTS: ExtraOutput(net.constant(WEIGHTS), (5,))}
    tensors = net.constant(boxes), net.constant(SCORES)
    graph = finish_graph(net, net.canvas, *tensors, extras, prototypes=net.op("Add", zero, prototypes[None]))
    return Model(graph, net.canvas, class_count=1, nms_thresh=1, extras={MASK_WEIGHTS: (5,)})


def mask_head_model(covers_far_corner):
    """Return a model of 50 rows with a box for each of two classes, whose masks are `CLASS_MASKS`."""
    net = Network(size=(SIDE, SIDE), resize="letterbox")
    feature = net.op("Mul", net.op("Reshape", net.op("GlobalAveragePool", net.slice(net.image, 0, 1)), [1, 1, 1]), 0.0)
    graph = finish_graph(net, net.canvas, net.constant(BOXES), net.constant(SCORES.reshape(50, 2)), features=[feature])
    head = Builder()
    is_second = head.op("Add", head.op("Reshape", KEPT_CLASS_IDS, [-1, 1, 1]), feature)
    head.op("Add", head.op("Mul", is_second, CLASS_MASKS[1] - CLASS_MASKS[0]), CLASS_MASKS[0], output=BOX_MASKS)
    shapes = {KEPT_BOXES: ["K", 4], KEPT_CLASS_IDS: ["K"], feature: [1, 1, 1], BOX_MASKS: ["K", 6, 6]}
    *inputs, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items())
    mask_head = MaskHead(head.finish(inputs, [output]), (feature,), covers_far_corner)
    return Model(graph, net.canvas, 2, 1, box_limit=30, nms_rules=NmsRules(box_per_class=True), mask_head=mask_head)


def detections(model, result, frame):
    return to_detections(result, fit_to_canvas(frame.size, model.canvas), ["a", "b"])


def expected_prototype_mask(found, index):
    """Resize the whole canvas, cut the frame out of it, and clear what is outside the box."""
    width, height = found.packed_masks.frame_size
    side = max(width, height)
    row = np.abs(SCORES[:, 0] - found.scores[index]).argmin()
    logits = cv2.resize(np.tensordot(WEIGHTS[row], PROTOTYPES, 1), (side, side))
    logits = logits[(side - height) // 2 :, (side - width) // 2 :][:height, :width]
    left, top, right, bottom = found.boxes[index]
    y, x = np.ogrid[0.5:height, 0.5:width]
    return (logits > 0) & (left <= x) & (x < right) & (top <= y) & (y < bottom)


def assert_same_pixels(found, expected):
    assert expected.sum() > 100
    assert (found != expected).sum() <= 1e-4 * expected.sum()


@pytest.mark.parametrize("on_cpu", [False, True])
def test_prototype_masks_are_the_resized_sums_inside_the_boxes(where, on_cpu):
    model = prototype_model(on_cpu=on_cpu)
    cuda = prepare(where, model) if where == "gpu" or on_cpu else EmulatedRunner(model, capacity=3)
    jobs = [(noise(200, 100), ALL), (noise(12, 16), ALL), (noise(), replace(ALL, score_thresh=1))]
    for runner in (cuda, CpuRunner(model, 1)):
        results = runner.run_batch(jobs) if runner.capacity > 1 else [runner.run(*job) for job in jobs]
        wide, tiny, empty = (detections(model, result, job[0]) for result, job in zip(results, jobs, strict=True))
        assert len(wide) < 100
        for found in (wide, tiny):
            expected = np.array([expected_prototype_mask(found, index) for index in range(len(found))])
            assert_same_pixels(found.masks, expected)
        assert empty.masks.shape == (0, 6, 8)


@pytest.mark.parametrize("covers_far_corner", [False, True])
def test_a_mask_heads_masks_are_resized_to_their_boxes(where, covers_far_corner):
    model = mask_head_model(covers_far_corner)
    frame = noise(200, 100)
    for runner in (prepare(where, model), CpuRunner(model, 1)):
        result = runner.run(frame, ALL)
        assert result["box"] == pytest.approx(BOXES[:30])
        found = detections(model, result, frame)
        # With room for the masks that reach past the frame.
        expected = np.zeros((len(found), 200, 300), bool)
        for mask, box, class_id in zip(expected, found.boxes.astype("f8"), found.class_ids, strict=True):
            growth = (box[2:] - box[:2]) / 6
            grown = np.hstack([box[:2] - growth, box[2:] + growth])
            whole = np.trunc(grown) + np.array([0, 0, 1, 1]) if covers_far_corner else np.round(grown)
            left, top, right, bottom = whole.astype(int) + 50
            if left < right:
                resized = cv2.resize(np.pad(CLASS_MASKS[class_id], 1), (right - left, bottom - top))
                mask[top:bottom, left:right] = resized > 0.5
        assert_same_pixels(found.masks, expected[:, 50:150, 50:250])
        assert len(runner.run(frame, replace(ALL, score_thresh=1))) == 0


def test_masks_of_several_pages_come_whole(where, monkeypatch):
    model = prototype_model()
    jobs = [(noise(200, 100), ALL), (noise(), ALL)]
    expected = [prepare(where, model).run(*job) for job in jobs]
    monkeypatch.setattr("jsk_dl_perception.engines.cuda.compiler.postprocessing._PROTOTYPE_PAGE_WORDS", 2500)
    runner = prepare(where, model) if where == "gpu" else EmulatedRunner(model, capacity=2)
    assert len(expected[0].mask_bits) > 2 * 4 * 2500 > len(expected[1].mask_bits)
    for _ in range(2):
        assert all(found.equals(whole) for found, whole in zip(runner.run_batch(jobs), expected, strict=True))


def test_prototypes_that_are_not_finite_are_an_error_and_not_empty_masks(where):
    prototypes = PROTOTYPES.copy()
    prototypes[2, 8, 8] = np.nan
    model = prototype_model(prototypes)
    for runner in (prepare(where, model), CpuRunner(model, 1)):
        with pytest.raises(NotFiniteError):
            runner.run(noise(64, 64), ALL)


def test_masks_past_the_limit_are_refused(where, monkeypatch):
    model = prototype_model()
    runners = prepare(where, model), CpuRunner(model, 1)
    monkeypatch.setattr("jsk_dl_perception.engines.results.MAX_MASK_BYTES", 1000)
    for runner in runners:
        with pytest.raises(InputError, match=r"100 masks would take .* lower max_detections"):
            runner.run(noise(200, 100), ALL)
        assert len(runner.run(noise(), ALL)) == 100


def test_a_hundred_masks_of_a_4k_frame_reach_the_client_in_less_memory_than_the_frame(on_device, tmp_path):
    path = tmp_path / "masks.onnx"
    boxes = np.vstack([BOXES[:1], np.tile([20, 20, 29, 29], (99, 1)) + np.arange(99)[:, None] / 9])
    path.write_bytes(as_portable(prototype_model(boxes=boxes), None).SerializeToString())
    pixels = np.zeros((2160, 3840, 3), np.uint8)
    with Detector(path, precision="fp32", **on_device) as detector:
        tracemalloc.start()
        found = detector.detect(pixels)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        small = detector.detect(pixels[:100, :200])
    assert len(found) == 100
    # More than the shared buffer has room for.
    assert 2 << 20 < found.packed_masks.bits.nbytes < peak_bytes < pixels.nbytes / 4
    for each in (found, small):
        assert_same_pixels(each[[0, -1]].masks, np.array([expected_prototype_mask(each, index) for index in (0, -1)]))
