"""The importer for ONNX exports."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper

from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.graph.ir import ancestors, subgraphs, walk_nodes
from jsk_dl_perception.models.descriptor import Descriptor, InputSpec, settle
from jsk_dl_perception.models.heads import HEADS, recognise
from jsk_dl_perception.models.heads.detr import SHORT_SIDE
from jsk_dl_perception.models.heads.export import Export, ImageInput, literal_in, names_in, probe
from jsk_dl_perception.models.importers.portable import import_portable, is_portable
from jsk_dl_perception.models.limits import MAX_INPUT_SIDE
from jsk_dl_perception.models.model import PIXELS, Model, finish_graph, make_canvas, normalise

_MASK = "pixel_mask"


def import_onnx(descriptor: Descriptor) -> Model:
    """Read an ONNX file, and wrap it in the nodes that normalise its input and decode its head."""
    proto = _read(descriptor.weights)
    if is_portable(proto):
        return import_portable(descriptor, proto)
    names = names_in(proto)
    has_extras = _check_task(proto, descriptor)
    _fill_mask(proto)
    image = ImageInput.of(proto)
    in_file, assumed = _sizes(proto, image, descriptor.input)
    sized = descriptor.input.over(in_file.over(assumed))
    assert sized.size
    size = (min(sized.size),) * 2 if sized.resize == "short_side" else sized.size
    export = Export(proto, image, size, descriptor.class_count or (len(names) if names and has_extras else None))
    name = recognise(export, descriptor.head)
    head = HEADS[name]
    provenance = settle(
        descriptor, name, in_file, assumed.over(head.input(export)), flexible=head.flexible and not image.size
    )
    builder = Builder(proto)
    canvas = make_canvas(provenance.input, head.float_resize and image.elem_type != TensorProto.UINT8)
    _feed(builder, image, provenance.input)
    builder.nodes += proto.graph.node
    decoded = head.decode(builder, export)
    return Model(
        graph=finish_graph(builder, canvas, decoded.boxes, decoded.scores, decoded.extras),
        extras={name: extra.shape for name, extra in decoded.extras.items()},
        canvas=canvas,
        class_count=decoded.class_count,
        nms_thresh=round(decoded.nms_thresh, 6),
        names=names,
        box_limit=decoded.box_limit,
        provenance=provenance.with_from_file(["nms_thresh"] * decoded.nms_in_file),
    )


def external_data(path: Path) -> list[Path]:
    """The other files in which a model that loads keeps its tensors, by name."""
    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    nodes = list(walk_nodes(graph.node))
    graphs = [graph, *(body for node in nodes for body in subgraphs(node))]
    tensors = [tensor for each in graphs for tensor in each.initializer]
    tensors += [attribute.t for node in nodes for attribute in node.attribute]
    outside = (entry for each in tensors if each.data_location == TensorProto.EXTERNAL for entry in each.external_data)
    return sorted({path.parent / entry.value for entry in outside if entry.key == "location"})


def _read(path: str) -> onnx.ModelProto:
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, ValueError) as error:
        raise InputError(f"it is cut off or no ONNX file ({error}); download or export it again") from None
    if not proto.graph.output or not any(o.domain in ("", "ai.onnx") and o.version >= 7 for o in proto.opset_import):
        raise InputError("it is cut off, or older than ONNX opset 7; download or export it again")
    try:
        onnx.load_external_data_for_model(proto, path.rpartition("/")[0])
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise InputError(f"its external data cannot be read ({one_line(error)}); copy that file beside it") from None
    return proto


def _check_task(proto: onnx.ModelProto, descriptor: Descriptor) -> bool:
    """Whether keypoints or masks follow the scores. They are dropped only if the user has asked for that."""
    task = literal_in(proto, "task") or "detect"
    if task in ("pose", "segment") and descriptor.head is None:
        raise InputError(
            f"it was exported for the task {task!r}, and only boxes can be published; to use its boxes alone, "
            "set `head` in a descriptor: yolov8, or finished if it was exported end to end or with NMS"
        )
    if task not in ("detect", "pose", "segment"):
        raise InputError(f"it was exported for the task {task!r}, and only detection models can be run")
    return bool(task != "detect")


def _fill_mask(proto: onnx.ModelProto) -> None:
    """Turn the input with which transformers marks a batch's padding into ones."""
    inputs = list(proto.graph.input)
    if len(inputs) != 2 or inputs[1].name != _MASK:
        return
    builder = Builder(proto)
    kind = inputs[1].type
    known = len(builder.constants)
    sides = [dim.dim_value for dim in kind.tensor_type.shape.dim[1:]]
    own = builder.slice(builder.op("Shape", inputs[0].name), 2, 4, axis=0)
    shape = builder.op("Concat", [1], sides if sides and all(sides) else own, axis=0)
    builder.op(
        "ConstantOfShape", shape, output=_MASK, value=helper.make_tensor("", kind.tensor_type.elem_type, [1], [1])
    )
    proto.graph.initializer.extend(builder.constants[known:])
    for position, node in enumerate(builder.nodes):
        proto.graph.node.insert(position, node)
    del proto.graph.input[1]


