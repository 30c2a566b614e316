"""Labelled masks: each format's way to save them, and the check that keeps bad ones from pycocotools."""

import base64
import json
import pickle
from itertools import groupby

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

from jsk_dl_perception.datasets.labels.annotations import CROWD, check_annotations
from support import shapes
from support.label_tools import (
    BRUSH,
    HEIGHT,
    WIDTH,
    coco_file,
    cvat_image,
    label_studio_task,
    labelme_file,
    pixels_of,
    read,
    table_of,
    write_json,
)
from support.labels import write
from support.machine import shared

TRIANGLE = [100.0, 80.0, 220.0, 80.0, 150.0, 120.0]
#: Ragged, and set in all four corners.
PATCH = (np.random.default_rng(0).random((6, 9)) < 0.5) | (
    np.outer(np.arange(6) % 5, np.ones(9)) + np.arange(9) % 8 == 0
)


def frame_with(patch, left, top):
    frame = np.zeros((HEIGHT + 20, WIDTH + 20), bool)
    frame[top : top + patch.shape[0], left : left + patch.shape[1]] = patch
    return frame[:HEIGHT, :WIDTH]


def runs_of(values):
    return [0] * int(values[0]) + [len(list(run)) for _, run in groupby(values)]


def compressed(mask):
    rle = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    return rle | {"counts": rle["counts"].decode()}


def masks_of(labels):
    # As they come back from a cluster.
    table = table_of(pickle.loads(pickle.dumps(labels)))
    return [each if each is None else pixels_of(each) for each in table["segmentation"]]


def assert_same(masks, expected):
    assert len(masks) == len(expected)
    assert all(np.array_equal(mask, other) for mask, other in zip(masks, expected, strict=True))


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["coco_val/instances.json", "coco_keypoints.json"])
def test_cocos_own_labels_are_read_as_pycocotools_reads_them(name):
    path = shared(f"data/{name}")
    oracle = COCO(str(path))
    labels = read(path)
    problems = []
    for frame in labels.frames:
        table = check_annotations(frame, labels, frame.size, problems)
        for row, entry in zip(table, oracle.imgToAnns[frame.image_id], strict=True):
            mask = row["segmentation"]
            if isinstance(mask, list):
                mask = coco_masks.merge(coco_masks.frPyObjects(mask, *frame.size[::-1]))
            assert coco_masks.merge([mask]) == oracle.annToRLE(entry)
            assert entry.get("keypoints") == (None if row["keypoints"] is None else row["keypoints"].ravel().tolist())
    assert problems == labels.problems == []


