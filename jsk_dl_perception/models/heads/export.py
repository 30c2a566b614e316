"""`Export`: an ONNX file as a head sees it, with its input, its metadata, its structure and trial runs of it."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.ir import Builder, ancestors, attributes, static_shape
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.models.names import parse_name_list

_PIXEL_TYPES = (TensorProto.UINT8, TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
_CHANNEL_COUNTS = (1, 3)
_DYNAMIC = 0
_RANDOM_SELECTION_ROWS = 64


@dataclass(frozen=True)
class ImageInput:
    """The input of an ONNX file that takes the frame."""

    name: str
    elem_type: int
    batched: bool
    channels_first: bool
    channel_count: int
    #: Width and height, or None where those axes are dynamic.
    size: tuple[int, int] | None

    @property
    def is_uint8(self) -> bool:
        """Whether it takes raw pixels."""
        return bool(self.elem_type == TensorProto.UINT8)

    def shape(self, size: tuple[int, int]) -> tuple[int, ...]:
        """Return its shape for a width and a height."""
        width, height = size
        shape = (self.channel_count, height, width) if self.channels_first else (height, width, self.channel_count)
        return (1, *shape) if self.batched else shape


def find_image_input(proto: onnx.ModelProto) -> ImageInput:
    """Return a file's input. Raises InputError unless it takes one image and nothing else."""
    constants = {tensor.name for tensor in proto.graph.initializer}
    inputs = [value for value in proto.graph.input if value.name not in constants]
    image = _as_image_input(inputs[0]) if len(inputs) == 1 else None
    if image is None:
        found = "; ".join(map(_describe_input, inputs[:5])) or "nothing"
        raise InputError(f"it must take one image, such as [1, 3, H, W] or [1, H, W, 3], but takes {found}")
    return image


def _as_image_input(value: onnx.ValueInfoProto) -> ImageInput | None:
    tensor_type = value.type.tensor_type
    dims = [max(_DYNAMIC, dim.dim_value) for dim in tensor_type.shape.dim]
    batched = len(dims) == 4 and dims[0] in (_DYNAMIC, 1)
    if tensor_type.elem_type not in _PIXEL_TYPES or not (batched or len(dims) == 3):
        return None
    channels_first = dims[-3] in _CHANNEL_COUNTS or dims[-1] not in _CHANNEL_COUNTS
    if channels_first:
        channel_count, height, width = dims[-3:]
    else:
        height, width, channel_count = dims[-3:]
    if channel_count not in (_DYNAMIC, *_CHANNEL_COUNTS):
        return None
    return ImageInput(
        name=value.name,
        elem_type=tensor_type.elem_type,
        batched=batched,
        channels_first=channels_first,
        channel_count=channel_count or 3,
        size=None if _DYNAMIC in (width, height) else (width, height),
    )


def _describe_input(value: onnx.ValueInfoProto) -> str:
    dims = (str(dim.dim_value or dim.dim_param or "?") for dim in value.type.tensor_type.shape.dim)
    return f"{value.name} [{', '.join(dims)}]"


def run_on_noise(
    proto: onnx.ModelProto,
    image: ImageInput,
    size: tuple[int, int],
    tensors: Sequence[str],
    random_selection: bool = False,
) -> list[NDArray[Any]]:
    """Return the values of some tensors for a frame of noise. Only the nodes that they need are run.

    On noise an NMS keeps nothing. With `random_selection` it is replaced by a choice of boxes and classes at random.
    """
    shape = image.shape(size)
    builder = Builder(proto)
    for node in proto.graph.node:
        if random_selection and node.op_type == "NonMaxSuppression":
            # Each row of its output is an index into its scores.
            fractions = np.random.default_rng(0).uniform(0, 0.999, (_RANDOM_SELECTION_ROWS, 3))
            indices = builder.op("Mul", builder.to_float(builder.op("Shape", node.input[1])), fractions)
            builder.op("Cast", indices, to=TensorProto.INT64, output=node.output[0])
        else:
            builder.nodes.append(node)
    outputs = [helper.make_empty_tensor_value_info(builder.op("Identity", name)) for name in tensors]
    part = builder.finish([helper.make_tensor_value_info(image.name, image.elem_type, shape)], outputs)
    noise = np.random.default_rng(0).random(shape, np.float32) * (255 if image.is_uint8 else 1)
    pixels = noise.astype(helper.tensor_dtype_to_np_dtype(image.elem_type))
    return [np.asarray(value) for value in open_session(part, optimise=False).run({image.name: pixels})]


def read_metadata(proto: onnx.ModelProto, key: str) -> Any:
    """Return a metadata value, or None. Ultralytics writes Python's literals, but words without their quotes."""
    text = next((entry.value for entry in proto.metadata_props if entry.key == key), None)
    try:
        return ast.literal_eval(text) if isinstance(text, str) else None
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return text


def read_class_names(proto: onnx.ModelProto) -> list[str] | None:
    """Return the class names in the metadata, or None."""
    names = read_metadata(proto, "names")
    if not names or isinstance(names, str):
        return None
    return parse_name_list(names, "its metadata `names`")