def _sizes(proto: onnx.ModelProto, image: ImageInput, stated: InputSpec) -> tuple[InputSpec, InputSpec]:
    """What the file says of its input, and what is assumed where it gives no size."""
    grey = InputSpec(channels="grey" if image.depth == 1 else None)
    if image.size and stated.size not in (None, image.size):
        raise InputError(f"its input size is fixed at {list(image.size)}, but input.size is {list(stated.size or ())}")
    if stated.size and not image.size:
        return grey, InputSpec()
    in_file = InputSpec(size=image.size) if image.size else _recorded_size(proto) or _size_inside(proto, image)
    if in_file and in_file.size and max(in_file.size) > MAX_INPUT_SIDE:
        raise InputError(f"its input size {list(in_file.size)} is above the limit of {MAX_INPUT_SIDE} a side")
    if in_file:
        return in_file.over(grey), InputSpec()
    if any(value.name == "pred_boxes" for value in proto.graph.output) and not any(
        node.op_type == "GridSample" for node in proto.graph.node
    ):
        return grey, SHORT_SIDE
    raise InputError("it takes any input size; set `input.size` in a descriptor to the size it was trained at")


def _recorded_size(proto: onnx.ModelProto) -> InputSpec | None:
    sides = literal_in(proto, "imgsz")
    usable = isinstance(sides, list) and len(sides) == 2 and all(type(side) is int and side > 0 for side in sides)
    return InputSpec(size=(sides[1], sides[0])) if usable else None


def _size_inside(proto: onnx.ModelProto, image: ImageInput) -> InputSpec | None:
    """The size that the graph itself gives a frame, found by showing it a square one and a wide one."""
    first = [node.input[0] for node in proto.graph.node if node.op_type == "Conv"][:1]
    stem = ancestors(proto.graph.node, first)
    resized = [node.output[0] for node in stem if node.op_type == "Resize"][:1]
    if not (resized or any(node.op_type == "Loop" for node in stem)):
        return None
    square, wide = (probe(proto, image, size, resized or first)[0].shape[:-3:-1] for size in ((64, 64), (1024, 64)))
    if square == wide:
        return InputSpec(size=(square[0], square[1]))
    return InputSpec(size=(wide[0], square[0]), resize="short_side") if resized and wide[1] < square[1] else None


def _feed(builder: Builder, image: ImageInput, form: InputSpec) -> None:
    """Add the nodes from the canvas to the file's input."""
    if image.elem_type == TensorProto.UINT8 and (any(form.mean or ()) or set(form.std or (1,)) != {1}):
        raise InputError("it takes uint8 pixels, so input.mean must be 0 and input.std 1")
    if image.elem_type == TensorProto.UINT8 and form.depth == 3:
        tensor = builder.op("Transpose", PIXELS, perm=[0, 3, 1, 2] if image.channels_first else [0, 1, 2, 3])
    else:
        order = [0, 1, 2, 3] if image.channels_first else [0, 2, 3, 1]
        tensor = builder.op("Cast", builder.op("Transpose", normalise(builder, form), perm=order), to=image.elem_type)
    if image.batched:
        builder.op("Identity", tensor, output=image.name)
    else:
        builder.op("Gather", tensor, 0, output=image.name)