def test_cocos_forms_of_a_mask(tmp_path):
    mask = frame_with(PATCH, WIDTH - 9, HEIGHT - 6) | frame_with(PATCH, 0, 0)
    runs = runs_of(mask.T.ravel())
    with_empty_runs = [*runs[:3], 0, 0, *runs[3:], 0]
    written = [compressed(mask), *({"size": [HEIGHT, WIDTH], "counts": each} for each in (runs, with_empty_runs))]
    written[1] = json.loads(json.dumps(written[1]), parse_int=str)
    entries = [{"segmentation": each, "iscrowd": 1} for each in written]
    entries += [{"segmentation": each} for each in ([TRIANGLE], TRIANGLE, [], [[]], None, {})]
    labels = read(coco_file(tmp_path, entries))
    table = table_of(labels)
    assert table["segmentation"][:3].tolist() == [compressed(mask)] * 3 and set(table["kind"][:3]) == {CROWD}
    assert_same(masks_of(labels)[3:], [pixels_of([TRIANGLE])] * 2 + [None] * 4)
    assert labels.problems == []


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([[1, 2, 3, 4]], "has 4 values"),
        ([[*TRIANGLE, 5]], "has 7 values"),
        ([[float("nan"), *TRIANGLE[1:]]], "not a number"),
        ([[1e12, *TRIANGLE[1:]]], "far outside"),
        ([[10**400, *TRIANGLE[1:]]], "too large"),
        ([[0, 0, 900_000, 0, 0, 9]], "an outline of more than"),
        ([["a"] * 6], "no list of numbers"),
        ("mask.png", "no list of numbers"),
        ({"size": [WIDTH, HEIGHT], "counts": [WIDTH * HEIGHT]}, "its size is [400, 200]"),
        ({"size": [HEIGHT, WIDTH]}, "no list of whole numbers"),
        *(
            ({"size": [HEIGHT, WIDTH], "counts": counts}, message)
            for counts, message in [
                ([5, 5], "do not add up to 400x200"),
                ([-5, WIDTH * HEIGHT + 5], "do not add up"),
                ([2**32, WIDTH * HEIGHT], "do not add up"),
                ([0.5, WIDTH * HEIGHT - 0.5], "whole numbers"),
                (compressed(np.ones((HEIGHT, WIDTH + 1)))["counts"], "do not add up"),
                ("o", "compressed text"),
                ("eJzt 日本", "compressed text"),
                ("o" * 20 + "0", "longer than any frame"),
            ]
        ),
    ],
    ids=range(18),
)
def test_a_bad_mask_is_listed_and_its_box_stays(segmentation, message, tmp_path):
    labels = read(coco_file(tmp_path, [{"segmentation": segmentation}]))
    (row,) = table_of(labels)
    assert (row["box"].tolist(), row["segmentation"]) == ([100, 80, 220, 120], None)
    (problem,) = labels.problems
    assert problem.startswith("a.png: cup at 100, 80, 220, 120 has") and message in problem


def test_a_bad_polygon_leaves_the_objects_other_ones(tmp_path):
    labels = read(coco_file(tmp_path, [{"segmentation": [[1, 2, 3, 4], TRIANGLE]}]))
    assert_same(masks_of(labels), [pixels_of([TRIANGLE])])


def test_yolos_polygons_are_scaled_and_lose_their_score(tmp_path):
    labels = read(write(tmp_path / "a.txt", "0 0.25 0.4 0.55 0.4 0.375 0.6 0.9\n0 0.5 0.5 0.1 0.1"))
    for _ in range(2):
        polygon, box = table_of(labels)
        assert polygon["segmentation"][0] == pytest.approx(TRIANGLE)
    assert polygon["corners"] is box["segmentation"] is None


def test_labelmes_masks(tmp_path):
    triangle = np.reshape(TRIANGLE, (3, 2)).tolist()
    path = labelme_file(
        tmp_path / "a.json",
        [
            ("cup", "mask", [[395, 30], [403, 35]]),
            ("cup", "mask", [[10.2, 29.8], [18.2, 34.8]], 1),
            ("cup", "polygon", triangle, 1),
            ("cup", "rectangle", [[300, 10], [310, 15]], 1),
            ("cup", "polygon", triangle, 2),
            ("cup", "rectangle", [[100, 80], [220, 121]], 2),
            ("cup", "rectangle", [[100, 80], [220, 121]]),
            ("cup", "circle", [[100, 100], [130, 140]]),
        ],
    )
    content = json.loads(path.read_text())
    for shape in content["shapes"][:2]:
        shape["mask"] = base64.b64encode(cv2.imencode(".png", PATCH.astype(np.uint8))[1]).decode()
    *masks, circle = masks_of(read(write_json(path, content)))
    group = frame_with(PATCH, 10, 30) | pixels_of([TRIANGLE]) | frame_with(np.ones((5, 10)), 300, 10)
    assert_same(masks, [frame_with(PATCH, 395, 30), group, pixels_of([TRIANGLE]), None])
    rows, columns = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    assert iou(circle, np.hypot(columns - 100, rows - 100) < 50) > 0.99


