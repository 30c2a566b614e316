"""Class and instance maps as labels."""

import shutil

import cv2
import numpy as np
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.datasets.labels.reading import LabelSource, read_labels
from support import shapes
from support.machine import shared


def objects(labels):
    """Return each frame's objects as (name, x1, y1, x2, y2)."""
    return [[(labels.names[row["class_id"]], *row["box"]) for row in frame.objects] for frame in labels.frames]


def write(root, form, ids, classes):
    """Write a data set of one frame."""
    (root / "class_names.txt").write_text("_background_\ncup\nbox\n")
    shapes.write_maps(root, "a", np.array(ids), np.array(classes), form)


@pytest.mark.parametrize("form", ["npy", "png"])
def test_every_instance_counts(form, tmp_path):
    # A gap in the ids, an instance in two parts, one with mixed classes, an outline, and one without a class.
    ids = [[1, 0, 1, -1, 7], [0, 0, 0, 200, 200], [0, 0, 0, 200, 200]]
    write(tmp_path, form, ids, [[1, 0, 1, -1, 0], [0, 0, 0, 2, 2], [0, 0, 0, 1, -1]])
    labels = read_labels(LabelSource(tmp_path))
    assert objects(labels) == [[("cup", 0, 0, 3, 1), ("box", 3, 1, 5, 3)]] and labels.frames[0].size == (5, 3)
    assert [text.partition(": ")[2] for text in labels.problems] == ["instance 7 has no class; left out"]
    write(tmp_path, form, [[255, 0]], [[2, 0]])
    assert objects(read_labels(LabelSource(tmp_path), ["mug", "crate"])) == [[("crate", 0, 0, 1, 1)]]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "class_names.txt").unlink(), "needs class_names.txt"),
        (lambda root: (root / "SegmentationClass/a.png").unlink(), "has no class map of its name"),
        (lambda root: np.save(root / "SegmentationClass/a.npy", [[3, 0]]), "class 3 has no name; there are 2"),
        (lambda root: np.save(root / "SegmentationClass/a.npy", [[1]]), "differ in size"),
        (lambda root: np.save(root / "SegmentationClass/a.npy", [[None, 1]]), "cannot read"),
        (lambda root: (root / "SegmentationObject/a.png").write_bytes(b"\x89PNG"), "cannot read"),
        (lambda root: cv2.imwrite(str(root / "SegmentationObject/a.png"), np.ones((1, 2, 3), "u1")), "palette PNG"),
    ],
)
def test_a_bad_map_is_refused(damage, message, tmp_path):
    write(tmp_path, "png", [[1, 0]], [[1, 0]])
    damage(tmp_path)
    with pytest.raises(InputError, match=message):
        read_labels(LabelSource(tmp_path))


def test_labelmes_pngs_and_arrays_agree(tmp_path):
    root = shared("data/labelme_instance_voc")
    shutil.copy(root / "class_names.txt", tmp_path)
    for folder in ("SegmentationClass", "SegmentationObject"):
        (tmp_path / folder).symlink_to(root / f"{folder}Npy")
    found = objects(read_labels(LabelSource(root)))
    assert found == objects(read_labels(LabelSource(tmp_path)))
    instance_maps = map(np.load, sorted(root.glob("SegmentationObjectNpy/*")))
    counts = [len(np.unique(ids[ids > 0])) for ids in instance_maps]
    assert list(map(len, found)) == counts and sorted(row[0] for row in found[2]) == ["bus", "bus", "car"]


def test_text_labels_beside_the_maps_are_preferred(tmp_path):
    write(tmp_path, "png", [[1, 0]], [[1, 0]])
    (tmp_path / "a.txt").write_text("0 0.5 0.5 1 1\n")
    assert read_labels(LabelSource(tmp_path)).format == "yolo"
