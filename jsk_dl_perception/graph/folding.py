"""Constant folding: infer every shape, and compute once all that does not depend on the frame."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from jsk_dl_perception.graph.ir import Graph, ancestors, attributes, node_inputs, subgraphs
from jsk_dl_perception.graph.regions import output_shapes, region_operator
from jsk_dl_perception.graph.sessions import open_session

_MAX_UNROLLED_ITERATIONS = 16
# Shape inference needs the values of shapes, axes and scales, never those of weights.
_MAX_VALUES_FOR_INFERENCE = 64


def fold_constants(graph: Graph, keep: Collection[str] = ()) -> Graph:
    """Return the graph with its constant parts computed, and the Loops before its convolutions unrolled.

    The operators in `keep` are never computed.
    """
    folder = _ConstantFolder(graph, keep)
    folder.add_nodes(graph.nodes)
    return replace(folder.graph, nodes=ancestors(folder.graph.nodes, graph.outputs))


class _ConstantFolder:
    """Builds the folded `graph` from nodes that are added in topological order."""

    def __init__(self, original: Graph, keep: Collection[str]) -> None:
        self.graph = replace(original, nodes=[], constants=dict(original.constants), types=dict(original.types))
        self._keep = keep
        convolved = (node.input[0] for node in original.nodes if node.op_type == "Conv")
        self._before_convolutions = {name for node in ancestors(original.nodes, convolved) for name in node.output}

    def add_nodes(self, nodes: Iterable[NodeProto]) -> None:
        """Fold or unroll each node where that can be done, and otherwise append it."""
        for node in nodes:
            if self._fold(node):
                continue
            feeds_convolution = not self._before_convolutions.isdisjoint(node.output)
            if node.op_type == "Loop" and feeds_convolution and self._unroll(node):
                continue
            self.graph.nodes.append(node)
            self._infer_types(node)

    def _fold(self, node: NodeProto) -> bool:
        """Turn the node's outputs into constants, and return whether that could be done."""
        graph = self.graph
        shape = graph.shape(node.input[0]) if node.op_type == "Shape" else None
        if shape is not None:
            span = attributes(node)
            graph.constants[node.output[0]] = np.array(shape[span.get("start") : span.get("end")], np.int64)
        elif node.op_type == "Constant" and "value" in attributes(node):
            graph.constants[node.output[0]] = numpy_helper.to_array(attributes(node)["value"])
        elif node.op_type not in self._keep and all(name in graph.constants for name in node_inputs(node)):
            outputs = [name for name in node.output if name]
            values = open_session(graph.extract([node], [], outputs), optimise=False).run({})
            graph.constants.update(zip(outputs, values, strict=True))
        else:
            return False
        return True

    def _infer_types(self, node: NodeProto) -> None:
        """Record the types and shapes of the node's outputs, if those of all its inputs are known."""
        graph = self.graph
        if region_operator(node):
            self._infer_region_types(node)
            return
        types = {}
        values = {}
        for name in filter(None, node.input):
            if name in graph.constants:
                value = graph.constants[name]
                types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
                if value.size <= _MAX_VALUES_FOR_INFERENCE:
                    values[name] = numpy_helper.from_array(value, name)
            elif name in graph.types:
                types[name] = graph.types[name]
            else:
                return
        if subgraphs(node):
            return
        # A node whose shape stays unknown is left to ONNX Runtime.
        with suppress(onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            schema = onnx.defs.get_schema(node.op_type, graph.opset, node.domain)
            inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, values, opset_imports=graph.opsets)
            graph.types.update(inferred)

    def _infer_region_types(self, node: NodeProto) -> None:
        shapes = [shape for shape in map(self.graph.shape, node.input) if shape is not None]
        if shapes and len(shapes) == len(node.input):
            for name, shape in zip(node.output, output_shapes(node, shapes), strict=False):
                self.graph.types[name] = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape)

    def _unroll(self, loop: NodeProto) -> bool:
        """Put a Loop's iterations in its place, and return whether their number was known.

        TensorFlow resizes its input in a Loop.
        """
        constants = self.graph.constants
        (body,) = subgraphs(loop)
        trip_count, condition, *carried = loop.input
        if any(map(subgraphs, body.node)) or trip_count not in constants:
            return False
        # For each scan output, its tensor of each iteration.
        scans: list[list[str]] = [[] for _ in loop.output[len(carried) :]]
        for iteration in range(_MAX_UNROLLED_ITERATIONS):
            # Iterations that were added before giving up have no reader, and are dropped with the other dead nodes.
            if condition not in constants:
                return False
            if iteration >= constants[trip_count].item() or not constants[condition].item():
                return iteration > 0 and self._add_loop_outputs(loop, carried, scans)
            prefix = f"{loop.output[-1]}/{iteration}/"
            constants[prefix] = np.array(iteration, np.int64)
            condition, *results = self._inline(body, prefix, [prefix, condition, *carried])
            carried = results[: len(carried)]
            for scan, name in zip(scans, results[len(carried) :], strict=True):
                scan.append(name)
        return False

    def _inline(self, body: onnx.GraphProto, prefix: str, arguments: list[str]) -> list[str]:
        """Add a copy of a subgraph whose tensors' names start with `prefix`, and return its outputs."""
        renamed = {value.name: argument for value, argument in zip(body.input, arguments, strict=True)}
        for tensor in body.initializer:
            renamed[tensor.name] = prefix + tensor.name
            self.graph.constants[prefix + tensor.name] = numpy_helper.to_array(tensor)
        for node in body.node:
            renamed.update((name, prefix + name) for name in node.output if name)
            inputs = [renamed.get(name, name) for name in node.input]
            outputs = [renamed.get(name, name) for name in node.output]
            copy = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
            copy.attribute.extend(node.attribute)
            self.add_nodes([copy])
        return [renamed.get(value.name, value.name) for value in body.output]

    def _add_loop_outputs(self, loop: NodeProto, carried: list[str], scans: list[list[str]]) -> bool:
        """Add the nodes that give an unrolled Loop's outputs, and return whether the scans' shapes were known."""
        shapes = [self.graph.shape(scan[0]) for scan in scans]
        if None in shapes:
            return False
        for last_value, output in zip(carried, loop.output, strict=False):
            self.add_nodes([helper.make_node("Identity", [last_value], [output])])
        for scan, shape, output in zip(scans, shapes, loop.output[len(carried) :], strict=True):
            self._stack(scan, shape or (), output)
        return True

    def _stack(self, tensors: list[str], shape: tuple[int, ...], output: str) -> None:
        """Add the nodes that join tensors of one shape along a new first axis."""
        row_shape = f"{output}/shape"
        self.graph.constants[row_shape] = np.array([1, *shape], np.int64)
        rows = [f"{output}/row{index}" for index in range(len(tensors))]
        for tensor, row in zip(tensors, rows, strict=True):
            self.add_nodes([helper.make_node("Reshape", [tensor, row_shape], [row])])
        self.add_nodes([helper.make_node("Concat", rows, [output], axis=0)])
