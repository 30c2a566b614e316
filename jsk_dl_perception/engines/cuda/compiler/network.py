"""Lower a graph's nodes to steps, and choose each convolution's kernel."""

import math
from contextlib import suppress
from dataclasses import replace

from onnx import NodeProto, TensorProto, helper

from jsk_dl_perception.engines.cuda.compiler.expressions import Shape, Tensor, with_axis
from jsk_dl_perception.engines.cuda.compiler.fusion import Epilogue, find_activation, only_reader, with_residual
from jsk_dl_perception.engines.cuda.compiler.hardware import CUDNN_ACTIVATIONS, Hardware
from jsk_dl_perception.engines.cuda.compiler.integers import exact_integers
from jsk_dl_perception.engines.cuda.compiler.operators import OPERATORS, attention, gathers, movement, products
from jsk_dl_perception.engines.cuda.compiler.operators.context import LoweringContext, UnsupportedError
from jsk_dl_perception.engines.cuda.compiler.operators.convolution import is_dense_convolution
from jsk_dl_perception.engines.cuda.compiler.patterns import ATTENTION, LINEAR, RESHAPES, find_layers
from jsk_dl_perception.engines.cuda.compiler.plan import pad_channels
from jsk_dl_perception.engines.cuda.compiler.program import Program
from jsk_dl_perception.graph.ir import STANDARD_DOMAINS, Graph, Readers, node_inputs
from jsk_dl_perception.graph.regions import SELECT_PROPOSALS, region_operator

_LOWERINGS = {**OPERATORS, LINEAR: products.lower_linear, ATTENTION: attention.lower_attention}
# These sum many inputs, which averages their rounding errors, so the layers before them may be FP16.
_MIXING_LAYERS = (ATTENTION, LINEAR, "Conv", "Gemm", "LayerNormalization", "MatMul")
# It leaves room for the threads of a last block, whose indices lie past the end.
_MAX_VALUES = 2**31 - 2**16


def add_network(program: Program, graph: Graph, tensors: dict[str, Tensor], hardware: Hardware) -> list[NodeProto]:
    """Lower each node that can be lowered and add its outputs to `tensors`. Return the other nodes."""
    layers = find_layers(graph)
    nodes = [layer.node for layer in layers]
    _mark_sensitive_layers(graph, nodes)
    before_convolutions = _before_convolutions(graph)
    readers = graph.readers()
    before_linear = _rearranged_for_linear_layers(replace(graph, nodes=nodes))
    integers = exact_integers(graph)

    def lower(node: NodeProto) -> bool:
        output = node.output[0]
        # A convolution's epilogue may have computed it.
        if output not in tensors and _can_lower(graph, node, tensors, integers):
            feeds = (output in before_convolutions, output in before_linear)
            context = LoweringContext(node, graph, program, tensors, hardware, *feeds)
            if is_dense_convolution(graph, node):
                context = _choose_convolution(context, readers, hardware)
            with suppress(UnsupportedError):
                tensors.update(zip(node.output, _LOWERINGS[_operator(node)](context), strict=True))
                if context.epilogue:
                    tensors.update(dict.fromkeys(context.epilogue.replaces, tensors[output]))
        return output in tensors

    cpu_nodes = []
    for node, parts in layers:
        if not lower(node):
            cpu_nodes += [part for part in parts if not lower(part)] if parts else [node]
    return cpu_nodes


def _operator(node: NodeProto) -> str:
    """Return the key of a node's lowering. It is empty for another maker's domain."""
    return node.op_type if node.domain in STANDARD_DOMAINS else region_operator(node) or ""


def _before_convolutions(graph: Graph) -> set[str]:
    """Return the first outputs of the nodes that feed a dense convolution, but not those that say where it looks."""
    needed = {node.input[0] for node in graph.nodes if is_dense_convolution(graph, node)}
    outputs = set()
    for node in reversed(graph.nodes):
        if needed.intersection(node.output) and _operator(node) not in (SELECT_PROPOSALS, "TopK"):
            needed.update(node.input[:1] if node.op_type == "GridSample" else node_inputs(node))
            outputs.add(node.output[0])
    return outputs


def _mark_sensitive_layers(graph: Graph, nodes: list[NodeProto]) -> None:
    """Mark the last linear layers before the outputs, a choice of queries or sampling locations. They stay in FP32."""
    sensitive = set(graph.outputs)
    for node in reversed(nodes):
        if node.op_type in ("GridSample", "TopK"):
            sensitive.add(node.input[1 if node.op_type == "GridSample" else 0])
        elif sensitive.intersection(node.output):
            if node.op_type == LINEAR:
                node.attribute.append(helper.make_attribute("sensitive", 1))
            elif node.op_type not in _MIXING_LAYERS:
                sensitive.update(node.input)


def _rearranged_for_linear_layers(graph: Graph) -> set[str]:
    """Return the tensors that are only reshaped and transposed, and then read by one linear layer."""
    readers = graph.readers()
    names = set()
    for node in reversed(graph.nodes):
        reader = only_reader(readers, node.output[0], LINEAR, "Transpose", *RESHAPES)
        if reader and (reader.op_type == LINEAR or reader.output[0] in names):
            names.add(node.output[0])
    return names


def _can_lower(graph: Graph, node: NodeProto, tensors: dict[str, Tensor], integers: set[str]) -> bool:
    """Return whether the operator is known, the inputs are on the GPU, and the outputs' shapes and types allow it."""
    if _operator(node) not in _LOWERINGS:
        return False
    if not all(name in tensors or name in graph.constants for name in node_inputs(node)):
        return False
    if not all(_is_addressable(graph.shape(name)) for name in node.output):
        return False
    # Expressions compute in floats. Pixels may be moved as they are, but their arithmetic would come out differently.
    element_types = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BOOL}
    if node.op_type in movement.OPERATORS or node.op_type in gathers.OPERATORS:
        element_types.add(TensorProto.UINT8)
    return all(name in integers or graph.types[name].tensor_type.elem_type in element_types for name in node.output)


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
    if hardware.prefers_cudnn(context.input_shape(1), context.output_shape, (epilogue or Epilogue()).activation):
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
