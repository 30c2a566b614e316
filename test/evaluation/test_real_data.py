"""Real weights on real photos, beside the reference APs and other evaluators."""

import json

import numpy as np
import pytest

from support.labels import write
from support.machine import shared
from support.real_models import MODELS
from support.scoring import coco_metrics, command, pycocotools_metrics, read_voc_pairs, result_of, rotated_metrics

pytestmark = pytest.mark.extended


def flags(name, device="cpu"):
    """Return the flags that run a real model on this device alone."""
    model = "--model", shared(f"models/{MODELS[name][0]}"), "--label-names", "coco"
    return *model, "--device", device, "--no-cpu-fallback", "--cpu-threads", 1


def test_coco_val_scores_as_in_pycocotools_and_as_the_reference(on_device, tmp_path):
    images = shared("data/coco_val/images")
    labels = shared("data/coco_val/instances.json")
    model = flags("yolo-fastest-1.1", on_device["device"])
    saved = tmp_path / "found.json"
    result = result_of("eval", images, "--labels", labels, *model, "--save-coco", saved)
    assert coco_metrics(result) == pytest.approx(pycocotools_metrics(labels, saved), abs=1e-9)
    assert result["metrics"]["AP"] == pytest.approx(MODELS["yolo-fastest-1.1"][2], abs=0.01)


@pytest.mark.parametrize("every", [16, pytest.param(1, marks=pytest.mark.slow)])
def test_coco_val_scores_alike_as_a_folder_and_as_each_kind_of_bag(every, on_device, tmp_path):
    images = tmp_path / "images"
    images.mkdir()
    for file in sorted(shared("data/coco_val/images").iterdir())[::every]:
        (images / file.name).symlink_to(file)
    labels = shared("data/coco_val/instances.json")
    model = flags("yolox_nano", on_device["device"])
    expected = result_of("eval", images, "--labels", labels, *model)["metrics"]
    for name, label_source, *raw in (
        ("a.mcap", labels),
        ("b.db3", "/ground_truth/detections"),
        ("c.bag", labels, "--raw"),
    ):
        command("pack", images, "--labels", labels, "-o", tmp_path / name, *raw)
        assert result_of("eval", tmp_path / name, "--labels", label_source, *model)["metrics"] == expected
    assert expected["AP"] > 0.2


@pytest.mark.parametrize("every", [52, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "label_file", "key", "iou_type", "reference"),
    [
        ("yolov8n-seg", "coco_val/instances.json", "masks", "segm", 0.306),
        ("yolov8n-pose", "coco_keypoints.json", "keypoints", "keypoints", 0.451),
    ],
)
def test_masks_and_keypoints_score_as_in_pycocotools(name, label_file, key, iou_type, reference, every, tmp_path):
    files = sorted(shared("data/coco_val/images").iterdir())[::every]
    images = tmp_path / "images"
    images.mkdir()
    for file in files:
        (images / file.name).symlink_to(file)
    labels = shared(f"data/{label_file}")
    model = "--model", shared(f"models/onnx/{name}.onnx"), "--device", "cpu", "--cpu-threads", 1
    saved = tmp_path / "found.json"
    result = result_of("eval", images, "--labels", labels, *model, "--save-coco", saved)
    expected = pycocotools_metrics(labels, saved, iou_type, imgIds=[int(file.stem) for file in files])
    assert coco_metrics(result, key) == pytest.approx(expected, abs=1e-9) and expected[0] > 0.1
    if every == 1:
        assert result["metrics"][key]["AP"] == pytest.approx(reference, abs=0.01)


def test_every_aerial_label_is_matched(tmp_path):
    folder = shared("data/aerial")
    model = "--model", shared("models/onnx/yolo26n-obb.onnx"), "--device", "cpu", "--cpu-threads", 1
    saved = tmp_path / "found.json"
    result = result_of("eval", folder, "--labels", folder, *model, "--score-thresh", 0.001, "--save-coco", saved)
    assert coco_metrics(result, "oriented") == pytest.approx(rotated_metrics(folder, saved), abs=1e-9)
    working = result["metrics"]["oriented"]["working"]
    assert (working["hits"], working["misses"]) == (64, 0)


def test_voc_metrics_are_those_of_the_mean_average_precision_package(tmp_path):
    builder = pytest.importorskip("mean_average_precision", reason="scripts/env installs it").MetricBuilder
    folder = shared("data/voc100")
    saved = tmp_path / "found.json"
    labels = tmp_path / "labels"
    # The package mixes up which objects are difficult. test/peers has those, beside ChainerCV.
    for file in (folder / "Annotations").iterdir():
        write(labels / file.name, file.read_text().replace("<difficult>1", "<difficult>0"))
    arguments = "eval", folder / "JPEGImages", "--labels", labels, "--iou-thresh"
    outputs = "--save-coco", saved, "--save-bag", tmp_path / "bag"
    results = {0.5: result_of(*arguments, 0.5, *flags("yolo-fastest-1.1"), *outputs)}
    results[0.75] = result_of(*arguments, 0.75, "--detections", tmp_path / "bag")
    names, pairs = read_voc_pairs(labels, saved)
    oracle = builder.build_evaluation_metric("map_2d", num_classes=len(names))
    for objects, found in pairs:
        oracle.add(found, np.c_[objects, np.zeros(len(objects))])
    for iou, result in results.items():
        ours = {each["name"]: each["voc"] for each in result["metrics"]["per_class"]}
        for key, points in (
            ("all_points", None),
            ("11_points", np.arange(11) / 10),
            ("101_points", np.arange(101) / 100),
        ):
            theirs = oracle.value(iou, points)
            expected = [theirs[iou][index]["ap"] for index in range(len(names))]
            assert [ours[name][key] for name in names] == pytest.approx(expected, abs=1e-6)
            assert result["metrics"]["voc"][key] == pytest.approx(theirs["mAP"], abs=1e-6)
    assert len(names) == 20 and results[0.5]["metrics"]["voc"]["all_points"] > 0.4


@pytest.mark.gpu
def test_two_runs_on_the_gpu_agree_and_fp16_is_compared_with_fp32(tmp_path):
    data = shared("data/coco_val/images"), "--labels", shared("data/coco_val/instances.json")
    runs = []
    for file in (tmp_path / "a.json", tmp_path / "b.json"):
        result = result_of("eval", *data, *flags("yolox_nano", "cuda"), "--save-coco", file)
        runs.append(np.array([[*row["bbox"], 100 * row["score"]] for row in json.loads(file.read_text())]))
    assert result["metrics"]["AP"] == pytest.approx(MODELS["yolox_nano"][2], abs=0.01)
    assert np.abs(runs[0] - runs[1]).max() <= 1
    both = result_of("compare", *data, *flags("yolox_nano", "cuda"), "--precision", "fp32", "--precision", "fp16")
    assert (both["a"]["precision"], both["b"]["precision"]) == ("fp32", "fp16")
    assert np.abs(both["difference"]["AP"]["interval"]).max() < 0.01
