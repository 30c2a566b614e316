"""Masks, keypoints and oriented boxes: the members of `Detections`, and the keys of `detect`'s JSON."""

import cv2
import numpy as np
import pytest
from compatibility.released import assert_includes

from jsk_dl_perception import Detector
from support import outliner

PIXELS = np.zeros((640, 640, 3), np.uint8)
PIXELS[300:340, 100:300, 2] = 255


@pytest.mark.parametrize(
    ("task", "member", "dtype", "shape"),
    [
        ("seg", "masks", bool, (640, 640)),
        ("pose", "keypoints", np.float32, (2, 3)),
        ("obb", "oriented_boxes", np.float32, (5,)),
    ],
)
def test_a_model_gives_only_its_own_member(tmp_path, task, member, dtype, shape):
    with Detector(outliner.write(tmp_path, task), device="cpu") as detector:
        assert detector.keypoint_names == (("centre", "upper left") if task == "pose" else None)
        for pixels, count in ((PIXELS, 1), (PIXELS * 0, 0)):
            found = detector.detect(pixels)
            values = getattr(found, member)
            assert (values.dtype, values.shape) == (dtype, (count, *shape))
            assert all(getattr(found, other) is None for other in {"masks", "keypoints", "oriented_boxes"} - {member})


@pytest.mark.parametrize(
    ("task", "released"),
    [
        ("seg", {"segmentation": {"size": [640, 640], "counts": "<text>"}}),
        ("pose", {"keypoints": [200.0, 320.0, 0.75, 150.0, 310.0, 0.25]}),
        ("obb", {"oriented_box": [200.0, 320.0, 200.0, 40.0, 0.5]}),
    ],
)
def test_detect(workspace, task, released):
    cv2.imwrite(str(workspace.folder / "bar.png"), PIXELS)
    descriptor = outliner.write(workspace.folder, task)
    result = workspace.json(f"detect bar.png --model {descriptor.name} --device cpu")
    assert_includes(result["frames"][0]["detections"], [released])
    assert result.get("keypoint_names") == (["centre", "upper left"] if task == "pose" else None)
