"""Compile a model to a plan: the preprocessing step, the network's steps, and the postprocessing steps."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
from onnx import NodeProto, TensorProto, helper

from jsk_dl_perception.engines.base import result_dtype
from jsk_dl_perception.engines.cuda.compiler.expressions import Code, Index, Tensor, constant, from_row_major
from jsk_dl_perception.engines.cuda.compiler.fusion import Epilogue, find_activation, fold_batch_norm, with_residual
from jsk_dl_perception.engines.cuda.compiler.hardware import CUDNN_ACTIVATIONS, Hardware
from jsk_dl_perception.engines.cuda.compiler.operators import OPERATORS, movement
from jsk_dl_perception.engines.cuda.compiler.operators.context import LoweringContext, UnsupportedError
from jsk_dl_perception.engines.cuda.compiler.operators.convolution import is_dense_convolution
from jsk_dl_perception.engines.cuda.compiler.plan import (
    BLOCK_SIZE,
    Buffer,
    CpuSubgraph,
    GpuOutputs,
    Launch,
    Plan,
    ceil_div,
)
from jsk_dl_perception.engines.cuda.compiler.program import Program
from jsk_dl_perception.engines.cuda.compiler.structs import RESULT_BYTES, request_bytes
from jsk_dl_perception.graph.folding import fold_constants
from jsk_dl_perception.graph.ir import Graph, Readers, ancestors, node_inputs
from jsk_dl_perception.images.preprocess import fit_to_canvas
from jsk_dl_perception.models.model import BOXES, EXTENT, PIXELS, SCORES, Model, NmsRules, extra_output
from jsk_dl_perception.settings import MAX_DETECTIONS

_UINT8 = np.dtype(np.uint8)
_FLOAT32 = np.dtype(np.float32)
_SUPPRESS_BLOCK_SIZE = 512
_TYPICAL_FRAME_SIZE = (640, 480)
_ANY_GPU = Hardware()


def compile_model(model: Model, precision: str, hardware: Hardware = _ANY_GPU) -> Plan:
    """Return the plan that takes a frame from its raw pixels to detections, in `fp16` or `fp32`.

    If some nodes cannot be lowered, the plan ends before them and has a `cpu_subgraph`.
    """
    graph = fold_batch_norm(fold_constants(_static_graph(model)))
    program = Program(precision)
    request = Buffer(_UINT8, request_bytes(model.class_count))
    tensors = _add_preprocessing(program, model, graph, request)
    cpu_nodes = _add_network(program, graph, tensors, hardware)
    outputs: GpuOutputs | CpuSubgraph
    if cpu_nodes:
        outputs = _add_cpu_subgraph(program, model, graph, tensors, cpu_nodes)
    else:
        outputs = _add_postprocessing(program, model, graph, tensors, request)
    return Plan(program.source(), program.steps, request, outputs)


def fixed_canvas_size(model: Model) -> tuple[int, int] | None:
    """Return the one canvas size for which the plan is right, if the model's size follows the frame's; else None.

    That size is the one for 4:3 frames.
    """
    if model.canvas.resize != "short_side" or model.padded:
        return None
    return fit_to_canvas(_TYPICAL_FRAME_SIZE, model.canvas).size


def _static_graph(model: Model) -> Graph:
    """Return the model's graph with an input of one known size."""
    if model.padded:
        return Graph.of(model.padded())
    graph = Graph.of(model.graph)
    width, height = fixed_canvas_size(model) or model.canvas.size
    element_type = graph.types[PIXELS].tensor_type.elem_type
    graph.types[PIXELS] = helper.make_tensor_type_proto(element_type, (1, height, width, 3))
    return graph


