"""Lower a graph's nodes to steps, and choose each convolution's kernel."""

import math
from contextlib import suppress
from dataclasses import replace

from onnx import NodeProto, TensorProto

from jsk_dl_perception.engines.cuda.compiler.expressions import Tensor
from jsk_dl_perception.engines.cuda.compiler.fusion import Epilogue, find_activation, with_residual
from jsk_dl_perception.engines.cuda.compiler.hardware import CUDNN_ACTIVATIONS, Hardware
from jsk_dl_perception.engines.cuda.compiler.operators import OPERATORS, movement
from jsk_dl_perception.engines.cuda.compiler.operators.context import LoweringContext, UnsupportedError
from jsk_dl_perception.engines.cuda.compiler.operators.convolution import is_dense_convolution
from jsk_dl_perception.engines.cuda.compiler.program import Program
from jsk_dl_perception.graph.ir import Graph, Readers, ancestors, node_inputs


def add_network(program: Program, graph: Graph, tensors: dict[str, Tensor], hardware: Hardware) -> list[NodeProto]:
    """Lower each node that can be lowered and add its outputs to `tensors`. Return the other nodes."""
    convolution_inputs = [node.input[0] for node in graph.nodes if is_dense_convolution(graph, node)]
    before_convolutions = {node.output[0] for node in ancestors(graph.nodes, convolution_inputs)}
    readers = graph.readers()
    cpu_nodes = []
    for node in graph.nodes:
        output = node.output[0]
        if output in tensors:
            # A convolution's epilogue computes it.
            continue
        if _can_lower(graph, node, tensors):
            context = LoweringContext(node, graph, program, tensors, feeds_convolution=output in before_convolutions)
            if is_dense_convolution(graph, node):
                context = _choose_convolution(context, readers, hardware)
            with suppress(UnsupportedError):
                tensors.update(zip(node.output, OPERATORS[node.op_type](context), strict=True))
                if context.epilogue:
                    tensors.update(dict.fromkeys(context.epilogue.replaces, tensors[output]))
        if output not in tensors:
            cpu_nodes.append(node)
    return cpu_nodes


def _can_lower(graph: Graph, node: NodeProto, tensors: dict[str, Tensor]) -> bool:
    """Return whether the operator is known, the inputs are on the GPU, and the outputs are floats of a fixed shape."""
    if node.op_type not in OPERATORS or node.domain not in ("", "ai.onnx"):
        return False
    if not all(name in tensors or name in graph.constants for name in node_inputs(node)):
        return False
    shapes = [graph.shape(name) for name in node.output]
    if not all(shape is not None and math.prod(shape) > 0 for shape in shapes):
        return False
    # Expressions compute in floats. Pixels may be moved as they are, but integer arithmetic would come out differently.
    element_types = {TensorProto.FLOAT, TensorProto.FLOAT16}
    if node.op_type in movement.OPERATORS and node.op_type != "Cast":
        element_types.add(TensorProto.UINT8)
    if node.op_type == "IsNaN":
        element_types.add(TensorProto.BOOL)
    return all(graph.types[name].tensor_type.elem_type in element_types for name in node.output)


def _choose_convolution(context: LoweringContext, readers: Readers, hardware: Hardware) -> LoweringContext:
    """Return a dense convolution's context with the choice of cuDNN or our kernels, and the epilogue that it allows."""
    graph = context.graph
    output = context.node.output[0]
    epilogue = find_activation(graph, readers, output)
    if hardware.prefers_cudnn(context.input_shape(1), context.output_shape):
        if epilogue is None and any(node and node.op_type == "Conv" for node in readers[output]):
            # No other kernel comes between the two that could add the bias.
            epilogue = Epilogue()
        if epilogue and epilogue.activation not in CUDNN_ACTIVATIONS:
            epilogue = None
        return replace(context, epilogue=epilogue, for_cudnn=True)
    if epilogue is None and not context.feeds_convolution:
        # The bias of a last layer is added in FP32, with the box decoding.
        return context

    def is_stored(name: str) -> bool:
        slices = context.program.readable_slices(context.tensors[name]) if name in context.tensors else ()
        return len(slices) == 1 and slices[0].upsample_shift == 0

    return replace(context, epilogue=with_residual(graph, readers, output, epilogue or Epilogue(), is_stored))
