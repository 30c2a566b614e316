"""An ONNX file as its head is recognised from it: its input, its outputs, its structure and a trial run."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.graph.ir import ancestors, attributes, static_shape
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.models.names import listed


@dataclass(frozen=True)
class ImageInput:
    """The input that takes the frame. `size` is None where its axes are dynamic."""

    name: str
    elem_type: int
    batched: bool
    channels_first: bool
    depth: int
    size: tuple[int, int] | None

    @classmethod
    def of(cls, proto: onnx.ModelProto) -> "ImageInput":
        """The image input of a file that takes nothing else."""
        constants = {tensor.name for tensor in proto.graph.initializer}
        inputs = [value for value in proto.graph.input if value.name not in constants]
        kind = inputs[0].type.tensor_type if len(inputs) == 1 else onnx.TypeProto.Tensor()
        dims = [max(0, dim.dim_value) for dim in kind.shape.dim]
        numeric = kind.elem_type in (TensorProto.UINT8, TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
        if numeric and (len(dims) == 3 or (len(dims) == 4 and dims[0] <= 1)):
            first = dims[-3] in (1, 3) or dims[-1] not in (1, 3)
            depth, height, width = dims[-3:] if first else (dims[-1], *dims[-3:-1])
            if depth in (0, 1, 3):
                size = (width, height) if width and height else None
                return cls(inputs[0].name, kind.elem_type, len(dims) == 4, first, depth or 3, size)
        found = "; ".join(f"{value.name} {_shape_in_words(value)}" for value in inputs[:5]) or "nothing"
        raise InputError(f"it must take one image, such as [1, 3, H, W] or [1, H, W, 3], but takes {found}")

    def shape(self, size: tuple[int, int]) -> tuple[int, ...]:
        """Its shape for a width and a height."""
        return (1,) * self.batched + ((self.depth, *size[::-1]) if self.channels_first else (*size[::-1], self.depth))


def _shape_in_words(value: onnx.ValueInfoProto) -> str:
    return f"[{', '.join(str(dim.dim_value or dim.dim_param or '?') for dim in value.type.tensor_type.shape.dim)}]"


def probe(proto: onnx.ModelProto, image: ImageInput, size: tuple[int, int], names: Sequence[str]) -> list[NDArray[Any]]:
    """The values of some tensors for a frame of noise. Only the nodes that they need are run."""
    builder = Builder(proto)
    shape = image.shape(size)
    builder.nodes += proto.graph.node
    outputs = [helper.make_empty_tensor_value_info(builder.op("Identity", name)) for name in names]
    part = builder.finish([helper.make_tensor_value_info(image.name, image.elem_type, shape)], outputs)
    noise = np.random.default_rng(0).random(shape, np.float32) * (255 if image.elem_type == TensorProto.UINT8 else 1)
    pixels = noise.astype(helper.tensor_dtype_to_np_dtype(image.elem_type))
    return [np.asarray(value) for value in open_session(part, optimise=False).run({image.name: pixels})]


def literal_in(proto: onnx.ModelProto, key: str) -> Any:
    """A metadata value. Ultralytics writes Python's literals, but words without their quotes."""
    text = next((entry.value for entry in proto.metadata_props if entry.key == key), None)
    try:
        return ast.literal_eval(text) if isinstance(text, str) else None
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return text


def names_in(proto: onnx.ModelProto) -> list[str] | None:
    """The class names in the metadata."""
    names = literal_in(proto, "names")
    return listed(names, "its metadata `names`") if names and not isinstance(names, str) else None


@dataclass(frozen=True)
class Export:
    """A file at the input size (width, height) in use. `class_count` is known from elsewhere than its outputs."""

    proto: onnx.ModelProto
    image: ImageInput
    size: tuple[int, int]
    class_count: int | None

    @cached_property
    def outputs(self) -> dict[str, tuple[int, ...]]:
        """Each output's shape."""
        declared = {value.name: static_shape(value.type) for value in self.proto.graph.output}
        if all(declared.values()):
            return {name: shape or () for name, shape in declared.items()}
        return {name: value.shape for name, value in self.results.items()}

    @cached_property
    def results(self) -> dict[str, NDArray[Any]]:
        """Each output's value for a frame of noise. It costs a run of the network."""
        names = [value.name for value in self.proto.graph.output]
        return dict(zip(names, self.probe(names), strict=True))

    @cached_property
    def tail(self) -> list[NodeProto]:
        """The nodes that no layer with weights comes after."""
        nodes = list(self.proto.graph.node)
        weighted = (node.input[0] for node in nodes if node.op_type in ("Conv", "Gemm", "MatMul") and node.input)
        body = {name for node in ancestors(nodes, weighted) for name in node.output}
        return [node for node in nodes if body.isdisjoint(node.output)]

    def probe(self, names: Sequence[str]) -> list[NDArray[Any]]:
        """The values of some tensors for a frame of noise."""
        return probe(self.proto, self.image, self.size, names)

    def nodes(self, *kinds: str) -> list[NodeProto]:
        """The top-level nodes of some kinds."""
        return [node for node in self.proto.graph.node if node.op_type in kinds]

    def ends_with(self, *kinds: str) -> bool:
        """Whether the tail has a node of one of these kinds."""
        return any(node.op_type in kinds for node in self.tail)

    def producer(self, name: str) -> NodeProto:
        """The node that computes a tensor, or an empty one."""
        return next((node for node in self.proto.graph.node if name in node.output), NodeProto())

    def table(self) -> tuple[str, int, int]:
        """The name, rows and columns of the one output that is [1, rows, columns], or else zeros."""
        tables = [(name, shape[1], shape[2]) for name, shape in self.outputs.items() if len(shape) == 3]
        return tables[0] if len(tables) == 1 else ("", 0, 0)

    def named(self, part: str) -> str | None:
        """The output whose name, without TensorFlow's `:0`, is `part`."""
        return next((name for name in self.outputs if name.split(":")[0] == part), None)

    def constant(self, name: str) -> NDArray[np.float64] | None:
        """The value of a tensor, if it is an initializer or a Constant node's."""
        tensors: list[Any] = [tensor for tensor in self.proto.graph.initializer if tensor.name == name]
        tensors += [attributes(node).get("value") for node in self.nodes("Constant") if name in node.output]
        return numpy_helper.to_array(tensors[0]).astype(np.float64) if tensors and tensors[0] else None
