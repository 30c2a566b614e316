"""YOLO's segmentation, pose and oriented boxes beside their own tools, on the same seeded weights."""

import os

import numpy as np
import onnx
import pytest

from jsk_dl_perception import Detector
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from support.exports import load, saved
from support.oracle import SCORE, assert_same, clipped, nearest_rows, rows_of

pytestmark = pytest.mark.timeout(1200)
HEADS = {
    "yolov5-seg": "yolov5_seg",
    **dict.fromkeys(("yolov8-seg", "yolo11-seg-dynamic", "yolo11-seg-fp16", "yolo26-seg-rect"), "yolov8_seg"),
    **dict.fromkeys(("yolo11-seg-nms", "yolo26-seg-end2end", "yolo26-seg-end2end-rect"), "finished_seg"),
    **dict.fromkeys(("yolov8-pose", "yolo11-pose-rect", "yolo26-pose"), "yolov8_pose"),
    **dict.fromkeys(("yolov8-pose-nms", "yolo26-pose-end2end", "yolo26-pose-end2end-fp16"), "finished_pose"),
    **dict.fromkeys(("yolov8-obb", "yolo11-obb-rect", "yolo26-obb"), "yolov8_obb"),
    **dict.fromkeys(("yolo11-obb-nms", "yolo26-obb-end2end", "yolo26-obb-end2end-rect"), "finished_obb"),
}
# Half a cell of the prototypes, in the photo's pixels.
MARGIN = 8


@pytest.fixture
def export(run_tool, photos, case):
    """The case's ONNX file, and the tool's own arrays by name for each photo."""
    if case == "yolov5-seg" and not any(os.environ.get(f"JSK_DL_TEST_{name}") for name in ("YOLOV5", "EXPORTS")):
        pytest.skip("needs JSK_DL_TEST_YOLOV5, a clone of the YOLOv5 repository")
    result = run_tool("torch", "yolo_tasks.py", case, photos, "found.npz")
    found = [{} for _ in photos]
    with np.load(result) as arrays:
        for key, array in arrays.items():
            name, _, index = key.rpartition("_")
            found[int(index)][name] = array
    return result.with_name("model.onnx"), found


def detect(model, case, photos, **settings):
    """Return the detections in each photo, with the settings under which `Detector` works as the tool does."""
    if HEADS[case] == "yolov8_obb":
        settings["nms_thresh"] = 1
    settings.update(multi_label="end2end" in case, match_aspect="rect" in case, score_thresh=0.2, max_detections=1000)
    with Detector(model, precision="fp32", **settings) as detector:
        return [detector.detect(pixels) for pixels in photos]


def mask_iou(masks, others, boxes):
    """Return the IoU over all masks, without the pixels that the tools themselves treat differently.

    Those are the ones that a box's edge runs through, and the frame's margin, where they cut the padding off first.
    """
    is_compared = np.zeros(masks.shape, bool)
    is_compared[:, MARGIN:-MARGIN, MARGIN:-MARGIN] = True
    for pixels, (left, top, right, bottom) in zip(is_compared, boxes.astype(int), strict=True):
        pixels[:, left : left + 1] = False
        pixels[:, right : right + 1] = False
        pixels[top : top + 1] = False
        pixels[bottom : bottom + 1] = False
    return (masks & others)[is_compared].sum() / (masks | others)[is_compared].sum()


def assert_same_objects(found, expected, pixels, slack, least_mask_iou):
    """Compare one photo's detections with the tool's arrays. `slack` widens the tolerances of positions and scores."""
    if "masks" in expected and expected["masks"].any(axis=(1, 2)).all():
        # Ultralytics drops a box whose mask is empty.
        found = found[found.masks.any(axis=(1, 2))]
    assert_same(rows_of(found), clipped(expected["rows"], pixels), pixels=0.1 * slack, score=0.001 * slack)
    rows = clipped(np.column_stack([expected["rows"], np.arange(len(expected["rows"]))]), pixels)
    rows = rows[rows[:, SCORE] > 0.25]
    expected = {name: array[rows[:, -1].astype(int)] for name, array in expected.items()}
    found = found[nearest_rows(rows[:, :-1], rows_of(found))]
    if "masks" in expected:
        iou = mask_iou(found.masks, expected["masks"], found.boxes)
        print(f"measured: masks at an IoU of {iou:.4f}")
        assert iou > least_mask_iou
    elif "keypoints" in expected:
        theirs = expected["keypoints"]
        scores = theirs[..., 2] if theirs.shape[2] == 3 else 1
        np.testing.assert_allclose(found.keypoints[..., :2], theirs[..., :2], atol=0.1 * slack)
        np.testing.assert_allclose(found.keypoints[..., 2], scores, atol=0.001 * slack)
    else:
        np.testing.assert_allclose(found.oriented_boxes[:, :4], expected["oriented_boxes"][:, :4], atol=0.1 * slack)
        np.testing.assert_allclose(found.oriented_boxes[:, 4], expected["oriented_boxes"][:, 4], atol=0.001 * slack)


@pytest.mark.parametrize("case", HEADS)
def test_it_finds_what_its_tool_finds(export, case, photos, on_device):
    path, expected = export
    slack = 20 if "fp16" in case else 1
    # YOLOv5 interpolates a mask's probabilities, and not their logits.
    least_mask_iou = 0.99 if case == "yolov5-seg" else 1 - 0.002 * slack
    for found, arrays, pixels in zip(detect(path, case, photos, **on_device), expected, photos, strict=True):
        assert_same_objects(found, arrays, pixels, slack, least_mask_iou)


@pytest.mark.parametrize("case", HEADS)
def test_nothing_is_left_to_the_cpu(export, case):
    model = load(export[0])
    on_cpu = compile_model(model, "fp16").cpu_subgraph
    assert model.provenance.head == HEADS[case]
    assert on_cpu is None
    assert "pose" not in case or model.keypoint_names[0] == "point 0"


@pytest.mark.parametrize("case", HEADS)
def test_without_its_metadata_it_is_the_same_model(export, case, tmp_path):
    proto = onnx.load(export[0])
    del proto.metadata_props[:]
    original = load(export[0])
    # Only the metadata gave the size of an export that takes any.
    stripped = load(saved(proto, tmp_path, f"input: {{size: {list(original.canvas.size)}}}"))
    assert (stripped.provenance.head, stripped.extras) == (original.provenance.head, original.extras)
    assert stripped.graph == original.graph


@pytest.mark.parametrize("case", ["yolov8-seg", "yolo11-seg-nms", "yolov8-pose", "yolo26-pose-end2end"])
def test_the_head_of_a_detector_gives_the_boxes_alone(export, case, photos, tmp_path):
    path, _ = export
    (tmp_path / "m.yaml").write_text(f"weights: {path}\nhead: {HEADS[case].partition('_')[0]}")
    alone = detect(tmp_path / "m.yaml", case, photos, device="cpu")
    for boxes, whole in zip(alone, detect(path, case, photos, device="cpu"), strict=True):
        assert boxes.masks is None and boxes.keypoints is None and not boxes.extras
        assert_same(rows_of(boxes), rows_of(whole), pixels=1e-3, score=1e-5)
