"""Tiles with real weights, beside the same model's results on the images of which a 4K frame is made."""

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from jsk_dl_perception import Detections, Detector
from jsk_dl_perception.boxes import greedy_match, pairwise_iou
from jsk_dl_perception.oriented_boxes import oriented_iou
from support.machine import shared
from support.mosaics import coco_mosaics, pedestrians
from support.real_models import MODELS

pytestmark = pytest.mark.extended


def load(name, on_device, **settings):
    file, names, _ = MODELS.get(name, (f"onnx/{name}.onnx", None, None))
    return Detector(shared(f"models/{file}"), label_names=names, cpu_threads=1, **on_device, **settings)


def part_by_part(detector, mosaic):
    return Detections.concatenate(detector.detect(mosaic.pixels, roi=part) for part in mosaic.parts)


@pytest.mark.parametrize(
    ("name", "match_aspect", "tile_sizes", "tolerance"),
    [
        ("yolox_nano", False, [768, 700], 0.1),
        pytest.param("yolox_nano", True, [820], 0.1, marks=pytest.mark.slow),
        pytest.param("yolov8n", False, [640, 768, 900], 0.1, marks=pytest.mark.slow),
        pytest.param("yolov8n-seg", False, [768], 0.1, marks=pytest.mark.slow),
        # At these scales the model also takes some of the background for persons, which repeats in every part.
        pytest.param("yolov8n-seg", False, [640, 900], 0.25, marks=pytest.mark.slow),
    ],
)
def test_a_4k_frame_of_small_objects_gives_about_the_boxes_of_its_parts(
    on_device, name, match_aspect, tile_sizes, tolerance
):
    mosaic = pedestrians()
    with load(name, on_device, classes=["person"], max_detections=300, match_aspect=match_aspect) as detector:
        expected = part_by_part(detector, mosaic)
        untiled = len(detector.detect(mosaic.pixels))
        assert len(expected) > 70 and untiled < 0.7 * len(expected)
        for tile_size in tile_sizes:
            found = detector.detect(mosaic.pixels, tile_size=tile_size)
            common = len(greedy_match(pairwise_iou(found.boxes, expected.boxes), 0.5))
            print(f"measured: {untiled} boxes, {len(found)} at {tile_size}; {common} of the parts' {len(expected)}")
            assert len(found) == pytest.approx(len(expected), rel=tolerance)
            assert common > 0.8 * len(expected)


def test_objects_larger_than_a_tile_stay_one_with_their_masks(on_device):
    pixels = cv2.resize(cv2.imread(str(shared("data/photos/person.jpg"))), None, fx=2, fy=2)
    with load("yolov8n-seg", on_device, score_thresh=0.4) as detector:
        whole = detector.detect(pixels)
        tiled = detector.detect(pixels, tile_size=480)
    assert sorted(tiled.labels) == sorted(whole.labels) == ["dog", "horse", "person"]
    for mask, expected in zip(
        tiled[tiled.class_ids.argsort()].masks, whole[whole.class_ids.argsort()].masks, strict=True
    ):
        assert (mask & expected).sum() / (mask | expected).sum() > 0.85


def test_parked_vehicles_keep_one_oriented_box_each(on_device):
    lines = shared("data/aerial/P1888.txt").read_text().splitlines()
    labels = np.float32([line.split()[:8] for line in lines if len(line.split()) > 8]).reshape(-1, 4, 2)
    with load("yolo26n-obb", on_device) as detector:
        found = detector.detect(cv2.imread(str(shared("data/aerial/P1888.png"))), tile_size=400)
    assert (oriented_iou(found.oriented_boxes[:, None], labels) > 0.5).sum(axis=0).tolist() == [1] * 64
    assert len(found) < 75


def average_precision(labels, frames):
    ground_truth = COCO()
    ground_truth.dataset = labels
    ground_truth.createIndex()
    category_ids = {category["name"]: category["id"] for category in labels["categories"]}
    results = [
        {"image_id": number, "category_id": category_ids[label], "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
        for number, found in enumerate(frames)
        for (x1, y1, x2, y2), score, label in zip(
            found.boxes.tolist(), found.scores.tolist(), found.labels, strict=True
        )
        if label in category_ids
    ]
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluation.params.maxDets = [1000]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"][:, :, :, 0]
    return precision[precision >= 0].mean()


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", ["yolov8n", "yolox_nano", "ssd_mobilenet_v1"])
def test_ap_on_mosaics(on_device, name):
    mosaics, labels = coco_mosaics()
    with load(name, on_device, score_thresh=0.01, max_detections=2000) as detector:
        aps = {"parts": average_precision(labels, [part_by_part(detector, mosaic) for mosaic in mosaics])}
        for tile_size in (0, 640, 900):
            frames = detector.detect_many((mosaic.pixels for mosaic in mosaics), tile_size=tile_size)
            aps[tile_size] = average_precision(labels, frames)
    print(f"measured: {name}", *(f"{key}: {ap:.3f}" for key, ap in aps.items()))
    assert aps[640] > 0.7 * aps["parts"]
    assert aps[900] > 3 * aps[0]
