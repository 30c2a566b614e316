"""The rewrite of a graph for a smaller input, on networks that have their size built in."""

import numpy as np
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.models.loading import aspect_matching_canvas, crop_model
from support.layers import NEAREST
from support.networks import Network, assert_agrees, noise


def exported_at(width, height):
    """Return a model with its size built in wherever an export has it."""
    net = Network(size=(width, height))
    op = net.op
    columns = width // 16
    rows = height // 16
    # Strided slices, as in YOLOv5's Focus layer.
    interleaved = [op("Slice", net.image, [start] * 2, [10**9] * 2, [2, 3], [2, 2]) for start in (0, 1)]
    padded = op("Pad", op("Concat", *interleaved, axis=1), [0] * 6 + [1, 1])
    fine = op("MaxPool", net.conv(padded, 6, 8, (3, 3), strides=[2, 2]), kernel_shape=[4, 4], strides=[4, 4])
    # A feature pyramid, and squeeze-and-excitation.
    coarse = net.conv(fine, 8, 8, (2, 2), strides=[2, 2])
    upsampled = op("Resize", coarse, "", "", [1, 8, rows, columns], **NEAREST)
    features = op("Mul", op("Add", upsampled, fine), op("Sigmoid", op("GlobalAveragePool", upsampled)))
    # Attention between the cells.
    keys, values = net.split(op("Reshape", features, [1, 8, rows * columns]), [4, 4], 1)
    attention = op("Softmax", op("MatMul", op("Transpose", keys, perm=[0, 2, 1]), keys))
    cells = op("Concat", op("MatMul", values, attention), op("Gather", keys, [3, 2, 1, 0], axis=1), axis=2)
    # Decoding with a constant grid.
    grid = np.indices((rows, columns), np.float32).reshape(1, 2, -1)
    cells = op("Add", cells, np.tile(grid, (1, 2, 2)))
    boxes = op("Squeeze", op("Transpose", op("Sub", cells, net.reduce("Max", cells, 1)), perm=[0, 2, 1]))
    scores = op("Add", op("Mul", net.slice(boxes, 0, 1), 0.0), 0.5)
    return net.model(boxes, scores, 1)


@pytest.mark.parametrize("size", [(128, 64), (96, 128)])
def test_a_cropped_network_is_the_one_exported_at_that_size(size):
    model = exported_at(128, 128)
    assert aspect_matching_canvas(model).step == 32
    assert_agrees(CpuRunner(crop_model(model, size), 1), exported_at(*size), noise(200, 150))


def test_weights_that_span_the_cells_are_not_cropped():
    net = Network(size=(128, 128))
    cells = net.op("Reshape", net.conv(net.image, 3, 4, strides=[32, 32]), [4, 16])
    with pytest.raises(InputError, match=r"its MatMul node .* works at one size only"):
        aspect_matching_canvas(net.values_as_boxes(net.op("MatMul", cells, net.normal(16, 16))))
