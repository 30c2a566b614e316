"""The shapes, groups and categories that each tool's own format can hold."""

import json

import cv2
import numpy as np
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.datasets.labels.annotations import DIFFICULT
from support import label_tools as tools
from support.label_tools import (
    HEIGHT,
    WIDTH,
    cvat_image,
    cvat_xml,
    label_studio_task,
    labelme_file,
    objects_of,
    read,
    write_json,
)
from support.labels import write


def coco_with(path, categories, annotations):
    """Write categories of id, name and supercategory, and one image's annotations."""
    entries = [{"image_id": 1, "category_id": 1, "bbox": [100, 80, 120, 40], **each} for each in annotations]
    listed = [dict(zip(("id", "name", "supercategory"), each, strict=True)) for each in categories]
    content = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": entries, "categories": listed}
    return write_json(path / "labels.json", content)


def extent(points):
    return pytest.approx([*np.min(points, axis=0), *np.max(points, axis=0)], abs=0.6)


@pytest.mark.parametrize("angle", [30, 135, 350.5])
def test_rotated_shapes_have_the_extent_that_opencv_draws(angle, tmp_path):
    rectangle = extent(cv2.boxPoints(((160, 100), (120, 40), angle)))
    path = coco_with(tmp_path, [(1, "cup", "")], [{"attributes": {"rotation": angle}}])
    assert objects_of(read(path)) == [[("cup", rectangle)]]

    angle = int(angle)
    corners = cv2.boxPoints(((160, 100), (120, 40), angle))
    ellipse = extent(cv2.ellipse2Poly((160, 100), (60, 20), angle, 0, 360, 1))
    expected = [[("cup", extent(corners)), ("cup", ellipse)]]
    shapes = f'<box label="cup" xtl="100" ytl="80" xbr="220" ybr="120" rotation="{angle}"/>'
    shapes += f'<ellipse label="cup" cx="160" cy="100" rx="60" ry="20" rotation="{angle}"/>'
    assert objects_of(read(cvat_image(tmp_path, shapes))) == expected

    # OpenCV lists the corner that was the upper left one second.
    x, y = (100 * corners[1] / (WIDTH, HEIGHT)).tolist()
    regions = [
        {"x": x, "y": y, "width": 30, "height": 20, "rotation": angle, "rectanglelabels": ["cup"]},
        {"x": 40, "y": 50, "radiusX": 15, "radiusY": 10, "rotation": angle, "ellipselabels": ["cup"]},
    ]
    assert objects_of(read(write_json(tmp_path / "tasks.json", [label_studio_task("a", regions)]))) == expected


def test_a_coco_outline_is_not_rotated_again_and_stands_in_for_an_empty_box(tmp_path):
    outline = {"segmentation": [[100, 80, 220, 80, 150, 120]], "attributes": {"rotation": 90}}
    path = coco_with(tmp_path, [(1, "cup", "")], [outline, outline | {"bbox": []}])
    assert objects_of(read(path)) == [[("cup", [100, 80, 220, 120])] * 2]


def test_cvats_masks_in_coco_are_pointed_out(tmp_path):
    path = coco_with(tmp_path, [(1, "cup", "")], [{"iscrowd": 1}, {"iscrowd": 1, "attributes": {"occluded": False}}])
    (problem,) = read(path).problems
    assert "1 objects are crowds" in problem and "CVAT for images" in problem


@pytest.mark.parametrize(
    ("categories", "used_ids", "category_ids"),
    [
        ([(0, "all", "none"), (1, "cup", "all"), (2, "box", "all")], [1], {"cup": 1, "box": 2}),
        ([(0, "cup", "none"), (1, "cup", "cup")], [1], {"cup": 1}),
        ([(0, "all", "none"), (1, "cup", "all")], [0, 1], {"all": 0, "cup": 1}),
        ([(0, "box", "none"), (1, "cup", "none")], [1], {"box": 0, "cup": 1}),
        ([(0, "person", "person"), (1, "rider", "person")], [1], {"person": 0, "rider": 1}),
        ([(1, "car", ""), (2, "taxi", "car"), (3, "dog", "")], [2], {"car": 1, "taxi": 2, "dog": 3}),
        ([(-1, "__ignore__", None), (0, "_background_", None), (1, "cup", None)], [0, 1], {"cup": 1}),
    ],
)
def test_only_a_parent_without_objects_and_the_background_are_no_classes(categories, used_ids, category_ids, tmp_path):
    labels = read(coco_with(tmp_path, categories, [{"category_id": each} for each in used_ids]))
    assert (labels.names, labels.category_ids) == (list(category_ids), category_ids)
    kept_ids = [each for each in used_ids if each in category_ids.values()]
    assert [category_ids[name] for name, _ in objects_of(labels)[0]] == kept_ids


