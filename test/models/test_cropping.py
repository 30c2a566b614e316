"""`match_aspect`: a model on a canvas of the frame's shape."""

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detector, InputError
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.images.preprocess import Canvas, fit_to_canvas
from jsk_dl_perception.models.cropping import aspect_matching_canvas, crop_model
from support.layers import NEAREST
from support.machine import shared
from support.networks import Network, assert_agrees, noise
from support.oracle import assert_same, rows_of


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
    placement = fit_to_canvas(frame, Canvas((640, 640), "rgb", "letterbox", 114, step=32))
    assert (placement.canvas, placement.offset) == (canvas, offset)
    assert placement.size == fit_to_canvas(frame, Canvas((640, 640), "rgb", "letterbox", 114)).size


def exported_at(width, height):
    """A network with its size built in wherever an export has it."""
    net = Network(size=(width, height))
    columns = width // 16
    rows = height // 16
    halves = [net.op("Slice", net.image, [start] * 2, [10**9] * 2, [2, 3], [2, 2]) for start in (0, 1)]
    x = net.conv(net.op("Pad", net.op("Concat", *halves, axis=1), [0] * 6 + [1, 1]), 6, 8, (3, 3), strides=[2, 2])
    fine = net.op("MaxPool", x, kernel_shape=[4, 4], strides=[4, 4])
    x = net.op("Resize", net.conv(fine, 8, 8, (2, 2), strides=[2, 2]), "", "", [1, 8, rows, columns], **NEAREST)
    x = net.op("Mul", net.op("Add", x, fine), net.op("Sigmoid", net.op("GlobalAveragePool", x)))
    keys, values = net.split(net.op("Reshape", x, [1, 8, rows * columns]), [4, 4], 1)
    shares = net.op("Softmax", net.op("MatMul", net.op("Transpose", keys, perm=[0, 2, 1]), keys))
    grid = np.indices((rows, columns), np.float32).reshape(1, 2, -1)
    cells = net.op("Concat", net.op("MatMul", values, shares), net.op("Gather", keys, [3, 2, 1, 0], axis=1), axis=2)
    cells = net.op("Add", cells, np.tile(grid, (1, 2, 2)))
    boxes = net.op("Squeeze", net.op("Transpose", net.op("Sub", cells, net.reduce("Max", cells, 1)), perm=[0, 2, 1]))
    return net.model(boxes, net.op("Add", net.op("Mul", net.slice(boxes, 0, 1), 0.0), 0.5), 1)


@pytest.mark.parametrize("size", [(128, 64), (96, 128)])
def test_a_cropped_network_is_the_one_exported_at_that_size(size):
    model = exported_at(128, 128)
    assert aspect_matching_canvas(model).step == 32
    assert_agrees(CpuRunner(crop_model(model, size), 1), exported_at(*size), noise(200, 150))


def test_a_darknet_model_gives_the_boxes_of_a_cfg_with_that_size(on_device, tmp_path):
    weights = shared("models/darknet/yolo-fastest-1.1.weights")
    settings = {"precision": "fp32", "score_thresh": 0.1}
    (tmp_path / "wide.cfg").write_text(weights.with_suffix(".cfg").read_text().replace("height=320", "height=192"))
    (tmp_path / "wide.yaml").write_text(f"{{weights: {weights}, config: wide.cfg}}")
    photo = cv2.imread(str(shared("data/photos/faces.jpg")))
    with Detector(weights, match_aspect=True, **settings, **on_device) as detector:
        for model, size in ((tmp_path / "wide.yaml", (1280, 720)), (weights, (500, 500))):
            with Detector(model, device="cpu", **settings) as fixed:
                frame = cv2.resize(photo, size)
                assert_same(rows_of(detector.detect(frame)), rows_of(fixed.detect(frame)), pixels=0.1, score=1e-3)


def test_a_model_of_one_size_is_refused_when_it_loads():
    with pytest.raises(InputError, match=r"match_aspect needs a fully convolutional model, but its \w+ node"):
        Detector(shared("models/onnx/ssd_mobilenet_v1.onnx"), device="cpu", match_aspect=True)


def test_weights_that_span_the_cells_are_not_cut():
    net = Network(size=(128, 128))
    cells = net.op("Reshape", net.conv(net.image, 3, 4, strides=[32, 32]), [4, 16])
    with pytest.raises(InputError, match=r"its MatMul node .* works at one size only"):
        aspect_matching_canvas(net.showing(net.op("MatMul", cells, net.normal(16, 16))))
