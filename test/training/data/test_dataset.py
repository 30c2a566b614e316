"""Reading, checking and splits data sets in every layout."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from jsk_dl_perception import InputError
from jsk_dl_perception.images.drawing import class_colour
from jsk_dl_perception.training.data.dataset import read_dataset
from jsk_dl_perception.training.data.hold_out import hold_out
from jsk_dl_perception.training.outputs import draw_preview
from support import bags, shapes
from support.eval_fixtures import lasting_worker, model  # noqa: F401
from support.machine import shared
from support.scoring import command
from support.training import cpu_config
from support.videos import video


def read(data, **given):
    return read_dataset(cpu_config(data, **given))


def objects_by_image(examples):
    """Return each image's rows of x1, y1, x2, y2 and class, by the stem of its file."""
    rows = {}
    for example in examples:
        objects = example.objects
        rows[example.path.stem] = np.column_stack([objects["box"], objects["class_id"]]).round(3).tolist()
    return rows


@pytest.mark.parametrize("layout", ["voc", "coco", "yolo", "darknet", "npy", "png"])
def test_every_format_gives_the_same_examples(layout, tmp_path):
    dataset = read(shapes.write(tmp_path, layout))
    assert objects_by_image(dataset.train + dataset.val) == {
        f"picture{seed}": shapes.picture(seed)[2] for seed in range(10)
    }
    assert (dataset.class_names, len(dataset.val), dataset.problems) == (shapes.NAMES, 2, [])


def test_obj_data_from_another_machine(tmp_path):
    data = shapes.write(tmp_path, "darknet")
    (data.parent / "train.txt").write_text("".join(f"C:\\yolo\\data\\obj\\picture{n}.ppm\r\n" for n in range(4)))
    (data.parent / "val.txt").write_text("/home/robot/data/obj/picture8.ppm\n\n")
    data.write_text(data.read_text() + "valid=/home/robot/data/val.txt\n")
    dataset = read(data)
    assert (len(dataset.train), list(objects_by_image(dataset.val))) == (4, ["picture8"])
    (data.parent / "val.txt").write_text("data/obj/picture88.ppm\n")
    with pytest.raises(InputError, match=r"val\.txt lists 'data/obj/picture88\.ppm', which is no image file"):
        read(data)


def test_split_lists_are_followed_and_the_test_split_stays_unread(tmp_path):
    (tmp_path / "ImageSets/Main").mkdir(parents=True)
    for name, seeds in {"train": range(6), "val": (7, 8), "test": [9]}.items():
        (tmp_path / f"ImageSets/Main/{name}.txt").write_text("".join(f"picture{seed}\n" for seed in seeds))
    (shapes.write(tmp_path) / "Annotations/picture9.xml").write_text("not XML")
    dataset = read(tmp_path)
    assert (len(dataset.train), list(objects_by_image(dataset.val)), dataset.test) == (6, ["picture7", "picture8"], [])
    with pytest.raises(InputError, match=r"picture9\.xml is not valid XML"):
        read(tmp_path, test=tmp_path / "ImageSets/Main/test.txt")


@pytest.mark.parametrize("layout", ["{kind}/{split}", "{split}/{kind}"])
def test_a_folder_that_is_already_split_keeps_its_split(layout, tmp_path):
    for split, seeds in {"train": range(5), "valid": [7], "test": [8, 9]}.items():
        shapes.write(tmp_path / split, "yolo", seeds)
        for kind in ("images", "labels"):
            shutil.copytree(tmp_path / split / kind / "train", tmp_path / "set" / layout.format(kind=kind, split=split))
    shutil.copy(tmp_path / "train/data.yaml", tmp_path / "set")
    dataset = read(tmp_path / "set")
    assert (dataset.class_names, len(dataset.train), list(objects_by_image(dataset.val))) == (
        shapes.NAMES,
        5,
        ["picture7"],
    )