def test_labelmes_shapes_and_groups(tmp_path):
    shapes = [
        ("__ignore__", "polygon", [[0, 0], [9, 0], [9, 9]]),
        ("cup", "circle", [[50, 60], [53, 64]]),
        ("cup", None, [[10, 10], [30, 12], [20, 40]], 0),
        ("box", "oriented_rectangle", [[5, 0], [10, 5], [5, 10], [0, 5]], 0),
        ("cup", "rectangle", [[90, 50], [70, 30]], 0),
        ("cup", "mask", [[100, 100], [109, 119]], 1),
        ("nose", "point", [[20, 20]], 0),
        ("lane", "linestrip", [[0, 0], [9, 9], [20, 40]]),
    ]
    labels = read(labelme_file(tmp_path / "a.json", shapes))
    assert objects_of(labels) == [
        [("cup", [45, 55, 55, 65]), ("cup", [10, 10, 90, 50]), ("box", [0, 0, 10, 10]), ("cup", [100, 100, 110, 120])]
    ]
    assert labels.names == ["cup", "box"]
    assert "__ignore__ is no class" in labels.problems[0]
    assert "1 of type point, 1 of type linestrip" in labels.problems[1]


def test_labelmes_flag_for_a_difficult_object(tmp_path):
    shape = {"label": "cup", "points": [[1, 1], [9, 1], [9, 9]], "flags": {"difficult": True}}
    path = write_json(tmp_path / "a.json", {"shapes": [shape], "imagePath": "a.png"})
    assert read(path).frames[0].objects["kind"].tolist() == [DIFFICULT]


def test_a_labelme_file_belongs_to_its_namesake_and_else_to_its_image_path(tmp_path):
    tools.write_images(tmp_path, ["new", "old", "images/photo"])
    labelme_file(tmp_path / "new.json", [], imagePath="old.png")
    labelme_file(tmp_path / "labels/second_try.json", [], imagePath="..\\images\\photo.png")
    labelme_file(tmp_path / "labels/x.json", [], imagePath="C:\\Users\\me\\x.png")
    paths = [str(tmp_path / name) for name in ("images/photo.png", "labels/x.json", "new.png")]
    assert [frame.path for frame in read(tmp_path).frames] == paths


def test_a_damaged_labelme_file_is_not_passed_over_in_silence(tmp_path):
    path = tools.labelme_json(tmp_path) / "b.json"
    path.write_text(path.read_text()[:-9])
    with pytest.raises(InputError, match=r"b\.json is not valid JSON"):
        read(tmp_path)
    path.write_text("")
    assert "b.json is not valid JSON" in read(tmp_path).problems[0]


def test_cvats_shapes_and_groups(tmp_path):
    cuboid = " ".join(
        f'x{corner}{face}="{x + 5 * face}" y{corner}{face}="{y - 5 * face}"'
        for corner, x, y in [("tl", 10, 20), ("bl", 10, 50), ("tr", 40, 20), ("br", 40, 50)]
        for face in (1, 2)
    )
    shapes = f"""
        <cuboid label="cup" {cuboid}/>
        <box label="cup" xtl="1" ytl="2" xbr="30" ybr="40" group_id="1"/>
        <polygon label="cup" points="2,3;20,3;9,30" group_id="1"/>
        <polygon label="cup" points="100,100;120,100;110,130" group_id="2"/>
        <mask label="cup" rle="0, 200" left="150" top="110" width="10" height="20" group_id="2"/>
        <skeleton label="body"><points label="nose" points="5,5"/></skeleton>
    """
    labels = read(cvat_image(tmp_path, shapes))
    assert objects_of(labels) == [[("cup", [15, 10, 50, 45]), ("cup", [1, 2, 30, 40]), ("cup", [100, 100, 160, 130])]]
    assert "1 of type skeleton" in labels.problems[0]


