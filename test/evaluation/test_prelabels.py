"""Masks, keypoints and oriented boxes as pre-labels: what is written reads back as the same shapes."""

import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO

from jsk_dl_perception import Detections, Detector
from jsk_dl_perception.datasets.labels.annotations import check_annotations
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.detector import DetectorIdentity, DetectorInfo
from jsk_dl_perception.evaluation.inference.shapes import ShapeKinds
from jsk_dl_perception.evaluation.prelabels import WRITERS, CocoPrelabelWriter, VocPrelabelWriter
from jsk_dl_perception.masks import PackedMasks
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.names import COCO_KEYPOINT_NAMES
from support.label_tools import HEIGHT, WIDTH, pixels_of, read, table_of
from support.machine import shared
from support.scoring import command

TWO = Detections(np.float32([[10, 20, 90, 60]] * 2), np.float32([0.9, 0.8]), np.int32([0, 0]), ["person"] * 2)


def written(folder, writer_class, found, shapes):
    """Write one image's pre-labels, and return the objects that are read from them."""
    identity = DetectorIdentity("ab", None, "yolov8", InputSpec(), ["person"], [0], "cpu", 0.25, 0.7, 9, False, False)
    writer = writer_class(folder, DetectorInfo("model.onnx", "cpu", "fp32", replace(identity, shapes=shapes)))
    writer.add("a.png", (WIDTH, HEIGHT), found, {})
    writer.close()
    labels = read(folder)
    table = table_of(labels)
    assert (labels.model_labelled, labels.problems) == (1, [])
    return table


def corners_by_opencv(oriented_boxes):
    rectangles = [((x, y), (width, height), math.degrees(angle)) for x, y, width, height, angle in oriented_boxes]
    return np.roll([cv2.boxPoints(rectangle) for rectangle in rectangles], -1, axis=1)


def test_masks_keep_their_holes_and_an_empty_one_stays_empty(tmp_path, caplog):
    masks = np.zeros((2, HEIGHT, WIDTH), bool)
    masks[0, 20:60, 10:90] = np.random.default_rng(0).random((40, 80)) < 0.8
    found = replace(TWO, packed_masks=PackedMasks.from_full(masks))
    table = written(tmp_path, CocoPrelabelWriter, found, ShapeKinds(masks=True))
    assert np.array_equal([pixels_of(each) for each in table["segmentation"]], masks)
    coco = COCO(str(tmp_path / "instances.json"))
    assert np.array_equal([pixels_of(coco.annToRLE(each)) for each in coco.anns.values()], masks)
    assert [(each["area"], each["iscrowd"]) for each in coco.anns.values()] == [(masks[0].sum(), 0), (0, 0)]

    assert not caplog.text
    table = written(tmp_path / "voc", VocPrelabelWriter, found, ShapeKinds(masks=True))
    assert table["box"].tolist() == TWO.boxes.tolist() and "only boxes are written" in caplog.text


def test_keypoints_have_cocos_names_and_skeleton_and_doubtful_ones_are_not_labelled(tmp_path):
    keypoints = np.random.default_rng(0).uniform((10, 20, 0), (90, 60, 1), (2, 17, 3)).astype(np.float32)
    seen = keypoints[..., 2] >= 0.5
    shapes = ShapeKinds(keypoint_names=tuple(COCO_KEYPOINT_NAMES))
    table = written(tmp_path, CocoPrelabelWriter, replace(TWO, keypoints=keypoints), shapes)
    read_back = np.stack(table["keypoints"])
    assert np.array_equal(read_back[..., 2], 2 * seen)
    assert read_back[seen, :2] == pytest.approx(keypoints[seen, :2], abs=0.006)

    coco = COCO(str(tmp_path / "instances.json"))
    # CVAT's reader needs the second key.
    assert [(each["num_keypoints"], each["segmentation"]) for each in coco.anns.values()] == [
        (n, []) for n in seen.sum(1)
    ]
    category = coco.cats[1]
    theirs = COCO(str(shared("data/coco_keypoints.json"))).cats[1]
    assert category["keypoints"] == theirs["keypoints"]
    assert sorted(map(sorted, category["skeleton"])) == sorted(map(sorted, theirs["skeleton"]))


