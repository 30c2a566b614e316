"""YOLO's heads for segmentation, pose and oriented boxes, against plain ONNX Runtime. test/peers has real exports."""

import json
import re
from dataclasses import replace

import cv2
import numpy as np
import pytest
from onnx import helper

from jsk_dl_perception import InputError
from jsk_dl_perception.cli.main import main
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.results import to_detections
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.preprocess import fit_to_canvas
from jsk_dl_perception.models.importers.portable import as_portable
from jsk_dl_perception.models.loading import aspect_matching_canvas, crop_model
from jsk_dl_perception.models.model import MaskHead
from jsk_dl_perception.models.quantization import quantize_model
from support import oracle
from support.exports import ALL_CANDIDATES, load, saved, with_output_changed, yolo
from support.oracle import assert_same, clipped, corners_of, nearest_rows, rows_of
from support.task_exports import FRAME, SIZE, yolo_task

#: The layout, the task, the number of classes, and the shape of a box's values.
CASES = {
    "yolov5_seg": ("yolov5", "segment", 1, (5,)),
    "yolov8_seg": ("yolov8", "segment", 2, (3,)),
    "finished_seg": ("topk", "segment", 4, (4,)),
    "finished_seg with NMS": ("nms", "segment", 2, (1,)),
    "yolov8_pose": ("yolov8", "pose", 2, (2, 3)),
    "yolov8_pose without scores": ("yolov8", "pose", 3, (3, 2)),
    "finished_pose": ("topk", "pose", 2, (2, 2)),
    "finished_pose with NMS": ("nms", "pose", 2, (4, 3)),
    "yolov8_obb": ("yolov8", "obb", 4, (1,)),
    "finished_obb": ("topk", "obb", 3, (1,)),
}
WITHOUT_NMS = [case for case in CASES if "NMS" not in case]


def metadata_of(layout, task, classes, shape):
    """Return what the model's tool would write."""
    metadata = {"names": str({index: f"thing {index}" for index in range(classes)})}
    if layout != "yolov5":
        metadata.update(task=task, end2end=str(layout == "topk"), args=str({"nms": layout == "nms"}))
    if task == "pose":
        metadata["kpt_shape"] = str(list(shape))
    return metadata


def detect(model, frame=FRAME):
    result = CpuRunner(model, 1).run(frame, ALL_CANDIDATES)
    return to_detections(result, fit_to_canvas(frame.size, model.canvas), ["thing"] * model.class_count)


def own_outputs(path, layout, classes):
    """Return the four numbers of each box, its score and class, its further values, and any prototypes."""
    rows, *prototypes = oracle.session(path).run(None, {"image": cv2.dnn.blobFromImage(FRAME.pixels, 1 / 255)})
    rows = rows[0].T if layout == "yolov8" else rows[0]
    if layout in ("topk", "nms"):
        rows = rows[rows[:, 4] > 0.2]
        return rows[:, :4], rows[:, 4:6], rows[:, 6:], prototypes
    start = 5 if layout == "yolov5" else 4
    scores = rows[:, start : start + classes] * (rows[:, 4:5] if layout == "yolov5" else 1)
    cells, class_ids = np.nonzero(scores > 0.2)
    ranks = np.column_stack([scores[cells, class_ids], class_ids])
    return rows[cells, :4], ranks, rows[cells, start + classes :], prototypes


def extent(box, angle):
    """Return the upright box round OpenCV's rotated rectangle."""
    points = cv2.boxPoints((box[:2].tolist(), box[2:].tolist(), float(np.degrees(angle))))
    return [*points.min(axis=0), *points.max(axis=0)]


def own_mask(box, weights, prototypes):
    logits = cv2.resize(np.tensordot(weights, prototypes[0], 1), SIZE)
    y, x = np.indices(logits.shape) + 0.5
    return (logits > 0) & (box[0] <= x) & (x < box[2]) & (box[1] <= y) & (y < box[3])


def assert_equal_objects(found, expected):
    assert len(found) > 3
    np.testing.assert_array_equal(rows_of(found), rows_of(expected))
    for field in ("masks", "keypoints", "oriented_boxes"):
        np.testing.assert_array_equal(getattr(found, field), getattr(expected, field))


