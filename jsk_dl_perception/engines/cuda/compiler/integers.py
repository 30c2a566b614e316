"""Find the integer tensors that the kernels compute exactly, although they hold every value as a float32.

These are indices, as from a TopK, and the arithmetic that turns them into rows and class ids.
"""

import math

import numpy as np
from onnx import NodeProto, TensorProto

from jsk_dl_perception.graph.ir import Graph, attributes

# Below this, sums and products are exact, and no quotient is rounded up to a whole number.
_MAX_EXACT = 2**23
# These pass on values of their first input, or of all their inputs.
_FROM_FIRST = (
    *("Abs", "Cast", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Neg", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_FROM_ALL = ("Clip", "Concat", "Max", "Min", "Where")


def is_integer(graph: Graph, name: str) -> bool:
    """Return whether a computed tensor has one of the types of an index."""
    return name in graph.types and graph.types[name].tensor_type.elem_type in (TensorProto.INT32, TensorProto.INT64)


def exact_integers(graph: Graph) -> set[str]:
    """Return the names of the integer tensors that come out of their nodes as in integer arithmetic."""
    # The largest magnitude of each, and of the floats through which an exporter divides them. Any other float that
    # is cast is exact, but may be of any size.
    bounds: dict[str, float] = {}

    def bound_of(name: str) -> float:
        if name in graph.constants:
            return float(np.abs(graph.constants[name].astype(np.float64)).max(initial=0))
        is_boolean = name in graph.types and graph.types[name].tensor_type.elem_type == TensorProto.BOOL
        return 1 if is_boolean else bounds.get(name, math.inf)

    for node in graph.nodes:
        outputs = [name for name in node.output if is_integer(graph, name)]
        if not outputs:
            if node.input and node.input[0] in bounds and _keeps_bound(graph, node):
                bounds[node.output[0]] = bounds[node.input[0]]
            continue
        inputs = [bound_of(name) for name in node.input if name]
        is_rounded = [name in graph.constants and bound_of(name) > _MAX_EXACT for name in node.input if name]
        if node.op_type in _FROM_FIRST:
            bound = None if is_rounded[0] else inputs[0]
        elif node.op_type in _FROM_ALL:
            is_clamped = node.op_type == "Clip" and len(inputs) == 3
            bound = None if any(is_rounded) else max(inputs[1:] if is_clamped else inputs)
        else:
            bound = _bound_of_computed(graph, node, inputs)
        if bound is not None:
            bounds.update(dict.fromkeys(outputs, bound))
    return {name for name in bounds if is_integer(graph, name)}


def _keeps_bound(graph: Graph, node: NodeProto) -> bool:
    """Return whether the floats that a node yields stay within any whole number that bounds its first input."""
    if node.op_type == "Div":
        return bool(np.all(np.abs(graph.constants.get(node.input[1], 0)) >= 1))
    return node.op_type in ("Cast", "Floor")


def _bound_of_computed(graph: Graph, node: NodeProto, inputs: list[float]) -> float | None:
    """Return the largest magnitude of the integers that a node computes, or None unless they are exact."""
    shape = graph.shape(node.input[0]) if node.input else None
    if node.op_type == "TopK" and shape and not is_integer(graph, node.input[0]):
        bound = float(shape[attributes(node).get("axis", -1)])
    elif node.op_type in ("Add", "Sub"):
        bound = sum(inputs)
    elif node.op_type == "Mul":
        bound = math.prod(inputs)
    elif node.op_type in ("Div", "Mod") and max(inputs) <= _MAX_EXACT:
        bound = inputs[0] if node.op_type == "Div" else inputs[1]
    else:
        return None
    return bound if bound <= _MAX_EXACT else None
