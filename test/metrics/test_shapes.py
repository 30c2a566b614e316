"""The metrics of masks, keypoints and oriented boxes, against pycocotools on random detections."""

import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_masks

from jsk_dl_perception import Detections
from jsk_dl_perception.datasets.labels.reading import LabelSource, read_labels
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.evaluation.evaluate import Plan, Result
from jsk_dl_perception.evaluation.export import save_coco
from jsk_dl_perception.evaluation.inference.executor import LocalExecutor
from jsk_dl_perception.evaluation.inference.run import RunBuilder
from jsk_dl_perception.evaluation.inference.shapes import ShapeKinds
from jsk_dl_perception.evaluation.scoring.ground_truth import gather_ground_truth
from jsk_dl_perception.evaluation.sources import DetectionSource, RecordedDetections
from jsk_dl_perception.evaluation.summary import summarise
from jsk_dl_perception.masks import PackedMasks
from jsk_dl_perception.metrics.bootstrap import weighted_ap
from jsk_dl_perception.metrics.overlaps import oriented_ious
from jsk_dl_perception.models.names import COCO_KEYPOINT_NAMES
from support.labels import write
from support.scoring import coco_metrics, pycocotools_metrics, rotated_metrics, tp_fn_fp

NAMES = ["a", "b"]
SIZE = WIDTH, HEIGHT = 200, 170
FRAME_COUNT = 12
BUSY_FRAME = 4


def score(folder, labels_path, frames, shapes):
    """Score each frame's detections, save them as found.json, and return the result and its JSON."""
    recording = Recording(Path("images"), "images")
    builder = RunBuilder(recording, names=NAMES, shapes=shapes)
    for number, found in enumerate(frames):
        builder.append(found[np.argsort(-found.scores, kind="stable")], tag=f"{number:02}.png", size=SIZE)
    source = DetectionSource(LocalExecutor(), RecordedDetections(LabelSource(None, "/made")), 0.25, [builder.build()])
    labels = [read_labels(LabelSource(labels_path), None)]
    result = Result(Plan([recording]), source, seconds=0)
    result.score(gather_ground_truth(source.runs, labels), source.map_classes(labels, {}))
    save_coco(folder / "found.json", result)
    return result, summarise(result)


def detections(class_ids, boxes, scores, **shapes):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    labels = [NAMES[class_id] for class_id in class_ids]
    return Detections(boxes, np.array(scores, np.float32), np.array(class_ids, np.int32), labels, **shapes)


