"""A fully convolutional model for the top left corner of its canvas.

An export has its size built in: in the shapes of its Reshapes, and in grids and anchors. So this follows, from the
pixels on, which indices of each axis of each tensor are left, and cuts the constants to match.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.folding import fold_constants
from jsk_dl_perception.graph.ir import Graph, attributes, node_inputs
from jsk_dl_perception.images.preprocess import Canvas
from jsk_dl_perception.models.model import PIXELS, Model

# For each axis, whether each index is left.
Kept = list[NDArray[np.bool_]]
# The strides of the coarsest map that detectors have.
_STEPS = (32, 64, 128)
_BROADCASTING = ("Add", "Div", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Pow", "PRelu", "Sub", "Sum", "Where")
# Their result has the shape of their first input, and the others are settings.
_KEEPING = (
    *("Abs", "BatchNormalization", "Cast", "Clip", "Cos", "DequantizeLinear", "Elu", "Erf", "Exp", "Floor", "Gelu"),
    *("Hardmax", "HardSigmoid", "HardSwish", "Identity", "IsNaN", "LeakyRelu", "Log", "Mish", "Neg", "Not"),
    *("QuantizeLinear", "Reciprocal", "Relu", "Sigmoid", "Sin", "Softmax", "Softplus", "Sqrt", "Tanh"),
)


class _FixedSizeError(Exception):
    """A node works at one size only."""


def aspect_matching_canvas(model: Model) -> Canvas:
    """A canvas for the model that shrinks round each frame. Raises InputError if it cannot run on a smaller one."""
    if model.canvas.resize == "short_side":
        return model.canvas
    graph = _folded(model)
    width, height = model.canvas.size
    cause = "its input is too small"
    for step in (step for step in _STEPS if step < min(width, height)):
        try:
            _Cropper(graph).crop((width - step, height - step))
            return replace(model.canvas, step=step)
        except _FixedSizeError as error:
            cause = str(error)
    raise InputError(f"match_aspect needs a fully convolutional model, but {cause}; leave it off for this model")


def crop_model(model: Model, size: tuple[int, int]) -> Model:
    """The model for one of the canvases that `aspect_matching_canvas` leads to."""
    try:
        graph = _Cropper(_folded(model)).crop(size)
    except _FixedSizeError as error:
        raise InputError(f"match_aspect cannot run the model at {size[0]}x{size[1]}: {error}") from None
    proto = graph.extract(graph.nodes, graph.inputs, graph.outputs)
    return replace(model, graph=proto, canvas=replace(model.canvas, size=size))


def _folded(model: Model) -> Graph:
    # A quantised model's weights must stay integers.
    return fold_constants(Graph.of(model.graph), keep=["DequantizeLinear"])


def _first(count: float, size: int) -> NDArray[np.bool_]:
    if count < 1 or count % 1:
        raise _FixedSizeError
    return np.arange(size) < count


def _removed(kept: NDArray[np.bool_]) -> int:
    """How many are gone, all of which must be at the end."""
    if not kept[: kept.sum()].all():
        raise _FixedSizeError
    return int((~kept).sum())


def _agreed(axes: Sequence[NDArray[np.bool_]]) -> NDArray[np.bool_]:
    if not all(np.array_equal(axis, axes[0]) for axis in axes):
        raise _FixedSizeError
    return axes[0]


class _Cropper:
    """Each rule gets a copy of a node, which it may change, and gives what is left of its first output."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._constants = dict(graph.constants)
        self._kept: dict[str, Kept] = {}
        self._rules: dict[str, Callable[[NodeProto], Kept]] = {
            **dict.fromkeys(_BROADCASTING, self._broadcast),
            **dict.fromkeys(_KEEPING, lambda node: self._of(node.input[0])),
            **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "MaxPool", "Pad"), self._slide),
            **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), self._reshape),
            **dict.fromkeys(("ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum", "GlobalAveragePool"), self._reduce),
            **dict.fromkeys(("Resize", "Upsample"), self._resize),
            "Concat": self._concat,
            "Gather": self._gather,
            "MatMul": self._multiply,
            "Slice": self._slice,
            "Transpose": self._transpose,
        }

    def crop(self, size: tuple[int, int]) -> Graph:
        graph = self._graph
        nodes = []
        batch, rows, columns, depth = self._of(PIXELS)
        self._kept[PIXELS] = [batch, _first(size[1], len(rows)), _first(size[0], len(columns)), depth]
        for original in graph.nodes:
            node = NodeProto()
            node.CopyFrom(original)
            try:
                if not self._kept.keys().isdisjoint(node_inputs(node)):
                    self._follow(node)
            except _FixedSizeError:
                raise _FixedSizeError(f"its {node.op_type} node {node.output[0]!r} works at one size only") from None
            nodes.append(node)
        rows_left = [self._kept[name][0].tolist() if name in self._kept else None for name in graph.outputs]
        if rows_left[0] is None or any(rows != rows_left[0] for rows in rows_left):
            raise _FixedSizeError("its boxes do not belong to cells of the frame")
        kind = helper.make_tensor_type_proto(graph.types[PIXELS].tensor_type.elem_type, (1, *size[::-1], 3))
        return replace(graph, nodes=nodes, constants=self._constants, types={PIXELS: kind})

    def _follow(self, node: NodeProto) -> None:
        if node.op_type == "Split":
            results = self._split(node)
        elif node.op_type in self._rules and len(node.output) == 1:
            results = [self._rules[node.op_type](node)]
        else:
            raise _FixedSizeError
        for name, kept in zip(node.output, results, strict=True):
            if tuple(map(len, kept)) != self._shape(name) or not all(axis.any() for axis in kept):
                raise _FixedSizeError
            if not all(axis.all() for axis in kept):
                self._kept[name] = kept

    def _shape(self, name: str) -> tuple[int, ...]:
        if (shape := self._graph.shape(name)) is None:
            raise _FixedSizeError
        return shape

    def _of(self, name: str) -> Kept:
        return list(self._kept.get(name) or (np.ones(size, bool) for size in self._shape(name)))

    def _option(self, node: NodeProto, name: str, position: int, default: Any = None) -> Any:
        given = node.input[position] if position < len(node.input) else ""
        if given and given not in self._constants:
            raise _FixedSizeError
        return self._constants[given].tolist() if given else attributes(node).get(name, default)

    def _set(self, node: NodeProto, position: int, value: NDArray[Any]) -> None:
        node.input[position] = f"{node.output[0]}/cropped/{position}"
        self._constants[node.input[position]] = value

    def _common(self, node: NodeProto, free: int | None = None) -> Kept:
        """What is left of the inputs on all axes but `free`. They must agree, and constants are cut to fit."""
        kept = self._of(node.output[0])
        fixed = self._graph.constants
        for axis in (axis for axis in range(-len(kept), 0) if axis != free):
            inputs = (self._of(name) for name in node.input if name not in fixed)
            kept[axis] = _agreed(
                [its[axis] for its in inputs if -axis <= len(its) and len(its[axis]) > 1] or [kept[axis]]
            )
        for position, name in enumerate(node.input):
            if name in fixed:
                value = fixed[name]
                for axis in (axis for axis in range(-value.ndim, 0) if axis != free and value.shape[axis] > 1):
                    value = value.compress(kept[axis], axis)
                self._set(node, position, value)
        return kept

    def _broadcast(self, node: NodeProto) -> Kept:
        return self._common(node)

    def _concat(self, node: NodeProto) -> Kept:
        rank = len(self._shape(node.output[0]))
        axis = attributes(node)["axis"] % rank - rank
        joined = np.concatenate([self._of(name)[axis] for name in node.input])
        kept = self._common(node, axis)
        kept[axis] = joined
        return kept

    def _slide(self, node: NodeProto) -> Kept:
        before = self._of(node.input[0])
        after = self._shape(node.output[0])
        strides = attributes(node).get("strides", (1, 1))
        if len(before) != 4 or not self._kept.keys().isdisjoint(node.input[1:]):
            raise _FixedSizeError
        if node.op_type != "Pad" and _removed(before[1]):
            raise _FixedSizeError
        if (
            node.op_type == "Conv"
            and self._shape(node.input[1])[2:] == (1, 1)
            and after[2:] == self._shape(node.input[0])[2:]
        ):
            # It may run over a list of cells, as YOLOv8's box decoding does.
            return [*self._of(node.output[0])[:2], *before[2:]]
        shares = (1, 1, *(stride if node.op_type == "ConvTranspose" else 1 / stride for stride in strides))
        axes = zip(before, shares, after, strict=True)
        return [_first(size - _removed(axis) * share, size) for axis, share, size in axes]

    def _resize(self, node: NodeProto) -> Kept:
        axes = zip(self._of(node.input[0]), self._shape(node.output[0]), strict=True)
        kept = [_first(size - _removed(axis) * size / len(axis), size) for axis, size in axes]
        if any(node.input[3:]):
            sizes = np.array([axis.sum() for axis in kept], np.int64)
            self._set(node, 3, sizes[attributes(node).get("axes", slice(None))])
        return kept

    def _reshape(self, node: NodeProto) -> Kept:
        shape = self._shape(node.output[0])
        before = self._of(node.input[0])
        left = np.zeros(self._shape(node.input[0]), bool)
        left[np.ix_(*before)] = True
        left = left.reshape(shape)
        axes = range(len(shape))
        kept = [np.asarray(left.any(axis=tuple(other for other in axes if other != axis))) for axis in axes]
        sizes = [int(axis.sum()) for axis in kept]
        if math.prod(sizes) != left.sum():
            raise _FixedSizeError
        node.CopyFrom(helper.make_node("Reshape", [node.input[0], ""], node.output))
        self._set(node, 1, np.array(sizes, np.int64))
        return kept

    def _transpose(self, node: NodeProto) -> Kept:
        before = self._of(node.input[0])
        return [before[axis] for axis in attributes(node).get("perm", reversed(range(len(before))))]

    def _slice(self, node: NodeProto) -> Kept:
        kept = self._of(node.input[0])
        starts = self._option(node, "starts", 1)
        ends = self._option(node, "ends", 2)
        axes = self._option(node, "axes", 3, range(len(starts)))
        steps = self._option(node, "steps", 4, [1] * len(starts))
        for axis, span in zip(axes, map(slice, starts, ends, steps), strict=True):
            # The same bounds must pick, of what is left, just what is left of their old pick.
            indices = np.arange(len(kept[axis]))
            _agreed([indices[kept[axis]][span], indices[span][kept[axis][span]]])
            kept[axis] = kept[axis][span]
        return kept

    def _split(self, node: NodeProto) -> list[Kept]:
        before = self._of(node.input[0])
        axis = attributes(node).get("axis", 0) % len(before)
        if _removed(before[axis]):
            raise _FixedSizeError
        return [[*before[:axis], self._of(name)[axis], *before[axis + 1 :]] for name in node.output]

    def _gather(self, node: NodeProto) -> Kept:
        before = self._of(node.input[0])
        axis = attributes(node).get("axis", 0) % len(before)
        if _removed(before[axis]) or node.input[1] in self._kept:
            raise _FixedSizeError
        return [*before[:axis], *self._of(node.input[1]), *before[axis + 1 :]]

    def _reduce(self, node: NodeProto) -> Kept:
        before = self._of(node.input[0])
        every = range(2 * (node.op_type == "GlobalAveragePool"), len(before))
        axes = {axis % len(before) for axis in self._option(node, "axes", 1) or every}
        keeps = attributes(node).get("keepdims", 1)
        return [np.ones(1, bool) if at in axes else its for at, its in enumerate(before) if keeps or at not in axes]

    def _multiply(self, node: NodeProto) -> Kept:
        left, right = map(self._of, node.input)
        if min(len(left), len(right)) < 2 or not all(axis.all() for axis in right[:-2]):
            raise _FixedSizeError
        _agreed([left[-1], right[-2]])
        return [*left[:-1], right[-1]]


cropped = crop_model  # TEMPORARY
following_aspect = aspect_matching_canvas  # TEMPORARY
