"""Small ONNX files with the outputs and the structure of YOLO's exports for segmentation, pose and oriented boxes."""

import numpy as np

from jsk_dl_perception.graph.ir import Builder
from support.exports import finish, nms_rows, pyramid_levels, top_k_rows
from support.networks import noise

SIZE = (160, 96)
#: Noise of the size that they take.
FRAME = noise(*SIZE)
PROTOTYPE_STRIDE = 4


def yolo_task(layout, task, classes, shape=(1,), metadata=None):
    """Return a seeded model whose output `out` has the layout `yolov5`, `yolov8`, `topk` or `nms`.

    `shape` is that of one box's values: (prototypes,) for `segment`, (keypoints, 2 or 3) for `pose`, (1,) for `obb`.
    """
    builder = Builder()
    op = builder.op
    scores_end = (5 if layout == "yolov5" else 4) + classes
    columns = scores_end + int(np.prod(shape))
    levels = []
    for logits, cells, stride in pyramid_levels(builder, SIZE, columns, 3 if layout == "yolov5" else 1, channels=3):
        activated = op("Sigmoid", logits)
        offsets = builder.slice(activated, 0, 2, axis=2)
        # This takes off the bias that the scores have.
        values = op("Add", builder.slice(logits, scores_end, columns, axis=2), 2.0 if layout == "yolov5" else 3.5)
        if task == "pose":
            values = _keypoints(builder, values, shape, cells, stride)
        if task == "obb":
            offsets = op("Mul", offsets, op("Concat", op("Cos", values), op("Sin", values), axis=2))
        centres = op("Mul", op("Add", offsets, cells), stride)
        sizes = op("Mul", op("Add", builder.slice(activated, 2, 4, axis=2), 0.5), 2 * stride)
        if layout in ("topk", "nms") and task != "obb":
            boxes = op("Concat", centres, op("Add", centres, sizes), axis=2)
        else:
            boxes = op("Concat", centres, sizes, axis=2)
        levels.append((boxes, builder.slice(activated, 4, scores_end, axis=2), values))
    boxes, scores, values = (op("Concat", *parts, axis=1) for parts in zip(*levels, strict=True))
    if layout == "topk":
        rows = top_k_rows(builder, boxes, scores, classes, values)
    elif layout == "nms":
        rows = nms_rows(builder, boxes, scores, values)
    else:
        rows = op("Concat", boxes, scores, values, axis=2)
    op("Transpose", rows, perm=[0, 2, 1] if layout == "yolov8" else [0, 1, 2], output="out")
    outputs = ["out", _prototypes(builder, *shape)] if task == "segment" else ["out"]
    return finish(builder, outputs, (1, 3, *SIZE[::-1]), **(metadata or {}))


def _keypoints(builder, logits, shape, cells, stride):
    op = builder.op
    logits = op("Reshape", logits, [1, -1, *shape])
    parts = [op("Mul", op("Add", op("Tanh", builder.slice(logits, 0, 2, axis=3)), cells[:, None]), stride)]
    if shape[1] == 3:
        parts.append(op("Sigmoid", builder.slice(logits, 2, 3, axis=3)))
    return op("Reshape", op("Concat", *parts, axis=3), [1, -1, shape[0] * shape[1]])


def _prototypes(builder, count):
    weights = np.random.default_rng(1).normal(size=(count, 3, PROTOTYPE_STRIDE, PROTOTYPE_STRIDE))
    return builder.op("Conv", builder.op("Sub", "image", 0.5), weights, strides=[PROTOTYPE_STRIDE] * 2)
