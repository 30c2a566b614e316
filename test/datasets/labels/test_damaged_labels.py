"""Every label reader on seeded damage: any bytes give labels or an InputError, in bounded time and memory."""

import base64
import copy
import json
import random
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import yaml

from jsk_dl_perception.datasets.labels.annotations import check_annotations
from jsk_dl_perception.datasets.labels.reading import LabelSource
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.evaluation.inference.run import RunBuilder
from jsk_dl_perception.evaluation.scoring.ground_truth import join_to_frames
from support import bags, shapes
from support.damage import NUMBERS, assert_withstands, damaged_bytes, damaged_fields, damaged_text
from support.label_tools import (
    BRUSH,
    EXPORTS,
    HEIGHT,
    OBJECTS,
    WIDTH,
    coco_file,
    cvat_mot,
    cvat_xml,
    label_studio_task,
    label_studio_voc,
    labelme_file,
    pixels_of,
    read,
    write_json,
)
from support.labels import write

pytestmark = [pytest.mark.extended, pytest.mark.timeout(3600)]
SEEDS = 50


def coco_masks(root):
    masks = [[[10, 10, 30, 10, 20, 40], [50, 50, 60, 50, 60, 60]]]
    masks += [{"size": [HEIGHT, WIDTH], "counts": counts} for counts in ([2030, 6, 194, 5, 77765], "^o16R6OSh[2")]
    return coco_file(root, [{"segmentation": mask} for mask in masks])


def coco_keypoints(root):
    return coco_file(root, [{"keypoints": [110, 90, 2, 0, 0, 0]}], keypoints=["rim", "foot"], sigmas=[0.1, 0.2])


def labelme_shapes(root):
    points = [[10, 10], [30, 40]]
    shapes = [("cup", kind, points, 1) for kind in ("circle", "mask", "polygon", "line")]
    shapes += [("rim", "point", points[:1], 1), ("cup", "oriented_rectangle", [[5, 0], [10, 5], [5, 10], [0, 5]])]
    path = labelme_file(root / "a.json", [*shapes, ("__ignore__", "rectangle", points)])
    content = json.loads(path.read_text())
    content["shapes"][1]["mask"] = base64.b64encode(cv2.imencode(".png", np.eye(31, 21, dtype=np.uint8))[1]).decode()
    return write_json(path, content)


def cvat_shapes(root):
    shapes = """
        <polygon label="cup" points="2,3;20,3;9,30" group_id="1"/>
        <ellipse label="cup" cx="60" cy="50" rx="6" ry="20" rotation="30"/>
        <mask label="cup" rle="3, 190, 7" left="150" top="110" width="10" height="20" group_id="1"/>
        <skeleton label="mug" group_id="1"><points label="rim" points="5,5" outside="0"/></skeleton>
    """
    return cvat_xml(root / "annotations.xml", f'<image name="../a.png" subset="val">{shapes}</image>')


def cvat_skeletons(root):
    points = '<points frame="0" label="rim" points="5,5"/><points frame="0" label="foot" points="9,20"/>'
    inside = f'<track label="mug"><skeleton frame="0">{points}</skeleton></track>'
    beside = f'<track label="mug"><skeleton frame="0"/><track label="rim">{points}</track></track>'
    return cvat_xml(root / "annotations.xml", inside + beside)


def label_studio_shapes(root):
    regions = [
        {"points": [[50, 50], [60, 50], [55, 80]], "polygonlabels": ["box"]},
        {"x": 40, "y": 50, "radiusX": 15, "radiusY": 10, "rotation": 30, "ellipselabels": ["cup"]},
        {"x": 40, "y": 50, "width": 1, "keypointlabels": ["nose"]},
        {"rle": BRUSH, "brushlabels": ["cup"]},
    ]
    return write_json(root / "tasks.json", [label_studio_task("a", regions)])


def yolo_poses(root):
    write(root / "data.yaml", "path: /content/set\nval: [images/a.png, images]\nnc: 1\nroboflow: {version: 1}\n")
    write(root / "labels/a.txt", "0 0.2 0.6 0.2 0.4 0.15 0.5 2 0.25 0.7 1\n" * 2)
    return root / "data.yaml"


def yolo_named_poses(root):
    write(root / "labels/a.txt", "0 0.2 0.6 0.2 0.4 0.15 0.5 0.25 0.7\n")
    return write(root / "data.yaml", "kpt_shape: [2, 2]\nkpt_names: {0: [rim, foot]}\nkpt_oks_sigmas: [0.1, 0.2]\n")


def instance_pngs(root, form="png"):
    write(root / "class_names.txt", "__ignore__\n_background_\ncup\nbox\n")
    ids = np.arange(48).reshape(6, 8) // 16
    shapes.write_maps(root, "a", ids, ids, form)
    return root


def instance_arrays(root):
    return instance_pngs(root, "npy")


def voc_with_maps(root):
    return instance_pngs(label_studio_voc(root))


def topic(root):
    return bags.mcap_file(root / "labels", bags.ground_truth(range(2)))


