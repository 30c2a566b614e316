"""Rebuilding an exported R-CNN, beside plain ONNX Runtime on the export itself. test/peers has torchvision's own."""

import cv2
import numpy as np
import onnx
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.results import to_detections
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.preprocess import fit_to_canvas
from jsk_dl_perception.models.importers.portable import as_portable
from support import oracle, rcnn_files
from support.exports import load, saved

RGB = np.random.default_rng(1).integers(0, 256, (*rcnn_files.EXPORT_SIZE[::-1], 3), np.uint8)
BOXES_ALONE = "head: torchvision"


def detect(model, nms_thresh=1):
    frame = Frame(RGB, "rgb8")
    params = DetectionParams(0.01, nms_thresh, model.box_limit or 100, multi_label=False)
    result = CpuRunner(model, 1).run(frame, params)
    return to_detections(result, fit_to_canvas(frame.size, model.canvas), ("a", "b"))


def run_as_it_is(proto, folder):
    """Return the export's own rows, and its other outputs."""
    onnx.save(proto, folder / "plain.onnx")
    image = RGB.transpose(2, 0, 1)[None] / np.float32(255)
    boxes, labels, scores, *others = oracle.session(folder / "plain.onnx").run(None, {"image": image})
    return np.column_stack([boxes, scores, labels - 1]), others


def assert_same_rows(model, rows):
    assert len(rows) == 12
    np.testing.assert_allclose(oracle.rows_of(detect(model)), rows, atol=1e-3)


def pasted(box, probabilities):
    """Return a box's mask in the frame, by Detectron's rule."""
    side = len(probabilities)
    growth = (box[2:] - box[:2]) / side
    left, top, right, bottom = np.hstack([box[:2] - growth, box[2:] + growth]).astype(int)
    resized = cv2.resize(np.pad(probabilities, 1), (right - left + 1, bottom - top + 1)) > 0.5
    margin = 100
    frame = np.pad(np.zeros(RGB.shape[:2], bool), margin)
    frame[margin + top : margin + bottom + 1, margin + left : margin + right + 1] = resized
    return frame[margin:-margin, margin:-margin]


def test_a_mask_rcnn_is_rebuilt_for_the_gpu_with_the_constants_of_its_file(tmp_path):
    proto = rcnn_files.export()
    model = load(saved(proto, tmp_path))
    assert (model.provenance.head, model.class_count, model.box_limit) == ("torchvision", 2, 12)
    assert (model.nms_thresh, model.nms_rules.max_iou) == (1, pytest.approx(0.4))
    assert compile_model(model, "fp16").cpu_subgraph is None
    rows, (probabilities,) = run_as_it_is(proto, tmp_path)
    assert_same_rows(model, rows)
    expected = np.array([pasted(row[:4], each[int(row[5]) + 1]) for row, each in zip(rows, probabilities, strict=True)])
    masks = detect(model).masks
    assert (masks & expected).sum() / (masks | expected).sum() > 0.999


def test_a_faster_rcnn_gives_the_same_through_our_own_export(tmp_path):
    proto = rcnn_files.export(head=None)
    model = load(saved(proto, tmp_path))
    assert not model.has_masks
    assert_same_rows(load(saved(as_portable(model, None), tmp_path)), run_as_it_is(proto, tmp_path)[0])


def test_the_files_own_nms_can_only_be_tightened(tmp_path):
    proto = rcnn_files.export(head=None)
    model = load(saved(proto, tmp_path))
    rows, _ = run_as_it_is(proto, tmp_path)
    np.testing.assert_allclose(oracle.rows_of(detect(model, nms_thresh=0.9)), rows, atol=1e-3)
    assert detect(model, nms_thresh=0).scores.sum() < rows[:, oracle.SCORE].sum() - 0.01


def test_a_faster_rcnn_that_fails_the_proof_runs_as_it_is(tmp_path):
    proto = rcnn_files.export(head=None, half_pixel=True)
    model = load(saved(proto, tmp_path))
    assert not model.nms_rules.box_per_class
    assert_same_rows(model, run_as_it_is(proto, tmp_path)[0])


@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({"half_pixel": True}, "its masks cannot be made.*pools features otherwise"),
        ({"head": "keypoints"}, "Keypoint R-CNN"),
    ],
)
def test_masks_and_keypoints_are_dropped_only_on_request(tmp_path, options, loss):
    proto = rcnn_files.export(**options)
    with pytest.raises(InputError, match=f"{loss}.*set `{BOXES_ALONE}`"):
        load(saved(proto, tmp_path))
    model = load(saved(proto, tmp_path, BOXES_ALONE))
    assert not model.has_masks
    assert model.provenance.caution
    assert_same_rows(model, run_as_it_is(proto, tmp_path)[0])


@pytest.mark.parametrize(
    ("op_type", "occurrence", "replacement", "cause"),
    [
        ("Sigmoid", 0, "Neg", "other proposals"),
        ("Min", 3, "Max", "none of its outputs holds the boxes"),
        ("Softmax", 0, "LogSoftmax", "a Softmax node is not where"),
    ],
)
def test_a_stage_that_works_otherwise_is_noticed(tmp_path, op_type, occurrence, replacement, cause):
    proto = rcnn_files.export()
    [node for node in proto.graph.node if node.op_type == op_type][occurrence].op_type = replacement
    with pytest.raises(InputError, match=cause):
        load(saved(proto, tmp_path))
