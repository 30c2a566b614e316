"""Masks, keypoints and oriented boxes through the commands: from a model to the files, the reports and checkpoints."""

import csv
import json

import cv2
import numpy as np
import pytest

from support import outliner as outliners
from support.labels import coco, folder_of, write
from support.scoring import coco_metrics, command, pycocotools_metrics, result_of, rotated_metrics, without_timing

SIDE = outliners.SIDE
# Each frame has one triangle, which fills half of its box.
BOXES = {f"{number}.png": [80 + 40 * number, 120, 280 + 40 * number, 240] for number in range(5)}


def triangle(left, top, right, bottom):
    return np.array([[left, top], [right, top], [left, bottom]])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {task: outliners.write(folder, task) for task in ("seg", "pose", "obb")}


@pytest.fixture
def images(tmp_path, model):
    blank = np.zeros((SIDE, SIDE, 3), np.uint8)
    pictures = {name: cv2.fillPoly(blank.copy(), [triangle(*box)], (0, 0, 255)) for name, box in BOXES.items()}
    return folder_of(tmp_path / "images", pictures)


@pytest.fixture
def labels(tmp_path):
    """COCO labels whose boxes are all right. The last frame's mask and keypoints are at the other end of its box."""
    path = coco(tmp_path / "labels", {name: [("red", box)] for name, box in BOXES.items()}, size=(SIDE, SIDE))
    content = json.loads(path.read_text())
    for entry, box in zip(content["annotations"], BOXES.values(), strict=True):
        left, top, right, bottom = box[2:] + box[:2] if entry is content["annotations"][-1] else box
        entry["segmentation"] = [triangle(left, top, right, bottom).ravel().tolist()]
        entry["keypoints"] = [0, 0, 0, (3 * left + right) / 4, (3 * top + bottom) / 4, 2]
        entry["num_keypoints"] = 1
    content["categories"][0] |= {"keypoints": outliners.KEYPOINT_NAMES, "sigmas": [0.05, 0.05]}
    return write(path, json.dumps(content))


@pytest.mark.parametrize(
    ("task", "key", "iou_type", "other"),
    [("seg", "masks", "segm", "keypoints"), ("pose", "keypoints", "keypoints", "masks")],
)
def test_every_output_has_the_shapes(task, key, iou_type, other, models, images, labels, tmp_path):
    arguments = "eval", images, "--labels", labels, "--model", models[task], "--device", "cpu"
    arguments += "--checkpoints", tmp_path / "kept"
    files = "--json", tmp_path / "r.json", "--csv", tmp_path / "r.csv", "--save-coco", tmp_path / "found.json"
    outcome = command(*arguments, *files, "--report", tmp_path / "r.html", "--save-bag", tmp_path / "found.mcap")
    result = json.loads((tmp_path / "r.json").read_text())
    metrics = result["metrics"][key]
    expected = pycocotools_metrics(labels, tmp_path / "found.json", iou_type, kpt_oks_sigmas=np.full(2, 0.05))
    assert coco_metrics(result, key) == pytest.approx(expected, abs=1e-12)
    assert (result["metrics"]["working"]["hits"], metrics["working"]["hits"]) == (5, 4)
    assert other not in result["metrics"] and f"{other} are not scored: the detector gives none" in outcome.out
    assert f"{key}: AP {metrics['AP']:.3f}  AP50 {metrics['AP50']:.3f}" in outcome.out
    assert "found.mcap has no place for masks and keypoints" in outcome.log
    with (tmp_path / "r.csv").open() as table:
        assert float(next(csv.DictReader(table))[f"{key}_AP"]) == metrics["AP"]
    # The wrong label and its detection are in both galleries.
    assert (tmp_path / "r.html").read_text().count(f'<path class="{"mask" if task == "seg" else key}"') == 4

    resumed = result_of(*arguments, "--save-coco", tmp_path / "resumed.json")
    assert resumed["timing"]["latency_ms"] == result["timing"]["latency_ms"]
    assert without_timing(resumed) == without_timing(result)
    assert (tmp_path / "resumed.json").read_text() == (tmp_path / "found.json").read_text()
    with np.load(next((tmp_path / "kept").iterdir()), allow_pickle=False) as stored:
        assert stored["shapes"].nbytes == stored["shape_sizes"].sum() > 0