class MatrixOutput(NamedTuple):
    """An output of the shape [1, rows, columns]."""

    name: str
    rows: int
    columns: int


@dataclass(frozen=True)
class Export:
    """An ONNX file, as a head sees it."""

    proto: onnx.ModelProto
    image: ImageInput
    #: The input's width and height in use.
    size: tuple[int, int]
    #: From the descriptor or the metadata, if either decides it.
    class_count: int | None
    #: Whether the descriptor says how the pixels are scaled.
    is_scale_stated: bool = False

    @cached_property
    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        """Each output's shape. It costs a run of the network unless the file declares them all."""
        declared = {value.name: static_shape(value.type) for value in self.proto.graph.output}
        if all(declared.values()):
            return {name: shape or () for name, shape in declared.items()}
        return {name: value.shape for name, value in self.output_values.items()}

    @cached_property
    def output_values(self) -> dict[str, NDArray[Any]]:
        """Each output's value for a frame of noise. It costs a run of the network."""
        names = [value.name for value in self.proto.graph.output]
        return dict(zip(names, self.run_on_noise(names), strict=True))

    @cached_property
    def matrix(self) -> MatrixOutput:
        """The one output with three axes. Unless there is exactly one, it has no name, rows or columns."""
        matrices = [MatrixOutput(name, *shape[1:]) for name, shape in self.output_shapes.items() if len(shape) == 3]
        return matrices[0] if len(matrices) == 1 else MatrixOutput("", 0, 0)

    @cached_property
    def matrix_values(self) -> NDArray[np.float64]:
        """The value of `matrix` in a trial run, without its first axis. It costs a run of the network."""
        name = self.matrix.name
        (values,) = self.run_with_random_selection([name]) or [self.output_values[name]]
        return np.asarray(values[0], np.float64)

    @cached_property
    def nms(self) -> NodeProto | None:
        """The NonMaxSuppression node, if there is exactly one outside of subgraphs."""
        nodes = self.nodes("NonMaxSuppression")
        return nodes[0] if len(nodes) == 1 else None

    @property
    def task(self) -> str | None:
        """Ultralytics' task, or None without its metadata."""
        task = self.metadata("task")
        return str(task) if task else None

    @property
    def is_finished_by_metadata(self) -> bool:
        """Whether the metadata says that it was exported end to end, or with NMS."""
        arguments = self.metadata("args")
        return self.metadata("end2end") is True or (isinstance(arguments, dict) and arguments.get("nms") is True)

    @property
    def has_oriented_boxes(self) -> bool:
        """Whether the metadata says so, or the boxes' centres are decoded through an angle."""
        is_rotated = self.postprocessing_nodes("Cos") and self.postprocessing_nodes("Sin")
        return self.task == "obb" or bool(is_rotated)

    @cached_property
    def _postprocessing(self) -> list[NodeProto]:
        nodes = list(self.proto.graph.node)
        layer_inputs = (node.input[0] for node in self.nodes("Conv", "Gemm", "MatMul") if node.input)
        before_a_layer = {name for node in ancestors(nodes, layer_inputs) for name in node.output}
        return [node for node in nodes if before_a_layer.isdisjoint(node.output)]

    def nodes(self, *op_types: str) -> list[NodeProto]:
        """Return the top-level nodes of these types."""
        return [node for node in self.proto.graph.node if node.op_type in op_types]

    def postprocessing_nodes(self, *op_types: str) -> list[NodeProto]:
        """Return the nodes of these types that no layer with weights comes after."""
        return [node for node in self._postprocessing if node.op_type in op_types]

    def producer(self, tensor: str) -> NodeProto:
        """Return the node that computes a tensor, or an empty node."""
        return next((node for node in self.proto.graph.node if tensor in node.output), NodeProto())

    def constant(self, name: str) -> NDArray[np.float64] | None:
        """Return the value of an initializer or of a Constant node, or None for another tensor."""
        tensors: list[Any] = [tensor for tensor in self.proto.graph.initializer if tensor.name == name]
        tensors += [attributes(node).get("value") for node in self.nodes("Constant") if name in node.output]
        return numpy_helper.to_array(tensors[0]).astype(np.float64) if tensors and tensors[0] else None

    def metadata(self, key: str) -> Any:
        """Return a metadata value, or None."""
        return read_metadata(self.proto, key)

    def run_on_noise(self, tensors: Sequence[str]) -> list[NDArray[Any]]:
        """Return the values of some tensors for a frame of noise."""
        return run_on_noise(self.proto, self.image, self.size, tensors)

    def run_with_random_selection(self, tensors: Sequence[str]) -> list[NDArray[Any]] | None:
        """Return the values of some tensors when `nms` keeps boxes at random, or None if that cannot be done."""
        if self.nms:
            # It fails if a threshold before the NMS has left no box to choose.
            with suppress(InputError):
                return run_on_noise(self.proto, self.image, self.size, tensors, random_selection=True)
        return None

    def rows_on_noise(self, output: str, columns: int) -> NDArray[np.float64]:
        """Return an output's value for a frame of noise as [N, columns]."""
        return self.output_values[output].astype(np.float64).reshape(-1, columns)
