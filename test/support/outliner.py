"""A real ONNX detector that gives the exact box round all that is red, green or blue, for tests of geometry."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from jsk_dl_perception.graph.ir import Builder
from support.spotter import NAMES

SIDE = 640
# As many as YOLOv8 has at that size. Only the first three are used.
CANDIDATES = 8400


def write(folder):
    """Save the model and its descriptor, and return the descriptor's path."""
    builder = Builder()
    bright = builder.op("Round", "images")
    rising = np.arange(1.0, SIDE + 1)

    def highest(lit, ramp):
        return builder.op("Reshape", builder.op("GlobalMaxPool", builder.op("Mul", lit, ramp)), [1, 1, 3])

    centres = []
    sizes = []
    for window in ([SIDE, 1], [1, SIDE]):
        # For each colour, the columns that have it, and then the rows.
        lit = builder.op("Reshape", builder.op("MaxPool", bright, kernel_shape=window), [1, 3, 1, SIDE])
        end = highest(lit, rising)
        start = builder.op("Sub", [float(SIDE)], highest(lit, rising[::-1].copy()))
        centres.append(builder.op("Mul", builder.op("Add", start, end), [0.5]))
        sizes.append(builder.op("Relu", builder.op("Sub", end, start)))
    scores = builder.op("Mul", builder.op("Reshape", builder.op("GlobalMaxPool", bright), [1, 1, 3]), 0.9 * np.eye(3))
    found = builder.op("Concat", *centres, *sizes, scores, axis=1)
    builder.op("Concat", found, np.zeros((1, 7, CANDIDATES - 3)), axis=2, output="output0")
    model = builder.finish(
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, SIDE, SIDE])],
        [helper.make_tensor_value_info("output0", TensorProto.FLOAT, [1, 7, CANDIDATES])],
    )
    onnx.save(model, folder / "outliner.onnx")
    descriptor = f"weights: outliner.onnx\nhead: yolov8\ninput: {{resize: stretch}}\nlabel_names: {list(NAMES)}\n"
    (folder / "outliner.yaml").write_text(descriptor)
    return folder / "outliner.yaml"
