"""Small ONNX files with the outputs and the structure of each kind of export, and the way to load and run them."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.models.catalog import resolve_model
from jsk_dl_perception.models.loading import import_model
from support.networks import noise
from support.oracle import table_of

#: Noise of the size that `yolo` takes.
FRAME = noise(416, 256)
#: Every class of every box, without NMS.
ALL_CANDIDATES = DetectionParams(score_thresh=0.2, nms_thresh=1, max_detections=10_000, multi_label=True)
_BOX_LIMIT = 300


def load(path):
    """Return the `Model` of a file."""
    return import_model(resolve_model(str(path)))


def saved(proto, folder, descriptor=""):
    """Write m.onnx and a descriptor with these further lines, and return the descriptor's path."""
    onnx.save(proto, folder / "m.onnx")
    (folder / "m.yaml").write_text(f"weights: m.onnx\n{descriptor}")
    return folder / "m.yaml"


def detect_on_cpu(model, frame=FRAME, params=ALL_CANDIDATES):
    """Return the rows that the CPU engine finds, in the canvas's pixels."""
    return table_of(CpuRunner(model, 1).run(frame, params))


def finish(builder, outputs, shape=(1, 3, 64, 64), kind=TensorProto.FLOAT, **metadata):
    """Return the ONNX model from the input `image`, of this shape and kind, to the outputs, with inferred types."""
    image = helper.make_tensor_value_info("image", kind, shape)
    proto = builder.finish([image], [helper.make_empty_tensor_value_info(name) for name in outputs])
    helper.set_model_props(proto, metadata)
    return onnx.shape_inference.infer_shapes(proto)


def constant_model(outputs, *unused_nodes, **metadata):
    """Return an ONNX model of a 64x64 image whose outputs are fixed arrays."""
    builder = Builder()
    for name, value in outputs.items():
        builder.op("Identity", np.float32(value), output=name)
    proto = finish(builder, outputs, **metadata)
    proto.graph.node.extend(unused_nodes)
    return proto


def yolo(layout, classes, size=(416, 256), keypoint_values=0, half=False, channels=3, **metadata):
    """Return a seeded detector whose output `out` has the layout `yolov5`, `yolov8`, `topk` or `nms`."""
    builder = Builder()
    op = builder.op
    has_anchors = layout == "yolov5"
    # YOLOv5 also has an objectness.
    scores_end = (5 if has_anchors else 4) + classes
    columns = scores_end + keypoint_values
    boxes = []
    scores = []
    keypoints = []
    for logits, cells, stride in pyramid_levels(builder, size, columns, 3 if has_anchors else 1, channels):
        activated = op("Sigmoid", logits)
        centres = op("Mul", op("Add", builder.slice(activated, 0, 2, axis=2), cells), stride)
        half_sizes = op("Mul", op("Pow", op("Add", builder.slice(activated, 2, 4, axis=2), 1.0), 2.0), stride / 2)
        if layout in ("yolov5", "yolov8"):
            boxes.append(op("Concat", centres, op("Mul", half_sizes, 2.0), axis=2))
        else:
            boxes.append(op("Concat", op("Sub", centres, half_sizes), op("Add", centres, half_sizes), axis=2))
        scores.append(builder.slice(activated, 4, scores_end, axis=2))
        keypoints.append(op("Mul", builder.slice(logits, scores_end, columns, axis=2), stride))
    boxes = op("Concat", *boxes, axis=1)
    scores = op("Concat", *scores, axis=1)
    keypoints = op("Concat", *keypoints, axis=1)
    if layout == "topk":
        result = top_k_rows(builder, boxes, scores, classes)
    elif layout == "nms":
        result = nms_rows(builder, boxes, scores)
    else:
        parts = [boxes, scores, keypoints] if keypoint_values else [boxes, scores]
        result = op("Concat", *parts, axis=2)
    if layout == "yolov8":
        result = op("Transpose", result, perm=[0, 2, 1])
    kind = TensorProto.FLOAT16 if half else TensorProto.FLOAT
    op("Cast", result, to=kind, output="out")
    width, height = size
    return finish(builder, ["out"], (1, channels, height, width), kind, **metadata)


