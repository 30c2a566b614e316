"""A real ONNX detector whose answers are known: it finds red, green and blue cells of an 8x8 grid.

Its outputs have YOLOv8's layout, so tests that use it need no weights from anywhere.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper

from jsk_dl_perception.graph.ir import Builder

NAMES = ("red", "green", "blue")
BGR = {"red": (0, 0, 255), "green": (0, 255, 0), "blue": (255, 0, 0), "yellow": (0, 200, 255)}


def build(busywork=0, names=NAMES, gain=8.0):
    """Return the model. `busywork` adds that many slow convolutions, and a higher `gain` gives higher scores."""
    builder = Builder()
    image = "images"
    if busywork:
        # Convolutions that take time and change nothing.
        busy = builder.op("Resize", builder.op("Conv", image, np.zeros((64, 3, 1, 1))), "", [1.0, 1, 2, 2])
        for _ in range(busywork):
            busy = builder.op("Conv", busy, np.full((64, 64, 3, 3), 0.001), pads=[1] * 4)
        image = builder.op("Add", image, builder.op("Conv", busy, np.ones((3, 64, 1, 1)), strides=[2, 2]))
    # Each class looks at its own colour, so yellow is both red and, less so, green.
    weights = np.broadcast_to((np.eye(3) * gain / 64)[:, :, None, None], (3, 3, 8, 8))
    cells = builder.op("Sigmoid", builder.op("Conv", image, weights, np.full(3, -5.5), strides=[8, 8]))
    # The 20 cells of strides 16 and 32 never fire.
    scores = builder.op("Concat", builder.op("Reshape", cells, [1, 3, 64]), np.zeros((1, 3, 20)), axis=2)
    boxes = np.full((1, 4, 84), 8.0)
    boxes[0, 1::-1, :64] = np.indices((8, 8)).reshape(2, 64) * 8 + 4
    builder.op("Concat", boxes, scores, axis=1, output="output0")
    model = builder.finish(
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, 64, 64])],
        [helper.make_tensor_value_info("output0", TensorProto.FLOAT, [1, 7, 84])],
    )
    if names:
        helper.set_model_props(model, {"names": str(dict(enumerate(names)))})
    return model


def write(path, **options):
    """Save the model that `build` makes with these options, and return the path."""
    onnx.save(build(**options), path)
    return path


def scene(*squares, size=(320, 320)):
    """Return a black bgr8 frame with squares (colour, left, top) that are an eighth of its longer side wide."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    side = max(size) // 8
    for colour, left, top in squares:
        pixels[top : top + side, left : left + side] = BGR[colour]
    return pixels
