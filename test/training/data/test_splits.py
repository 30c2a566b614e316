"""Training on other tools' exports and on data.yaml, the files that this reads, and resuming an earlier run."""

import json
import shutil
from pathlib import Path

import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.training.data.dataset import read_dataset
from jsk_dl_perception.training.data.splits import find_splits
from support import label_tools as tools
from support import shapes
from support.damage import assert_withstands, damaged_text
from support.label_tools import NAMES, OBJECTS, write_images, write_json
from support.labels import write
from support.scoring import refusal
from support.training import cpu_config


def stems(examples):
    return [example.path.stem for example in examples]


def write_split(root, images, stem):
    write_images(root / images, [stem])
    write(root / images.replace("images", "labels") / f"{stem}.txt", "1 0.5 0.5 0.2 0.2\n")


@pytest.mark.parametrize("export", tools.EXPORTS)
def test_every_export_gives_the_same_examples(export, tmp_path):
    labels = export(tmp_path / "export")
    config = cpu_config(write_images(tmp_path / "photos"), labels=labels, val=tmp_path / "photos", val_labels=labels)
    dataset = read_dataset(config)
    found = [
        [(dataset.class_names[row["class_id"]], row["box"].round(2).tolist()) for row in example.objects]
        for example in dataset.train
    ]
    assert (found, dataset.class_names) == (tools.expected_objects(export), NAMES)


@pytest.mark.parametrize(
    ("place", "text"),
    [
        ("set", "train: images/train\nval: images/val\ntest: images/missing"),
        ("set", "train: ../images/train\nvalidation: ../images/val"),
        ("set", "path: ../datasets/gone\ntrain: images\\train\nval: [images/val/v.png]"),
        ("set", "train: /content/set/images/train\nval: C:\\set\\images\\val"),
        ("set", "path: .\nTrain: train.txt\nValidation: [images/val]"),
        ("configs", "path: ../set\ntrain: [images/train/day, night.txt]\nval: images/val"),
        ("configs/yolo", "path: set\ntrain: images/train\nval: images/val"),
        ("configs", "path: {root}/set\ntrain: images/train\nval: images/val"),
    ],
)
def test_a_data_yaml_names_the_splits(place, text, tmp_path):
    for images, stem in {"images/train/day": "d", "images/train/night": "n", "images/val": "v"}.items():
        write_split(tmp_path / "set", images, stem)
    write(tmp_path / "set/train.txt", "./images/train/day/d.png\ndata/images/train/night/n.png\n")
    write(tmp_path / "set/night.txt", "./images/train/night/n.png\n")
    path = write(tmp_path / place / "kitchen.yaml", text.format(root=tmp_path) + "\nnames: {0: 'no', 1: cup}\n")
    dataset = read_dataset(cpu_config(path))
    assert (stems(dataset.train), stems(dataset.val), dataset.problems) == (["d", "n"], ["v"], [])
    assert (dataset.class_names, dataset.class_counts(dataset.train)) == (["no", "cup"], [0, 2])


def test_roboflows_splits_are_its_own_and_not_those_of_the_folder_above(tmp_path):
    for root, stem in {tmp_path: "other", tmp_path / "set": "own"}.items():
        write_split(root, "train/images", stem)
        write_split(root, "valid/images", stem)
    text = "train: ../train/images\nval: ../valid/images\nnc: 3\nroboflow:\n  version: 1\n"
    dataset = read_dataset(cpu_config(write(tmp_path / "set/data.yaml", text)))
    assert (stems(dataset.train + dataset.val), dataset.class_names) == (["own", "own"], ["0", "1", "2"])


def test_a_validation_set_is_held_out_where_val_repeats_train(tmp_path):
    for stem in "abcde":
        write_split(tmp_path, "images", stem)
    dataset = read_dataset(cpu_config(write(tmp_path / "data.yaml", f"train: images\nval: images\nnames: {NAMES}")))
    assert (len(dataset.train), len(dataset.val)) == (4, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("names: [cup]", "has no `train`"),
        ("train: images\nval: valid/images", "has `val: valid/images`, which is not there"),
        ("train: {a: b}", "which is no path"),
        ("train: images\nnames: [cup]", "class 1 has no name"),
    ],
)
def test_a_bad_data_yaml_is_refused(text, message, tmp_path):
    write_split(tmp_path, "images", "a")
    with pytest.raises(InputError, match=message):
        read_dataset(cpu_config(write(tmp_path / "data.yaml", text)))


@pytest.mark.parametrize("name", ["data.yaml", "obj.data", "list.txt"])
def test_a_damaged_description_of_the_splits_is_read_or_refused(name, tmp_path):
    write_split(tmp_path, "images/train", "a")
    write(tmp_path / "obj.names", "box\ncup")
    write(tmp_path / "list.txt", "./images/train/a.png\nC:\\set\\images\\train\\a.png\n")
    write(tmp_path / "obj.data", "classes = 2\ntrain = data/list.txt\nnames = obj.names\n")
    write(tmp_path / "data.yaml", "path: .\ntrain: [images/train]\nval: list.txt\nnc: 2\nnames: {0: box, 1: cup}\n")
    good = (tmp_path / name).read_bytes()

    def read(seed):
        (tmp_path / name).write_bytes(damaged_text(good, seed))
        splits = find_splits(cpu_config(tmp_path / name))
        assert splits.train.read_labels(splits.class_names).frames

    # An empty file is read as a pipe is, which reserves 64 MiB.
    assert_withstands(read, 40, mebibytes=96)