@pytest.mark.parametrize("has_metadata", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_it_is_recognised_and_gives_what_the_file_computes(tmp_path, case, has_metadata):
    layout, task, classes, shape = CASES[case]
    model = load(saved(yolo_task(*CASES[case], metadata_of(*CASES[case]) if has_metadata else None), tmp_path))
    assert (model.provenance.head, model.class_count) == (case.split()[0], classes)
    found = detect(model)

    numbers, ranks, values, prototypes = own_outputs(tmp_path / "m.onnx", layout, classes)
    if task == "obb":
        boxes = np.array([extent(box, angle) for box, (angle,) in zip(numbers, values, strict=True)])
    else:
        boxes = numbers if layout in ("topk", "nms") else corners_of(numbers[:, :2], numbers[:, 2:])
    expected = np.hstack([boxes.clip(0, SIZE * 2), ranks])
    assert_same(rows_of(found), clipped(expected, FRAME.pixels), pixels=0.01, score=1e-4)
    partners = nearest_rows(rows_of(found), expected)
    if task == "obb":
        np.testing.assert_allclose(found.oriented_boxes, np.hstack([numbers, values])[partners], atol=1e-3)
    elif task == "pose":
        keypoints = values[partners].reshape(-1, *shape)
        np.testing.assert_allclose(found.keypoints[..., :2], keypoints[..., :2].clip(0, SIZE), atol=1e-3)
        np.testing.assert_allclose(found.keypoints[..., 2], keypoints[..., 2] if shape[1] == 3 else 1, atol=1e-4)
    else:
        masks = np.array([own_mask(boxes[row], values[row], *prototypes) for row in partners])
        assert (found.masks != masks).sum() < 0.001 * masks.sum()


@pytest.fixture(scope="module", params=WITHOUT_NMS)
def model(request, tmp_path_factory):
    return load(saved(yolo_task(*CASES[request.param]), tmp_path_factory.mktemp("task")))


def test_nothing_is_left_to_the_cpu(model):
    assert compile_model(model, "fp16").cpu_subgraph is None


def test_cropped_for_match_aspect_it_finds_the_objects_of_that_part(model):
    assert aspect_matching_canvas(model).step == 32
    part = detect(crop_model(model, (128, 64)), Frame(np.ascontiguousarray(FRAME.pixels[:64, :128]), FRAME.layout))
    # Each cell of this network sees only its own pixels.
    part = part[(part.boxes[:, 2:] < (124, 60)).all(axis=1)]
    whole = detect(replace(model, box_limit=None))
    whole = whole[nearest_rows(rows_of(part), rows_of(whole))]
    assert len(part) > 3
    np.testing.assert_allclose(rows_of(part), rows_of(whole), atol=1e-3)
    if model.has_masks:
        np.testing.assert_array_equal(part.masks, whole.masks[:, :64, :128])
    else:
        field = "keypoints" if model.keypoint_names else "oriented_boxes"
        inside = getattr(whole, field).clip(None, (128, 64, 1)) if model.keypoint_names else whole.oriented_boxes
        np.testing.assert_allclose(getattr(part, field), inside, atol=1e-3)


def test_its_export_is_the_same_model(model, tmp_path):
    exported = load(saved(as_portable(model, None), tmp_path))
    assert replace(exported, graph=model.graph, provenance=model.provenance) == model
    assert_equal_objects(detect(exported), detect(model))


@pytest.mark.parametrize("case", ["yolov8_seg", "finished_pose", "yolov8_obb"])
def test_quantised_it_gives_nearly_the_same_objects(tmp_path, case):
    model = load(saved(yolo_task(*CASES[case]), tmp_path))
    quantized = load(saved(as_portable(quantize_model(model, [FRAME]), None), tmp_path))
    assert aspect_matching_canvas(quantized).step == 32
    expected = detect(model)
    expected = expected[expected.scores > 0.4]
    found = detect(quantized)
    found = found[nearest_rows(rows_of(expected), rows_of(found))]
    assert len(found) > 3
    if model.has_masks:
        assert (found.masks & expected.masks).sum() > 0.9 * (found.masks | expected.masks).sum()
    else:
        field = "keypoints" if model.keypoint_names else "oriented_boxes"
        np.testing.assert_allclose(getattr(found, field), getattr(expected, field), atol=2)


@pytest.mark.parametrize("case", [case for case in CASES if "obb" not in case])
def test_the_head_of_a_detector_gives_the_boxes_alone(tmp_path, case):
    proto = yolo_task(*CASES[case], metadata_of(*CASES[case]))
    head = case.split()[0]
    whole = detect(load(saved(proto, tmp_path, f"head: {head}")))
    assert whole.masks is not None or whole.keypoints is not None
    alone = load(saved(proto, tmp_path, f"head: {head.partition('_')[0]}\nclass_count: {CASES[case][2]}"))
    assert not alone.extras and not alone.keypoint_names
    assert_same(rows_of(detect(alone)), rows_of(whole), pixels=1e-4, score=1e-6)


@pytest.mark.parametrize(
    ("case", "wrong_head"),
    [
        ("yolov8_obb", "yolov8"),
        ("finished_obb", "finished"),
        ("yolov8_pose", "yolov8_obb"),
        ("yolov8_seg", "yolov8_obb"),
    ],
)
def test_a_head_that_would_misread_it_is_refused(tmp_path, case, wrong_head):
    with pytest.raises(InputError, match=f"not those of the head '{wrong_head}'.* recognised as '{case}'"):
        load(saved(yolo_task(*CASES[case]), tmp_path, f"head: {wrong_head}"))


@pytest.mark.parametrize("head", ["yolov8_seg", "yolov8_pose", "yolov8_obb"])
def test_a_detectors_classes_are_never_taken_for_other_values(tmp_path, head):
    proto = yolo("yolov8", 7, SIZE)
    feature_map = with_output_changed(proto, lambda builder, _: builder.op("Identity", "image"))
    proto.graph.node.extend(feature_map.graph.node)
    proto.graph.output.extend(feature_map.graph.output)
    with pytest.raises(InputError, match="if it is one of yolov8, set `head`"):
        load(saved(proto, tmp_path))
    with pytest.raises(InputError, match=f"not those of the head '{head}'"):
        load(saved(proto, tmp_path, f"head: {head}"))


@pytest.mark.parametrize(
    ("keypoints", "metadata", "descriptor", "first_names"),
    [
        (17, {"names": "{0: 'person'}"}, "", ["nose", "left_eye"]),
        (17, {"names": "{0: 'Person'}", "kpt_names": str({0: list(map(str, range(17)))})}, "", ["nose", "left_eye"]),
        (17, {"names": "{0: 'dog'}"}, "", ["0", "1"]),
        (17, {}, "", ["0", "1"]),
        (17, {}, "keypoint_names: coco", ["nose", "left_eye"]),
        (2, {"names": "{0: 'person'}"}, "", ["0", "1"]),
        (2, {"kpt_names": "{0: ['tip', '柄']}"}, "", ["tip", "柄"]),
        (2, {"kpt_names": "{0: ['tip', 'grip'], 1: ['nose', 'tail']}"}, "", ["0", "1"]),
        (2, {"kpt_names": "{0: ['tip']}"}, "", ["0", "1"]),
        (2, {"kpt_names": "{0: ['tip', 'grip']}"}, "keypoint_names: [no, 007]", ["no", "007"]),
    ],
)
def test_where_the_names_of_keypoints_come_from(tmp_path, keypoints, metadata, descriptor, first_names):
    names = load(saved(yolo_task("yolov8", "pose", 1, (keypoints, 3), metadata), tmp_path, descriptor)).keypoint_names
    assert (len(names), names[:2]) == (keypoints, first_names)


def test_a_wrong_number_of_keypoint_names_is_refused(tmp_path):
    with pytest.raises(InputError, match="keypoint_names has 17 names, but the model gives 2 keypoints"):
        load(saved(yolo_task(*CASES["yolov8_pose"]), tmp_path, "keypoint_names: coco"))


@pytest.mark.parametrize(
    ("case", "output"), [("yolov8_seg", "masks"), ("finished_pose", "keypoints"), ("yolov8_obb", "oriented_boxes")]
)
def test_inspect_says_what_it_gives_and_writes_a_descriptor_that_keeps_that(tmp_path, capsys, case, output):
    path = saved(yolo_task(*CASES[case]), tmp_path, "keypoint_names: [no, 'a: b']" if output == "keypoints" else "")
    assert main(["inspect", str(path), f"--json={tmp_path}/r.json", f"--write-descriptor={tmp_path}/new.yaml"]) == 0
    assert f"It gives: boxes, {output}." in capsys.readouterr().out
    report = json.loads((tmp_path / "r.json").read_text())
    described = load(tmp_path / "new.yaml")
    assert report["outputs"] == ["boxes", output]
    assert report["keypoint_names"] == described.keypoint_names == load(path).keypoint_names
    assert_equal_objects(detect(described), detect(load(path)))


@pytest.mark.parametrize(
    ("case", "change", "cause"),
    [
        ("yolov8_pose", {"keypoint_names": ["a"]}, "`keypoint_names` must list one name for each keypoint"),
        ("yolov8_pose", {"extras": {"keypoints": [3, 2]}}, "the extra output 'keypoints' cannot have the shape"),
        ("yolov8_seg", {"extras": {"mask_weights": [9]}}, "the mask weights do not fit the graph's prototypes"),
        ("yolov8_seg", {"box_per_class": True}, "`box_per_class` does not fit the graph's boxes"),
        ("yolov8_obb", {"scaling": "other"}, "a value is out of range"),
    ],
)
def test_an_export_whose_metadata_misstates_it_is_refused(tmp_path, case, change, cause):
    proto = as_portable(load(saved(yolo_task(*CASES[case]), tmp_path)), None)
    (entry,) = proto.metadata_props
    helper.set_model_props(proto, {"jsk_dl": json.dumps({**json.loads(entry.value), **change})})
    with pytest.raises(InputError, match=re.escape(f"is damaged ({cause}")):
        load(saved(proto, tmp_path))


def test_a_model_with_a_mask_head_is_not_exported_without_it(tmp_path):
    model = load(saved(yolo("yolov8", 1, SIZE), tmp_path))
    with pytest.raises(InputError, match="cannot be exported or quantised"):
        as_portable(replace(model, mask_head=MaskHead(model.graph, ())), None)
