"""Labelled oriented boxes: DOTA's text, and the corners in the other formats."""

import math

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detections, InputError
from jsk_dl_perception.datasets.labels.annotations import DIFFICULT, NORMAL, Annotation, annotation_table
from jsk_dl_perception.datasets.labels.topic import message_from_detections, message_from_ground_truth
from support import bags
from support import label_tools as tools
from support.label_tools import HEIGHT, WIDTH, coco_file, cvat_image, objects_of, read, table_of, write_json
from support.labels import write
from support.machine import shared

#: Of a box at 100, 80, 220, 120 that is turned by 30 degrees. OpenCV lists the one that was the upper left second.
CORNERS = np.roll(cv2.boxPoints(((160, 100), (120, 40), 30)), -1, axis=0).astype(float)
ROW = "40 20 120 20 120 60 40 60"


def text_of(points):
    return " ".join(map(str, points.ravel().tolist()))


def label_studio(root):
    x, y = (100 * CORNERS[0] / (WIDTH, HEIGHT)).tolist()
    region = {"x": x, "y": y, "width": 30, "height": 20, "rotation": 30, "rectanglelabels": ["cup"]}
    return write_json(root / "tasks.json", [tools.label_studio_task("a", [region])])


def voc(root):
    edges = "<bndbox><xmin>100</xmin><ymin>80</ymin><xmax>220</xmax><ymax>120</ymax></bndbox>"
    rotation = "<attributes><attribute><name>rotation</name><value>30</value></attribute></attributes>"
    return write(root / "a.xml", f"<annotation><object><name>cup</name>{edges}{rotation}</object></annotation>")


@pytest.mark.parametrize(
    "export",
    [
        lambda root: coco_file(root, [{"attributes": {"rotation": 30}}]),
        lambda root: coco_file(root, [{"segmentation": [CORNERS.ravel().tolist()]}]),
        lambda root: cvat_image(root, '<box label="cup" xtl="100" ytl="80" xbr="220" ybr="120" rotation="30"/>'),
        lambda root: tools.labelme_file(root / "a.json", [("cup", "oriented_rectangle", CORNERS.tolist())]),
        lambda root: write(root / "a.txt", f"0 {text_of(CORNERS / (WIDTH, HEIGHT))} 0.9"),
        lambda root: write(root / "a.txt", f"0 {text_of(CORNERS[[0, 1, 2, 3, 0]] / (WIDTH, HEIGHT))}"),
        lambda root: write(root / "a.txt", f"{text_of(CORNERS)} cup 0"),
        label_studio,
        voc,
    ],
    ids=["cvat coco", "coco", "cvat", "labelme", "yolo", "closed yolo", "dota", "label studio", "cvat voc"],
)
def test_every_format_gives_the_corners_that_opencv_computes(export, tmp_path):
    (row,) = table_of(read(export(tmp_path)))
    assert row["corners"] == pytest.approx(CORNERS, abs=1e-3)


def test_upright_boxes_and_the_quadrilaterals_among_other_polygons_have_no_corners(tmp_path):
    polygons = [{"segmentation": [each.ravel().tolist()]} for each in (CORNERS, CORNERS[:3])]
    labels = read(coco_file(tmp_path, [{"attributes": {"rotation": 0.0}}, *polygons]))
    assert table_of(labels)["corners"].tolist() == [None] * 3


def test_dotas_own_file():
    path = shared("data/aerial/P1888.txt")
    for given in (path, path.parent):
        labels = read(given)
        corners = np.array(labels.frames[0].objects["corners"].tolist())
        assert np.array_equal(corners.reshape(64, 8), np.loadtxt(path, skiprows=2, usecols=range(8)))
        assert (labels.format, labels.names, labels.problems) == ("dota", ["small-vehicle", "large-vehicle"], [])


def test_dotas_flags_names_and_folders(tmp_path):
    write(tmp_path / "train/labelTxt/a.txt", "")
    write(tmp_path / "train/labelTxt/b.txt", f"{ROW} cup 1\n{ROW} cup\n{ROW} 2 door car 2\n{ROW} 2 door car 0")
    write(tmp_path / "val/labelTxt/c.txt", "")
    write(tmp_path / "train.txt", "train/images/a.png\n")
    labels = read(tmp_path)
    assert [len(frame.objects) for frame in labels.frames] == [0, 4, 0]
    assert labels.frames[1].objects["kind"].tolist() == [DIFFICULT, NORMAL, DIFFICULT, NORMAL]
    assert (labels.names, labels.problems) == (["cup", "2 door car"], [])


def test_a_class_by_number_is_dotas_only_in_its_folder_and_in_pixels(tmp_path):
    path = write(tmp_path / "labelTxt/a.txt", f"{ROW} 1 0")
    assert objects_of(read(path, ["box", "cup"])) == [[("cup", [40, 20, 120, 60])]]
    assert read(write(path, "7 0.1 0.1 0.3 0.1 0.3 0.3 0.1 0 0")).format == "yolo"
    assert read(write(tmp_path / "a.txt", f"{ROW} 1 0")).format == "mot"


@pytest.mark.parametrize("row", ["40 20 120 60 cup 0", ROW, f"{ROW} cup 0.93", f"{ROW} 0.5 0"])
def test_a_bad_dota_row_is_named(row, tmp_path):
    with pytest.raises(InputError, match="line 1: expected DOTA's"):
        read(write(tmp_path / "a.txt", f"{row}\n{ROW} cup 0"))


def through_a_bag(root, message):
    return table_of(read(bags.mcap_file(root / "run", [("/labels", 1, message)])))


def test_a_topics_theta_is_counter_clockwise(tmp_path):
    box = np.float32([[*CORNERS.min(axis=0), *CORNERS.max(axis=0)]])
    oriented = np.float32([[160, 100, 120, 40, math.radians(30)]])
    found = Detections(box, np.float32([1]), np.int32([0]), ["cup"], oriented_boxes=oriented)
    message = message_from_detections(found, 1, "camera")
    assert message.detections[0].bbox.center.theta == pytest.approx(-math.radians(30))
    (row,) = through_a_bag(tmp_path, message)
    assert row["corners"] == pytest.approx(CORNERS, abs=1e-3) and row["box"] == pytest.approx(box[0], abs=1e-3)


def test_ground_truth_keeps_its_boxes_and_corners_in_a_topic(tmp_path):
    shapes = [CORNERS, CORNERS + np.eye(4, 2), CORNERS[::-1]]
    objects = [Annotation((*each.min(axis=0), *each.max(axis=0)), 0, corners=each) for each in shapes]
    written = annotation_table([*objects, Annotation((1, 2, 3, 4), 0)])
    message = message_from_ground_truth(written, ["cup"], 1, "camera")
    assert message.detections[0].bbox.size_x == pytest.approx(120)
    table = through_a_bag(tmp_path, message)
    assert table["box"] == pytest.approx(written["box"], abs=1e-3)
    assert np.stack(table["corners"][:3]) == pytest.approx(np.stack(shapes), abs=1e-3) and table["corners"][3] is None
