"""The importer for ONNX exports."""

import ast
from dataclasses import replace

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from ..errors import InputError
from .builder import Builder
from .descriptor import Descriptor, Input
from .graphs import static_shape, subgraphs
from .heads import HEADS, Export, constant_value, recognise
from .model import PIXELS, Model, canvas_of, close_graph, normalise
from .names import listed
from .sessions import open_session


def import_onnx(descriptor: Descriptor) -> Model:
    """Read an ONNX file, and wrap it in the nodes that normalise its input and decode its head."""
    try:
        proto = onnx.load(descriptor.weights, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError, OSError, ValueError) as error:
        raise InputError(f"it is cut off or no ONNX file ({error}); download or export it again") from None
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    if metadata.get("task", "detect") != "detect":
        raise InputError(f"it was exported for the task {metadata['task']!r}, and only detection models can be run")
    image = _image_input(proto)
    kind = image.type.tensor_type
    channels_first = kind.shape.dim[1].dim_value == 3
    size = _settle_size(proto, image, channels_first, descriptor.input.size, metadata)
    export = Export(proto, size, _output_shapes(proto, image))
    head = recognise(export, descriptor.head)
    defaults = HEADS[head].input
    if head == "tflite_ssd" and kind.elem_type != TensorProto.UINT8:
        # TensorFlow's float models for TFLite take values from -1 to 1.
        defaults = Input(mean=(127.5,) * 3, std=(127.5,) * 3)
    form = replace(descriptor.input.over(defaults), size=size)
    if form.resize == "short_side":
        raise InputError(f"input.resize short_side gives each frame its own size, which a {head} head cannot follow")

    builder = Builder(proto)
    if kind.elem_type == TensorProto.UINT8 and (any(form.mean or ()) or set(form.std or (1,)) != {1}):
        raise InputError("it takes uint8 pixels, so input.mean must be 0 and input.std 1")
    if kind.elem_type == TensorProto.UINT8:
        builder.op("Transpose", PIXELS, perm=[0, 3, 1, 2] if channels_first else [0, 1, 2, 3], output=image.name)
    else:
        ordered = builder.op(
            "Transpose", normalise(builder, form), perm=[0, 1, 2, 3] if channels_first else [0, 2, 3, 1]
        )
        builder.op("Cast", ordered, to=kind.elem_type, output=image.name)
    builder.nodes += proto.graph.node
    decoded = HEADS[head].decode(builder, export)
    canvas = canvas_of(form)
    names = _literal(metadata.get("names"))
    return Model(
        graph=close_graph(builder, canvas, decoded.boxes, decoded.scores),
        canvas=canvas,
        class_count=decoded.class_count,
        nms_thresh=round(decoded.nms_thresh, 6),
        names=listed(names, "its metadata `names`") if names else None,
        box_limit=decoded.box_limit,
    )


def _literal(text: str | None) -> object:
    try:
        return ast.literal_eval(text or "")
    except (SyntaxError, ValueError):
        return None


def _image_input(proto: onnx.ModelProto) -> onnx.ValueInfoProto:
    if not proto.graph.output or not any(o.domain in ("", "ai.onnx") and o.version >= 7 for o in proto.opset_import):
        raise InputError("it is cut off, or older than ONNX opset 7; download or export it again")
    constants = {tensor.name for tensor in proto.graph.initializer}
    inputs: list[onnx.ValueInfoProto] = [value for value in proto.graph.input if value.name not in constants]
    dims = [dim.dim_value for dim in inputs[0].type.tensor_type.shape.dim] if len(inputs) == 1 else []
    if len(dims) != 4 or 3 not in (dims[1], dims[3]) or dims[0] > 1:
        found = "; ".join(onnx.helper.printable_value_info(value) for value in inputs)
        raise InputError(f"it must take one colour image, [1, 3, H, W] or [1, H, W, 3], but takes {found}")
    return inputs[0]


def _settle_size(
    proto: onnx.ModelProto,
    image: onnx.ValueInfoProto,
    channels_first: bool,
    stated: tuple[int, int] | None,
    metadata: dict[str, str],
) -> tuple[int, int]:
    """Choose the input's width and height, and write them into the input's type."""
    dims = image.type.tensor_type.shape.dim
    height, width = (dims[2], dims[3]) if channels_first else (dims[1], dims[2])
    size: tuple[int, int] | None = width.dim_value, height.dim_value
    if min(width.dim_value, height.dim_value) <= 0:
        size = stated or _trained_size(proto, metadata)
    if size is None:
        raise InputError("it takes any input size; set `input.size` in a descriptor to the size it was trained at")
    if stated not in (None, size):
        raise InputError(f"its input size is fixed at {list(size)}, but input.size is {list(stated or ())}")
    dims[0].dim_value, (width.dim_value, height.dim_value) = 1, size
    return size


def _trained_size(proto: onnx.ModelProto, metadata: dict[str, str]) -> tuple[int, int] | None:
    recorded = _literal(metadata.get("imgsz"))
    if isinstance(recorded, list) and len(recorded) == 2:
        return int(recorded[1]), int(recorded[0])
    # TensorFlow's detection API resizes inside a Loop, to [batch, channels] joined to a constant [height, width].
    for body in (body for node in proto.graph.node for body in subgraphs(node)):
        targets = {node.input[-1] for node in body.node if node.op_type == "Resize"}
        for join in (node for node in body.node if node.op_type == "Concat" and node.output[0] in targets):
            for graph in (body, proto.graph):
                sides = constant_value(graph, join.input[-1])
                if sides is not None and sides.shape == (2,):
                    return int(sides[1]), int(sides[0])
    return None


def _output_shapes(proto: onnx.ModelProto, image: onnx.ValueInfoProto) -> dict[str, tuple[int, ...]]:
    declared = {value.name: static_shape(value.type) for value in proto.graph.output}
    if all(declared.values()):
        return {name: shape or () for name, shape in declared.items()}
    dtype = onnx.helper.tensor_dtype_to_np_dtype(image.type.tensor_type.elem_type)
    blank = np.zeros(static_shape(image.type) or (), dtype)
    results = open_session(proto, optimise=False).run({image.name: blank})
    return {name: result.shape for name, result in zip(declared, results, strict=True)}
