"""Write Einsum and opset 23's Attention with MatMul, in the forms that compiler/patterns.py finds."""

import math
from collections.abc import Callable
from string import ascii_uppercase

import numpy as np
from onnx import NodeProto, TensorProto, helper

from jsk_dl_perception.graph.ir import Graph, attributes

#: Adds a node of a type, with names or arrays as inputs and with attributes, and returns its output.
AddNode = Callable[..., str]


def decompose_einsum(graph: Graph, node: NodeProto, add: AddNode) -> str | None:
    """Add the nodes that compute an Einsum, and return their output. None unless it is a product of two tensors."""
    shapes = [graph.shape(name) or () for name in node.input]
    operands, _, result = attributes(node)["equation"].replace(" ", "").partition("->")
    if len(shapes) != 2 or not result or not operands.islower():
        return None
    left, right = map(_without_ellipsis, operands.split(","), shapes)
    result = _without_ellipsis(result, graph.shape(node.output[0]) or ())
    named_sizes = set(zip(left + right, shapes[0] + shapes[1], strict=False))
    sizes = dict(named_sizes)
    stack = [axis for axis in result if axis in left and axis in right]
    rows = [axis for axis in result if axis not in right]
    columns = [axis for axis in result if axis not in left]
    summed = [axis for axis in left if axis in right and axis not in result]
    is_product = sorted(left) == sorted(stack + rows + summed) and sorted(right) == sorted(stack + summed + columns)
    if not is_product or len(sizes) != len(named_sizes) or [len(left), len(right)] != list(map(len, shapes)):
        return None

    def as_matrices(name: str, axes: str, first: list[str], second: list[str]) -> str:
        name = _transpose(add, name, [axes.index(axis) for axis in stack + first + second])
        groups = [*([axis] for axis in stack), first, second]
        shape = [math.prod(sizes[axis] for axis in group) for group in groups]
        return name if len(first) == len(second) == 1 else add("Reshape", name, np.array(shape))

    left_matrices = as_matrices(node.input[0], left, rows, summed)
    product = add("MatMul", left_matrices, as_matrices(node.input[1], right, summed, columns))
    order = stack + rows + columns
    if not len(rows) == len(columns) == 1:
        product = add("Reshape", product, np.array([sizes[axis] for axis in order]))
    return _transpose(add, product, [order.index(axis) for axis in result])


def decompose_attention(graph: Graph, node: NodeProto, add: AddNode) -> str | None:
    """Add the nodes that compute an Attention, and return their output. None for the forms of language models."""
    settings = attributes(node)
    if any(node.input[4:]) or any(node.output[1:]) or settings.get("is_causal") or settings.get("softcap"):
        return None
    queries, keys, values, mask = [*node.input, ""][:4]
    query_shape = graph.shape(queries) or ()
    key_shape = graph.shape(keys) or ()
    is_merged = len(query_shape) == 3
    heads = settings["q_num_heads"] if is_merged else query_shape[1]
    if not key_shape or heads != (settings["kv_num_heads"] if is_merged else key_shape[1]):
        return None
    if mask and (graph.shape(mask) or ())[-1:] != key_shape[-2:-1]:
        return None

    if is_merged:
        split = [add("Reshape", name, np.array([0, 0, heads, -1])) for name in (queries, keys, values)]
        queries, keys, values = (_transpose(add, name, [0, 2, 1, 3]) for name in split)
    dtype = helper.tensor_dtype_to_np_dtype(graph.types[node.output[0]].tensor_type.elem_type)
    depth = query_shape[-1] // heads if is_merged else query_shape[-1]
    logits = add("MatMul", queries, _transpose(add, keys, [0, 1, 3, 2]))
    logits = add("Mul", logits, np.array(settings.get("scale", depth**-0.5), dtype))
    if mask:
        if _is_boolean(graph, mask):
            mask = add("Where", mask, np.array(0, dtype), np.array(np.finfo(dtype).min, dtype))
        logits = add("Add", logits, mask)
    result = add("MatMul", add("Softmax", logits, axis=-1), values)
    return add("Reshape", _transpose(add, result, [0, 2, 1, 3]), np.array([0, 0, -1])) if is_merged else result


def _without_ellipsis(axes: str, shape: tuple[int, ...]) -> str:
    """Name the axes that an ellipsis stands for, counted from the last, as they are broadcast."""
    count = len(shape) - len(axes.replace("...", ""))
    return axes.replace("...", ascii_uppercase[:count][::-1])


def _transpose(add: AddNode, name: str, permutation: list[int]) -> str:
    return name if permutation == sorted(permutation) else add("Transpose", name, perm=permutation)


def _is_boolean(graph: Graph, name: str) -> bool:
    if name in graph.constants:
        return bool(graph.constants[name].dtype == np.bool_)
    return bool(graph.types[name].tensor_type.elem_type == TensorProto.BOOL)
