"""Compile a model to a plan: the preprocessing step, the network's steps, and the postprocessing steps."""

import math

import numpy as np
from onnx import NodeProto, TensorProto, helper

from jsk_dl_perception.engines.cuda.compiler.expressions import Code, Index, Shape, Tensor, from_row_major
from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.network import add_network
from jsk_dl_perception.engines.cuda.compiler.plan import (
    BLOCK_SIZE,
    Buffer,
    CpuSubgraph,
    GpuOutputs,
    Launch,
    Plan,
    ceil_div,
)
from jsk_dl_perception.engines.cuda.compiler.postprocessing import add_postprocessing
from jsk_dl_perception.engines.cuda.compiler.program import Program
from jsk_dl_perception.engines.cuda.compiler.results import request_bytes
from jsk_dl_perception.engines.cuda.compiler.rewriting import simplify
from jsk_dl_perception.graph.ir import Graph, node_inputs
from jsk_dl_perception.images.encodings import MAX_SIDE
from jsk_dl_perception.images.preprocess import FRAME_SIZE, Canvas, fit_to_canvas
from jsk_dl_perception.models.model import EXTENT, PIXELS, PROMPT_EMBEDDINGS, Model

_UINT8 = np.dtype(np.uint8)
_FLOAT32 = np.dtype(np.float32)
_TYPICAL_FRAME_SIZE = (640, 480)
_ANY_GPU = Hardware()
# kernels/bicubic.cu: the source pixels that the filter spans when it shrinks nothing, and the ints of a `Taps`.
_BICUBIC_SPAN = 4
_TAPS_INTS = 2


def compile_model(model: Model, precision: str, hardware: Hardware = _ANY_GPU) -> Plan:
    """Return the plan that takes a frame from its raw pixels to detections, in `fp16` or `fp32`.

    If some nodes cannot be lowered, the plan ends before them and has a `cpu_subgraph`.
    """
    graph = simplify(_static_graph(model))
    program = Program(precision)
    request = Buffer(_UINT8, request_bytes(model.class_count))
    tensors = _add_preprocessing(program, model, graph, request)
    cpu_nodes = add_network(program, graph, tensors, hardware)
    outputs: GpuOutputs | CpuSubgraph
    if cpu_nodes:
        outputs = _add_cpu_subgraph(program, graph, tensors, cpu_nodes)
    else:
        outputs = add_postprocessing(program, model, graph, tensors, request, hardware)
    return Plan(program.source(), program.steps, request, outputs)


def fixed_canvas_size(model: Model) -> tuple[int, int] | None:
    """Return the one canvas size for which the plan is right, if the model's size follows the frame's; else None.

    Unless the canvas names one, that size is the one for 4:3 frames.
    """
    if model.canvas.resize != "short_side" or model.padded:
        return None
    return model.canvas.planned_size or fit_to_canvas(_TYPICAL_FRAME_SIZE, model.canvas).size


def _static_graph(model: Model) -> Graph:
    """Return the model's graph with an input of one known size."""
    if model.padded:
        return Graph.of(model.padded())
    graph = Graph.of(model.graph)
    width, height = fixed_canvas_size(model) or model.canvas.size
    element_type = graph.types[PIXELS].tensor_type.elem_type
    graph.types[PIXELS] = helper.make_tensor_type_proto(element_type, (1, height, width, 3))
    if model.text_encoder:
        shape = (model.class_count, model.text_encoder.embedding_size)
        graph.types[PROMPT_EMBEDDINGS] = helper.make_tensor_type_proto(TensorProto.FLOAT, shape)
    return graph


def _add_preprocessing(program: Program, model: Model, graph: Graph, request: Buffer) -> dict[str, Tensor]:
    """Add the step that resizes the frame onto the canvas, and return the graph's inputs by name."""
    shape = graph.shape(PIXELS) or ()
    _, height, width, _ = shape
    canvas = Buffer(_FLOAT32 if model.canvas.float_resize else _UINT8, math.prod(shape))
    program.steps += _resizing_steps(model.canvas, canvas, request, (width, height))
    inputs = {
        PIXELS: from_row_major(canvas, shape),
        EXTENT: _size_in_request(request, "resized_width", "resized_height"),
        FRAME_SIZE: _size_in_request(request, "width", "height"),
    }
    if embeddings_shape := graph.shape(PROMPT_EMBEDDINGS):
        inputs[PROMPT_EMBEDDINGS] = _prompts_in_request(request, embeddings_shape)
    return inputs


def _resizing_steps(canvas: Canvas, target: Buffer, request: Buffer, size: tuple[int, int]) -> list[Launch]:
    blocks = ceil_div(math.prod(size), BLOCK_SIZE)
    if not canvas.bicubic:
        return [
            Launch("preprocess_float" if canvas.float_resize else "preprocess_uint8", (target, request), blocks, size)
        ]
    # A letterbox may round a side of 1.5 pixels down to 1, which shrinks it more than the other.
    most_shrinking = 2 * ceil_div(MAX_SIDE, min(size))
    pitch = _TAPS_INTS + _BICUBIC_SPAN * most_shrinking + 1
    table = Buffer(np.dtype(np.int32), sum(size) * pitch)
    return [
        Launch("bicubic_weights", (table, request), ceil_div(sum(size), BLOCK_SIZE), (*size, pitch)),
        Launch("preprocess_bicubic", (target, request, table), blocks, (*size, pitch)),
    ]


def _prompts_in_request(request: Buffer, shape: Shape) -> Tensor:
    """Return the embeddings that the request points at, with rows of zeros after them."""

    def emit(code: Code, index: Index, _: bool) -> str:
        fields = _request_fields(code, request)
        row, column = index
        return f"({row} < {fields}->prompt_count ? {fields}->prompt_embeddings[{row} * {shape[1]} + {column}] : 0.0f)"

    return Tensor(shape, emit)


def _request_fields(code: Code, request: Buffer) -> str:
    return f"reinterpret_cast<const Request*>({code.pointer(request)})"


def _size_in_request(request: Buffer, width_field: str, height_field: str) -> Tensor:
    def emit(code: Code, index: Index, _: bool) -> str:
        fields = _request_fields(code, request)
        return f"static_cast<float>({index[0]} ? {fields}->{height_field} : {fields}->{width_field})"

    return Tensor((2,), emit)


def _add_cpu_subgraph(
    program: Program, graph: Graph, tensors: dict[str, Tensor], cpu_nodes: list[NodeProto]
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
    )
