"""Rewrite a fully convolutional graph so that it runs on the top left corner of its input image.

An export has its input size built in: in the shapes of its Reshapes, and in grids and anchors. So the rewrite follows,
from the image on, which indices of each axis of each tensor are kept, and crops the constants to match.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from jsk_dl_perception.graph.ir import Graph, attributes, node_inputs

#: For one axis, whether each index is kept.
Mask = NDArray[np.bool_]
#: One mask for each axis of a tensor.
Masks = list[Mask]

_BROADCASTING = ("Add", "Div", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Pow", "PRelu", "Sub", "Sum", "Where")
# Their result has the shape of their first input, and the others are settings.
_SHAPE_PRESERVING = (
    *("Abs", "BatchNormalization", "Cast", "Clip", "Cos", "DequantizeLinear", "Elu", "Erf", "Exp", "Floor", "Gelu"),
    *("Hardmax", "HardSigmoid", "HardSwish", "Identity", "IsNaN", "LeakyRelu", "Log", "Mish", "Neg", "Not"),
    *("QuantizeLinear", "Reciprocal", "Relu", "Sigmoid", "Sin", "Softmax", "Softplus", "Sqrt", "Tanh"),
)
_RESIZE_SIZES_INPUT = 3


class FixedSizeError(Exception):
    """The graph works at one input size only."""


def crop_graph(graph: Graph, image: str, size: tuple[int, int], maps: Collection[str] = ()) -> Graph:
    """Return a folded graph for a smaller width and height of its input `image`, which is NHWC.

    Each output must have one row for each box, unless it is one of the `maps`, which are NCHW and cover the image.
    Raises FixedSizeError, which names the cause.
    """
    width, height = size
    cropper = _Cropper(graph)
    batch, rows, columns, channels = cropper.masks_of(image)
    cropper.masks[image] = [batch, _keep_first(height, len(rows)), _keep_first(width, len(columns)), channels]
    nodes = [cropper.crop_node(node) for node in graph.nodes]
    per_box = [name for name in graph.outputs if name not in maps]
    kept_rows = [cropper.masks[name][0].tolist() if name in cropper.masks else None for name in per_box]
    if kept_rows[0] is None or any(each != kept_rows[0] for each in kept_rows):
        raise FixedSizeError("its boxes do not belong to cells of the frame")
    if not all(_covers_alike(cropper.masks.get(name), cropper.masks[image]) for name in graph.outputs if name in maps):
        raise FixedSizeError("its masks do not follow the size of the frame")
    element_type = graph.types[image].tensor_type.elem_type
    image_type = helper.make_tensor_type_proto(element_type, (1, height, width, len(channels)))
    return replace(graph, nodes=nodes, constants=cropper.constants, types={image: image_type})


def _covers_alike(map_masks: Masks | None, image_masks: Masks) -> bool:
    """Return whether an NCHW map keeps the same share of its rows and columns as the NHWC image."""
    if map_masks is None:
        return False
    pairs = zip(map_masks[2:], image_masks[1:3], strict=True)
    return all(cells.sum() * len(pixels) == pixels.sum() * len(cells) for cells, pixels in pairs)


def _keep_first(count: float, length: int) -> Mask:
    """Return the mask that keeps the first `count` indices, which must be a whole number above 0."""
    if count < 1 or count % 1:
        raise FixedSizeError
    return np.arange(length) < count


def _count_removed(mask: Mask) -> int:
    """Return how many indices are removed, all of which must be at the end."""
    if not mask[: mask.sum()].all():
        raise FixedSizeError
    return int((~mask).sum())


def _require_equal(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Return the first of the arrays, which must all be equal."""
    if not all(np.array_equal(array, arrays[0]) for array in arrays):
        raise FixedSizeError
    return arrays[0]