def pyramid_levels(builder, size, columns, anchors, channels):
    """Yield, for each stride: seeded logits [1, rows, columns] from the image, each row's cell, and the stride."""
    random = np.random.default_rng(0)
    image = builder.op("Sub", builder.to_float("image"), 0.45)
    score_bias = -2.0 if anchors > 1 else -3.5
    bias = np.tile([0] * 4 + [score_bias] * (columns - 4), anchors)
    for stride in (8, 16, 32):
        weights = random.normal(0, 5.2 / stride / channels**0.5, (anchors * columns, channels, stride, stride))
        logits = builder.op("Conv", image, weights, bias, strides=[stride] * 2)
        rows = builder.op("Reshape", builder.op("Transpose", logits, perm=[0, 2, 3, 1]), [1, -1, columns])
        y, x, _ = np.indices((size[1] // stride, size[0] // stride, anchors), np.float32).reshape(3, -1)
        yield rows, np.stack([x, y], axis=1), float(stride)


def top_k_rows(builder, boxes, scores, classes, *values):
    """Return the rows of the best scores, as an end-to-end export has them. `values` follow the class id."""
    op = builder.op
    flat_scores = op("Flatten", scores)
    builder.nodes.append(helper.make_node("TopK", [flat_scores, builder.constant([_BOX_LIMIT])], ["best", "places"]))
    cells = op("Reshape", op("Div", "places", classes), [-1])
    best_boxes, *best_values = (op("Gather", tensor, cells, axis=1) for tensor in (boxes, *values))
    class_ids = builder.to_float(op("Unsqueeze", op("Mod", "places", classes), [2]))
    return op("Concat", best_boxes, op("Unsqueeze", "best", [2]), class_ids, *best_values, axis=2)


def nms_rows(builder, boxes, scores, *values):
    """Return the rows that an NMS keeps, padded with zeros. `values` follow the class id."""
    op = builder.op
    best_scores = builder.reduce("Max", scores, 2)
    kept = op("NonMaxSuppression", boxes, op("Transpose", best_scores, perm=[0, 2, 1]), [_BOX_LIMIT], [0.5], [0.1])
    cells = op("Gather", kept, 2, axis=1)
    parts = [op("Gather", part, cells, axis=1) for part in (boxes, best_scores, op("ArgMax", scores, axis=2), *values)]
    parts[2] = builder.to_float(parts[2])
    kept_rows = op("Concat", *parts, axis=2)
    return builder.slice(op("Pad", kept_rows, [0, 0, 0, 0, _BOX_LIMIT, 0]), 0, _BOX_LIMIT)


def with_output_changed(proto, change, index=0):
    """Return an export in which `change(builder, tensor)` adds nodes after one of the outputs."""
    builder = Builder(proto)
    builder.nodes += proto.graph.node
    names = [value.name for value in proto.graph.output]
    names[index] = change(builder, names[index])
    return builder.finish(proto.graph.input[:1], [helper.make_empty_tensor_value_info(name) for name in names])


def seven_columns(classes, order="image box class score", nms="shifted", size=(416, 256)):
    """Return a seeded detector that ends in an NMS, and gives these parts of each box. `yx` is the box with y first.

    Its NMS gets each box's best score, with the boxes `shifted` by their class or else `agnostic`; or `every class`.
    """
    return with_output_changed(
        yolo("yolov5", classes, size), lambda builder, output: _seven_columns(builder, output, classes, order, nms)
    )


def _seven_columns(builder, predictions, classes, order, nms):
    op = builder.op
    to_corners = np.vstack([np.tile(np.eye(2), 2), np.kron([-0.5, 0.5], np.eye(2))])
    boxes = op("MatMul", builder.slice(predictions, 0, 4, axis=2), to_corners)
    if "yx" in order:
        boxes = op("Gather", boxes, [1, 0, 3, 2], axis=2)
    scores = op("Mul", builder.slice(predictions, 5, 5 + classes, axis=2), builder.slice(predictions, 4, 5, axis=2))
    best_classes = builder.to_float(op("ArgMax", scores, axis=2))
    nms_boxes = op("Add", boxes, op("Mul", best_classes, 640.0 * (nms == "shifted")))
    if nms == "every class":
        nms_boxes = boxes
    nms_scores = op("Transpose", scores if nms == "every class" else builder.reduce("Max", scores, 2), perm=[0, 2, 1])
    kept = op("NonMaxSuppression", nms_boxes, nms_scores, [_BOX_LIMIT], [0.3], [0.1])
    places = op("Gather", kept, [0, 2], axis=1)
    parts = {
        "image": builder.to_float(builder.slice(kept, 0, 1)),
        "box": op("GatherND", boxes, places),
        "class": op("GatherND", best_classes, places),
        "score": op("Unsqueeze", op("GatherND", nms_scores, kept), [1]),
    }
    parts["yx"] = parts["box"]
    if nms == "every class":
        parts["class"] = builder.to_float(builder.slice(kept, 1, 2))
    return op("Concat", *(parts[name] for name in order.split()), axis=1)


def queries(sigmoid=False, dynamic=False):
    """Return a seeded detector like DETR, with three classes and an object query for each cell of a 4x4 grid.

    With `sigmoid` it is like DETR's successors: without a column for "no object", and with a logarithm in its boxes.
    """
    builder = Builder()
    random = np.random.default_rng(0)
    op = builder.op
    cells = op("Resize", op("Conv", "image", random.normal(0, 0.1, (8, 3, 5, 5))), "", "", [1, 8, 4, 4], mode="linear")
    embeddings = op("Transpose", op("Reshape", cells, [1, 8, 16]), perm=[0, 2, 1])
    op("MatMul", embeddings, random.normal(size=(8, 3 if sigmoid else 4)), output="logits")
    box_logits = op("MatMul", embeddings, random.normal(0, 0.2, (8, 4)))
    if sigmoid:
        box_logits = op("Add", box_logits, op("Log", op("Sigmoid", box_logits)))
    op("Sigmoid", box_logits, output="pred_boxes")
    return finish(builder, ["logits", "pred_boxes"], ("batch", "channels", "h", "w") if dynamic else (1, 3, 48, 64))


def self_contained(min_score):
    """Return a detector that normalises, resizes and selects inside, like torchvision's. It finds green and blue."""
    builder = Builder()
    op = builder.op
    normalised = op("Div", op("Sub", "image", 0.0), 1.0)
    resized = op("Resize", op("Unsqueeze", normalised, [0]), "", "", [1, 3, 8, 8], mode="linear")
    logits = op("GlobalAveragePool", op("Conv", resized, np.eye(3)[:, :, None, None] * 9))
    scores = op("Reshape", op("Softmax", op("Reshape", logits, [1, 3])), [3])
    op("Reshape", op("NonZero", op("Greater", op("Mul", scores, [0.0, 1, 1]), min_score)), [-1], output="labels")
    op("Gather", scores, "labels", output="scores")
    op("Gather", np.arange(12.0).reshape(3, 4), "labels", output="boxes")
    return finish(builder, ["boxes", "labels", "scores"], (3, "h", "w"))