def test_a_listed_path_through_a_link_opens_what_the_operating_system_would(tmp_path):
    for images in ("near", "far", "far/inner"):
        write_split(tmp_path, images, "x")
    (tmp_path / "near/link").symlink_to(tmp_path / "far/inner")
    config = cpu_config(write(tmp_path / "near/train.txt", "link/../x.png\nlink/x.png\n"))
    assert find_splits(config).train.images == [tmp_path / "far/x.png", tmp_path / "near/link/x.png"]
    (tmp_path / "far/x.png").unlink()
    with pytest.raises(InputError, match="which is no image file"):
        find_splits(config)


@pytest.mark.parametrize("layout", ["voc", "coco", "yolo", "darknet", "npy", "data.yaml", "--truth-names"])
def test_every_file_of_a_data_set_is_listed(layout, tmp_path):
    data = shapes.write(tmp_path, "yolo" if layout in ("data.yaml", "--truth-names") else layout, range(3))
    given = {"truth_names": str(write(tmp_path / "my.names", "a\nb"))} if layout == "--truth-names" else {}
    if layout == "data.yaml":
        write(tmp_path / "list.txt", "".join(f"./images/train/picture{seed}.ppm\n" for seed in range(3)))
        data = write(tmp_path / "data.yaml", f"train: list.txt\nnames: {shapes.NAMES}")
    assert set(find_splits(cpu_config(data, **given)).files) == set(filter(Path.is_file, tmp_path.rglob("*")))


def test_the_command_writes_neither_over_a_data_yamls_files_nor_among_them(tmp_path):
    write_split(tmp_path, "images", "a")
    path = write(tmp_path / "data.yaml", f"train: images\nnames: {NAMES}")
    for target in ("data.yaml", "images/a.png", "labels/a.txt"):
        assert "would be overwritten" in refusal("train", path, "-o", tmp_path / "run", "--json", tmp_path / target)
    assert "would pass for images" in refusal("train", path, "-o", tmp_path / "images/run")


def test_a_run_that_made_a_class_of_the_parent_category_can_be_resumed(tmp_path):
    path = tools.roboflow_coco(write_images(tmp_path / "set")) / "_annotations.coco.json"
    config = cpu_config(path.parent, val=path.parent)
    # Without supercategories, the parent is a class, as it was in that run.
    as_it_was = shutil.copytree(path.parent, tmp_path / "before")
    write(as_it_was / path.name, path.read_text().replace("supercategory", "note"))
    before = read_dataset(cpu_config(as_it_was, val=as_it_was))
    assert (before.class_names, read_dataset(config).class_names) == (["things", *NAMES], NAMES)
    assert read_dataset(config, before.class_names).fingerprint() == before.fingerprint()

    content = json.loads(path.read_text())
    content["categories"].append({"id": 9, "name": "new"})
    content["annotations"].append({"image_id": 0, "category_id": 9, "bbox": [1, 2, 30, 40]})
    write_json(path, content)
    assert read_dataset(config, before.class_names).fingerprint() != before.fingerprint()


def test_a_run_that_had_only_numbers_for_its_classes_can_be_resumed(tmp_path):
    data = write_images(tools.roboflow_darknet(tmp_path) / "train", OBJECTS)
    config = cpu_config(data, val=data)
    (data / "_darknet.labels").rename(tmp_path / "hidden")
    before = read_dataset(config)
    (tmp_path / "hidden").rename(data / "_darknet.labels")
    assert (before.class_names, read_dataset(config).class_names) == (["0", "1"], NAMES)
    assert read_dataset(config, before.class_names).fingerprint() == before.fingerprint()


def test_a_run_that_counted_label_studios_voc_pixels_from_1_keeps_its_boxes(tmp_path):
    write_images(tools.label_studio_voc(tmp_path / "set") / "JPEGImages")
    as_it_was = shutil.copytree(tmp_path / "set", tmp_path / "before")
    for path in as_it_was.glob("Annotations/*"):
        write(path, path.read_text().replace("Label Studio", "a tool"))
    config = cpu_config(tmp_path / "set", val=tmp_path / "set")
    before = read_dataset(cpu_config(as_it_was, val=as_it_was))
    now = read_dataset(config)
    assert before.fingerprint() != now.fingerprint()
    for dataset in (before, now):
        assert read_dataset(config, dataset.class_names, dataset.fingerprint()).fingerprint() == dataset.fingerprint()


def test_dotas_labels_are_found_beside_the_images_and_only_their_boxes_are_kept(tmp_path):
    images = write_images(tools.dota(tmp_path) / "images")
    dataset = read_dataset(cpu_config(images, val=tmp_path))
    for examples in (dataset.train, dataset.val):
        assert examples[0].objects["box"].tolist() == [box for _, box in OBJECTS["a"]]
        assert examples[0].objects["corners"].tolist() == [None, None]