def _add_preprocessing(program: Program, model: Model, graph: Graph, request: Buffer) -> dict[str, Tensor]:
    """Add the step that resizes the frame onto the canvas, and return the graph's inputs by name."""
    shape = graph.shape(PIXELS) or ()
    _, height, width, _ = shape
    canvas = Buffer(_FLOAT32 if model.canvas.float_resize else _UINT8, math.prod(shape))
    kernel = "preprocess_float" if model.canvas.float_resize else "preprocess_uint8"
    blocks = ceil_div(width * height, BLOCK_SIZE)
    program.steps.append(Launch(kernel, (canvas, request), blocks, scalars=(width, height)))

    def emit_resized_size(code: Code, index: Index, _: bool) -> str:
        fields = f"reinterpret_cast<const Request*>({code.pointer(request)})"
        return f"static_cast<float>({index[0]} ? {fields}->resized_height : {fields}->resized_width)"

    return {PIXELS: from_row_major(canvas, shape), EXTENT: Tensor((2,), emit_resized_size)}


def _add_network(program: Program, graph: Graph, tensors: dict[str, Tensor], hardware: Hardware) -> list[NodeProto]:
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


def _add_postprocessing(
    program: Program, model: Model, graph: Graph, tensors: dict[str, Tensor], request: Buffer
) -> GpuOutputs:
    """Add the steps that store the network's outputs, run NMS, and gather the kept rows into host memory."""
    names = [BOXES, SCORES, *map(extra_output, model.extras)]
    outputs = {name: tensors.get(name) or constant(graph.constants[name]) for name in names}
    stored = {name: program.store_row_major(tensor) for name, tensor in outputs.items()}
    _, class_count = outputs[SCORES].shape
    kept = _add_nms(program, model.nms_rules, request, stored[BOXES], stored[SCORES], class_count)

    detections = Buffer(_UINT8, RESULT_BYTES, on_host=True)
    buffers = (detections, request, kept, stored[BOXES], stored[SCORES])
    program.steps.append(Launch("gather_detections", buffers, blocks=1, scalars=(class_count,)))
    max_kept = kept.count - 1
    extras = {}
    for name, shape_per_box in model.extras.items():
        width = math.prod(shape_per_box)
        extras[name] = Buffer(_FLOAT32, max_kept * width, on_host=True)
        extra_buffers = (extras[name], kept, stored[extra_output(name)])
        program.steps.append(Launch("gather_extra", extra_buffers, blocks=1, scalars=(class_count, width)))
    return GpuOutputs(detections, extras, result_dtype(model.extras))


def _add_nms(
    program: Program, rules: NmsRules, request: Buffer, boxes: Buffer, scores: Buffer, class_count: int
) -> Buffer:
    """Add the steps of NMS. Return the buffer of the number of detections, and of the index of each in `scores`."""
    keys = Buffer(np.dtype(np.uint64), scores.count)
    kept = Buffer(np.dtype(np.int32), 1 + min(MAX_DETECTIONS, scores.count))
    blocks = ceil_div(scores.count, BLOCK_SIZE)
    box_count = scores.count // class_count
    steps = program.steps
    steps.append(Launch("nms_find_candidates", (keys, request, boxes, scores), blocks, (box_count, class_count)))
    if rules.class_limit:
        steps.append(Launch("nms_limit_per_class", (keys, request), blocks, (class_count, rules.class_limit)))
    steps.append(
        Launch(
            "nms_suppress",
            (kept, request, boxes, keys),
            blocks=1,
            scalars=(class_count, float(rules.distance_power)),
            block_size=_SUPPRESS_BLOCK_SIZE,
        )
    )
    return kept


def _add_cpu_subgraph(
    program: Program, model: Model, graph: Graph, tensors: dict[str, Tensor], cpu_nodes: list[NodeProto]
) -> CpuSubgraph:
    """Add the steps that copy the inputs of `cpu_nodes` to the host, and return those nodes as a subgraph."""
    # The subgraph has to yield every output, also those that were lowered.
    lowered_outputs = [node for node in graph.nodes if node.output[0] in graph.outputs and node.output[0] in tensors]
    nodes = cpu_nodes + lowered_outputs
    input_names = list(dict.fromkeys(name for node in nodes for name in node_inputs(node) if name in tensors))
    return CpuSubgraph(
        model=graph.extract(nodes, input_names, graph.outputs),
        inputs={name: program.copy_to_host(tensors[name]) for name in input_names},
        first_op_type=cpu_nodes[0].op_type,
        nms_rules=model.nms_rules,
        extras=tuple(model.extras),
    )
