"""Labelled keypoints: their names, their order, and which object each belongs to."""

import pytest

from support.label_tools import (
    coco_file,
    cvat_image,
    cvat_xml,
    label_studio_task,
    labelme_file,
    read,
    table_of,
    write_json,
)
from support.labels import write

BOX = "0 0.2 0.6 0.2 0.4"
NOT_LABELLED = [0, 0, 0]


def keypoints_of(labels):
    return [each if each is None else each.round(6).tolist() for each in table_of(labels)["keypoints"]]


def test_cocos_keypoints_names_and_sigmas(tmp_path):
    entries = [{"keypoints": each} for each in ([1.5, 2, 2, 7, 7, 0], [0] * 6, [], [1, 2], [1e9, 2, 2], "x")]
    labels = read(coco_file(tmp_path, entries, keypoints=["rim", "handle"], sigmas=[0.1, 0.2]))
    assert keypoints_of(labels) == [[[1.5, 2, 2], NOT_LABELLED], [NOT_LABELLED] * 2, None, None, None, None]
    assert (labels.keypoint_names, labels.keypoint_sigmas) == (["rim", "handle"], [0.1, 0.2])
    assert len(labels.problems) == 3 and all("has bad keypoints" in problem for problem in labels.problems)


@pytest.mark.parametrize("sigmas", [[0.1], [0.1, 0], [0.1, "x"], 0.1])
def test_bad_sigmas_are_listed(sigmas, tmp_path):
    labels = read(coco_file(tmp_path, [{}], keypoints=["rim", "handle"], sigmas=sigmas))
    assert labels.keypoint_sigmas is None and "must be 2 positive numbers" in labels.problems[0]


@pytest.mark.parametrize(
    ("values", "data_yaml", "second"),
    [
        ("0.15 0.5 2 0.25 0.7 1", "", [100, 140, 1]),
        ("0.15 0.5 2 0.25 0.7 0 0.9 7", "", NOT_LABELLED),
        ("0.15 0.5 2 0.25 0.7 0.4", "kpt_shape: [2, 3]", [100, 140, 1]),
        ("0.15 0.5 2 0 0 0.4 0.9", "kpt_shape: [2, 3]", NOT_LABELLED),
        ("0.15 0.5 0.25 0.7 0.9 7", "kpt_shape: [2, 2]", [100, 140, 2]),
        ("0.15 0.5 0 0", "kpt_shape: [2, 2]", NOT_LABELLED),
        ("0.15 0.5 -1 -1", "kpt_shape: [2, 2]", NOT_LABELLED),
    ],
)
def test_yolos_poses(values, data_yaml, second, tmp_path):
    write(tmp_path / "a.txt", f"{BOX} {values}\n{BOX}")
    write(tmp_path / "data.yaml", f"names: [cup]\n{data_yaml}")
    labels = read(tmp_path)
    assert keypoints_of(labels) == [[[60, 100, 2], second], None]
    assert table_of(labels)["segmentation"].tolist() == [None, None]


def test_data_yaml_names_keypoints_and_gives_their_sigmas(tmp_path):
    write(tmp_path / "a.txt", f"{BOX} 0.15 0.5 0.25 0.7")
    write(tmp_path / "data.yaml", "nc: 1\nkpt_shape: [2, 2]\nkpt_names: {0: [rim, foot]}\nkpt_oks_sigmas: [.1, 2e-1]")
    labels = read(tmp_path)
    assert (labels.keypoint_names, labels.keypoint_sigmas) == (["rim", "foot"], [0.1, 0.2])


