"""A real ONNX detector that gives the exact box round all that is red, green or blue, for tests of geometry."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from jsk_dl_perception.graph.ir import Builder
from support.spotter import NAMES

SIDE = 640
# As many as YOLOv8 has at that size. Only the first three are used.
CANDIDATES = 8400
KEYPOINT_NAMES = ["centre", "upper left"]
ANGLE = 0.5


def write(folder, task=None):
    """Save the model and its descriptor, and return the descriptor's path.

    The task `seg` adds each colour's mask, in cells of 4 pixels. `pose` adds the box's centre with a score of 0.75, and
    the middle of its upper left quarter with 0.25. `obb` turns the box by ANGLE.
    """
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
    rows = [*centres, *sizes, scores]
    outputs = {"output0": [1, 7 + {None: 0, "seg": 32, "pose": 6, "obb": 1}[task], CANDIDATES]}
    if task == "seg":
        rows.append(np.eye(32, 3)[None])
        builder.op(
            "Conv",
            bright,
            np.eye(32, 3)[..., None, None] * np.ones((4, 4)),
            np.full(32, -7.5),
            strides=[4, 4],
            output="output1",
        )
        outputs["output1"] = [1, 32, SIDE // 4, SIDE // 4]
    elif task == "pose":
        quarter = [
            builder.op("Sub", centre, builder.op("Mul", size, [0.25]))
            for centre, size in zip(centres, sizes, strict=True)
        ]
        rows += [*centres, np.full((1, 1, 3), 0.75), *quarter, np.full((1, 1, 3), 0.25)]
    elif task == "obb":
        rows.append(np.full((1, 1, 3), ANGLE))
    padding = np.zeros((1, outputs["output0"][1], CANDIDATES - 3))
    builder.op("Concat", builder.op("Concat", *rows, axis=1), padding, axis=2, output="output0")
    model = builder.finish(
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, SIDE, SIDE])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in outputs.items()],
    )
    head = f"yolov8_{task}" if task else "yolov8"
    descriptor = f"weights: {head}.onnx\nhead: {head}\ninput: {{resize: stretch}}\nlabel_names: {list(NAMES)}\n"
    if task:
        helper.set_model_props(model, {"task": {"seg": "segment"}.get(task, task), "kpt_shape": "[2, 3]"})
    if task == "pose":
        descriptor += f"keypoint_names: {KEYPOINT_NAMES}\n"
    onnx.save(model, folder / f"{head}.onnx")
    (folder / f"{head}.yaml").write_text(descriptor)
    return folder / f"{head}.yaml"