def test_cvats_masks(tmp_path):
    rle = ", ".join(map(str, runs_of(PATCH.ravel())))
    shapes = f"""
        <mask label="cup" rle="{rle}" left="150" top="110" width="9" height="6"/>
        <mask label="cup" rle="{rle}" left="150" top="110" width="8" height="5"/>
        <mask label="cup" rle="{rle}" left="150" top="110" width="9" height="60"/>
        <box label="cup" xtl="90" ytl="70" xbr="230" ybr="130" group_id="1"/>
        <box label="cup" xtl="1" ytl="2" xbr="30" ybr="40" group_id="1"/>
        <polygon label="cup" points="100,80;220,80;150,120" group_id="1"/>
        <ellipse label="cup" cx="160" cy="100" rx="90" ry="40" rotation="30"/>
    """
    labels = read(cvat_image(tmp_path, shapes))
    *masks, ellipse = masks_of(labels)
    assert_same(masks, [*[frame_with(PATCH, 150, 110)] * 2, None, pixels_of([TRIANGLE]), None])
    drawn = cv2.ellipse(np.zeros((HEIGHT, WIDTH), np.uint8), (160, 100), (90, 40), 30, 0, 360, 1, -1)
    assert iou(ellipse, drawn > 0) > 0.96
    table_of(labels)
    assert "do not add up to 9x60" in labels.problems[0]


def test_label_studios_masks(tmp_path):
    regions = [
        {"format": "rle", "rle": BRUSH, "brushlabels": ["cup"]},
        {"points": [[25, 40], [55, 40], [37.5, 60]], "polygonlabels": ["cup"]},
    ]
    labels = read(write_json(tmp_path / "tasks.json", [label_studio_task("a", regions)]))
    assert_same(masks_of(labels), [frame_with(np.array([[1, 1, 1], [1, 0, 0]]), 11, 20), pixels_of([TRIANGLE])])
    assert table_of(labels)["box"][0].tolist() == [11, 20, 14, 22]


def test_a_brush_stroke_with_colours_and_a_smooth_edge(tmp_path):
    # The editor saves differing values as one run. These start in the middle of the first pixel.
    values = [9, 255, 200, 30, 9, 40, 200, 30, 9, 180]
    bits = f"{12:032b}{7:05b}{'0011' * 4}" + f"100{1:04b}{200:08b}" + f"000{9:04b}"
    bits += "".join(f"{value:08b}" for value in values)
    region = {"rle": np.packbits(list(map(int, bits))).tolist(), "brushlabels": ["cup"]}
    task = label_studio_task("a", [region | {"original_width": 3, "original_height": 1}])
    labels = read(write_json(tmp_path / "tasks.json", [task]))
    (row,) = check_annotations(labels.frames[0], labels, (3, 1), [])
    assert pixels_of(row["segmentation"]).tolist() == [[True, False, True]]


def instance_map(root):
    ids = frame_with(PATCH, 10, 30) + 2 * frame_with(PATCH, 100, 0)
    ids[100, :5] = -1
    write(root / "class_names.txt", "_background_\ncup\n")
    shapes.write_maps(root, "a", ids, ids.clip(-1, 1), "png")
    return [ids == 1, ids == 2]


def test_an_instance_map_gives_each_instances_pixels(tmp_path):
    expected = instance_map(tmp_path)
    assert_same(masks_of(read(tmp_path)), expected)


def test_vocs_boxes_get_the_instances_of_their_numbers(tmp_path):
    first, _ = instance_map(tmp_path)
    box = (
        "<object><name>cup</name><bndbox><xmin>11</xmin><ymin>31</ymin><xmax>19</xmax><ymax>36</ymax></bndbox></object>"
    )
    write(tmp_path / "Annotations/a.xml", f"<annotation>{box * 2}</annotation>")
    labels = read(tmp_path)
    assert_same(masks_of(labels), [first, None])
    assert "instance 2 is not in the XML file's box" in labels.problems[0]
    write(tmp_path / "SegmentationObject/a.png", "")
    labels = read(tmp_path)
    assert masks_of(labels) == [None, None] and "it is no PNG; its masks are left out" in labels.problems[0]
