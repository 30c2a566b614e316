"""The heads of ONNX exports: how each is recognised, and the nodes that turn it into boxes and scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from ..errors import InputError
from .builder import Builder
from .descriptor import Input
from .graphs import ancestors, attributes, walk
from .model import corners


@dataclass(frozen=True)
class Export:
    """An ONNX file, with the shapes of its outputs at the input size (width, height) in use."""

    proto: onnx.ModelProto
    size: tuple[int, int]
    outputs: dict[str, tuple[int, ...]]

    def nodes(self, kind: str) -> list[onnx.NodeProto]:
        """The top-level nodes of one kind."""
        return [node for node in self.proto.graph.node if node.op_type == kind]

    def single_output(self) -> tuple[str, int, int] | None:
        """The name, rows and columns of the output, if there is only one and it is [1, rows, columns]."""
        (name, shape), *others = self.outputs.items()
        return (name, shape[1], shape[2]) if not others and len(shape) == 3 else None

    def named(self, part: str) -> str | None:
        """The output whose name, without TensorFlow's `:0`, is `part`."""
        return next((name for name in self.outputs if name.split(":")[0] == part), None)


@dataclass(frozen=True)
class Decoded:
    """The tensors that a head's nodes end in, and the settings that come with it."""

    boxes: str
    scores: str
    class_count: int
    nms_thresh: float
    box_limit: int | None = None


@dataclass(frozen=True)
class Head:
    """`fits` says whether the outputs can be this head's; `certain`, whether nothing speaks against it."""

    input: Input
    fits: Callable[[Export], bool]
    decode: Callable[[Builder, Export], Decoded]
    certain: Callable[[Export], bool] = lambda _: True


def constant_value(graph: onnx.GraphProto, name: str) -> NDArray[np.float64] | None:
    """The value of a tensor, if it is an initializer or a Constant node's."""
    tensors: list[Any] = [tensor for tensor in graph.initializer if tensor.name == name]
    tensors += [attributes(n).get("value") for n in graph.node if n.op_type == "Constant" and n.output[0] == name]
    return numpy_helper.to_array(tensors[0]).astype(np.float64) if tensors and tensors[0] else None


