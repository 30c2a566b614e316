"""YOLO's kinds of row, and finding the names of its classes."""

import cv2
import numpy as np
import pytest

from jsk_dl_perception import InputError
from support.label_tools import objects_of, read
from support.labels import write

BOX = "0 0.2 0.6 0.2 0.4"
POLYGON = "0 0.1 0.4 0.3 0.5 0.3 0.8 0.15 0.7"
#: Of both, in pixels.
EXTENT = [40, 80, 120, 160]


def read_rows(root, rows, data_yaml=""):
    write(root / "a.txt", "\n".join(rows))
    write(root / "data.yaml", f"names: [cup]\n{data_yaml}")
    return objects_of(read(root))[0]


@pytest.mark.parametrize(
    ("rows", "data_yaml"),
    [
        ([BOX, POLYGON, "0 0.1 0.4 0.3 0.4 0.2 0.8"], ""),
        ([f"{BOX} 0.9", f"{POLYGON} 0.9"], ""),
        ([f"{BOX} 0.9 1", f"{POLYGON} 0.9 7"], ""),
        ([f"{BOX} 0.9 1", f"{BOX} 0.9 2", f"{BOX} 0.9"], ""),
        ([f"{BOX} 0.15 0.5 2 0.25 0.7 1", f"{BOX} 0 0 0 0.25 0.7 1"], ""),
        ([f"{BOX} 0.15 0.5 0.25 0.7", BOX, f"{BOX} 0.15 0.5 0.25 0.7 0.9"], "kpt_shape: [2, 2]"),
        ([f"{BOX} 0.15 0.5 0.93 0.25 0.7 0.41"], "kpt_shape: [2, 3]"),
    ],
)
def test_each_kind_of_row_gives_its_box(rows, data_yaml, tmp_path):
    assert read_rows(tmp_path, rows, data_yaml) == [("cup", EXTENT)] * len(rows)
    assert objects_of(read(tmp_path / "a.txt", ["mug"]))[0] == [("mug", EXTENT)] * len(rows)


@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("keypoints", [1, 2, 4, 17])
def test_poses_without_kpt_shape_are_never_taken_for_polygons(keypoints, dimensions, tmp_path):
    random = np.random.default_rng(keypoints)
    rows = []
    for _ in range(5):
        size = random.uniform(0.05, 0.5, 2)
        centre = random.uniform(size / 2, 1 - size / 2)
        points = centre + size * random.uniform(-0.5, 0.5, (keypoints, 2))
        with_scores = np.column_stack([points, random.uniform(0, 1, keypoints)])
        rows.append(" ".join(map(str, [0, *centre, *size, *with_scores[:, :dimensions].ravel()])))
    with pytest.raises(InputError, match=r"line 1: this may be a box with keypoints .* `kpt_shape: \["):
        read_rows(tmp_path, rows)
    assert len(read_rows(tmp_path, rows, "task: segment")) == 5


def test_one_oriented_box_is_never_taken_for_a_pose(tmp_path):
    random = np.random.default_rng(0)
    for _ in range(100):
        corners = cv2.boxPoints((random.uniform(60, 140, 2), random.uniform(5, 60, 2), random.uniform(0, 360)))
        ((_, box),) = read_rows(tmp_path, [" ".join(map(str, [0, *(corners / (400, 200)).ravel()]))])
        assert box == pytest.approx([*corners.min(axis=0), *corners.max(axis=0)], abs=0.01)


@pytest.mark.parametrize(
    ("rows", "data_yaml", "message"),
    [
        ([POLYGON], "kpt_shape: [17, 3]", r"kpt_shape \[17, 3\] makes 56 numbers a row, but there are 9"),
        ([POLYGON], "kpt_shape: 17", "kpt_shape must be"),
        ([f"{BOX} 0.9 1"], "", "a track's id, or a triangle"),
        (["0 80 120 80 80"], "", "these are pixels"),
        (["0;0,2;0,6;0,2;0,4"], "", "line 1: expected `class x y width height`"),
        (["cup 0.2 0.6 0.2 0.4", BOX], "", "line 1: expected `class x y width height`"),
        ([BOX], "nc: 2", "says nc: 2, but has 1 names"),
    ],
)
def test_rows_that_do_not_fit_are_refused(rows, data_yaml, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path, rows, data_yaml)


@pytest.mark.parametrize(
    ("names_file", "folder", "given"),
    [
        ("data.yaml", "test/labels", "test"),
        ("data.yaml", "test/labels", "test/labels"),
        ("data.yaml", "test/labels", "test/labels/a.txt"),
        ("data.yaml", "labels/val", "labels/val"),
        ("data.yaml", "valid", "valid"),
        ("obj.names", "obj_train_data", "obj_train_data"),
        ("labels/classes.txt", "labels", ""),
        ("valid/_darknet.labels", "valid", ""),
    ],
)
def test_names_are_found_where_tools_put_them(names_file, folder, given, tmp_path):
    write(tmp_path / names_file, "names: [cup]" if names_file.endswith("yaml") else "cup")
    write(tmp_path / folder / "a.txt", BOX)
    labels = read(tmp_path / given)
    assert (objects_of(labels), labels.problems) == ([[("cup", EXTENT)]], [])


def test_names_of_doubtful_origin_are_pointed_out_or_refused(tmp_path):
    for folder in ("monday", "tuesday"):
        write(tmp_path / f"set/{folder}/a.txt", BOX)
    write(tmp_path / "data.yaml", "names: [dog]")
    assert read(tmp_path / "set/monday").names == ["0"]
    assert f"those of {tmp_path}/data.yaml are used" in read(tmp_path / "set").problems[0]
    write(tmp_path / "set/monday/classes.txt", "cup")
    assert read(tmp_path / "set").names == ["cup"]
    write(tmp_path / "set/tuesday/classes.txt", "box")
    with pytest.raises(InputError, match="name different classes"):
        read(tmp_path / "set")
    assert read(tmp_path / "set", ["mug"]).names == ["mug"]


def test_a_bad_data_yaml_further_up_does_not_matter_to_boxes_with_names_of_their_own(tmp_path):
    write(tmp_path / "data.yaml", "names: [")
    write(tmp_path / "set/a.txt", BOX)
    write(tmp_path / "set/classes.txt", "cup")
    assert objects_of(read(tmp_path / "set")) == [[("cup", EXTENT)]]


def test_a_data_yaml_with_only_a_count_or_with_names_from_1(tmp_path):
    write(tmp_path / "labels/a.txt", BOX)
    labels = read(write(tmp_path / "data.yaml", "train: images\nnc: 2"))
    assert (labels.names, labels.lists_classes) == (["0", "1"], False)
    with pytest.raises(InputError, match="starts at 1"):
        read(write(tmp_path / "data.yaml", "train: images\nnames: {1: cup, 2: box}"))
