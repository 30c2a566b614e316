"""What holds for the export of every labelling tool: its objects, its files, and other ways of saving it."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.datasets.labels.reading import LabelSource
from support import bags, shapes
from support import label_tools as tools
from support.label_tools import EXPORTS, NAMES, expected_objects, objects_of, read, write_json
from support.labels import write


def instance_maps(root):
    write(root / "class_names.txt", "_background_\ncup\n")
    shapes.write_maps(root, "a", np.ones((2, 2)), np.ones((2, 2)), "png")
    return root


@pytest.mark.parametrize("export", EXPORTS)
def test_every_export_gives_the_same_objects(export, tmp_path):
    labels = read(export(tmp_path))
    assert objects_of(labels) == expected_objects(export)
    assert (sorted(labels.names), labels.problems) == (NAMES, [])


@pytest.mark.parametrize("export", EXPORTS)
def test_unrelated_files_change_nothing_and_are_no_inputs(export, tmp_path):
    source = LabelSource(export(tmp_path))
    inputs = source.files
    folder = source.path if source.path.is_dir() else tmp_path
    write_json(folder / "0_scores.json", {"format_version": 1, "images": {"train": 3}, "labels": {"problems": []}})
    write_json(folder / "0_found.json", [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 0.5}])
    write(folder / "0_classes.csv", "name,objects,AP\ncup,2,0.5\n")
    write(folder / "0_model.yaml", "weights: model.onnx\nlabel_names: [dog]\n")
    labels = read(source.path)
    assert (objects_of(labels), labels.problems, source.files) == (expected_objects(export), [], inputs)


@pytest.mark.parametrize("export", [*EXPORTS, instance_maps])
def test_the_listed_files_are_all_that_the_result_depends_on(export, tmp_path):
    source = LabelSource(export(tmp_path))
    before = read(source.path)
    listed = source.files
    assert all(map(Path.is_file, listed))
    for file in list(tmp_path.rglob("*")):
        if file.is_file() and file not in listed:
            file.unlink()
    assert repr(read(source.path)) == repr(before)


@pytest.mark.parametrize("export", EXPORTS)
def test_a_huge_file_is_refused_by_its_size(export, tmp_path):
    source = LabelSource(export(tmp_path))
    # A YAML file under any other name than data.yaml may be unrelated, and is passed over unread.
    for file in (file for file in source.files if file.suffix != ".yml"):
        good = file.read_bytes()
        with file.open("ab") as opened:
            opened.truncate(3 << 30)
        with pytest.raises(InputError, match=rf"{re.escape(file.name)} is larger than the limit"):
            read(source.path)
        file.write_bytes(good)


def test_a_huge_map_is_refused_by_its_size(tmp_path):
    maps = instance_maps(tmp_path) / "SegmentationObject"
    os.truncate(maps / "a.png", 3 << 30)
    with pytest.raises(InputError, match="larger than the limit"):
        read(tmp_path)
    np.lib.format.open_memmap(maps / "a.npy", "w+", "u1", (1 << 15, 1 << 15))
    with pytest.raises(InputError, match="32768x32768; the limit"):
        read(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("export", EXPORTS)
def test_files_that_windows_has_saved_read_the_same(export, encoding, tmp_path):
    path = export(tmp_path)
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        text = file.read_text()
        if file.suffix in (".txt", ".yaml", ".yml", ".data"):
            text = text.replace("/", "\\")
        file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    labels = read(path)
    assert (objects_of(labels), labels.problems) == (expected_objects(export), [])


@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize(
    "export", [tools.roboflow_csv, tools.cvat_mot, tools.roboflow_darknet, tools.roboflow_yolo, tools.cvat_pose]
)
def test_tables_that_a_spreadsheet_has_saved_read_the_same(export, separator, quote, tmp_path):
    path = export(tmp_path)
    for file in LabelSource(path).files:
        if file.stem in ("a", "b", "c", "gt", "_annotations", "Train"):
            lines = [*file.read_text().split("\n"), ""]
            rows = [line.split(",") if "," in line else line.split() for line in lines]
            padded = [[f"{quote}{cell}{quote}" for cell in row + [""] * (20 - len(row))] for row in rows]
            file.write_text("".join(separator.join(row) + "\r\n" for row in padded))
    labels = read(path)
    assert (objects_of(labels), labels.problems) == (expected_objects(export), [])


def test_a_table_in_a_local_encoding_is_named_with_that_cause(tmp_path):
    path = tools.roboflow_csv(tmp_path) / "_annotations.csv"
    path.write_bytes(path.read_text().encode("shift_jis"))
    with pytest.raises(InputError, match=r"_annotations\.csv is not UTF-8"):
        read(tmp_path)


def test_a_result_beside_a_bag_does_not_hide_it(tmp_path):
    bags.mcap_file(tmp_path / "truth", bags.ground_truth(range(2)))
    write_json(tmp_path / "scores.json", {"metrics": {}})
    assert read(tmp_path).format == "topic"


def test_both_encodings_of_an_accent_are_one_class(tmp_path):
    shapes = [(name, "rectangle", [[1, 1], [9, 9]]) for name in ("caf\u00e9", "cafe\u0301")]
    assert read(tools.labelme_file(tmp_path / "a.json", shapes)).names == ["caf\u00e9"]


def test_linked_subfolders_are_read(tmp_path):
    tools.labelme_json(tmp_path / "elsewhere")
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/day").symlink_to(tmp_path / "elsewhere")
    assert objects_of(read(tmp_path / "labels")) == expected_objects(tools.labelme_json)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("default.json", json.dumps({"categories": {}, "items": [{"id": "a", "annotations": []}]})),
        ("_annotations.txt", "a.png 40,20,120,60,1 200,100,240,180,0\n"),
        ("label_2/a.txt", "cup 0 0 -1 40 20 120 60 -1 -1 -1 -1 -1 -1 -1\n"),
        ("_classes.csv", "filename, cup, box\na.png, 1, 0\n"),
        ("a.xml", "<annotation><object><name>cup</name><polygon><pt><x>1</x></pt></polygon></object></annotation>"),
        ("SegmentationObject/a.png", ""),
        ("train.tfrecord", ""),
    ],
)
def test_another_format_is_refused_with_the_export_to_choose(name, text, tmp_path):
    write(tmp_path / name, text)
    with pytest.raises(InputError, match="choose the export COCO, Pascal VOC or YOLO"):
        read(tmp_path)
