"""The first pass over a graph: work out every shape, and compute now all that does not depend on the frame."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from jsk_dl_perception.graph.ir import Graph, ancestors, attributes, node_inputs, subgraphs
from jsk_dl_perception.graph.sessions import open_session

_MOST_ITERATIONS = 16
# Shape inference needs the values of shapes, axes and scales, never those of weights.
_MOST_VALUES_FOR_INFERENCE = 64


def fold_constants(graph: Graph, keep: Collection[str] = ()) -> Graph:
    """Compute the constant parts, but for operators in `keep`, and unroll the Loops before convolutions."""
    convolved = (node.input[0] for node in graph.nodes if node.op_type == "Conv")
    folder = _Folder(graph, {name for node in ancestors(graph.nodes, convolved) for name in node.output}, keep)
    folder.add_all(graph.nodes)
    return replace(folder.graph, nodes=ancestors(folder.graph.nodes, graph.outputs))


class _Folder:
    def __init__(self, graph: Graph, before_convolutions: set[str], keep: Collection[str]) -> None:
        self.graph = replace(graph, nodes=[], constants=dict(graph.constants), types=dict(graph.types))
        self._before_convolutions = before_convolutions
        self._keep = keep

    def add_all(self, nodes: Iterable[NodeProto]) -> None:
        graph = self.graph
        for node in nodes:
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
            elif not (node.op_type == "Loop" and self._before_convolutions & set(node.output) and self._unroll(node)):
                graph.nodes.append(node)
                self._infer(node)

    def _infer(self, node: NodeProto) -> None:
        graph = self.graph
        types = {}
        values = {}
        for name in filter(None, node.input):
            if name in graph.constants:
                value = graph.constants[name]
                types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
                if value.size <= _MOST_VALUES_FOR_INFERENCE:
                    values[name] = numpy_helper.from_array(value, name)
            elif name in graph.types:
                types[name] = graph.types[name]
            else:
                return
        # A node whose shape stays unknown is left to ONNX Runtime.
        with suppress(onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            if not subgraphs(node):
                schema = onnx.defs.get_schema(node.op_type, graph.opset, node.domain)
                graph.types.update(
                    onnx.shape_inference.infer_node_outputs(schema, node, types, values, opset_imports=graph.opsets)
                )

    def _unroll(self, loop: NodeProto) -> bool:
        """Put a Loop's iterations in its place, if their number is known. TensorFlow resizes its input in one."""
        graph = self.graph
        (body,) = subgraphs(loop)
        limit, condition, *carried = loop.input
        if any(map(subgraphs, body.node)) or limit not in graph.constants:
            return False
        scans: list[list[str]] = [[] for _ in loop.output[len(carried) :]]
        for iteration in range(_MOST_ITERATIONS):
            # Iterations that were added before giving up have no reader, and are dropped with the other dead nodes.
            if condition not in graph.constants:
                return False
            if iteration >= graph.constants[limit].item() or not graph.constants[condition].item():
                return iteration > 0 and self._close(loop, carried, scans)
            prefix = f"{loop.output[-1]}/{iteration}/"
            graph.constants[prefix] = np.array(iteration, np.int64)
            condition, *results = self._inline(body, prefix, [prefix, condition, *carried])
            carried = results[: len(carried)]
            for scan, name in zip(scans, results[len(carried) :], strict=True):
                scan.append(name)
        return False

    def _inline(self, body: onnx.GraphProto, prefix: str, arguments: list[str]) -> list[str]:
        names = {value.name: argument for value, argument in zip(body.input, arguments, strict=True)}
        for tensor in body.initializer:
            names[tensor.name] = prefix + tensor.name
            self.graph.constants[prefix + tensor.name] = numpy_helper.to_array(tensor)
        for node in body.node:
            names.update((name, prefix + name) for name in node.output if name)
            inputs, outputs = ([names.get(name, name) for name in side] for side in (node.input, node.output))
            copy = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
            copy.attribute.extend(node.attribute)
            self.add_all([copy])
        return [names.get(value.name, value.name) for value in body.output]

    def _close(self, loop: NodeProto, carried: list[str], scans: list[list[str]]) -> bool:
        shapes = [self.graph.shape(scan[0]) for scan in scans]
        if None in shapes:
            return False
        self.add_all(helper.make_node("Identity", [a], [b]) for a, b in zip(carried, loop.output, strict=False))
        for scan, shape, output in zip(scans, shapes, loop.output[len(carried) :], strict=True):
            self.graph.constants[f"{output}/shape"] = np.array([1, *(shape or ())], np.int64)
            rows = [f"{output}/row{index}" for index in range(len(scan))]
            self.add_all(
                helper.make_node("Reshape", [a, f"{output}/shape"], [b]) for a, b in zip(scan, rows, strict=True)
            )
            self.add_all([helper.make_node("Concat", rows, [output], axis=0)])
        return True
