"""Joining labels to frames that a tool has renamed or numbered, and whole exports through `jsk-dl eval`."""

import json

import pytest

from jsk_dl_perception.datasets.labels.annotations import Annotations, Labels, annotation_table
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.evaluation.inference.run import RunBuilder
from jsk_dl_perception.evaluation.scoring.ground_truth import join_to_frames
from support import bags, shapes
from support.bags import picture, square
from support.label_tools import write_json
from support.labels import coco, folder_of, voc, write, yolo
from support.scoring import result_of, tp_fn_fp
from support.spotter import NAMES

HASH = "0123456789abcdef" * 2


def join(labels, images, folder):
    """Return the image that each of the labels' frames is joined to or None, and the problems."""
    builder = RunBuilder(Recording(folder, "images"))
    for image in images:
        builder.append(None, tag=image, size=(1, 1))
    problems = []
    joined = join_to_frames(labels, [builder.build()], problems)
    return [images[joined[number][1]] if number in joined else None for number in range(len(labels.frames))], problems


def named(*paths):
    return Labels("labels", "yolo", [Annotations(annotation_table([]), path) for path in paths])


@pytest.mark.parametrize(
    ("label", "image"),
    [
        ("5f3a9c1e-a.txt", "a.png"),
        ("images\\0c1d2e3f__5f3a9c1e-a.png", "a.png"),
        ("/data/upload/3/5f3a9c1e-IMG_1_2.jpg", "IMG 1 (2).jpg"),
        ("/data/local-files/?d=day%5C%E7%8C%AB.png", "猫.png"),
        ("https://storage.example/set/a.png?expires=1", "a.png"),
        (f"a_png.rf.{HASH}.txt", "a.png"),
        (f"1700000000-100000000_JPG.rf.{HASH}.jpg", "1700000000.100000000.JPG"),
        (f"5f3a9c1e-a_png_jpg.rf.{HASH}.txt", "a_png.jpg"),
        (f"5f3a9c1e-a_png.rf.{HASH}.txt", f"a_png.rf.{HASH}.jpg"),
        (f"5f3a9c1e-a_png.rf.{HASH}.txt", "5f3a9c1e-a.png"),
    ],
)
def test_a_renamed_label_finds_its_frame(label, image, tmp_path):
    assert join(named(label), ["other.png", image], tmp_path) == ([image], [])


@pytest.mark.parametrize(
    ("labels", "images", "joined", "doubts"),
    [
        # Roboflow's augmented copies of one image.
        ([f"a_png.rf.{HASH}.txt", f"a_png.rf.{HASH[::-1]}.txt"], ["a.png"], [None, None], 2),
        (["5f3a9c1e-a.txt"], ["day/a.png", "night/a.png"], [None], 1),
        (["a.txt", "5f3a9c1e-a.txt"], ["a.png"], ["a.png", None], 1),
        (["5f3a9c1e-a.txt"], ["a.png", "5f3a9c1e-a.png"], ["5f3a9c1e-a.png"], 0),
        ([f"a_png.rf.{HASH}.txt"], [f"a_png.rf.{HASH[::-1]}.jpg"], [None], 0),
        (["20250131-0001.txt"], ["0001.png"], [None], 0),
        (["train/labels/a.txt", "test/labels/b.txt"], ["test/images/a.png"], [None, None], 0),
        (["labels/train/a.txt"], ["test/a.png"], ["test/a.png"], 0),
    ],
)
def test_a_label_that_may_be_another_images_is_not_joined(labels, images, joined, doubts, tmp_path):
    found, problems = join(named(*labels), images, tmp_path)
    assert (found, len(problems)) == (joined, doubts)