def test_a_checkpoint_of_the_boxes_alone_is_not_taken_for_masks_nor_is_a_damaged_one(models, images, labels, tmp_path):
    text = models["seg"].read_text().replace("head: yolov8_seg", "head: yolov8\nclass_count: 3")
    boxes_alone = write(models["seg"].with_name("boxes.yaml"), text)
    kept = tmp_path / "kept"
    arguments = "eval", images, "--labels", labels, "--device", "cpu", "--checkpoints", kept, "--model"
    assert "masks" not in result_of(*arguments, boxes_alone)["metrics"]
    before = set(kept.iterdir())
    expected = result_of(*arguments, models["seg"])["metrics"]["masks"]
    (file,) = set(kept.iterdir()) - before
    data = bytearray(file.read_bytes())
    data[data.index(b"PK\1\2") - 10] ^= 1
    file.write_bytes(data)
    outcome = command(*arguments, models["seg"], "--json", "-")
    assert "is run again" in outcome.log and json.loads(outcome.out)["metrics"]["masks"] == expected


@pytest.mark.extended
def test_compare_gives_the_difference_of_what_both_have(models, images, labels, tmp_path):
    arguments = "compare", images, "--labels", labels, "--device", "cpu", "--model", models["seg"]
    files = "--json", tmp_path / "r.json", "--report", tmp_path / "r.html"
    # B keeps the same masks for AP, but reports none.
    outcome = command(*arguments, "--score-thresh", 0.25, "--score-thresh", 0.99, *files)
    assert "masks: AP of B less A: +0.0000, 95% interval +0.0000 to +0.0000" in outcome.out
    page = (tmp_path / "r.html").read_text()
    assert page.count('<path class="mask"') == 5 and "Classes, by their masks" in page

    worse = write(
        models["seg"].with_name("worse.yaml"), models["seg"].read_text().replace("['red', 'green'", "['green', 'red'")
    )
    result = result_of(*arguments, "--model", worse)
    gain = result["difference"]["masks"]["AP50"]
    assert gain["value"] == -result["a"]["metrics"]["masks"]["AP50"] > result["difference"]["AP50"]["value"]
    assert gain["interval"][0] < gain["value"] < gain["interval"][1] < 0

    result = result_of(*arguments, "--model", models["pose"], "--report", tmp_path / "r.html")
    assert not {"masks", "keypoints"} & result["difference"].keys()
    assert result["b"]["labels"]["shapes_not_scored"] == {"masks": "the detector gives none"}


def test_oriented_boxes_score_alike_from_the_model_and_from_its_bag(models, images, tmp_path):
    for number, (left, top, right, bottom) in enumerate(BOXES.values()):
        # The last label is turned the other way, so its enclosing box is still right.
        degrees = np.degrees(outliners.ANGLE) * (-1 if number == 4 else 1)
        corners = cv2.boxPoints((((left + right) / 2, (top + bottom) / 2), (right - left, bottom - top), degrees))
        write(tmp_path / f"dota/{number}.txt", f"{' '.join(map(str, corners.ravel()))} red 0\n")
    arguments = "eval", images, "--labels", tmp_path / "dota", "--iou-thresh", 0.7
    detector = "--model", models["obb"], "--device", "cpu"
    files = "--save-coco", tmp_path / "found.json", "--save-bag", tmp_path / "found.mcap"
    result = result_of(*arguments, *detector, *files, "--report", tmp_path / "r.html")
    expected = rotated_metrics(tmp_path / "dota", tmp_path / "found.json")
    assert coco_metrics(result, "oriented") == pytest.approx(expected, abs=1e-12)
    assert (result["metrics"]["working"]["hits"], result["metrics"]["oriented"]["working"]["hits"]) == (5, 4)
    assert (tmp_path / "r.html").read_text().count('<path class="box"') == 4
    recorded = result_of(*arguments, "--detections", tmp_path / "found.mcap")
    assert recorded["metrics"]["oriented"] == result["metrics"]["oriented"]

    upright = coco(tmp_path / "upright", {name: [("red", box)] for name, box in BOXES.items()}, size=(SIDE, SIDE))
    assert (
        "oriented boxes are not scored: the labels have none"
        in command("eval", images, "--labels", upright, *detector).out
    )


def test_pack_says_that_a_bag_has_no_masks(images, labels, tmp_path):
    assert (
        "no place for the labels' masks" in command("pack", images, "--labels", labels, "-o", tmp_path / "b.mcap").log
    )
