"""From a model to a plan."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from jsk_dl_perception.engines.base import result_dtype
from jsk_dl_perception.engines.cuda.compiler.context import LoweringContext, UnsupportedError
from jsk_dl_perception.engines.cuda.compiler.formulas import Code, Index, Tensor, constant, in_memory
from jsk_dl_perception.engines.cuda.compiler.fusion import Fused, find_activation, fold_batch_norm, with_residual
from jsk_dl_perception.engines.cuda.compiler.hardware import CUDNN_ACTIVATIONS, Hardware
from jsk_dl_perception.engines.cuda.compiler.operators import OPERATORS, movement
from jsk_dl_perception.engines.cuda.compiler.operators.windows import is_dense
from jsk_dl_perception.engines.cuda.compiler.plan import BLOCK, Buffer, CpuSubgraph, Launch, Plan
from jsk_dl_perception.engines.cuda.compiler.program import Program
from jsk_dl_perception.engines.cuda.compiler.request import RESULT_BYTES, request_bytes
from jsk_dl_perception.graph.folding import fold_constants
from jsk_dl_perception.graph.ir import Graph, Readers
from jsk_dl_perception.graph.traversal import ancestors, node_inputs
from jsk_dl_perception.images.preprocess import fit_to_canvas
from jsk_dl_perception.models.model import BOXES, EXTENT, PIXELS, SCORES, Model, extra_output
from jsk_dl_perception.settings import MAX_DETECTIONS

_BYTE = np.dtype(np.uint8)
_SUPPRESS_THREADS = 512
_ANY_GPU = Hardware()


def compile_model(model: Model, precision: str, hardware: Hardware = _ANY_GPU) -> Plan:
    """Plan a model."""
    graph = fold_batch_norm(fold_constants(_graph_of(model)))
    program = Program(precision)
    _, height, width, _ = shape = graph.shape(PIXELS) or ()
    kernel, dtype = ("paint_fine", np.dtype(np.float32)) if model.canvas.float_resize else ("paint", _BYTE)
    request = Buffer(_BYTE, request_bytes(model.class_count))
    canvas = Buffer(dtype, height * width * 3)
    result = Buffer(_BYTE, RESULT_BYTES, on_host=True)
    program.steps.append(Launch(kernel, (canvas, request), -(-width * height // BLOCK), (width, height)))
    tensors = {PIXELS: in_memory(canvas, shape, False), EXTENT: _extent(request)}
    rest = _lower(graph, program, tensors, hardware)
    if rest:
        tail = CpuSubgraph(
            *_leave_to_cpu(graph, program, tensors, rest), rest[0].op_type, model.nms_rules, tuple(model.extras)
        )
        return Plan(program.source(), program.steps, request, result, tail, result_dtype(model.extras), {})

    names = [BOXES, SCORES, *map(extra_output, model.extras)]
    outputs = [tensors.get(name) or constant(graph.constants[name]) for name in names]
    boxes, scores, *extras = map(program.store_flat, outputs)
    keys = Buffer(np.dtype(np.uint64), scores.count)
    rows, classes = outputs[1].shape
    blocks = -(-scores.count // BLOCK)
    power = float(model.nms_rules.distance_power)
    program.steps.append(Launch("collect", (keys, request, boxes, scores), blocks, (rows, classes)))
    if model.nms_rules.class_limit:
        program.steps.append(Launch("trim", (keys, request), blocks, (classes, model.nms_rules.class_limit)))
    # The number of detections, and then the place of each in the score matrix.
    kept = Buffer(np.dtype(np.int32), 1 + min(MAX_DETECTIONS, scores.count))
    program.steps.append(Launch("suppress", (kept, request, boxes, keys), 1, (classes, power), _SUPPRESS_THREADS))
    program.steps.append(Launch("gather_detections", (result, request, kept, boxes, scores), 1, (classes,)))
    gathered = {}
    for (name, box_shape), values in zip(model.extras.items(), extras, strict=True):
        width = math.prod(box_shape)
        gathered[name] = Buffer(np.dtype(np.float32), (kept.count - 1) * width, on_host=True)
        program.steps.append(Launch("gather_extra", (gathered[name], kept, values), 1, (classes, width)))
    return Plan(program.source(), program.steps, request, result, None, result_dtype(model.extras), gathered)


def fixed_canvas_size(model: Model) -> tuple[int, int] | None:
    """For a model whose size follows the frame's: the canvas of the 4:3 frames for which alone its plan is right."""
    return (
        fit_to_canvas((640, 480), model.canvas).size
        if model.canvas.resize == "short_side" and not model.padded
        else None
    )