def test_a_cvat_video_labels_the_frames_that_its_task_showed(tmp_path):
    meta = "<start_frame>4</start_frame><stop_frame>11</stop_frame><frame_filter>step=3</frame_filter>"
    track = '<track label="cup"><box frame="7" outside="0" xtl="1" ytl="2" xbr="3" ybr="4"/></track>'
    frames = read(cvat_xml(tmp_path / "annotations.xml", track, meta)).frames
    assert [(frame.index, len(frame.objects)) for frame in frames] == [(4, 0), (7, 1), (10, 0)]


def test_frames_that_a_visible_track_passes_over_are_not_taken_as_empty(tmp_path):
    outside_by_frame = {1: 0, 4: 1, 6: 0}
    boxes = "".join(
        f'<box frame="{frame}" outside="{outside}" xtl="1" ytl="2" xbr="3" ybr="4"/>'
        for frame, outside in outside_by_frame.items()
    )
    labels = read(cvat_xml(tmp_path / "a.xml", f'<track label="cup">{boxes}</track>', "<stop_frame>6</stop_frame>"))
    assert [(frame.index, len(frame.objects)) for frame in labels.frames] == [(0, 0), (1, 1), (4, 0), (5, 0), (6, 1)]
    assert "passes over 2 frames" in labels.problems[0]


def test_which_of_label_studios_annotations_count(tmp_path):
    box = {"x": 10, "y": 10, "width": 10, "height": 10}
    polygon = {"points": [[50, 50], [60, 50], [55, 80]], "polygonlabels": ["box"]}
    # With separate tools for the shape, its class and a choice, the shape is saved three times.
    latest = [box, box | {"labels": ["cup"]}, box | {"choices": ["dirty"]}, polygon]
    tasks = [
        label_studio_task("a", latest, created_at="2025-02-01"),
        label_studio_task("a", [polygon], created_at="2025-01-01"),
        label_studio_task("skipped", [], was_cancelled=True),
        label_studio_task("predicted", []) | {"annotations": [], "predictions": [{"result": [{"value": polygon}]}]},
        label_studio_task("unnamed", [box]),
    ]
    labels = read(write_json(tmp_path / "tasks.json", tasks))
    assert objects_of(labels) == [[("cup", [40, 20, 80, 40]), ("box", [200, 100, 240, 160])], []]
    messages = ["several annotations", "no submitted annotation", "no submitted annotation", "without a label"]
    assert all(message in problem for message, problem in zip(messages, labels.problems, strict=True))


def tasks_text(region):
    return json.dumps([label_studio_task("a", [region])])


def labelme_text(shape_type):
    return json.dumps({"shapes": [{"label": "cup", "shape_type": shape_type, "points": [[1, 2]]}], "imagePath": "a"})


TITLES = "filename,class,xmin,ymin,xmax,ymax\n"
TWO_TASKS = "<meta><project><tasks><task/><task/></tasks></project></meta>"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", labelme_text("star"), r"shapes\[0\] cannot be read: the shape_type 'star' is unknown"),
        ("a.json", labelme_text("point"), "has only shapes without a box"),
        ("a.json", tasks_text({"format": "rle", "rle": [0], "brushlabels": ["cup"]}), "Brush labels to COCO"),
        ("a.json", tasks_text({"sequence": [], "labels": ["cup"]}), "a video's tracks are not read"),
        ("a.xml", f"<annotations>{TWO_TASKS}<track/></annotations>", "export each task"),
        ("a.xml", "<annotations><meta><stop_frame>9999999</stop_frame></meta><track/></annotations>", "limit"),
        ("a.xml", '<annotations><image name="a"><box label="cup"/></image></annotations>', "image 1 has no 'xtl'"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY x "y">]><annotation/>', "declares XML entities"),
        ("a.csv", TITLES + "a.png,cup,1,2,3\n", "line 2 has no 'ymax'"),
        ("a.csv", TITLES + "a.png,cup,1,5,2,30,40\n", "line 2: there are more cells"),
        ("a.csv", TITLES + "a.png,cup,0.1,0.2,0.3,0.4\n", "must be in pixels"),
    ],
    ids=range(11),
)
def test_what_cannot_be_read_is_named(name, text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / name, text))