class _Cropper:
    """Crops nodes in topological order.

    Each operator has a rule, which gets a copy of the node, may change it, and returns the masks of its output.
    """

    def __init__(self, graph: Graph) -> None:
        #: Only of the tensors that lose something.
        self.masks: dict[str, Masks] = {}
        self.constants = dict(graph.constants)
        self._graph = graph
        self._rules: dict[str, Callable[[NodeProto], Masks]] = {
            **dict.fromkeys(_BROADCASTING, self._broadcast),
            **dict.fromkeys(_SHAPE_PRESERVING, self._preserve_shape),
            **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "MaxPool", "Pad"), self._sliding_window),
            **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), self._reshape),
            **dict.fromkeys(("ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum", "GlobalAveragePool"), self._reduce),
            **dict.fromkeys(("Resize", "Upsample"), self._resize),
            "Concat": self._concat,
            "Gather": self._gather,
            "MatMul": self._matmul,
            "Slice": self._slice,
            "Transpose": self._transpose,
        }

    def crop_node(self, original: NodeProto) -> NodeProto:
        """Return the node for the cropped inputs, and record the masks of its outputs."""
        node = NodeProto()
        node.CopyFrom(original)
        try:
            if any(name in self.masks for name in node_inputs(node)):
                self._apply_rule(node)
        except FixedSizeError:
            raise FixedSizeError(f"its {node.op_type} node {node.output[0]!r} works at one size only") from None
        return node

    def masks_of(self, name: str) -> Masks:
        """Return a new list of a tensor's masks."""
        if name in self.masks:
            return list(self.masks[name])
        return [np.ones(length, bool) for length in self._shape(name)]

    def _apply_rule(self, node: NodeProto) -> None:
        if node.op_type == "Split":
            outputs = self._split(node)
        elif node.op_type in self._rules and len(node.output) == 1:
            outputs = [self._rules[node.op_type](node)]
        else:
            raise FixedSizeError
        for name, masks in zip(node.output, outputs, strict=True):
            if tuple(map(len, masks)) != self._shape(name) or not all(mask.any() for mask in masks):
                raise FixedSizeError
            if not all(mask.all() for mask in masks):
                self.masks[name] = masks

    def _shape(self, name: str) -> tuple[int, ...]:
        """Return a tensor's shape before cropping."""
        shape = self._graph.shape(name)
        if shape is None:
            raise FixedSizeError
        return shape

    def _argument(self, node: NodeProto, attribute: str, position: int, default: Any = None) -> Any:
        """Return a setting that is an attribute in older opsets, and a constant input in newer ones."""
        name = node.input[position] if position < len(node.input) else ""
        if not name:
            return attributes(node).get(attribute, default)
        if name not in self.constants:
            raise FixedSizeError
        return self.constants[name].tolist()

    def _replace_input(self, node: NodeProto, position: int, value: NDArray[Any]) -> None:
        node.input[position] = f"{node.output[0]}/cropped/{position}"
        self.constants[node.input[position]] = value

    def _preserve_shape(self, node: NodeProto) -> Masks:
        return self.masks_of(node.input[0])

    def _broadcast(self, node: NodeProto, skipped_axis: int | None = None) -> Masks:
        """Check that the computed inputs agree, and crop the constant ones to fit. Axes count from the end."""
        masks = self.masks_of(node.output[0])
        constants = self._graph.constants
        axes = [axis for axis in range(-len(masks), 0) if axis != skipped_axis]
        for axis in axes:
            computed = [self.masks_of(name) for name in node.input if name not in constants]
            spanning = [each[axis] for each in computed if -axis <= len(each) and len(each[axis]) > 1]
            if spanning:
                masks[axis] = _require_equal(spanning)
        for position, name in enumerate(node.input):
            if name not in constants:
                continue
            value = constants[name]
            for axis in axes:
                if -axis <= value.ndim and value.shape[axis] > 1:
                    value = value.compress(masks[axis], axis)
            self._replace_input(node, position, value)
        return masks

    def _concat(self, node: NodeProto) -> Masks:
        rank = len(self._shape(node.output[0]))
        axis = attributes(node)["axis"] % rank - rank
        joined = np.concatenate([self.masks_of(name)[axis] for name in node.input])
        masks = self._broadcast(node, skipped_axis=axis)
        masks[axis] = joined
        return masks

    def _sliding_window(self, node: NodeProto) -> Masks:
        source = self.masks_of(node.input[0])
        shape = self._shape(node.output[0])
        if len(source) != 4 or any(name in self.masks for name in node.input[1:]):
            raise FixedSizeError
        if node.op_type != "Pad" and _count_removed(source[1]):
            raise FixedSizeError
        is_pointwise = node.op_type == "Conv" and self._shape(node.input[1])[2:] == (1, 1)
        if is_pointwise and shape[2:] == self._shape(node.input[0])[2:]:
            # It may run over a list of cells, as YOLOv8's box decoding does.
            return [*self.masks_of(node.output[0])[:2], *source[2:]]
        strides = attributes(node).get("strides", (1, 1))
        scales = strides if node.op_type == "ConvTranspose" else [1 / stride for stride in strides]
        axes = zip(source, (1, 1, *scales), shape, strict=True)
        return [_keep_first(length - _count_removed(mask) * scale, length) for mask, scale, length in axes]

    def _resize(self, node: NodeProto) -> Masks:
        axes = zip(self.masks_of(node.input[0]), self._shape(node.output[0]), strict=True)
        masks = [_keep_first(length - _count_removed(mask) * length / len(mask), length) for mask, length in axes]
        if any(node.input[_RESIZE_SIZES_INPUT:]):
            sizes = np.array([mask.sum() for mask in masks], np.int64)
            self._replace_input(node, _RESIZE_SIZES_INPUT, sizes[attributes(node).get("axes", slice(None))])
        return masks

    def _reshape(self, node: NodeProto) -> Masks:
        shape = self._shape(node.output[0])
        is_kept = np.zeros(self._shape(node.input[0]), bool)
        is_kept[np.ix_(*self.masks_of(node.input[0]))] = True
        is_kept = is_kept.reshape(shape)
        masks = []
        for axis in range(len(shape)):
            other_axes = tuple(other for other in range(len(shape)) if other != axis)
            masks.append(np.asarray(is_kept.any(axis=other_axes)))
        cropped_shape = [int(mask.sum()) for mask in masks]
        if math.prod(cropped_shape) != is_kept.sum():
            raise FixedSizeError
        node.CopyFrom(helper.make_node("Reshape", [node.input[0], ""], node.output))
        self._replace_input(node, 1, np.array(cropped_shape, np.int64))
        return masks

    def _transpose(self, node: NodeProto) -> Masks:
        source = self.masks_of(node.input[0])
        return [source[axis] for axis in attributes(node).get("perm", reversed(range(len(source))))]

    def _slice(self, node: NodeProto) -> Masks:
        masks = self.masks_of(node.input[0])
        starts = self._argument(node, "starts", 1)
        ends = self._argument(node, "ends", 2)
        axes = self._argument(node, "axes", 3, default=range(len(starts)))
        steps = self._argument(node, "steps", 4, default=[1] * len(starts))
        for axis, span in zip(axes, map(slice, starts, ends, steps), strict=True):
            mask = masks[axis]
            indices = np.arange(len(mask))
            # The bounds stay as they are, so cropping and then slicing must equal slicing and then cropping.
            _require_equal([indices[mask][span], indices[span][mask[span]]])
            masks[axis] = mask[span]
        return masks

    def _split(self, node: NodeProto) -> list[Masks]:
        source = self.masks_of(node.input[0])
        axis = attributes(node).get("axis", 0) % len(source)
        if _count_removed(source[axis]):
            raise FixedSizeError
        return [[*source[:axis], self.masks_of(name)[axis], *source[axis + 1 :]] for name in node.output]

    def _gather(self, node: NodeProto) -> Masks:
        source = self.masks_of(node.input[0])
        axis = attributes(node).get("axis", 0) % len(source)
        if _count_removed(source[axis]) or node.input[1] in self.masks:
            raise FixedSizeError
        return [*source[:axis], *self.masks_of(node.input[1]), *source[axis + 1 :]]

    def _reduce(self, node: NodeProto) -> Masks:
        source = self.masks_of(node.input[0])
        rank = len(source)
        default_axes = range(2, rank) if node.op_type == "GlobalAveragePool" else range(rank)
        reduced = {axis % rank for axis in self._argument(node, "axes", 1) or default_axes}
        if attributes(node).get("keepdims", 1):
            return [np.ones(1, bool) if axis in reduced else mask for axis, mask in enumerate(source)]
        return [mask for axis, mask in enumerate(source) if axis not in reduced]

    def _matmul(self, node: NodeProto) -> Masks:
        left, right = map(self.masks_of, node.input)
        if min(len(left), len(right)) < 2 or not all(mask.all() for mask in right[:-2]):
            raise FixedSizeError
        _require_equal([left[-1], right[-2]])
        return [*left[:-1], right[-1]]