@pytest.mark.parametrize("label_format", ["yolo", "labelme"])
def test_masks_become_polygons_that_keep_all_their_parts(label_format, tmp_path):
    masks = np.zeros((2, HEIGHT, WIDTH), bool)
    masks[0, 20:40, 10:30] = masks[0, 30:60, 20:40] = masks[0, 25:50, 70:90] = masks[0, 58, 60] = True
    found = replace(TWO, packed_masks=PackedMasks.from_full(masks))
    table = written(tmp_path, WRITERS[label_format], found, ShapeKinds(masks=True))
    # The line that joins two parts in YOLO's rows may touch a pixel.
    assert (pixels_of(table["segmentation"][0]) != masks[0]).sum() <= 2
    assert table["box"] == pytest.approx(TWO.boxes, abs=0.01)


@pytest.mark.parametrize("label_format", ["yolo", "labelme"])
def test_keypoints_keep_their_names_and_their_object(label_format, tmp_path):
    keypoints = np.random.default_rng(0).uniform((10, 20, 0), (90, 60, 1), (2, 17, 3)).astype(np.float32)
    shapes = ShapeKinds(keypoint_names=tuple(COCO_KEYPOINT_NAMES))
    table = written(tmp_path, WRITERS[label_format], replace(TWO, keypoints=keypoints), shapes)
    names = read(tmp_path).keypoint_names
    for read_back, given in zip(table["keypoints"], keypoints, strict=True):
        labelled = {name: (x, y) for name, (x, y, visibility) in zip(names, read_back, strict=True) if visibility}
        seen = {name: (x, y) for name, (x, y, score) in zip(COCO_KEYPOINT_NAMES, given, strict=True) if score >= 0.5}
        assert labelled == {name: pytest.approx(point, abs=0.006) for name, point in seen.items()}


def test_yolos_kinds_of_row_are_never_mixed(tmp_path, caplog):
    masked = replace(TWO, packed_masks=PackedMasks.from_full(np.ones((2, HEIGHT, WIDTH), bool)))
    written(tmp_path / "masks", WRITERS["yolo"], masked, ShapeKinds(masks=True))
    with pytest.raises(InputError, match="holds masks, which the model does not give"):
        written(tmp_path / "masks", WRITERS["yolo"], TWO, ShapeKinds())

    written(tmp_path / "boxes", WRITERS["yolo"], TWO, ShapeKinds())
    (tmp_path / "boxes/labels/a.txt").unlink()
    table = written(tmp_path / "boxes", WRITERS["yolo"], masked, ShapeKinds(masks=True))
    assert table["segmentation"].tolist() == [None, None] and "the model's masks are left out" in caplog.text


@pytest.mark.parametrize("writer_class", WRITERS.values())
def test_oriented_boxes_keep_their_corners(writer_class, tmp_path):
    oriented = np.float32([[160, 100, 120.4, 40, angle] for angle in (0.5, -0.7, 2.2, -1e-7)])
    corners = corners_by_opencv(oriented.tolist())
    boxes = np.hstack([corners.min(axis=1), corners.max(axis=1)])
    found = replace(TWO[[0] * 4], boxes=boxes, oriented_boxes=oriented)
    table = written(tmp_path, writer_class, found, ShapeKinds(oriented=True))
    assert table["box"] == pytest.approx(boxes, abs=0.02)
    # The last is upright, and then its box says it all.
    assert np.stack(table["corners"][:3]) == pytest.approx(corners[:3], abs=0.02)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "image", "label_format"),
    [
        ("yolov8n-seg", "photos/dog.jpg", "coco"),
        ("yolov8n-pose", "photos/person.jpg", "coco"),
        ("yolo26n-obb", "aerial/P1888.png", "voc"),
    ],
)
def test_extract_writes_what_a_real_model_finds(name, image, label_format, tmp_path, model):
    weights = shared(f"models/onnx/{name}.onnx")
    image = shared(f"data/{image}")
    with Detector(weights, device="cpu") as detector:
        command("extract", image, "-o", tmp_path, "--format", label_format, "--model", weights, "--device", "cpu")
        found = detector.detect(cv2.imread(str(image)))
    labels = read(tmp_path)
    (frame,) = labels.frames
    table = check_annotations(frame, labels, frame.size, [])
    assert len(table) == len(found) > 0
    if "seg" in name:
        assert np.array_equal([pixels_of(each) for each in table["segmentation"]], found.masks)
    elif "pose" in name:
        seen = found.keypoints[..., 2] >= 0.5
        assert np.stack(table["keypoints"])[seen, :2] == pytest.approx(found.keypoints[seen, :2], abs=0.006)
    else:
        assert np.stack(table["corners"]) == pytest.approx(corners_by_opencv(found.oriented_boxes.tolist()), abs=0.02)
