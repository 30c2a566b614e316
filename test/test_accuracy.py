"""Real weights on real photos, through `Detector`, against figures that other tools produced."""

import json

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pycocotools.mask import encode

from jsk_dl_perception import Detector
from support.machine import cached, shared
from support.oracle import matched, rows_of
from support.real_models import MODELS
from support.scoring import command
from support.seeding import photo

pytestmark = pytest.mark.extended

BACKENDS = [
    # Beside another test, a second thread only spins, and doubles the time.
    pytest.param({"device": "cpu", "cpu_threads": 1}, id="cpu"),
    *(
        pytest.param(
            {"precision": precision, "use_cudnn": library == "cudnn", "cpu_fallback": False},
            id=f"{library}-{precision}",
            marks=pytest.mark.gpu,
        )
        for library in ("cudnn", "cuda")
        for precision in ("fp32", "fp16")
    ),
]
EVALUATION = {"multi_label": True, "score_thresh": 0.001}


def read_image(image):
    """Return the pixels of one of the images of COCO's annotations."""
    return cv2.imread(str(shared("data/coco_val/images") / image["file_name"]))


def coco_results(found, kind):
    """Return the entry of each detection for one of pycocotools' kinds of evaluation."""
    if kind == "segm":
        return [{"segmentation": encode(np.asfortranarray(mask, np.uint8))} for mask in found.masks]
    if kind == "keypoints":
        return [{"keypoints": keypoints.ravel().tolist()} for keypoints in found.keypoints]
    return [{"bbox": [x1, y1, x2 - x1, y2 - y1]} for x1, y1, x2, y2 in found.boxes.tolist()]


def average_precision(detector, kind="bbox"):
    """Return the detector's AP on coco_val by pycocotools, over the classes that it knows."""
    ground_truth = COCO(shared("data/coco_keypoints.json" if kind == "keypoints" else "data/coco_val/instances.json"))
    images = ground_truth.dataset["images"]
    category_ids = {category["name"]: key for key, category in ground_truth.cats.items()}
    results = []
    for image, found in zip(images, detector.detect_many(map(read_image, images)), strict=True):
        for result, score, label in zip(coco_results(found, kind), found.scores.tolist(), found.labels, strict=True):
            if label in category_ids:
                results.append({"image_id": image["id"], "category_id": category_ids[label], "score": score, **result})
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), kind)
    evaluation.params.catIds = [category_ids[name] for name in detector.label_names if name in category_ids]
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    print(f"measured: {kind} AP {evaluation.stats[0]:.4f} on {detector.rung}")
    return evaluation.stats[0]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.reference_ap])
def test_ap(name, backend, warned, request):
    file, names, expected = MODELS[name]
    if backend.get("device") == "cpu" and file.startswith("darknet") and not request.config.getoption("--slow"):
        pytest.skip("slow: test/models has its boxes beside OpenCV's, and test/evaluation a Darknet model's AP")
    with Detector(shared(f"models/{file}"), label_names=names, **backend, **EVALUATION) as detector:
        assert detector.precision == backend.get("precision", "fp32")
        assert average_precision(detector) == pytest.approx(expected, abs=0.002)
    # Convolutions that are left to the CPU would be a warning.
    assert warned() == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_checkpoints_ap_is_its_own_tools(backend, warned):
    # pycocotools gives this for the boxes of Ultralytics' `val`, which pads each image less.
    expected = 0.399
    with Detector(shared("models/pytorch/yolov8n.pt"), **backend, **EVALUATION) as detector:
        assert average_precision(detector) == pytest.approx(expected, abs=0.01)
    assert warned() == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov8n", "yolox_nano", "yolov3-tiny"])