@pytest.mark.parametrize(
    ("name", "files", "rows", "joined", "is_doubted"),
    [
        ("{:06d}", [1, 4, 7, 10], [1, 4, 7, 10], [1, 4, 7, 10], False),
        ("{:06d}", [101, 102], [101, 102], [101, 102], False),
        ("{:06d}", [0, 3, 6], [1, 4, 7], [0, 3, 6], False),
        ("frame_{:06d}", [30, 60], [31, 61], [30, 60], False),
        ("frame_{:06d}", [30, 60], [30, 60], [30, 60], False),
        ("{:06d}", [1, 3], [1, 2, 3], [1, None, 3], True),
        ("{:06d}", [1, 4, 7, 10], [1, 4], [1, 4], True),
        # These are joined by position.
        ("{:06d}", [0, 1, 2], [1, 2], [0, 1], False),
        ("{}", [1700000000100, 1700000000200], [1, 2, 3], [1700000000100, 1700000000200, None], False),
        ("{}.000000002", [1700000001, 1700000002], [2], [1700000002], False),
        ("{:06d}", [101, 102], [1, 2], [101, 102], False),
        ("{:06d}", [1, 4, 7, 10], [1, 2, 3, 4], [1, 4, 7, 10], True),
        ("IMG_{:04d}", [2, 3, 4], [2, 3], [3, 4], True),
    ],
)
def test_mot_rows_go_by_the_files_numbers_where_those_are_frame_numbers(
    name, files, rows, joined, is_doubted, tmp_path
):
    def image(number):
        return None if number is None else name.format(number) + ".jpg"

    labels = Labels("gt.txt", "mot", [Annotations(annotation_table([]), index=row - 1) for row in rows])
    found, problems = join(labels, list(map(image, files)), tmp_path)
    assert (found, bool(problems)) == (list(map(image, joined)), is_doubted)


def test_renamed_labels_are_scored_on_a_bag(tmp_path, model):
    bag = bags.humble(tmp_path / "run", bags.frames([1, 2]))
    names = ["5f3a9c1e-camera_image_1700000000_100000000.png", f"camera_image_1700000000_200000000_png.rf.{HASH}.jpg"]
    labels = yolo(tmp_path / "labels", {name: [("red", square(n))] for n, name in enumerate(names, 1)})
    assert tp_fn_fp(result_of("eval", bag, "--labels", labels, *model)) == [2, 0, 0]


def test_a_data_yaml_labels_each_of_its_splits(tmp_path, model):
    for number, split in enumerate(("train", "valid")):
        folder_of(tmp_path / split / "images", {"a.png": picture(number)})
        yolo(tmp_path / split / "labels", {"a.png": [("red", square(number))]}, listed=False)
    path = write(tmp_path / "data.yaml", f"train: ../train/images\nval: ../valid/images\nnames: {list(NAMES[::-1])}")
    assert tp_fn_fp(result_of("eval", tmp_path / "valid", "--labels", path, *model)) == [1, 0, 0]
    assert tp_fn_fp(result_of("eval", tmp_path, "--labels", path, *model)) == [2, 0, 0]


@pytest.mark.parametrize("kind", ["boxes", "maps"])
def test_labelmes_voc_folder_is_scored_on_its_photos_and_not_on_its_other_pictures(kind, tmp_path, model):
    folder_of(tmp_path, {"JPEGImages/a.png": picture(1), "AnnotationsVisualization/a.png": picture(9)})
    write(tmp_path / "class_names.txt", "_background_\nred")
    if kind == "boxes":
        voc(tmp_path / "Annotations", {"a.png": [("red", square(1))]})
    else:
        left, top, right, bottom = square(1)
        ids = 0 * picture(1)[..., 0]
        ids[top:bottom, left:right] = 1
        shapes.write_maps(tmp_path, "a", ids, ids, "png")
    assert tp_fn_fp(result_of("eval", tmp_path, "--labels", tmp_path, *model)) == [1, 0, 0]


def test_a_path_through_a_link_names_what_the_operating_system_would_open(tmp_path, model):
    folder_of(tmp_path, {"far/x.png": picture(1), "far/inner/y.png": picture(5), "near/x.png": picture(9)})
    (tmp_path / "near/link").symlink_to(tmp_path / "far/inner")
    labels = coco(tmp_path / "near/labels", {"link/../x.png": [("red", square(1))]})
    assert tp_fn_fp(result_of("eval", tmp_path, "--labels", labels, *model)) == [1, 0, 0]


def test_saved_results_have_the_id_of_the_class_and_not_of_its_parent(tmp_path, model):
    images = folder_of(tmp_path / "images", {"a.png": picture(1)})
    content = json.loads(coco(tmp_path / "labels", {"a.png": [("red", square(1))]}, ["red"]).read_text())
    content["categories"] = [
        {"id": 0, "name": "red", "supercategory": "none"},
        {"id": 90, "name": "red", "supercategory": "red"},
    ]
    labels = write_json(tmp_path / "labels.json", content)
    result_of("eval", images, "--labels", labels, *model, "--save-coco", tmp_path / "found.json")
    assert {entry["category_id"] for entry in json.loads((tmp_path / "found.json").read_text())} == {90}
