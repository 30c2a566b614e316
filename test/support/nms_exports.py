"""Small ONNX files that end in an NMS, built as Ultralytics', torchvision's and TensorFlow's exports are."""

import numpy as np
from onnx import TensorProto, helper

from jsk_dl_perception.graph.ir import Builder
from support.exports import finish, pyramid_levels

SIZE = (128, 96)
CLASSES = 3


def _candidates(builder, columns):
    """Return seeded corners [1, N, 4], which overlap much and cross the frame's edge, and logits [1, N, columns]."""
    op = builder.op
    levels = []
    for logits, cells, stride in pyramid_levels(builder, SIZE, 4 + columns, anchors=1, channels=3):
        activated = op("Sigmoid", logits)
        centres = op("Mul", op("Add", builder.slice(activated, 0, 2, axis=2), cells), stride)
        halves = op("Add", op("Mul", builder.slice(activated, 2, 4, axis=2), 10.0), 12.0)
        boxes = op("Concat", op("Sub", centres, halves), op("Add", centres, halves), axis=2)
        levels.append((boxes, op("Add", builder.slice(logits, 4, 4 + columns, axis=2), 2.5)))
    return (op("Concat", *parts, axis=1) for parts in zip(*levels, strict=True))


def _where(builder, condition):
    return builder.op("Reshape", builder.op("NonZero", condition), [-1])


def _best(builder, scores, limit):
    """Return the indices of the best scores, as many as there are up to the limit."""
    values = builder.op("Identity", scores)
    count = builder.op("Min", builder.op("Shape", values), [limit])
    builder.nodes.append(helper.make_node("TopK", [values, count], [f"{values}/top", f"{values}/indices"]))
    return f"{values}/indices"


def _nms(builder, boxes, scores, iou_thresh, limit=1 << 40):
    op = builder.op
    batch = op("Reshape", boxes, [1, -1, 4]), op("Reshape", scores, [1, 1, -1])
    return op("Gather", op("NonMaxSuppression", *batch, [limit], iou_thresh), 2, axis=1)


def _area(builder, boxes):
    sides = builder.op("Sub", builder.slice(boxes, 2, 4), builder.slice(boxes, 0, 2))
    return builder.op("ReduceProd", sides, axes=[1], keepdims=0)


def best_class_export(agnostic=False, limit=40, oddity=None):
    """Return an export of [1, limit, 6], whose NMS takes each box's best class. An `oddity` makes it no plain NMS."""
    builder = Builder()
    op = builder.op
    boxes, logits = _candidates(builder, CLASSES)
    all_scores = op("Sigmoid", logits)
    best = builder.reduce("Max", all_scores, 2), builder.to_float(op("ArgMax", all_scores, axis=2))
    rows = op("Concat", *(op("Gather", part, 0) for part in (boxes, *best)), axis=1)

    def keep(indices):
        return op("Gather", rows, indices)

    rows = keep(_where(builder, op("Greater", op("Gather", rows, 4, axis=1), 0.3)))
    if oddity == "drops small boxes":
        rows = keep(_where(builder, op("Greater", _area(builder, rows), 4.0)))
    if oddity == "limits the candidates of all classes":
        rows = keep(_best(builder, op("Gather", rows, 4, axis=1), 100))
    shifted = op("Add", builder.slice(rows, 0, 4), op("Mul", builder.slice(rows, 5, 6), 0.0 if agnostic else 512.0))
    iou_thresh = op("Mul", [0.9], [0.5]) if oddity == "computes its threshold" else [0.45]
    rows = keep(builder.slice(_nms(builder, shifted, op("Gather", rows, 4, axis=1), iou_thresh), 0, limit, axis=0))
    if oddity == "changes its scores":
        rows = op("Pow", rows, [1.0, 1, 1, 1, 2, 1])
    op("Reshape", builder.slice(op("Pad", rows, [0, 0, limit, 0]), 0, limit, axis=0), [1, limit, 6], output="out")
    return finish(builder, ["out"], (1, 3, *SIZE[::-1]), args="{'nms': True}")


def every_class_export(tool, clips_first=False, limit=60, limit_per_class=60):
    """Return an export like the SSDs of the tool `torchvision` or `tensorflow`, with an NMS for each class."""
    builder = Builder()
    op = builder.op
    is_tensorflow = tool == "tensorflow"
    boxes, logits = _candidates(builder, CLASSES if is_tensorflow else 1 + CLASSES)
    scores = op("Gather", op("Sigmoid" if is_tensorflow else "Softmax", logits), 0)
    boxes = op("Gather", op("Div", boxes, np.float32(SIZE * 2)), 0)
    boxes = op("Gather", boxes, [1, 0, 3, 2], axis=1) if is_tensorflow else op("Mul", op("Clip", boxes, 0.0, 1.0), 64.0)

    def clipped(rows):
        rows = op("Concat", op("Clip", builder.slice(rows, 0, 4), 0.0, 1.0), builder.slice(rows, 4, 6), axis=1)
        return op("Gather", rows, _where(builder, op("Greater", _area(builder, rows), 0.0)))

    kept = []
    for label in range(1, 1 + CLASSES):
        column = op("Gather", scores, [label - is_tensorflow], axis=1)
        passing = _where(builder, op("Greater", op("Reshape", column, [-1]), 0.125))
        rest = op("Concat", column, op("Add", op("Mul", column, 0.0), float(label)), axis=1)
        rows = op("Concat", op("Gather", boxes, passing), op("Gather", rest, passing), axis=1)
        if clips_first:
            rows = clipped(rows)
        if not is_tensorflow:
            rows = op("Gather", rows, _best(builder, op("Gather", rows, 4, axis=1), 70))
        chosen = _nms(builder, builder.slice(rows, 0, 4), op("Gather", rows, 4, axis=1), [0.55], limit_per_class)
        kept.append(op("Gather", rows, chosen))
    rows = op("Concat", *kept, axis=0)
    if is_tensorflow and not clips_first:
        rows = clipped(rows)
    rows = op("Gather", rows, _best(builder, op("Gather", rows, 4, axis=1), limit))

    names = [f"detection_{name}" if is_tensorflow else name for name in ("boxes", "scores", "classes")]
    # torchvision scales its boxes from the network's size to the input's.
    op("Mul", builder.slice(rows, 0, 4), 1.0 if is_tensorflow else np.float32(SIZE * 2) / 64, output=names[0])
    op("Gather", rows, 4, axis=1, output=names[1])
    kind = TensorProto.FLOAT if is_tensorflow else TensorProto.INT64
    op("Cast", op("Gather", rows, 5, axis=1), to=kind, output=names[2])
    return finish(builder, names, (1, 3, *SIZE[::-1]))