def damaged_xml(data, seed):
    """Return a document in which one element has another tag, text or attribute, or is removed or repeated."""
    rng = random.Random(seed)
    document = ElementTree.fromstring(data)
    parent, element = rng.choice([(parent, element) for parent in document.iter() for element in parent])
    value = rng.choice([*(number.decode() for number in NUMBERS), "inf", "x", ";", "1,2", "step=0"])
    damage = rng.choice(["tag", "remove", "repeat", "value", "value", "value"])
    if damage == "tag":
        element.tag = rng.choice([each.tag for each in document.iter()])
    elif damage == "remove":
        parent.remove(element)
    elif damage == "repeat":
        rng.choice(list(document.iter())).append(copy.deepcopy(element))
    elif element.attrib:
        element.set(rng.choice(list(element.attrib)), value)
    else:
        element.text = value
    return ElementTree.tostring(document)


def damaged(path, data, seed):
    """Return random bytes, or damage to a file's bytes, to its words, or to its structure."""
    rng = random.Random(seed)
    kind = rng.choice(["random", "bytes", "words", "words", "structure", "structure", "structure"])
    if kind == "random" or not data:
        return rng.randbytes(rng.choice([0, 1, 3, 40, 2000]))
    if kind == "structure" and path.suffix == ".json":
        return json.dumps(damaged_fields(json.loads(data), seed)).encode()
    if kind == "structure" and path.suffix in (".yaml", ".yml"):
        return yaml.safe_dump(damaged_fields(yaml.safe_load(data), seed)).encode()
    if kind == "structure" and path.suffix == ".xml":
        return damaged_xml(data, seed)
    return damaged_bytes(data, seed) if kind == "bytes" else damaged_text(data, seed)


def assert_usable(objects):
    boxes = objects["box"]
    assert np.isfinite(boxes).all() and (boxes[:, 2:] > boxes[:, :2]).all()
    for mask, keypoints, corners in objects[["segmentation", "keypoints", "corners"]]:
        assert mask is None or pixels_of(mask).shape == (HEIGHT, WIDTH)
        assert keypoints is None or (keypoints.shape[1] == 3 and np.isfinite(keypoints).all())
        assert corners is None or (corners.shape == (4, 2) and np.isfinite(corners).all())


SHAPES = [
    *(coco_masks, coco_keypoints, labelme_shapes, cvat_shapes, cvat_skeletons, label_studio_shapes),
    *(yolo_poses, yolo_named_poses, instance_pngs, instance_arrays, voc_with_maps, topic),
]


@pytest.mark.parametrize("export", [*EXPORTS, *SHAPES])
def test_damaged_labels_are_read_or_refused(export, tmp_path):
    source = LabelSource(export(tmp_path))
    good = {path: path.read_bytes() for path in source.files}
    builder = RunBuilder(Recording(tmp_path, "images"))
    for number, stem in enumerate(OBJECTS):
        name = 3 * number + 1 if export is cvat_mot else stem
        builder.append(None, tag=f"{name}.png", size=(WIDTH, HEIGHT))
    run = builder.build()

    def read_damaged(seed):
        path = random.Random(f"file {seed}").choice(list(good))
        path.write_bytes(damaged(path, good[path], seed))
        try:
            labels = read(source.path)
        finally:
            path.write_bytes(good[path])
        # What was read must also get through the steps that follow.
        "".join(labels.names).encode()
        for number in join_to_frames(labels, [run], []):
            frame = labels.frames[number]
            frame.size = None
            assert_usable(check_annotations(frame, labels, (WIDTH, HEIGHT), []))

    # An empty file is read as a pipe is, which reserves 64 MiB.
    assert_withstands(read_damaged, SEEDS, mebibytes=96)


def test_a_png_chunk_that_states_gigabytes_takes_no_memory(tmp_path):
    path = instance_pngs(tmp_path) / "SegmentationObject/a.png"
    head, tag, pixels = path.read_bytes().partition(b"IDAT")

    def read_damaged(seed):
        path.write_bytes(head[:-4] + b"\x7f\0\0\0" + tag + (pixels if seed % 2 else b""))
        read(tmp_path)

    assert_withstands(read_damaged, 2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "0" * 300_000),
        ("a.txt", "0 " * 300_000),
        ("a.txt", '" ' * 300_000 + "x"),
        ("a.txt", "gsd:1\n" + "9 " * 300_000 + "x"),
        ("a.csv", "filename," + ', "' * 100_000),
        ("a.csv", "filename," + "\t" * 300_000 + " " * 300_000),
        ("a.json", '{"shapes"' + " " * 300_000),
        ("a.json", '{"shapes": [], "imagePath": "' + "../" * 100_000 + '"}'),
        ("a.json", '[{"original_width": ' + "[" * 300_000),
        ("a.xml", "<annotations><meta>" + "<a>" * 100_000 + "</a>" * 100_000 + "</meta><track/></annotations>"),
        ("data.yaml", "names: [cup]\ntrain: " + "a/" * 100_000),
        ("data.yaml", "names: [cup]\ntrain: " + "a/../" * 50_000),
    ],
    ids=range(12),
)
def test_long_runs_of_one_character_take_bounded_time(name, text, tmp_path):
    paths = [write(tmp_path / "bad" / name, text), tmp_path / "missing.json", write(tmp_path / "good/a.txt", "")]
    assert_withstands(lambda seed: read(paths[seed % len(paths)]), len(paths), mebibytes=256)