def test_bad_labels_are_listed_and_the_rest_is_used(tmp_path):
    images = shapes.write(tmp_path) / "JPEGImages"
    labels = tmp_path / "Annotations"
    bad = [[9, 9, 10, 10, 0], [200, 0, 220, 9, 0], [100, 100, 170, 110, 1]]
    (labels / "picture0.xml").write_text(shapes.voc_text(bad))
    (labels / "picture1.xml").unlink()
    (images / "picture2.ppm").unlink()
    (images / "picture3.ppm").write_bytes(b"P6 broken")
    # Turned by its tag, but labelled as it is stored.
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(images / "picture4.ppm").save(images / "picture4.JPG", exif=exif)
    (images / "picture4.ppm").unlink()
    dataset = read(tmp_path)
    found = objects_by_image(dataset.train + dataset.val)
    assert sorted(found) == [f"picture{seed}" for seed in (0, 5, 6, 7, 8, 9)]
    assert (found["picture0"], found["picture6"]) == ([[100, 100, 160, 110, 1]], [])
    for message in (
        *("has no area; left out", "lies outside the frame; left out", "reaches outside; clipped", "EXIF rotation"),
        *("picture1.ppm has no usable labels", "picture2.xml: there is no such image", "picture3.ppm (9 bytes) is not"),
    ):
        assert message in "\n".join(dataset.problems)
    dataset = read(tmp_path, unlabelled_is_empty=True)
    assert objects_by_image(dataset.train + dataset.val)["picture1"] == []


