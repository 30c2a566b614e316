"""Reading each label format, checking its boxes and matching its classes, through `jsk-dl eval`."""

import json

import numpy as np
import pytest
from PIL import Image

from support import spotter as spotters
from support.labels import coco, folder_of, mot, voc, write, yolo
from support.scoring import command, refusal, result_of, tp_fn_fp
from support.spotter import scene

EXIF_ORIENTATION = 0x0112
TURN_CLOCKWISE = 6
RED = [0, 0, 40, 40]
GREEN = [80, 40, 120, 80]
IMAGES = {"a.png": scene(("red", 0, 0), ("green", 80, 40)), "b.png": scene(("red", 0, 0), ("blue", 200, 200))}
# The blue square is not labelled, and the second green one is not there.
ANNOTATIONS = {"a.png": [("red", RED), ("green", GREEN)], "b.png": [("red", RED), ("green", GREEN), ("blue", GREEN)]}


@pytest.fixture
def images(tmp_path):
    return folder_of(tmp_path / "images", IMAGES)


@pytest.mark.parametrize("write_labels", [coco, voc, yolo, mot])
def test_each_format_gives_the_same_exact_boxes(write_labels, images, tmp_path, model):
    result = result_of(
        "eval", images, "--labels", write_labels(tmp_path / "labels", ANNOTATIONS), "--iou-thresh", 0.999, *model
    )
    assert tp_fn_fp(result) == [3, 2, 1] and result["labels"]["problems"] == []
    recalls = {each["name"]: each["working"]["recall"] for each in result["metrics"]["per_class"]}
    assert recalls == {"red": 1, "green": 0.5, "blue": 0}


def test_yolo_labels_without_names_are_the_models_classes_and_that_is_said(images, tmp_path, model):
    path = yolo(tmp_path / "labels", ANNOTATIONS, spotters.NAMES, listed=False)
    result = result_of("eval", images, "--labels", path, *model)
    assert tp_fn_fp(result) == [3, 2, 1] and "taken as the model's" in result["labels"]["problems"][0]
    assert tp_fn_fp(result_of("eval", images, "--labels", path, "--truth-names", "green,red,blue", *model))[0] == 0
    write(path / "a.txt", "7 0.5 0.5 0.1 0.1")
    assert "has class 7, but the model has 3; give --truth-names" in refusal("eval", images, "--labels", path, *model)


def test_classes_are_matched_by_name_and_the_others_are_listed(images, tmp_path, model):
    annotations = {
        "a.png": [("MotorBike", RED), ("tvmonitor", GREEN), ("Sky", GREEN)],
        "b.png": [("Sky", [200, 200, 240, 240])],
    }
    path = coco(tmp_path / "labels", annotations, ["tvmonitor", "Sky", "MotorBike"])
    arguments = "eval", images, "--labels", path, *model, "--label-names", "motorcycle,tv,blue"
    result = result_of(*arguments)
    assert tp_fn_fp(result) == [2, 0, 1]
    assert result["labels"]["classes_only_in_labels"] == ["Sky"]
    assert result["labels"]["classes_only_in_detector"] == ["blue"]
    assert "only the labels have: Sky" in command(*arguments).log
    assert tp_fn_fp(result_of(*arguments, "--class-map", "sky=blue")) == [3, 1, 1]
    assert "did you mean 'Sky'?" in command(*arguments, "--class-map", "Skyy=blue").log
    assert tp_fn_fp(result_of(*arguments, "--classes", "tv")) == [1, 0, 0]
    assert "pair them with --class-map" in refusal(*arguments[:-2])


@pytest.mark.parametrize("write_labels", [coco, voc, yolo])
def test_an_image_without_objects_counts_and_one_without_labels_does_not(write_labels, images, tmp_path, model):
    folder_of(images, {"c.png": scene(("red", 0, 0)), "d.png": scene(("red", 0, 0))})
    result = result_of(
        "eval", images, "--labels", write_labels(tmp_path / "labels", ANNOTATIONS | {"c.png": []}), *model
    )
    assert tp_fn_fp(result) == [3, 2, 2] and result["frames"]["labelled"] == 3


@pytest.mark.parametrize("write_labels", [coco, voc, yolo])
def test_bad_boxes_are_listed_and_decimals_are_kept(write_labels, images, tmp_path, model):
    bad = [("red", [50, 50, 50, 90]), ("red", [400, 0, 440, 40]), ("red", [-30, -30, 40, 40])]
    path = write_labels(tmp_path / "labels", {"a.png": [*bad, ("green", [80.5, 40, 120, 80])]})
    arguments = "eval", images, "--labels", path, *model, "--iou-thresh"
    result = result_of(*arguments, 0.985)
    faults = "has no area; left out", "lies outside the frame; left out", "reaches outside; clipped"
    for problem, fault in zip(result["labels"]["problems"], faults, strict=True):
        assert problem.endswith(fault)
    # The green box's IoU is 39.5 / 40.
    assert tp_fn_fp(result) == [2, 0, 0] and tp_fn_fp(result_of(*arguments, 0.99)) == [1, 1, 1]


