"""Small ONNX files with the outputs and the structure of each kind of export."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.loading import import_model
from jsk_dl_perception.models.locate import resolve_model


def load(path):
    return import_model(resolve_model(str(path)))


def saved(model, folder, descriptor=""):
    onnx.save(model, folder / "m.onnx")
    (folder / "m.yaml").write_text(f"weights: m.onnx\n{descriptor}")
    return folder / "m.yaml"


def finish(builder, outputs, shape=(1, 3, 64, 64), kind=TensorProto.FLOAT, **metadata):
    """The model from the input `image` to the outputs, with their types inferred."""
    model = builder.finish(
        [helper.make_tensor_value_info("image", kind, shape)], list(map(helper.make_empty_tensor_value_info, outputs))
    )
    helper.set_model_props(model, metadata)
    return onnx.shape_inference.infer_shapes(model)


def constant_model(outputs, *extra_nodes, **metadata):
    """A model of a 64x64 image whose outputs are fixed arrays."""
    builder = Builder()
    for name, value in outputs.items():
        builder.op("Identity", np.float32(value), output=name)
    model = finish(builder, outputs, **metadata)
    model.graph.node.extend(extra_nodes)
    return model


def _levels(builder, size, columns, anchors=1, depth=3):
    """For each stride: seeded logits [1, rows, columns] from the image, and each row's cell and stride."""
    random = np.random.default_rng(0)
    image = builder.op("Sub", builder.to_float("image"), 0.45)
    for stride in (8, 16, 32):
        weights = random.normal(0, 5.2 / stride / depth**0.5, (anchors * columns, depth, stride, stride))
        means = np.resize([0] * 4 + [-2.0 if anchors > 1 else -3.5] * (columns - 4), anchors * columns)
        logits = builder.op("Conv", image, weights, means, strides=[stride] * 2)
        rows = builder.op("Reshape", builder.op("Transpose", logits, perm=[0, 2, 3, 1]), [1, -1, columns])
        y, x, _ = np.indices((size[1] // stride, size[0] // stride, anchors), np.float32).reshape(3, -1)
        yield rows, np.stack([x, y], axis=1), float(stride)


def yolo(layout, classes, size=(416, 256), extras=0, half=False, depth=3, **metadata):
    """A seeded detector whose output `out` has the layout `yolov5`, `yolov8`, `topk` or `nms`."""
    builder = Builder()
    lead = 5 if layout == "yolov5" else 4
    op = builder.op
    cut = builder.slice
    boxes = []
    scores = []
    more = []
    for rows, cells, stride in _levels(builder, size, lead + classes + extras, 3 if lead == 5 else 1, depth):
        squashed = op("Sigmoid", rows)
        centres = op("Mul", op("Add", cut(squashed, 0, 2, 2), cells), stride)
        halves = op("Mul", op("Pow", op("Add", cut(squashed, 2, 4, 2), 1.0), 2.0), stride / 2)
        sizes = layout.startswith("yolo")
        parts = (centres, op("Mul", halves, 2.0)) if sizes else (op("Sub", centres, halves), op("Add", centres, halves))
        boxes.append(op("Concat", *parts, axis=2))
        scores.append(cut(squashed, 4, lead + classes, 2))
        more.append(op("Mul", cut(rows, lead + classes, 9999, 2), stride))
    boxes, scores, more = (op("Concat", *parts, axis=1) for parts in (boxes, scores, more))
    if layout in ("topk", "nms"):
        result = (_best_rows if layout == "topk" else _suppressed_rows)(builder, boxes, scores, classes)
    else:
        result = op("Concat", boxes, scores, *[more] * bool(extras), axis=2)
        result = op("Transpose", result, perm=[0, 2, 1]) if layout == "yolov8" else result
    kind = TensorProto.FLOAT16 if half else TensorProto.FLOAT
    op("Cast", result, to=kind, output="out")
    return finish(builder, ["out"], (1, depth, *size[::-1]), kind, **metadata)


def _best_rows(builder, boxes, scores, classes):
    op = builder.op
    flat = builder.op("Flatten", scores)
    builder.nodes.append(helper.make_node("TopK", [flat, builder.constant([300])], ["best", "places"]))
    chosen = op("Gather", boxes, op("Reshape", op("Div", "places", classes), [-1]), axis=1)
    ids = builder.to_float(op("Unsqueeze", op("Mod", "places", classes), [2]))
    return op("Concat", chosen, op("Unsqueeze", "best", [2]), ids, axis=2)


def _suppressed_rows(builder, boxes, scores, _):
    op = builder.op
    best = builder.reduce("Max", scores, 2)
    kept = op("NonMaxSuppression", boxes, op("Transpose", best, perm=[0, 2, 1]), [300], [0.5], [0.1])
    rows = op("Concat", boxes, best, builder.to_float(op("ArgMax", scores, axis=2)), axis=2)
    chosen = op("Gather", rows, op("Gather", kept, 2, axis=1), axis=1)
    return builder.slice(op("Pad", chosen, [0, 0, 0, 0, 300, 0]), 0, 300)


def queries(sigmoid=False, dynamic=False):
    """A seeded detector in DETR's manner: three classes, and a query for each cell of a 4x4 grid."""
    builder = Builder()
    random = np.random.default_rng(0)
    op = builder.op
    cells = op("Resize", op("Conv", "image", random.normal(0, 0.1, (8, 3, 5, 5))), "", "", [1, 8, 4, 4], mode="linear")
    rows = op("Transpose", op("Reshape", cells, [1, 8, 16]), perm=[0, 2, 1])
    op("MatMul", rows, random.normal(size=(8, 4 - sigmoid)), output="logits")
    placed = op("MatMul", rows, random.normal(0, 0.2, (8, 4)))
    op("Sigmoid", op("Add", placed, op("Log", op("Sigmoid", placed))) if sigmoid else placed, output="pred_boxes")
    return finish(builder, ["logits", "pred_boxes"], ("batch", "channels", "h", "w") if dynamic else (1, 3, 48, 64))


def self_contained(least):
    """In torchvision's manner. It finds green and blue, where their share of the frame passes `least`."""
    builder = Builder()
    op = builder.op
    sides = [1, 3, 8, 8]
    small = op("Resize", op("Unsqueeze", op("Div", op("Sub", "image", 0.0), 1.0), [0]), "", "", sides, mode="linear")
    logits = op("GlobalAveragePool", op("Conv", small, np.eye(3)[:, :, None, None] * 9))
    shares = op("Reshape", op("Softmax", op("Reshape", logits, [1, 3])), [3])
    op("Reshape", op("NonZero", op("Greater", op("Mul", shares, [0.0, 1, 1]), least)), [-1], output="labels")
    op("Gather", shares, "labels", output="scores")
    op("Gather", np.arange(12.0).reshape(3, 4), "labels", output="boxes")
    return finish(builder, ["boxes", "labels", "scores"], (3, "h", "w"))