def _grid(size: tuple[int, int], cells: int) -> NDArray[np.float32] | None:
    """Column, row and stride of each cell of the feature pyramid that has this many cells."""
    for strides in ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32)):
        levels = [(stride, -(-size[0] // stride), -(-size[1] // stride)) for stride in strides]
        if sum(width * height for _, width, height in levels) == cells:
            return np.array([(x, y, s) for s, w, h in levels for y in range(h) for x in range(w)], np.float32)
    return None


def _rows(builder: Builder, tensor: str, columns: int) -> str:
    return builder.op("Reshape", builder.to_float(tensor), [-1, columns])


def _scaled(builder: Builder, boxes: str, size: tuple[int, int], y_first: bool) -> str:
    if y_first:
        boxes = builder.op("Concat", *(builder.cut(boxes, column, column + 1) for column in (1, 0, 3, 2)), axis=1)
    return builder.op("Mul", boxes, np.array(size * 2, np.float32))


def _fits_yolox(export: Export) -> bool:
    output = export.single_output()
    return output is not None and output[2] > 5 and _grid(export.size, output[1]) is not None


def _decode_yolox(builder: Builder, export: Export) -> Decoded:
    name, cells, columns = export.single_output() or ("", 0, 0)
    grid = _grid(export.size, cells)
    assert grid is not None
    rows, strides = _rows(builder, name, columns), grid[:, 2:]
    centres = builder.op("Mul", builder.op("Add", builder.cut(rows, 0, 2), grid[:, :2]), strides)
    sizes = builder.op("Mul", builder.op("Exp", builder.cut(rows, 2, 4)), strides)
    scores = builder.op("Mul", builder.cut(rows, 5, columns), builder.cut(rows, 4, 5))
    return Decoded(corners(builder, centres, sizes), scores, columns - 5, 0.65)


def _leaves_grids_unapplied(export: Export) -> bool:
    # An export that decodes its own boxes has the same shape, and arithmetic after its last convolution.
    nodes = list(export.proto.graph.node)
    body = {node.output[0] for node in ancestors(nodes, (conv.input[0] for conv in export.nodes("Conv")))}
    return not any(node.op_type in ("Exp", "Pow", "Sub", "Softmax") for node in nodes if node.output[0] not in body)


def _fits_yolov8(export: Export) -> bool:
    output = export.single_output()
    return output is not None and output[1] > 4


def _decode_yolov8(builder: Builder, export: Export) -> Decoded:
    name, columns, _ = export.single_output() or ("", 0, 0)
    rows = _rows(builder, builder.op("Transpose", name, perm=[0, 2, 1]), columns)
    boxes = corners(builder, builder.cut(rows, 0, 2), builder.cut(rows, 2, 4))
    return Decoded(boxes, builder.cut(rows, 4, columns), columns - 4, 0.7)


def _is_boxes_then_scores(export: Export) -> bool:
    # Pose and oriented-box exports have the same shape, but join a third part to the boxes and scores.
    name, _, cells = export.single_output() or ("", 0, 0)
    joins = [node for node in export.nodes("Concat") if node.output[0] == name]
    return _grid(export.size, cells) is not None and all(len(node.input) == 2 for node in joins)


def _ssd_outputs(export: Export) -> tuple[str, str] | None:
    shapes = export.outputs
    if len(shapes) != 2 or any(len(shape) != 3 for shape in shapes.values()):
        return None
    # With three classes and the background both have four columns, and only the names tell them apart.
    boxes, scores = sorted(shapes, key=lambda name: (shapes[name][2] != 4, "box" not in name.lower()))
    settled = shapes[scores][2] != 4 or ("box" in boxes.lower()) != ("box" in scores.lower())
    fits = shapes[boxes][2] == 4 and shapes[boxes][1] == shapes[scores][1] and shapes[scores][2] > 1
    return (boxes, scores) if settled and fits else None


def _decode_ssd(builder: Builder, export: Export) -> Decoded:
    boxes, scores = _ssd_outputs(export) or ("", "")
    columns = export.outputs[scores][2]
    foreground = builder.cut(_rows(builder, scores, columns), 1, columns)
    return Decoded(_scaled(builder, _rows(builder, boxes, 4), export.size, False), foreground, columns - 1, 0.3)


def _has_softmax_and_priors(export: Export) -> bool:
    # Without these the outputs are logits or offsets, which would give wrong boxes and no error.
    boxes, scores = _ssd_outputs(export) or ("", "")
    decodes = any(node.op_type == "Exp" for node in ancestors(export.proto.graph.node, [boxes]))
    return decodes and any(node.output[0] == scores for node in export.nodes("Softmax"))


def _fits_tflite(export: Export) -> bool:
    return len(export.outputs) == 4 and len(export.nodes("NonMaxSuppression")) == 1


def _decode_tflite(builder: Builder, export: Export) -> Decoded:
    # The graph is cut before its NMS, so that ours runs in its place: on the GPU, and with live thresholds.
    (nms,) = export.nodes("NonMaxSuppression")
    boxes, scores = nms.input[:2]
    inferred = onnx.shape_inference.infer_shapes(export.proto, data_prop=True).graph.value_info
    class_count = next((v.type.tensor_type.shape.dim[1].dim_value for v in inferred if v.name == scores), 0)
    iou = constant_value(export.proto.graph, nms.input[3]) if len(nms.input) > 3 else None
    if not class_count or iou is None or attributes(nms).get("center_point_box"):
        raise InputError("its NonMaxSuppression is not that of a TFLite SSD, with corner boxes and fixed settings")
    rows = _rows(builder, builder.op("Transpose", scores, perm=[0, 2, 1]), class_count)
    limit = next(iter(export.outputs.values()))[1]
    return Decoded(_scaled(builder, _rows(builder, boxes, 4), export.size, True), rows, class_count, iou.item(), limit)


def _fits_tf(export: Export) -> bool:
    return all(export.named(f"detection_{part}") for part in ("boxes", "classes", "scores"))


def _decode_tf(builder: Builder, export: Export) -> Decoded:
    # The detection API writes one NMS node for each class.
    class_count = sum(node.op_type == "NonMaxSuppression" for node in walk(export.proto.graph.node))
    if not class_count:
        raise InputError("it has no NonMaxSuppression nodes, so its classes cannot be counted")
    boxes, ids, scores = (
        _rows(builder, export.named(f"detection_{part}") or "", columns)
        for part, columns in (("boxes", 4), ("classes", 1), ("scores", 1))
    )

    def where_zero(difference: str) -> str:
        return builder.to_float(builder.op("Less", builder.op("Abs", difference), 1e-9))

    one_hot = where_zero(builder.op("Sub", ids, np.arange(1, class_count + 1, dtype=np.float32)))
    # A box with several classes comes as several rows. They are merged into its best one.
    gaps = builder.op("Sub", builder.op("Reshape", boxes, [-1, 1, 4]), boxes)
    same = where_zero(builder.largest(builder.op("Abs", gaps), 2, keep=False))
    merged = builder.op("MatMul", same, builder.op("Mul", one_hot, scores))
    merged = builder.op("Mul", merged, where_zero(builder.op("Sub", builder.largest(merged, 1), scores)))
    # An id past the count gives 0 / 0 here, which the engines report, where it would otherwise vanish.
    counted = builder.to_float(builder.op("Less", ids, class_count + 0.5))
    return Decoded(_scaled(builder, boxes, export.size, True), builder.op("Div", merged, counted), class_count, 1.0)


_SSD_INPUT = Input(mean=(127,) * 3, std=(128,) * 3)
# In the order in which they are tried.
HEADS = {
    "tf_detection_api": Head(Input(), _fits_tf, _decode_tf),
    "tflite_ssd": Head(Input(), _fits_tflite, _decode_tflite),
    "ssd": Head(_SSD_INPUT, lambda export: _ssd_outputs(export) is not None, _decode_ssd, _has_softmax_and_priors),
    "yolox": Head(
        Input(channels="bgr", resize="letterbox_top_left"), _fits_yolox, _decode_yolox, _leaves_grids_unapplied
    ),
    "yolov8": Head(Input(std=(255,) * 3, resize="letterbox"), _fits_yolov8, _decode_yolov8, _is_boxes_then_scores),
}


def recognise(export: Export, stated: str | None) -> str:
    """The name of the export's head. A stated one is checked against the outputs."""
    for name, head in HEADS.items():
        if stated in (None, name) and head.fits(export) and (stated or head.certain(export)):
            return name
    outputs = ", ".join(f"{name} {list(shape)}" for name, shape in export.outputs.items())
    if stated:
        raise InputError(f"its outputs ({outputs}) are not those of the head {stated!r}")
    raise InputError(
        f"its head is not recognised from its outputs ({outputs}); "
        f"if it is one of {', '.join(HEADS)}, set `head` in a descriptor"
    )