def test_classes_are_matched_by_name(tmp_path):
    train = shapes.write(tmp_path / "train")
    val = shapes.write(tmp_path / "val", "coco", [0])
    labels = json.loads((val / "instances.json").read_text())
    labels["categories"] = [{"id": 1, "name": "Block"}, {"id": 2, "name": "cone"}]
    labels["annotations"] = [{"image_id": 0, "category_id": kind, "bbox": [1, 2, 30, 40]} for kind in (2, 1)]
    (val / "instances.json").write_text(json.dumps(labels))
    (train / "Annotations/picture1.xml").write_text(shapes.voc_text([[5, 5, 50, 50, 0]], ["DISC"]))
    dataset = read(train, val=val)
    assert (
        objects_by_image(dataset.val) == {"picture0": [[1, 2, 31, 42, 1]]}
        and "has no class 'cone'" in dataset.problems[0]
    )
    for message in (
        "validation set has no object of disc, DISC",
        "are two classes",
        "1 validation images are training",
    ):
        assert message in "\n".join(dataset.warnings)
    dataset = read(train, val=val, class_map="DISC=disc,cone=disc")
    assert dataset.class_names == shapes.NAMES and [row[4] for row in objects_by_image(dataset.val)["picture0"]] == [
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("data", "given", "message"),
    [
        ("nothing", {}, "nothing: no such folder or file"),
        ("voc", {"dataset_type": "instance"}, "for boxes, give --dataset-type bbox"),
        ("npy", {"dataset_type": "bbox"}, "for its instance maps, give --dataset-type instance"),
        ("voc", {"labels": "npy/SegmentationClass"}, "holds no labels"),
        ("voc", {"labels": "coco/instances.json"}, "no frame has labels: the labels are for picture6.ppm"),
        ("voc", {"val": "coco"}, "the validation set has no object"),
        ("voc", {"val_labels": "coco"}, "--val-labels needs --val"),
        ("coco/instances.json", {}, "give that folder, and a COCO file as its --labels"),
        ("coco/images", {}, "holds no labels; name them with --labels"),
        ("coco", {}, "one labelled image cannot be split"),
        ("bag", {}, "`jsk-dl extract` makes one of a bag"),
        ("voc", {"batch_size": "0"}, "--batch-size must be a whole number from 1"),
    ],
)
def test_a_bad_data_set_is_refused(data, given, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for layout, seeds in {"voc": range(3), "npy": range(3), "coco": [6]}.items():
        shapes.write(Path(layout), layout, seeds)
    bags.ros2(Path("bag"), bags.frames([0]))
    with pytest.raises(InputError, match=message):
        read(data, **given)


def test_extracted_frames_are_split_by_time(tmp_path, spotter):
    bag = bags.ros2(tmp_path / "drive", bags.frames(range(20)))
    command("extract", bag, "-o", tmp_path / "frames", "--model", spotter, "--device", "cpu")
    dataset = read(tmp_path / "frames")
    assert [each.objects["box"].round().tolist() for each in dataset.val] == [[bags.square(n)] for n in range(16, 20)]
    assert dataset.val_origin == "the last fifth of each recording" and "model-labelled" in dataset.warnings[0]


@pytest.mark.parametrize("label_format", ["coco", "voc", "yolo", "labelme"])
def test_each_recording_of_an_extracted_folder_is_split_by_time(label_format, tmp_path, model):  # noqa: F811
    # No file's name tells the order of the frames, or which of the two bags it is from.
    sources = [video(tmp_path / "2024.avi", 10)]
    for robot, first in (("a", 20), ("b", 40)):
        unstamped = [(bags.CAMERA, n + 1, bags.compressed(bags.picture(first + n), 0)) for n in range(15)]
        sources.append(bags.mcap_file(tmp_path / robot / "run", unstamped))
    command("extract", *sources, "-o", tmp_path / "out", "--format", label_format, *model)
    dataset = read(tmp_path / "out")
    held_out = sorted(each.objects["box"][0].round().tolist() for each in dataset.val)
    assert held_out == sorted(bags.square(n) for n in (0, 1, 32, 33, 34, 52, 53, 54))
    assert (len(dataset.train), dataset.problems) == (32, [])


def test_each_recording_and_both_its_cameras_are_cut_at_one_time():
    seconds = [*range(95, 105), *range(5000, 5005)]
    paths = [Path(f"{camera}_{second}_000000000.jpg") for camera in ("cam_1", "cam_2") for second in seconds]
    paths += [Path(f"walk_{number:06d}.jpg") for number in range(0, 100, 10)]
    expected = {path for path in paths if {"103", "104", "5004", "000080", "000090"} & set(path.stem.split("_"))}
    assert hold_out(paths)[0] == expected and len(expected) == 8
    assert [len(hold_out(paths[:count])[0]) for count in (2, 3)] == [1, 1]


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    before = read(shapes.write(tmp_path / "a")).fingerprint()
    assert read(shutil.move(tmp_path / "a", tmp_path / "b")).fingerprint() == before
    (tmp_path / "b/Annotations/picture0.xml").write_text(shapes.voc_text(shapes.picture(0)[2][:1]))
    assert read(tmp_path / "b").fingerprint() != before


def test_the_preview_shows_a_rare_class_first_with_its_box(tmp_path):
    train = shapes.write(tmp_path / "train", seeds=range(40))
    (train / "Annotations/picture20.xml").write_text(shapes.voc_text([[40, 50, 90, 100, 0]], ["../&lt;rare>"]))
    preview = draw_preview(read(train, val=shapes.write(tmp_path / "val", seeds=[50])))
    x, y, width, height = cv2.boundingRect((preview == class_colour(2)).all(axis=2)[150:].astype(np.uint8))
    assert preview.shape[:2] == (4 * 384, 4 * 480)
    assert (x, y, x + width, height) == pytest.approx((120, 0, 270, 150), abs=3)


def test_the_bccd_data_set_is_read_with_its_split_and_its_two_bad_boxes():
    dataset = read(shared("data/bccd"))
    assert (dataset.class_names, len(dataset.train), len(dataset.val)) == (["Platelets", "RBC", "WBC"], 205, 87)
    assert [text.endswith("has no area; left out") for text in dataset.problems] == [True, True]