def test_ap_at_the_frames_aspect_ratio(name, on_device):
    file, names, expected = MODELS[name]
    with Detector(
        shared(f"models/{file}"), label_names=names, match_aspect=True, **on_device, **EVALUATION
    ) as detector:
        assert average_precision(detector) == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("task", "kind", "match_aspect", "expected"),
    [
        ("seg", "segm", False, 0.306),
        # Ultralytics' predictor scores this with `rect`, which pads as little.
        ("seg", "segm", True, 0.297),
        ("pose", "keypoints", False, 0.451),
        ("pose", "keypoints", True, 0.451),
    ],
)
def test_ap_of_masks_and_keypoints(task, kind, match_aspect, expected, backend, warned):
    path = shared(f"models/onnx/yolov8n-{task}.onnx")
    with Detector(path, score_thresh=0.001, match_aspect=match_aspect, **backend) as detector:
        assert detector.precision == backend.get("precision", "fp32")
        assert not detector.model_info.backend.cpu_part
        assert average_precision(detector, kind) == pytest.approx(expected, abs=0.01)
    assert warned() == []


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("task", "kind", "expected"), [("seg", "segm", 0.306), ("pose", "keypoints", 0.451)])
def test_ap_of_masks_and_keypoints_in_int8(task, kind, expected, tmp_path):
    int8 = tmp_path / "int8.onnx"
    model = shared(f"models/onnx/yolov8n-{task}.onnx")
    command("quantize", shared("data/voc100"), "--model", model, "-o", int8)
    with Detector(int8, device="cpu", cpu_threads=1, score_thresh=0.001) as detector:
        assert average_precision(detector, kind) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_aerial_label_is_matched_by_an_oriented_box(backend):
    rows = [line.split() for line in shared("data/aerial/P1888.txt").read_text().splitlines()]
    labels = [(np.float32(row[:8]).reshape(4, 2), row[8].replace("-", " ")) for row in rows if len(row) == 10]
    with Detector(shared("models/onnx/yolo26n-obb.onnx"), **backend) as detector:
        assert not detector.model_info.backend.cpu_part
        found = detector.detect(cv2.imread(str(shared("data/aerial/P1888.png"))))
    outlines = [
        cv2.boxPoints(((x, y), (w, h), np.degrees(angle))) for x, y, w, h, angle in found.oriented_boxes.tolist()
    ]

    def iou(first, second):
        shared_area, _ = cv2.intersectConvexConvex(first, second)
        return shared_area / (cv2.contourArea(first) + cv2.contourArea(second) - shared_area)

    ious = np.array([[iou(corners, outline) for outline in outlines] for corners, _ in labels])
    ious *= np.array([name for _, name in labels])[:, None] == found.labels
    print(f"measured: {len(found)} boxes; the worst label's IoU is {ious.max(axis=1).min():.3f} on {backend}")
    assert len(set(ious.argmax(axis=1))) == len(labels) == 64
    assert ious.max(axis=1).min() >= 0.5
    extents = np.hstack([np.min(outlines, axis=1), np.max(outlines, axis=1)])
    assert found.boxes == pytest.approx(extents.clip(0, [712, 557, 712, 557]), abs=0.01)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_ap_of_detr(on_device):
    with Detector(cached("detr-resnet-50"), **on_device, **EVALUATION) as detector:
        assert average_precision(detector) == pytest.approx(0.437, abs=0.01)


def test_detr_gives_the_reference_boxes():
    reference = json.loads(shared("reference/detr-resnet-50.json").read_text())
    with Detector(cached("detr-resnet-50"), device="cpu", cpu_threads=1) as detector:
        for image in json.loads(shared("data/coco_val/instances.json").read_text())["images"][:3]:
            results = [result for result in reference if result["image_id"] == image["id"]]
            expected = np.array([[*result["bbox"], result["score"], result["category_id"] - 1] for result in results])
            expected[:, 2:4] += expected[:, :2]
            is_found = matched(expected, rows_of(detector.detect(read_image(image))), least_iou=0.85, least_score=0.9)
            assert is_found
            assert all(is_found)


def test_owlvit_finds_what_is_named_with_transformers_scores():
    with Detector(cached("owlvit-base-patch32"), label_names=["a dog", "a bicycle"], device="cpu") as detector:
        found = detector.detect(photo("dog"))[:2]
    assert found.labels == ["a bicycle", "a dog"]
    assert found.scores == pytest.approx([0.80, 0.78], abs=0.01)
    labelled = np.array([[125, 125, 570, 430, 1, 1], [130, 220, 315, 540, 1, 0]])
    assert matched(rows_of(found), labelled, least_iou=0.8) == [True, True]


def test_detr_finds_a_cat(on_device):
    data = pytest.importorskip("skimage.data", reason="the photo comes with scikit-image")
    with Detector(cached("detr-resnet-50"), **on_device) as detector:
        assert detector.detect(data.chelsea(), "rgb8").labels[0] == "cat"


@pytest.mark.parametrize("backend", BACKENDS)
def test_ultraface_finds_the_three_faces(backend, warned):
    faces = [[308.8, 124.1, 334.0, 162.5], [195.6, 119.6, 226.8, 164.2], [246.2, 116.9, 274.8, 164.4]]
    with Detector(shared("models/onnx/ultraface_rfb320.onnx"), score_thresh=0.7, **backend) as detector:
        found = detector.detect(photo("faces"))
    # These boxes are another face detector's, so they overlap ours only roughly.
    assert matched(rows_of(found), np.array([[*face, 1, 0] for face in faces]), least_iou=0.6) == [True] * 3
    assert warned() == []