def write_coco(folder, objects_by_frame, **category):
    """Write objects that each have a class's index as `category_id`, and a `bbox`."""
    images = []
    entries = []
    for number, objects in enumerate(objects_by_frame):
        images.append({"id": 100 - number, "file_name": f"{number:02}.png", "width": WIDTH, "height": HEIGHT})
        entries += [{"image_id": 100 - number, "iscrowd": 0} | each for each in objects]
    annotations = [entry | {"id": number} for number, entry in enumerate(entries, 1)]
    categories = [{"id": index, "name": name, **category} for index, name in enumerate(NAMES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return write(folder / "labels.json", json.dumps(content))


def random_box(rng):
    """Return the top left corner and the size of a small, medium or large box inside the frame."""
    size = rng.choice([14, 50, 130]) * rng.uniform(0.8, 1.2, 2)
    return rng.uniform(0, SIZE - size), size


def extent(points):
    return [*points.min(axis=0), *points.max(axis=0)]


def filled(points):
    return cv2.fillPoly(np.zeros((HEIGHT, WIDTH), np.uint8), [points.round().astype(np.int32)], 1)


def random_outline(rng):
    corner, size = random_box(rng)
    angles = np.arange(7) * 2 * np.pi / 7
    return corner + size / 2 * (1 + rng.uniform(0.7, 1, (7, 1)) * np.column_stack([np.cos(angles), np.sin(angles)]))


def mask_object(rng, outline):
    """Return an object whose mask has one of COCO's forms: polygons, RLE as text, or a crowd's RLE as a list."""
    left, top, right, bottom = extent(outline)
    pixels = filled(outline)
    entry = {"category_id": int(rng.integers(2)), "bbox": [left, top, right - left, bottom - top]}
    entry["area"] = int(pixels.sum())
    form = rng.integers(5)
    if form == 0:
        edges = np.flatnonzero(np.diff(pixels.ravel("F"), prepend=0))
        counts = np.diff(edges, prepend=0, append=pixels.size).tolist()
        return entry | {"iscrowd": 1, "segmentation": {"size": [HEIGHT, WIDTH], "counts": counts}}
    if form == 1:
        rle = coco_masks.encode(np.asfortranarray(pixels))
        return entry | {"segmentation": rle | {"counts": rle["counts"].decode()}}
    return entry | {"segmentation": [outline[:5].ravel().tolist(), outline[[4, 5, 6, 0]].ravel().tolist()]}


@pytest.mark.parametrize("seed", range(2))
def test_mask_metrics_are_those_of_pycocotools(seed, tmp_path):
    rng = np.random.default_rng(seed)
    objects_by_frame = []
    frames = []
    for number in range(FRAME_COUNT):
        outlines = [random_outline(rng) for _ in range(number % 6)]
        objects = [mask_object(rng, outline) for outline in outlines]
        guesses = [outline + rng.normal(0, 1.5, outline.shape) for outline in outlines * 2]
        guesses += [random_outline(rng) for _ in range(105 if number == BUSY_FRAME else number % 3)]
        class_ids = [each["category_id"] for each in objects * 2]
        class_ids += [0] * (len(guesses) - len(class_ids))
        masks = PackedMasks.from_full(np.reshape([filled(each) for each in guesses], (-1, HEIGHT, WIDTH)))
        scores = rng.random(len(guesses)).round(1)
        frames.append(detections(class_ids, [extent(each) for each in guesses], scores, packed_masks=masks))
        objects_by_frame.append(objects)
    labels = write_coco(tmp_path, objects_by_frame)
    _, summary = score(tmp_path, labels, frames, ShapeKinds(masks=True))
    expected = pycocotools_metrics(labels, tmp_path / "found.json", "segm")
    assert coco_metrics(summary, "masks") == pytest.approx(expected, abs=1e-12) and min(expected) > 0
    assert coco_metrics(summary) == pytest.approx(pycocotools_metrics(labels, tmp_path / "found.json"), abs=1e-12)
    of_second_class = pycocotools_metrics(labels, tmp_path / "found.json", "segm", catIds=[1])
    assert summary["metrics"]["masks"]["per_class"][1]["AP"] == pytest.approx(of_second_class[0], abs=1e-12)


def test_an_object_without_a_mask_is_ignored_and_so_is_its_detection(tmp_path):
    boxes = [[left, 0, left + 20, 20] for left in (0, 40, 80, 120)]
    objects = [{"category_id": 0, "bbox": [left, 0, 20, 20]} for left in (0, 40, 80)]
    objects[0]["segmentation"] = [[0, 0, 20, 0, 20, 20, 0, 20]]
    masks = PackedMasks.from_crops(SIZE, [(left, 0, np.ones((20, 20), bool)) for left, *_ in boxes])
    found = detections([0] * 4, boxes, [0.5, 0.9, 0, 0.4], packed_masks=masks)[[0, 1, 3]]
    _, summary = score(tmp_path, write_coco(tmp_path, [objects]), [found], ShapeKinds(masks=True))
    assert summary["metrics"]["masks"]["AP"] == pytest.approx(1)
    assert (tp_fn_fp(summary), tp_fn_fp({"metrics": summary["metrics"]["masks"]})) == ([2, 1, 1], [1, 0, 1])
    assert summary["labels"]["problems"] == ["2 of 3 objects have no mask, so the metrics of masks ignore them"]


def random_poses(count, seed=0):
    """Return each frame's objects and detections. Some objects are crowds, and some have no labelled keypoint."""
    rng = np.random.default_rng(seed)
    objects_by_frame = []
    frames = []
    for number in range(FRAME_COUNT):
        objects = []
        guesses = []
        for _ in range(number % 6):
            corner, size = random_box(rng)
            points = corner + size * rng.random((count, 2))
            visibility = rng.integers(3, size=(count, 1)) * (rng.random() > 0.2)
            entry = {"category_id": 0, "bbox": [*corner, *size], "area": 0.5 * size.prod()}
            entry["keypoints"] = (np.hstack([points, visibility]) * (visibility > 0)).ravel().tolist()
            entry |= {"num_keypoints": int(np.count_nonzero(visibility)), "iscrowd": int(rng.random() < 0.1)}
            objects.append(entry)
            guesses += [points + rng.normal(0, size * spread, points.shape) for spread in (0.04, 0.1)]
        for _ in range(25 if number == BUSY_FRAME else 2):
            corner, size = random_box(rng)
            guesses.append(corner + size * rng.random((count, 2)))
        keypoints = np.dstack([guesses, rng.random((len(guesses), count))]).astype(np.float32)
        scores = rng.random(len(guesses)).round(1)
        frames.append(detections([0] * len(guesses), [extent(each) for each in guesses], scores, keypoints=keypoints))
        objects_by_frame.append(objects)
    return objects_by_frame, frames


def numbered(count):
    return ShapeKinds(keypoint_names=tuple(map(str, range(count))))


@pytest.mark.parametrize(
    ("count", "category", "sigmas"),
    [(17, {}, None), (5, {}, [0.2] * 5), (3, {"keypoints": list("xyz"), "sigmas": [0.05, 0.1, 0.2]}, [0.05, 0.1, 0.2])],
)
def test_keypoint_metrics_are_those_of_pycocotools(count, category, sigmas, tmp_path):
    objects, frames = random_poses(count)
    labels = write_coco(tmp_path, objects, **category)
    result, summary = score(tmp_path, labels, frames, numbered(count))
    params = {"kpt_oks_sigmas": np.array(sigmas)} if sigmas else {}
    expected = pycocotools_metrics(labels, tmp_path / "found.json", "keypoints", **params)
    assert coco_metrics(summary, "keypoints") == pytest.approx(expected, abs=1e-12) and 0.05 < expected[0] < 0.9
    sample = result.shape_scores["keypoints"].matches.bootstrap_sample()
    assert weighted_ap(sample, np.ones((1, FRAME_COUNT), np.uint8)).mean() == pytest.approx(expected[0], abs=1e-12)


def test_an_object_without_keypoints_does_not_take_its_neighbours_detection(tmp_path):
    objects = [{"category_id": 0, "bbox": [50, 50, 60, 60], "keypoints": each} for each in ([0, 0, 0], [70, 70, 2])]
    found = detections([0], [50, 50, 110, 110], [0.9], keypoints=np.array([[[75, 70, 1]]], np.float32))
    _, summary = score(tmp_path, write_coco(tmp_path, [objects]), [found], numbered(1))
    assert tp_fn_fp({"metrics": summary["metrics"]["keypoints"]}) == [1, 0, 0]


def test_keypoints_in_another_order_are_paired_by_name_and_saved_in_the_labels_order(tmp_path):
    objects, frames = random_poses(17)
    labels = write_coco(tmp_path, objects, keypoints=COCO_KEYPOINT_NAMES)
    _, expected = score(tmp_path, labels, frames, numbered(17))
    saved = (tmp_path / "found.json").read_text()
    names = tuple(name.replace("_", " ").title() for name in reversed(COCO_KEYPOINT_NAMES))
    frames = [replace(found, keypoints=found.keypoints[:, ::-1]) for found in frames]
    _, summary = score(tmp_path, labels, frames, ShapeKinds(keypoint_names=names))
    assert summary["metrics"] == expected["metrics"] and (tmp_path / "found.json").read_text() == saved
    assert "another order" in summary["labels"]["problems"][0] and expected["labels"]["problems"] == []


@pytest.mark.parametrize(
    ("detected", "labelled", "is_scored", "words"),
    [
        ("0 1 2", "tip base", False, "the model gives 3, but the labels have 2"),
        ("tip end", "base tip", False, "tip is the labels' keypoint 1, but the model's 0"),
        ("tip end", "tip base", True, "end is paired by order with the labels' base"),
        ("base middle tip", "tip base", True, "2 of the model's 3 keypoints"),
    ],
)
def test_keypoints_that_are_not_the_labels_are_named(detected, labelled, is_scored, words, tmp_path):
    places = {"tip": [20, 20], "base": [90, 90], "end": [90, 90]}
    keypoints = np.array([[[*places.get(name, [0, 0]), 1] for name in detected.split()]], np.float32)
    entry = {"category_id": 0, "bbox": [10, 10, 90, 90]}
    entry["keypoints"] = [value for name in labelled.split() for value in (*places[name], 2)]
    labels = write_coco(tmp_path, [[entry]], keypoints=labelled.split())
    found = detections([0], [10, 10, 100, 100], [0.9], keypoints=keypoints)
    _, summary = score(tmp_path, labels, [found], ShapeKinds(keypoint_names=tuple(detected.split())))
    assert words in summary["labels"]["problems"][0] and summary["metrics"]["AP"] == pytest.approx(1)
    if is_scored:
        assert summary["metrics"]["keypoints"]["AP"] == pytest.approx(1)
    else:
        assert "keypoints" not in summary["metrics"] and words in summary["labels"]["shapes_not_scored"]["keypoints"]


def corners_by_opencv(box):
    return cv2.boxPoints((box[:2], box[2:4], np.degrees(box[4])))


def test_oriented_metrics_are_those_of_pycocotools_on_opencvs_overlaps(tmp_path):
    rng = np.random.default_rng(0)

    def random_oriented_box():
        size = rng.choice([14, 50, 125]) * rng.uniform([0.9, 0.6], [1.1, 0.9])
        return np.array([*(np.divide(SIZE, 2) + rng.uniform(-20, 20, 2)), *size, rng.uniform(-3, 3)])

    frames = []
    for number in range(FRAME_COUNT):
        boxes = [random_oriented_box() for _ in range(1 + number % 5)]
        class_ids = rng.integers(2, size=len(boxes)).tolist()
        lines = []
        for box, class_id in zip(boxes, class_ids, strict=True):
            # DOTA's labels are not quite rectangles.
            corners = corners_by_opencv(box).round()
            lines.append(f"{' '.join(map(str, corners.ravel()))} {NAMES[class_id]} {int(rng.random() < 0.2)}\n")
        write(tmp_path / f"labels/{number:02}.txt", "".join(lines))
        guesses = [box + rng.normal(0, [1, 1, 1, 1, 0.1]) for box in boxes * 2] + [random_oriented_box()]
        extents = [extent(corners_by_opencv(box)) for box in guesses]
        oriented = np.array(guesses, np.float32)
        frames.append(
            detections([*class_ids, *class_ids, 0], extents, rng.random(len(guesses)), oriented_boxes=oriented)
        )
    _, summary = score(tmp_path, tmp_path / "labels", frames, ShapeKinds(oriented=True))
    expected = rotated_metrics(tmp_path / "labels", tmp_path / "found.json")
    assert coco_metrics(summary, "oriented") == pytest.approx(expected, abs=1e-12) and min(expected) > 0


def test_an_oriented_box_in_a_crowd_has_the_share_that_lies_inside():
    square = [[0, 0], [100, 0], [100, 100], [0, 100]]
    ious = oriented_ious(np.array([[100, 50, 10, 10, 0.3]]), np.array([square, square], float), np.array([True, False]))
    assert ious[0] == pytest.approx([0.5, 50 / 10050])
