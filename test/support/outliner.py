"""A real ONNX detector that gives the exact box round all that is red, green or blue, for tests of geometry."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from jsk_dl_perception.graph.builder import Builder
from support.spotter import NAMES

SIDE = 640


def write(folder):
    builder = Builder()
    count = np.arange(1.0, SIDE + 1)
    bright = builder.op("Round", "images")
    centres = []
    sizes = []
    for window in ([SIDE, 1], [1, SIDE]):
        lit = builder.op("Reshape", builder.op("MaxPool", bright, kernel_shape=window), [1, 3, 1, SIDE])
        end, from_end = (
            builder.op("Reshape", builder.op("GlobalMaxPool", builder.op("Mul", lit, ramp)), [1, 1, 3])
            for ramp in (count, count[::-1].copy())
        )
        start = builder.op("Sub", [float(SIDE)], from_end)
        centres.append(builder.op("Mul", builder.op("Add", start, end), [0.5]))
        sizes.append(builder.op("Relu", builder.op("Sub", end, start)))
    scores = builder.op("Mul", builder.op("Reshape", builder.op("GlobalMaxPool", bright), [1, 1, 3]), 0.9 * np.eye(3))
    found = builder.op("Concat", *centres, *sizes, scores, axis=1)
    builder.op("Concat", found, np.zeros((1, 7, 8397)), axis=2, output="output0")
    model = builder.finish(
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, SIDE, SIDE])],
        [helper.make_tensor_value_info("output0", TensorProto.FLOAT, [1, 7, 8400])],
    )
    onnx.save(model, folder / "outliner.onnx")
    descriptor = f"weights: outliner.onnx\nhead: yolov8\ninput: {{resize: stretch}}\nlabel_names: {list(NAMES)}\n"
    (folder / "outliner.yaml").write_text(descriptor)
    return folder / "outliner.yaml"