def test_labelmes_points_go_to_their_group_or_to_the_one_box_that_holds_them(tmp_path):
    shapes = [
        ("10", "point", [[300, 5]], 7),
        ("cup", "rectangle", [[10, 10], [50, 50]], 7),
        ("cup", "rectangle", [[40, 40], [90, 90]]),
        ("2", "point", [[45, 45]], 7),
        ("2", "point", [[80, 81]]),
        # In both boxes, in none, and a second of its name.
        ("3", "point", [[45, 45]]),
        ("3", "point", [[200, 100]]),
        ("2", "point", [[70, 70]]),
    ]
    labelme_file(tmp_path / "a.json", shapes)
    labelme_file(tmp_path / "b.json", [shapes[1], ("1", "point", [[20, 20]])])
    labels = read(tmp_path)
    assert (labels.names, labels.keypoint_names) == (["cup"], ["1", "2", "10"])
    assert keypoints_of(labels) == [[NOT_LABELLED, [45, 45, 2], [300, 5, 2]], [NOT_LABELLED, [80, 81, 2], NOT_LABELLED]]
    assert "3 of type point" in labels.problems[0]


def test_label_studios_points_go_to_their_parent_or_to_the_one_box_that_holds_them(tmp_path):
    regions = [
        {"x": 15, "y": 15, "width": 0.3, "keypointlabels": ["rim"]},
        {"x": 0, "y": 0, "width": 20, "height": 20, "rectanglelabels": ["cup"]},
        {"x": 10, "y": 10, "width": 20, "height": 20, "rectanglelabels": ["cup"]},
        {"x": 5, "y": 5, "width": 0.3, "keypointlabels": ["foot"]},
    ]
    task = label_studio_task("a", regions)
    results = task["annotations"][0]["result"]
    results[0]["parentID"] = results[2]["id"] = "Xy3"
    labels = read(write_json(tmp_path / "tasks.json", [task]))
    assert keypoints_of(labels) == [[[20, 10, 2], NOT_LABELLED], [NOT_LABELLED, [60, 30, 2]]]
    assert (labels.keypoint_names, labels.problems) == (["foot", "rim"], [])


POINTS = {
    "handle": 'points="50,60" outside="0" occluded="1"',
    "rim": 'points="10,20" outside="0" occluded="0"',
    "foot": 'points="99,99" outside="1" occluded="0"',
}
INSIDE = "".join(f'<points label="{name}" {attributes}/>' for name, attributes in POINTS.items())
AS_TRACKS = "".join(f'<track label="{name}"><points frame="0" {rest}/></track>' for name, rest in POINTS.items())


@pytest.mark.parametrize(
    "body",
    [
        f'<image name="a.png"><skeleton label="mug">{INSIDE}</skeleton></image>',
        f'<track label="mug"><skeleton frame="0">{INSIDE}</skeleton></track>',
        f'<track label="mug"><skeleton frame="0" outside="0"/>{AS_TRACKS}</track>',
    ],
    ids=["image", "track", "older track"],
)
def test_cvats_skeletons_are_the_objects_of_a_file_without_boxes(body, tmp_path):
    meta = "".join(f"<label><name>{name}</name><parent>mug</parent></label>" for name in ("rim", "handle", "foot"))
    labels = read(cvat_xml(tmp_path / "annotations.xml", body, f"<labels>{meta}</labels>"))
    assert keypoints_of(labels) == [[[10, 20, 2], [50, 60, 1], NOT_LABELLED]]
    (row,) = table_of(labels)
    assert (labels.names[row["class_id"]], row["box"].tolist()) == ("mug", [10, 20, 50, 60])
    assert (labels.keypoint_names, labels.problems) == (["rim", "handle", "foot"], [])


def test_among_boxes_cvats_skeletons_and_points_need_a_group(tmp_path):
    shapes = f"""
        <skeleton label="mug" group_id="1">{INSIDE}</skeleton>
        <skeleton label="mug">{INSIDE}</skeleton>
        <box label="cup" xtl="1" ytl="2" xbr="70" ybr="80" group_id="1"/>
        <points label="foot" points="5,6" group_id="2"/>
        <box label="cup" xtl="1" ytl="2" xbr="7" ybr="8" group_id="2"/>
    """
    labels = read(cvat_image(tmp_path, shapes))
    assert keypoints_of(labels) == [[NOT_LABELLED, [50, 60, 1], [10, 20, 2]], [[5, 6, 2], NOT_LABELLED, NOT_LABELLED]]
    assert "mug" not in labels.names and "1 of type skeleton" in labels.problems[0]
