"""Each Mask R-CNN and Faster R-CNN beside its own tool, on the same seeded weights.

With JSK_DL_TEST_EXPORTS, a case's model and the tool's results are kept in TOOL/CASE there. Of Chainer's cases only
found.npz is needed to run them on a machine without Chainer.
"""

import json
import runpy
from pathlib import Path

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detector, InputError
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from support.exports import load
from support.oracle import CLASS_ID, SCORE, assert_same, clipped, matched, rows_of
from support.seeding import photo

pytestmark = pytest.mark.timeout(1800)
TOOLS = Path(__file__).with_name("tools")
LANDSCAPE = (640, 480)
# At no scale of the tools does it come to whole pixels.
PORTRAIT = (353, 470)
MAX_MASKS = 100
SMALL = "input: {size: [400, 250]}\n"

#: The descriptor that each case needs beside `weights`.
TORCHVISION = {
    **dict.fromkeys(("mask", "mask-fixed-opset11", "mask-v2", "mask-full-size", "mask-single-level"), ""),
    **dict.fromkeys(("mask-unusual", "faster-v2", "faster-mobilenet"), ""),
    "keypoint": "head: torchvision",
}
CHAINER = {
    **dict.fromkeys(("c4", "fpn-mask", "vgg"), ""),
    "c4-coco": "rcnn: {proposals: 60}",
    "c4-101-roi14": SMALL + "rcnn: {proposals: 100, roi_size: 14, anchor_scales: [3, 6]}",
    "fpn-mask-101": SMALL,
    "fpn-faster": SMALL,
    "vgg-small": SMALL + "rcnn: {anchor_scales: [1, 4], anchor_ratios: [0.7, 2]}",
}
CASES = TORCHVISION | CHAINER
FIXED_SIZE = ("mask-fixed-opset11", "faster-v2")


def photos_of(case):
    """Return a case's two frames. An export of a fixed size would pad one of another shape, which its tool does not."""
    second_size = LANDSCAPE if case in FIXED_SIZE else PORTRAIT
    # Without interpolation, so that every OpenCV gives the same pixels.
    sizes = {"dog": LANDSCAPE, "person": second_size}
    return [cv2.resize(photo(name), size, interpolation=cv2.INTER_NEAREST) for name, size in sizes.items()]


def write_snapshot_again(found, path):
    """Write the weights that Chainer has run, from their seeds."""
    seeding = runpy.run_path(TOOLS / "seeded_snapshot.py")
    arrays = {name: seeding["seeded_array"](name, shape) for name, shape in json.loads(found["shapes"].item()).items()}
    arrays |= {name.removeprefix("fitted/"): found[name] for name in found if name.startswith("fitted/")}
    assert seeding["checksum"](arrays) == found["checksum"]
    np.savez(path, **arrays)


@pytest.fixture(scope="session")
def made(run_tool, tmp_path_factory):
    """A function that returns a case's descriptor, and the arrays that its tool has saved."""

    def make(case):
        tool, script = ("chainer", "rcnn_by_chainer.py") if case in CHAINER else ("torch", "rcnn_by_torchvision.py")
        result = run_tool(tool, script, case, photos_of(case), "found.npz")
        with np.load(result) as saved:
            found = dict(saved)
        folder = tmp_path_factory.mktemp(case)
        weights = result.with_name("model.npz" if case in CHAINER else "model.onnx")
        if case in CHAINER and not weights.exists():
            weights = folder / weights.name
            write_snapshot_again(found, weights)
        descriptor = folder / "model.yaml"
        descriptor.write_text(f"weights: {weights}\n{CASES[case]}")
        return descriptor, found

    return make


def assert_same_masks(found, rows, masks, least_score):
    """Assert that each of the tool's masks has an IoU of 0.98 with that of the same detection."""
    ours = rows_of(found)
    ious = []
    for row, mask in zip(rows, masks, strict=True):
        if row[SCORE] > least_score and mask.any():
            distances = np.abs(ours - row).max(axis=1) + 1000 * (ours[:, CLASS_ID] != row[CLASS_ID])
            own_mask = found.masks[distances.argmin()]
            ious.append((mask & own_mask).sum() / (mask | own_mask).sum())
    print(f"measured: {len(ious)} masks, with an IoU of at least {min(ious):.5f}")
    assert len(ious) >= 2
    assert min(ious) >= 0.98


@pytest.mark.parametrize("case", CASES)
def test_it_finds_what_its_own_tool_finds(made, on_device, case):
    descriptor, expected = made(case)
    # torchvision's threshold is in the export.
    threshold = 0.2 if case in CHAINER else 0.01
    with Detector(descriptor, precision="fp32", score_thresh=threshold, max_detections=1000, **on_device) as detector:
        for index, pixels in enumerate(photos_of(case)):
            found = detector.detect(pixels)
            rows = expected[f"rows_{index}"]
            has_masks = f"masks_{index}" in expected
            best_scores = np.sort(clipped(rows, pixels)[:, SCORE])[::-1][: MAX_MASKS if has_masks else None]
            # The last may be on the other side of a threshold or a limit.
            least_score = best_scores[-1] + 0.002
            assert_same(rows_of(found), clipped(rows, pixels), least=least_score, pixels=0.1, score=0.002)
            assert abs(len(found) - len(best_scores)) <= 1
            assert (found.masks is not None) == has_masks
            if has_masks:
                assert_same_masks(found, rows, expected[f"masks_{index}"], least_score)


@pytest.mark.gpu
@pytest.mark.parametrize("use_cudnn", [True, False])
@pytest.mark.parametrize("case", ["mask-full-size", "c4", "fpn-mask", "vgg"])
def test_fp16_finds_most_of_the_same_objects(made, case, use_cudnn):
    descriptor, expected = made(case)
    pixels, _ = photos_of(case)
    with Detector(descriptor, precision="fp16", use_cudnn=use_cudnn, score_thresh=0.2, cpu_fallback=False) as detector:
        assert detector.precision == "fp16"
        found = detector.detect(pixels)
    rows = clipped(expected["rows_0"], pixels)
    is_found = matched(rows, rows_of(found), least_iou=0.9, least_score=np.median(rows[:, SCORE]))
    print(f"measured: {sum(is_found)} of the {len(is_found)} best boxes of {case}")
    # Seeded weights give many proposals of almost one score, whose order any rounding changes.
    assert np.mean(is_found) >= 0.8


@pytest.mark.parametrize("case", CASES)
def test_all_of_it_is_planned_for_the_gpu(made, case):
    descriptor, _ = made(case)
    assert compile_model(load(descriptor), "fp16").cpu_subgraph is None


def test_a_keypoint_rcnn_is_refused_unless_its_boxes_are_asked_for(made, tmp_path):
    descriptor, _ = made("keypoint")
    descriptor.write_text(descriptor.read_text().removesuffix(CASES["keypoint"]))
    with pytest.raises(InputError, match=r"Keypoint R-CNN.*set `head: torchvision`"):
        load(descriptor)


@pytest.mark.parametrize("case", ["c4-101-roi14", "fpn-mask-101"])
def test_the_seeds_give_chainers_snapshot_again(made, tmp_path, case):
    descriptor, found = made(case)
    write_snapshot_again(found, tmp_path / "again.npz")
    again = tmp_path / "again.yaml"
    again.write_text(f"weights: again.npz\n{CASES[case]}")
    assert load(again) == load(descriptor)
