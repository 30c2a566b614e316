"""The snapshots of Chainer's R-CNNs. Their boxes and masks are compared with their tools' in test/peers."""

import re
from dataclasses import replace

import numpy as np
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.engines.results import to_detections
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.preprocess import fit_to_canvas
from jsk_dl_perception.models.descriptor import RcnnSpec
from jsk_dl_perception.models.loading import crop_model
from support import rcnn_files
from support.emulator import EmulatedRunner
from support.exports import load
from support.oracle import assert_same, rows_of

C4, FPN, VGG = HEADS = ("chainer_mask_rcnn", "chainercv_fpn", "chainercv_faster_rcnn")
SMALL = "input: {size: [100, 70]}\nrcnn: {proposals: 20}"
# Scaled to a width of 70, it is 92.53 high.
FRAME = Frame(np.random.default_rng(0).integers(0, 256, (230, 174, 3), np.uint8), "rgb8")
PARAMS = DetectionParams(0.05, 0.5, 100, multi_label=False)


def load_arrays(arrays, folder, descriptor=""):
    np.savez(folder / "m.npz", **arrays)
    (folder / "m.yaml").write_text(f"weights: m.npz\n{descriptor}")
    return load(folder / "m.yaml")


def detect(runner, model):
    return to_detections(runner.run(FRAME, PARAMS), fit_to_canvas(FRAME.size, model.canvas), ("a", "b"))


@pytest.mark.parametrize(
    ("head", "anchors", "size", "scales", "nms_thresh"),
    [
        (C4, 12, (1000, 600), (4, 8, 16, 32), 0.5),
        (C4, 15, (1333, 800), (2, 4, 8, 16, 32), 0.5),
        (FPN, 3, (1333, 800), None, 0.5),
        (VGG, 9, (1000, 600), (8, 16, 32), 0.3),
    ],
)
def test_a_snapshot_is_recognised_and_gets_its_tools_defaults(tmp_path, head, anchors, size, scales, nms_thresh):
    model = load_arrays(rcnn_files.snapshot(head, anchors), tmp_path)
    assert (model.provenance.head, model.class_count, model.has_masks) == (head, 2, head != VGG)
    assert (model.canvas.size, model.provenance.rcnn.anchor_scales, model.nms_thresh) == (size, scales, nms_thresh)


def test_a_descriptor_states_what_the_arrays_do_not_show(tmp_path):
    arrays = rcnn_files.snapshot(C4, anchors=4)
    model = load_arrays(arrays, tmp_path, "rcnn: {anchor_scales: [3, 6], anchor_ratios: [1, 2], roi_size: 14}")
    assert model.provenance.rcnn == RcnnSpec((3, 6), (1, 2), roi_size=14, proposals=1000)
    assert [model.provenance.origins[f"rcnn.{key}"] for key in ("roi_size", "proposals")] == [
        "descriptor",
        "assumption",
    ]
    assert not model.provenance.caution
    assert "roi_size is taken to be 7" in load_arrays(rcnn_files.snapshot(C4), tmp_path).provenance.caution


def test_an_fpn_without_a_mask_head_gives_boxes(tmp_path):
    arrays = {name: values for name, values in rcnn_files.snapshot(FPN).items() if "mask_head" not in name}
    model = load_arrays(arrays, tmp_path, SMALL)
    found = detect(CpuRunner(model, 1), model)
    assert len(found) > 1
    assert found.masks is None


@pytest.mark.parametrize("head", HEADS)
def test_a_whole_trainers_snapshot_gives_the_same_model(tmp_path, head):
    arrays = rcnn_files.snapshot(head)
    nested = {f"updater/model:main/mask_rcnn/{name}": values for name, values in arrays.items()}
    nested |= {f"updater/optimizer:main/mask_rcnn/{name}/v": values * 0 for name, values in arrays.items()}
    assert load_arrays(nested | {"extensions/LogReport/_log": np.array(None)}, tmp_path) == load_arrays(
        arrays, tmp_path
    )


@pytest.mark.parametrize("head", HEADS)
def test_a_box_is_clipped_to_the_frame_and_not_to_the_rounded_canvas(tmp_path, head):
    arrays = rcnn_files.snapshot(head)
    # Every box grows past all four edges.
    arrays["bbox_head/loc/b" if head == FPN else "head/cls_loc/b"].reshape(-1, 4)[:, 2:] = 20
    model = load_arrays(arrays, tmp_path, SMALL)
    boxes = CpuRunner(model, 1).run(FRAME, PARAMS).rows["box"]
    np.testing.assert_allclose(boxes, [[0, 0, 70, 230 * 70 / 174]] * 2, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
def test_the_gpus_kernels_find_what_the_cpu_finds(tmp_path, head):
    model = load_arrays(rcnn_files.snapshot(head), tmp_path, SMALL)
    model = replace(model, box_limit=40)
    expected = detect(CpuRunner(model, 1), model)
    planned = crop_model(model, fit_to_canvas(FRAME.size, model.canvas).canvas)
    found = detect(EmulatedRunner(planned, "fp32"), planned)
    assert_same(rows_of(found), rows_of(expected), least=0.06, pixels=0.01, score=1e-4)
    if model.has_masks:
        ours, theirs = found.masks.sum(axis=0), expected.masks.sum(axis=0)
        assert np.abs(ours - theirs).sum() < 0.01 * theirs.sum()


@pytest.mark.parametrize(
    ("head", "changes", "descriptor", "message"),
    [
        (C4, {"rpn/loc/W": (24, 8, 1, 1)}, "", "it has 6 anchors for each cell, not 12; set rcnn.anchor_scales"),
        (VGG, {}, "rcnn: {anchor_scales: [8]}", "it has 9 anchors for each cell, not 3"),
        (FPN, {}, "rcnn: {roi_size: 14}", "has no rcnn.roi_size; its keys under `rcnn` are proposals"),
        (C4, {}, "head: chainercv_fpn", "has the head chainer_mask_rcnn, not chainercv_fpn"),
        (C4, {"extractor/res3/b1/conv1/W": None}, "", "it has no array extractor/res3/b1/conv1/W"),
        (C4, {"extractor/res3/b2/conv1/W": None}, "", "it has no array extractor/res3/b2/conv1/W"),
        (FPN, {"mask_head/seg/W": None}, "", "it has no array mask_head/seg/W"),
        (C4, {"head/mask/W": (3, 8, 1, 1)}, "", "head/mask/W has the shape [3, 8, 1, 1], not [2, 8, 1, 1]"),
        (FPN, {"extractor/inner/1/W": (4, 8, 1, 1), "extractor/inner/1/b": (4,)}, "", "adds 4 channels to 8"),
        (VGG, {"head/score/W": (1, 8)}, "", "it has 0 classes"),
        (VGG, {"head/fc7/W": ()}, "", "head/fc7/W has the shape [], which no layer's has"),
        (VGG, {"extractor/conv1_1/conv/W": (512, 3, 3, 3), "extractor/conv1_1/conv/b": (512,)}, "", "above the limit"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, head, changes, descriptor, message):
    arrays = {name: values for name, values in rcnn_files.snapshot(head).items() if name not in changes}
    arrays |= {name: np.zeros(shape) for name, shape in changes.items() if shape is not None}
    with pytest.raises(InputError, match=re.escape(message)):
        load_arrays(arrays, tmp_path, descriptor)
