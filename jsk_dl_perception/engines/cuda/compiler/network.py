"""Lower a graph's nodes to steps, and choose each convolution's kernel."""

import math
from contextlib import suppress
from dataclasses import replace

from onnx import NodeProto, TensorProto

from jsk_dl_perception.engines.cuda.compiler.expressions import Shape, Tensor, with_axis
from jsk_dl_perception.engines.cuda.compiler.fusion import Epilogue, find_activation, with_residual
from jsk_dl_perception.engines.cuda.compiler.hardware import CUDNN_ACTIVATIONS, Hardware
from jsk_dl_perception.engines.cuda.compiler.operators import OPERATORS, movement
from jsk_dl_perception.engines.cuda.compiler.operators.context import LoweringContext, UnsupportedError
from jsk_dl_perception.engines.cuda.compiler.operators.convolution import is_dense_convolution
from jsk_dl_perception.engines.cuda.compiler.plan import pad_channels
from jsk_dl_perception.engines.cuda.compiler.program import Program
from jsk_dl_perception.graph.ir import STANDARD_DOMAINS, Graph, Readers, ancestors, node_inputs
from jsk_dl_perception.graph.regions import SELECT_PROPOSALS, region_operator

# These may yield integers, since each passes on the values of one tensor.
_INDEX_OPERATORS = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# It leaves room for the threads of a last block, whose indices lie past the end.
_MAX_VALUES = 2**31 - 2**16


def add_network(program: Program, graph: Graph, tensors: dict[str, Tensor], hardware: Hardware) -> list[NodeProto]:
    """Lower each node that can be lowered and add its outputs to `tensors`. Return the other nodes."""
    before_convolutions = _before_convolutions(graph)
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
                tensors.update(zip(node.output, OPERATORS[_operator(node)](context), strict=True))
                if context.epilogue:
                    tensors.update(dict.fromkeys(context.epilogue.replaces, tensors[output]))
        if output not in tensors:
            cpu_nodes.append(node)
    return cpu_nodes


def _operator(node: NodeProto) -> str:
    """Return a node's key in OPERATORS. It is empty for another maker's domain."""
    return node.op_type if node.domain in STANDARD_DOMAINS else region_operator(node) or ""


def _before_convolutions(graph: Graph) -> set[str]:
    """Return the first outputs of the nodes that feed a dense convolution. Proposals only say where it is to look."""
    inputs = [node.input[0] for node in graph.nodes if is_dense_convolution(graph, node)]
    nodes = [node for node in graph.nodes if region_operator(node) != SELECT_PROPOSALS]
    return {node.output[0] for node in ancestors(nodes, inputs)}


def _can_lower(graph: Graph, node: NodeProto, tensors: dict[str, Tensor]) -> bool:
    """Return whether the operator is known, the inputs are on the GPU, and the outputs' shapes and types allow it."""
    if _operator(node) not in OPERATORS:
        return False
    if not all(name in tensors or name in graph.constants for name in node_inputs(node)):
        return False
    if not all(_is_addressable(graph.shape(name)) for name in node.output):
        return False
    # Expressions compute in floats. Pixels may be moved as they are, and a float may become an index, but integer
    # arithmetic would come out differently.
    element_types = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BOOL}
    if node.op_type in movement.OPERATORS:
        element_types.add(TensorProto.UINT8)
    if node.op_type in _INDEX_OPERATORS:
        element_types.update((TensorProto.INT32, TensorProto.INT64))
    return all(graph.types[name].tensor_type.elem_type in element_types for name in node.output)


def _is_addressable(shape: Shape | None) -> bool:
    """Return whether a shape is known, and has values that the kernels' 32-bit indices reach in either layout."""
    if shape is None or math.prod(shape) == 0:
        return False
    padded = with_axis(shape, 1, pad_channels(shape[1])) if len(shape) == 4 else shape
    return math.prod(padded) <= _MAX_VALUES


def _choose_convolution(context: LoweringContext, readers: Readers, hardware: Hardware) -> LoweringContext:
    """Return a dense convolution's context with the choice of cuDNN or our kernels, and the epilogue that it allows."""
    graph = context.graph
    output = context.node.output[0]
    epilogue = find_activation(graph, readers, output)
    if hardware.prefers_cudnn(context.input_shape(1), context.output_shape):
        return replace(context, epilogue=_cudnn_epilogue(context, readers, epilogue), for_cudnn=True)
    if epilogue is None and not context.feeds_convolution:
        # The bias of a last layer is added in FP32, with the box decoding.
        return context

    def is_stored(name: str) -> bool:
        slices = context.program.readable_slices(context.tensors[name]) if name in context.tensors else ()
        return len(slices) == 1 and slices[0].upsample_shift == 0

    return replace(context, epilogue=with_residual(graph, readers, output, epilogue or Epilogue(), is_stored))


def _cudnn_epilogue(context: LoweringContext, readers: Readers, activation: Epilogue | None) -> Epilogue | None:
    """Return the epilogue that cuDNN has a kernel for, or None if the next kernel is to do that work."""
    output = context.node.output[0]
    if activation:
        return activation if activation.activation in CUDNN_ACTIVATIONS else None
    if any(node and node.op_type == "Conv" for node in readers[output]):
        # No other kernel comes between the two that could add the bias.
        return Epilogue()
    if not with_residual(context.graph, readers, output, Epilogue(), is_stored=lambda _: True).residual_first:
        return None

    def is_whole_map(name: str) -> bool:
        tensor = context.tensors.get(name)
        return bool(tensor and tensor.feature_map and context.program.readable_slices(tensor))

    # If the other term comes later, this one is stored with its bias, to be that convolution's residual.
    return with_residual(context.graph, readers, output, Epilogue(), is_whole_map)
