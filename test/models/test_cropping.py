"""`match_aspect`: a model on a canvas of the frame's shape."""

from dataclasses import replace

import cv2
import pytest

from jsk_dl_perception import Detector, InputError
from jsk_dl_perception.images.preprocess import Canvas, fit_to_canvas
from support.machine import shared
from support.oracle import assert_same, rows_of
from support.seeding import photo


@pytest.mark.parametrize(
    ("frame", "canvas", "offset"),
    [
        ((1280, 720), (640, 384), (0, 12)),
        ((480, 640), (480, 640), (0, 0)),
        ((641, 482), (640, 512), (0, 15)),
        ((50, 50), (640, 640), (0, 0)),
        ((3000, 2), (640, 64), (0, 31)),
    ],
)
def test_the_canvas_is_the_smallest_that_holds_the_frame(frame, canvas, offset):
    fixed = Canvas(size=(640, 640), channels="rgb", resize="letterbox", pad=114)
    transform = fit_to_canvas(frame, replace(fixed, step=32))
    assert (transform.canvas, transform.offset) == (canvas, offset)
    assert transform.size == fit_to_canvas(frame, fixed).size


def test_a_darknet_model_gives_the_boxes_of_a_cfg_with_that_size(on_device, tmp_path):
    weights = shared("models/darknet/yolo-fastest-1.1.weights")
    settings = {"precision": "fp32", "score_thresh": 0.1}
    (tmp_path / "wide.cfg").write_text(weights.with_suffix(".cfg").read_text().replace("height=320", "height=192"))
    (tmp_path / "wide.yaml").write_text(f"{{weights: {weights}, config: wide.cfg}}")
    with Detector(weights, match_aspect=True, **settings, **on_device) as detector:
        for model, size in ((tmp_path / "wide.yaml", (1280, 720)), (weights, (500, 500))):
            with Detector(model, device="cpu", **settings) as fixed:
                frame = cv2.resize(photo("faces"), size)
                assert_same(rows_of(detector.detect(frame)), rows_of(fixed.detect(frame)), pixels=0.1, score=1e-3)


def test_a_model_of_one_size_is_refused_when_it_loads():
    with pytest.raises(InputError, match=r"match_aspect needs a fully convolutional model, but its \w+ node"):
        Detector(shared("models/onnx/ssd_mobilenet_v1.onnx"), device="cpu", match_aspect=True)