only_size = fixed_canvas_size  # TEMPORARY


def _graph_of(model: Model) -> Graph:
    graph = Graph.of(model.padded() if model.padded else model.graph)
    if not model.padded:
        size = fixed_canvas_size(model) or model.canvas.size
        kind = graph.types[PIXELS].tensor_type.elem_type
        graph.types[PIXELS] = helper.make_tensor_type_proto(kind, (1, *size[::-1], 3))
    return graph


def _extent(request: Buffer) -> Tensor:
    def formula(code: Code, index: Index, _: bool) -> str:
        fields = f"reinterpret_cast<const Request*>({code.pointer(request)})"
        return f"static_cast<float>({index[0]} ? {fields}->fitted_height : {fields}->fitted_width)"

    return Tensor((2,), formula)


def _lower(graph: Graph, program: Program, tensors: dict[str, Tensor], hardware: Hardware) -> list[NodeProto]:
    """Add a formula to `tensors` for each node that can have one, and return the other nodes."""
    dense = [node for node in graph.nodes if is_dense(graph, node)]
    body = {node.output[0] for node in ancestors(graph.nodes, (node.input[0] for node in dense))}
    readers = graph.readers()
    rest = []
    for node in graph.nodes:
        first = node.output[0]
        if first in tensors:
            continue
        if _is_lowerable(graph, node, tensors):
            with suppress(UnsupportedError):
                site = LoweringContext(node, graph, program, tensors, first in body)
                site = _as_convolution(site, readers, hardware) if is_dense(graph, node) else site
                tensors.update(zip(node.output, OPERATORS[node.op_type](site), strict=True))
                if site.fused:
                    tensors.update(dict.fromkeys(site.fused.covers, tensors[first]))
                continue
        rest.append(node)
    return rest


def _as_convolution(site: LoweringContext, readers: Readers, hardware: Hardware) -> LoweringContext:
    """Settle who runs a dense convolution, and with that what it can take over."""
    graph = site.graph
    output = site.node.output[0]
    fused = find_activation(graph, readers, output)
    if hardware.prefers_cudnn(graph.constants[site.node.input[1]].shape, site.shape):
        if fused is None and any(node and node.op_type == "Conv" for node in readers[output]):
            # No other kernel comes between the two that could add the bias.
            fused = Fused()
        return replace(site, fused=fused if fused and fused.activation in CUDNN_ACTIVATIONS else None, for_cudnn=True)
    if not (fused or site.in_body):
        # The bias of a last layer is added in FP32, with the box arithmetic.
        return site

    def is_stored(name: str) -> bool:
        return name in site.tensors and [part.shift for part in site.program.parts_of(site.tensors[name])] == [0]

    return replace(site, fused=with_residual(graph, readers, output, fused or Fused(), is_stored))


def _is_lowerable(graph: Graph, node: NodeProto, tensors: dict[str, Tensor]) -> bool:
    if node.op_type not in OPERATORS or node.domain not in ("", "ai.onnx"):
        return False
    if not all(name in tensors or name in graph.constants for name in node_inputs(node)):
        return False
    # Formulas compute in floats. Pixels may be moved as they are, but integer arithmetic would come out differently.
    moves = node.op_type in movement.OPERATORS and node.op_type != "Cast"
    kinds = {TensorProto.FLOAT, TensorProto.FLOAT16} | ({TensorProto.UINT8} if moves else set())
    kinds |= {TensorProto.BOOL} if node.op_type == "IsNaN" else set()
    shapes = [graph.shape(name) for name in node.output]
    return all(shape is not None and math.prod(shape) > 0 for shape in shapes) and all(
        graph.types[name].tensor_type.elem_type in kinds for name in node.output
    )


def _leave_to_cpu(
    graph: Graph, program: Program, tensors: dict[str, Tensor], rest: list[NodeProto]
) -> tuple[ModelProto, dict[str, Buffer]]:
    nodes = rest + [node for node in graph.nodes if node.output[0] in graph.outputs and node.output[0] in tensors]
    names = list(dict.fromkeys(name for node in nodes for name in node_inputs(node) if name in tensors))
    inputs = {name: program.store_flat(tensors[name], on_host=True) for name in names}
    return graph.extract(nodes, names, graph.outputs), inputs