@pytest.mark.parametrize(("write_labels", "box"), [(voc, GREEN), (mot, GREEN), (coco, [40, 0, 300, 300])])
def test_difficult_objects_and_crowds_count_neither_when_found_nor_when_missed(
    write_labels, box, images, tmp_path, model
):
    annotations = {"a.png": [("red", RED), ("green", box, "flag"), ("red", [200, 0, 240, 40], "flag")]}
    result = result_of("eval", images, "--labels", write_labels(tmp_path / "labels", annotations), *model)
    assert tp_fn_fp(result) == [1, 0, 0] and result["metrics"]["AP"] == pytest.approx(1)


def test_a_photo_is_turned_upright_and_labels_of_another_size_are_not_used(tmp_path, model):
    upright = scene(("red", 0, 0), size=(320, 160))
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = TURN_CLOCKWISE
    path = tmp_path / "IMG_1.JPG"
    Image.fromarray(np.rot90(upright)[..., ::-1]).save(path, "JPEG", exif=exif, quality=98)
    annotations = {"IMG_1.jpg": [("red", RED)]}
    right = coco(tmp_path / "a", annotations, size=(320, 160))
    turned = coco(tmp_path / "b", annotations, size=(160, 320))
    assert tp_fn_fp(result_of("eval", path, "--labels", right, *model)) == [1, 0, 0]
    error = result_of("eval", path, "--labels", turned, *model, status=2)["error"]
    assert "labelled as 160x320, but the frame is 320x160 (was it labelled without its EXIF rotation?)" in error
    # A node ignores the tag, so the bag must hold the upright pixels.
    command("pack", path, "-o", tmp_path / "run.mcap")
    assert tp_fn_fp(result_of("eval", tmp_path / "run.mcap", "--labels", right, *model)) == [1, 0, 0]


@pytest.mark.parametrize(
    "row",
    [
        "1,7,1,1,40,40,1,-4.2,7.3,0",
        "1,7,1,1,40,40,1,-4.2,7.3,",
        "1;7;1;1;40;40",
        '"1","7","1","1","40","40"',
        "1 7 1 1 40 40 1",
    ],
)
def test_mot_rows_without_a_class_are_persons(row, images, tmp_path, model):
    path = write(tmp_path / "tracks.txt", f"frame,id,x,y,w,h\n{row}\n")
    assert tp_fn_fp(result_of("eval", images, "--labels", path, *model, "--class-map", "person=red")) == [1, 0, 0]


def coco_text(**changes):
    return json.dumps({"images": [{"id": 1, "file_name": "a.png"}], "annotations": [], "categories": [], **changes})


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("l.json", "{", "is not valid JSON"),
        ("l.json", "[]", "is not a COCO label file"),
        ("l.json", coco_text(images=[{"id": 1}]), "images[0] has no 'file_name'"),
        ("l.json", coco_text(images=[{"id": 1, "file_name": "a"}] * 2), "the id 1 stands twice"),
        ("l.json", coco_text(annotations=[{"image_id": 1, "category_id": 1}]), "annotations[0] has no 'bbox'"),
        ("l.json", coco_text(categories=[{"id": 1.0, "name": None}]), "None is no name"),
        ("l.json", coco_text(images=[]), "labels no frame"),
        ("a.xml", "<annotation>", "is not valid XML"),
        ("a.xml", "<dataset/>", "is not a Pascal VOC file"),
        ("a.xml", "<annotation><object><name>red</name></object></annotation>", "an object has no bndbox/xmin"),
        ("a.txt", "0 0.5 0.5 0.1 0.1\n0 0.5 0.5", "line 2: expected `class x y width height`"),
        ("gt.txt", "1,1,0,0,9", "line 1: expected `frame, track"),
        ("gt.txt", "1;1;0,5;0;9;9", "line 1: expected `frame, track"),
        ("gt.txt", "0,1,0,0,9,9", "MOT counts frames from 1"),
        ("l.pdf", "", "holds no labels"),
    ],
)
def test_a_bad_label_file_is_named_with_its_fault(file, text, message, images, tmp_path, model):
    error = refusal("eval", images, "--labels", write(tmp_path / file, text), *model)
    assert message in error and file in error
