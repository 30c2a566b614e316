"""Small seeded networks for testing the CUDA compiler against ONNX Runtime."""

import numpy as np
from onnx import helper

from jsk_dl_perception.engines.base import DetectionParams, EngineOptions
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.model import Model, finish_graph, make_canvas, normalise
from support.emulator import EmulatedRunner
from support.oracle import table_of

EVERYTHING = DetectionParams(0, 1, 10_000)
_ENGINE = []


class Network(Builder):
    """Starts from an image 8 wide and 6 high, in `image`."""

    def __init__(self, opset=17, float_resize=False, **form):
        super().__init__()
        self.float_resize = float_resize
        self.opset = opset
        self.opsets = [helper.make_opsetid("", opset)]
        self.random = np.random.default_rng(0)
        self.form = InputSpec(**{"size": (8, 6), "mean": (120, 127, 130), "std": (60, 64, 70), **form})
        self.image = normalise(self, self.form)

    def normal(self, *shape):
        return self.random.normal(size=shape)

    def conv(self, tensor, channels, filters, taps=(1, 1), bias=True, **attributes):
        depth = channels // attributes.get("group", 1)
        weights = self.normal(filters, depth, *taps) / np.sqrt(depth * taps[0] * taps[1])
        return self.op("Conv", tensor, weights, *[self.normal(filters)] * bias, **attributes)

    def batch_norm(self, tensor, channels):
        return self.op("BatchNormalization", tensor, *self.normal(3, channels), self.normal(channels) ** 2 + 0.5)

    def split(self, tensor, sizes, axis):
        names = [f"{tensor}/{axis}/{len(self.nodes)}/{index}" for index in range(len(sizes))]
        self.nodes.append(helper.make_node("Split", [tensor, self.constant(sizes)], names, axis=axis))
        return names

    def values_as_boxes(self, *tensors):
        """A model whose boxes are the tensors' values, four to a row. Equal scores keep the rows in order."""
        flat = self.op("Concat", *(self.op("Reshape", tensor, [-1]) for tensor in tensors), axis=0)
        boxes = self.op("Reshape", flat, [-1, 4])
        rows = self.op("Div", self.op("Shape", boxes), [1, 4])
        scores = self.op("ConstantOfShape", rows, value=helper.make_tensor("half", 1, [1], [0.5]))
        return self.model(boxes, scores, 1)

    showing = values_as_boxes  # TEMPORARY

    def model(self, boxes, scores, class_count):
        canvas = make_canvas(self.form, self.float_resize)
        return Model(finish_graph(self, canvas, boxes, scores), canvas, class_count, 1.0)


def noise(width=8, height=6, layout="rgb8", channels=3):
    return Frame(np.random.default_rng(1).integers(0, 256, (height, width, channels), np.uint8), layout)


def prepare(where, model, precision="fp32", use_cudnn=True):
    """The CUDA engine's runner: `emulated`, or on the `gpu`."""
    if where == "emulated":
        return EmulatedRunner(model, precision, use_cudnn, "numpy" if use_cudnn else "plain")
    from jsk_dl_perception.engines.cuda.runtime.engine import CudaEngine

    if not _ENGINE:
        _ENGINE.append(CudaEngine(0))
    return _ENGINE[0].prepare(model, EngineOptions(precision, use_cudnn))


def assert_agrees(runner, model, frame=None, query=EVERYTHING, tolerance=2e-5):
    frame = frame or noise()
    expected = table_of(CpuRunner(model, 1).run(frame, query))
    assert len(expected)
    np.testing.assert_allclose(
        table_of(runner.run(frame, query)), expected, atol=tolerance * np.abs(expected).max(), rtol=0
    )
