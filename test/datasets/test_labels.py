"""Each format of labels, and its join to the frames."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from support import bags, labels
from support import spotter as spotters
from support.bags import TRUTH, boxes, frames, picture, square, stamp, truth
from support.labels import coco, folder_of, mot, voc, write, yolo
from support.scoring import command, refusal, result_of
from support.spotter import scene

RED = [0, 0, 40, 40]
GREEN = [80, 40, 120, 80]
PICTURES = {"a.png": scene(("red", 0, 0), ("green", 80, 40)), "b.png": scene(("red", 0, 0), ("blue", 200, 200))}
# The blue square is not labelled, and the second green one is not there.
SHEETS = {"a.png": [("red", RED), ("green", GREEN)], "b.png": [("red", RED), ("green", GREEN), ("blue", GREEN)]}


def tally(result):
    return [result["metrics"]["working"][key] for key in ("hits", "misses", "false_alarms")]


@pytest.fixture
def images(tmp_path):
    return folder_of(tmp_path / "images", PICTURES)


@pytest.mark.parametrize("form", [coco, voc, yolo, mot])
def test_each_format_gives_the_same_exact_boxes(form, images, tmp_path, model):
    result = result_of("eval", images, "--labels", form(tmp_path / "labels", SHEETS), "--iou-thresh", 0.999, *model)
    assert tally(result) == [3, 2, 1] and result["labels"]["problems"] == []
    recalls = {each["name"]: each["working"]["recall"] for each in result["metrics"]["per_class"]}
    assert recalls == {"red": 1, "green": 0.5, "blue": 0}


def test_yolo_labels_without_names_are_the_models_classes_and_that_is_said(images, tmp_path, model):
    path = yolo(tmp_path / "labels", SHEETS, spotters.NAMES, listed=False)
    result = result_of("eval", images, "--labels", path, *model)
    assert tally(result) == [3, 2, 1] and "taken as the model's" in result["labels"]["problems"][0]
    assert tally(result_of("eval", images, "--labels", path, "--truth-names", "green,red,blue", *model))[0] == 0
    write(path / "a.txt", "7 0.5 0.5 0.1 0.1")
    assert "has class 7, but the model has 3; give --truth-names" in refusal("eval", images, "--labels", path, *model)


def test_labels_for_ten_of_a_hundred_frames_are_joined_by_header_stamp(tmp_path, model):
    strays = [(TRUTH, stamp(0), boxes(stamp(5) + 1, ("red", RED)))]
    path = bags.mcap_file(tmp_path / "run", frames(range(100)) + truth(range(3, 100, 10)) + strays)
    result = result_of("eval", path, "--labels", TRUTH, *model)
    assert result["frames"] == {"read": 100, "processed": 100, "skipped": 0, "labelled": 10}
    assert tally(result) == [10, 0, 0]
    assert result["labels"]["unmatched"] == ["stamp 1700000000.500000001"]
    assert tally(result_of("eval", path, "--labels", TRUTH, "--unlabelled-is-empty", *model)) == [10, 0, 90]


def test_label_files_are_joined_by_topic_as_well_as_by_stamp(tmp_path, model):
    rear = [("/rear", stamp(n), bags.compressed(picture(9), stamp(n))) for n in range(3)]
    path = bags.humble(tmp_path / "run", frames(range(3)) + rear)
    sheets = {"camera_image_1700000000_100000000.png": [("red", square(1))], "rear_1700000000_200000000.png": []}
    result = result_of("eval", path, "--topic", bags.CAMERA, "--labels", coco(tmp_path / "l", sheets), *model)
    assert tally(result) == [1, 0, 0] and result["labels"]["unmatched"] == ["rear_1700000000_200000000.png"]


def test_two_cameras_with_equal_stamps_are_told_apart_by_frame_id(tmp_path, model):
    other = [(TRUTH, stamp(n), boxes(stamp(n), ("red", square(20)), frame_id="rear")) for n in range(3)]
    path = bags.humble(tmp_path / "run", frames(range(3)) + other + truth(range(3)))
    assert tally(result_of("eval", path, "--labels", TRUTH, *model)) == [3, 0, 0]


def test_frames_without_stamps_are_joined_in_order_or_not_at_all(tmp_path, model):
    shots = [(bags.CAMERA, n + 1, bags.compressed(picture(n), 0)) for n in range(3)]
    sheets = [(TRUTH, n + 1, boxes(0, ("red", square(n)))) for n in range(3)]
    assert tally(result_of("eval", bags.humble(tmp_path / "a", shots + sheets), "--labels", TRUTH, *model)) == [3, 0, 0]
    result = result_of("eval", bags.humble(tmp_path / "b", shots + sheets[1:]), "--labels", TRUTH, *model, status=2)
    assert result["metrics"] == {} and "no frame has labels" in result["error"] and result["counts"] == {"red": 3}


def test_images_of_one_name_are_told_apart_by_their_folders(tmp_path, model):
    images = folder_of(tmp_path / "images", {"day/1.png": picture(0), "night/1.png": picture(1)})
    path = voc(tmp_path / "labels", {"night/1.png": [("red", square(1))], "day/1.png": [("red", square(0))]})
    assert tally(result_of("eval", images, "--labels", path, *model)) == [2, 0, 0]
    assert "do not tell which" in command("eval", images, "--labels", coco(path, {"1.png": []}), *model, status=2).log


def test_each_source_may_have_labels_of_its_own(tmp_path, model):
    sources = [bags.humble(tmp_path / f"run{n}", frames([n])) for n in (1, 2)]
    own = [word for n in (1, 2) for word in ("--labels", mot(tmp_path / f"{n}", {"": [("red", square(n))]}))]
    assert tally(result_of("eval", *sources, *own, *model)) == [2, 0, 0]
    assert "give --labels once for each" in refusal("eval", *sources, *own[:2], *model)
    assert "given 3 times for 2 recordings" in refusal("eval", *sources, *own, *own[:2], *model)


def test_classes_are_matched_by_name_and_the_others_are_listed(images, tmp_path, model):
    sheets = {
        "a.png": [("MotorBike", RED), ("tvmonitor", GREEN), ("Sky", GREEN)],
        "b.png": [("Sky", [200, 200, 240, 240])],
    }
    path = coco(tmp_path / "labels", sheets, ["tvmonitor", "Sky", "MotorBike"])
    arguments = "eval", images, "--labels", path, *model, "--label-names", "motorcycle,tv,blue"
    result = result_of(*arguments)
    assert tally(result) == [2, 0, 1]
    assert (result["labels"]["classes_only_in_labels"], result["labels"]["classes_only_in_detector"]) == (
        ["Sky"],
        ["blue"],
    )
    assert "only the labels have: Sky" in command(*arguments).log
    assert tally(result_of(*arguments, "--class-map", "sky=blue")) == [3, 1, 1]
    assert "did you mean 'Sky'?" in command(*arguments, "--class-map", "Skyy=blue").log
    assert tally(result_of(*arguments, "--classes", "tv")) == [1, 0, 0]
    assert "pair them with --class-map" in refusal(*arguments[:-2])


@pytest.mark.parametrize("form", [coco, voc, yolo])
def test_an_image_without_objects_counts_and_one_without_labels_does_not(form, images, tmp_path, model):
    folder_of(images, {"c.png": scene(("red", 0, 0)), "d.png": scene(("red", 0, 0))})
    result = result_of("eval", images, "--labels", form(tmp_path / "labels", SHEETS | {"c.png": []}), *model)
    assert tally(result) == [3, 2, 2] and result["frames"]["labelled"] == 3


@pytest.mark.parametrize("form", [coco, voc, yolo])
def test_bad_boxes_are_listed_and_decimals_are_kept(form, images, tmp_path, model):
    bad = [("red", [50, 50, 50, 90]), ("red", [400, 0, 440, 40]), ("red", [-30, -30, 40, 40])]
    path = form(tmp_path / "labels", {"a.png": [*bad, ("green", [80.5, 40, 120, 80])]})
    arguments = "eval", images, "--labels", path, *model, "--iou-thresh"
    result = result_of(*arguments, 0.985)
    faults = "has no area; left out", "lies outside the frame; left out", "reaches outside; clipped"
    assert [text.endswith(fault) for text, fault in zip(result["labels"]["problems"], faults, strict=True)] == [
        True
    ] * 3
    # The green box's IoU is 39.5 / 40.
    assert tally(result) == [2, 0, 0] and tally(result_of(*arguments, 0.99)) == [1, 1, 1]


@pytest.mark.parametrize(("form", "box"), [(voc, GREEN), (mot, GREEN), (coco, [40, 0, 300, 300])])
def test_difficult_objects_and_crowds_are_neither_asked_for_nor_punished(form, box, images, tmp_path, model):
    sheets = {"a.png": [("red", RED), ("green", box, "flag"), ("red", [200, 0, 240, 40], "flag")]}
    result = result_of("eval", images, "--labels", form(tmp_path / "labels", sheets), *model)
    assert tally(result) == [1, 0, 0] and result["metrics"]["AP"] == pytest.approx(1)


def test_a_photo_is_turned_upright_and_labels_of_another_size_are_not_used(tmp_path, model):
    upright = scene(("red", 0, 0), size=(320, 160))
    exif = Image.Exif()
    stored = io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)[..., ::-1]).save(stored, "JPEG", exif=exif, quality=98)
    (path := tmp_path / "IMG_1.JPG").write_bytes(stored.getvalue())
    sheets = {"IMG_1.jpg": [("red", RED)]}
    right = coco(tmp_path / "a", sheets, size=(320, 160))
    turned = coco(tmp_path / "b", sheets, size=(160, 320))
    assert tally(result_of("eval", path, "--labels", right, *model)) == [1, 0, 0]
    error = result_of("eval", path, "--labels", turned, *model, status=2)["error"]
    assert "labelled as 160x320, but the frame is 320x160 (was it labelled without its EXIF rotation?)" in error
    # A node ignores the tag, so the bag must hold the upright pixels.
    command("pack", path, "-o", tmp_path / "run.mcap")
    assert tally(result_of("eval", tmp_path / "run.mcap", "--labels", right, *model)) == [1, 0, 0]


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
    assert tally(result_of("eval", images, "--labels", path, *model, "--class-map", "person=red")) == [1, 0, 0]


def in_coco(**changes):
    return json.dumps({"images": [{"id": 1, "file_name": "a.png"}], "annotations": [], "categories": [], **changes})


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("l.json", "{", "is not valid JSON"),
        ("l.json", "[]", "is not a COCO label file"),
        ("l.json", in_coco(images=[{"id": 1}]), "images[0] has no 'file_name'"),
        ("l.json", in_coco(images=[{"id": 1, "file_name": "a"}] * 2), "the id 1 stands twice"),
        ("l.json", in_coco(annotations=[{"image_id": 1, "category_id": 1}]), "annotations[0] has no 'bbox'"),
        ("l.json", in_coco(categories=[{"id": 1.0, "name": None}]), "None is no name"),
        ("l.json", in_coco(images=[]), "labels no frame"),
        ("a.xml", "<annotation>", "is not valid XML"),
        ("a.xml", "<annotations/>", "is not a Pascal VOC file"),
        ("a.xml", "<annotation><object><name>red</name></object></annotation>", "an object has no bndbox/xmin"),
        ("a.txt", "0 0.5 0.5 0.1 0.1\n0 0.5 0.5", "line 2: expected `class x y width height`"),
        ("gt.txt", "1,1,0,0,9", "line 1: expected `frame, track"),
        ("gt.txt", "1;1;0,5;0;9;9", "line 1: expected `frame, track"),
        ("gt.txt", "0,1,0,0,9,9", "MOT counts frames from 1"),
        ("l.pdf", "", "holds no labels"),
    ],
)
def test_a_bad_label_file_is_named_with_its_fault(file, text, message, images, tmp_path, model):
    error = refusal("eval", images, "--labels", labels.write(tmp_path / file, text), *model)
    assert message in error and file in error
