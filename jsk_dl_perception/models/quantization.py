"""Quantise a model's convolutions to INT8, with ONNX Runtime's quantiser."""

import logging
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import version_converter

from jsk_dl_perception.errors import DetectorError, InputError, one_line
from jsk_dl_perception.graph.ir import ancestors, sort_nodes, standard_opset, walk_nodes
from jsk_dl_perception.graph.onnx_runtime import OnnxRuntimeError, import_onnxruntime
from jsk_dl_perception.graph.sessions import is_quantized, open_session, save_simplified
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.preprocess import Canvas, preprocess
from jsk_dl_perception.models.model import PIXELS, Model

# The first opset with a scale for each channel.
_MIN_OPSET = 13
_LOG_ERRORS_ONLY = 3


class _CalibrationFrames:
    """Hands the quantiser one preprocessed frame at a time."""

    def __init__(self, frames: Iterable[Frame], canvas: Canvas) -> None:
        self._frames = iter(frames)
        self._canvas = canvas

    def get_next(self) -> dict[str, NDArray[Any]] | None:
        frame = next(self._frames, None)
        return None if frame is None else {PIXELS: preprocess(frame, self._canvas)[None]}


def quantize_model(model: Model, frames: Iterable[Frame]) -> Model:
    """Return the model in INT8, calibrated on the frames. Raises DetectorError.

    Decoding stays in FP32. So do the last convolutions of a model that gives more than boxes: 256 levels are too
    coarse for its keypoints, angles, mask weights and prototypes.
    """
    try:
        onnxruntime = import_onnxruntime()
    except OnnxRuntimeError as error:
        raise DetectorError(f"ONNX Runtime does not start: {error}. `jsk-dl doctor` has the remedy") from None
    if is_quantized(model.graph):
        raise InputError("it is quantised already; give the model that it was made from")
    # The quantiser would advise the preparation that has been done, and print what it tidies up.
    onnxruntime.set_default_logger_severity(_LOG_ERRORS_ONLY)
    logging.disable(logging.WARNING)
    try:
        graph = _quantize_graph(model.graph, _CalibrationFrames(frames, model.canvas), bool(model.extras))
        open_session(graph)
        return replace(model, graph=graph, padded=None)
    except InputError:
        raise
    # The errors of ONNX and its runtime have no common base.
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot quantise it: {one_line(error)}") from None
    finally:
        logging.disable(logging.NOTSET)


def _quantize_graph(
    original: onnx.ModelProto, calibration: _CalibrationFrames, spare_last_layers: bool
) -> onnx.ModelProto:
    from onnxruntime.quantization import QuantType, quantize_static

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        graph = _prepare(original, path)
        onnx.save(graph, path)
        quantize_static(
            path,
            path,
            calibration,
            nodes_to_quantize=_nodes_to_quantize(graph, spare_last_layers),
            per_channel=True,
            # Signed ones are slower than FP32 on x86.
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
        )
        graph = onnx.load(path)
    # The quantiser sorts nodes without regard to what a Loop's body reads.
    sort_nodes(graph.graph)
    return graph


def _prepare(original: onnx.ModelProto, scratch_file: Path) -> onnx.ModelProto:
    """Return the graph with batch norm folded into its weights, and a name for each node, by which it is chosen."""
    if standard_opset(original.opset_import) < _MIN_OPSET:
        original = version_converter.convert_version(original, _MIN_OPSET)
    save_simplified(original, scratch_file)
    graph = onnx.load(scratch_file)
    # ONNX Runtime lists its own operator sets, though none is used.
    used_domains = {node.domain for node in walk_nodes(graph.graph.node)} | {""}
    opsets = [entry for entry in graph.opset_import if entry.domain in used_domains]
    del graph.opset_import[:]
    graph.opset_import.extend(opsets)
    for index, node in enumerate(graph.graph.node):
        node.name = f"{node.op_type}_{index}"
    return graph


def _nodes_to_quantize(graph: onnx.ModelProto, spare_last_layers: bool) -> list[str]:
    """Return the names of the nodes from the first convolution to the last ones, with or without those."""
    nodes = list(graph.graph.node)
    # A convolution with a single filter is box arithmetic.
    kernels = {tensor.name for tensor in graph.graph.initializer if tensor.dims[:1] != [1]}
    convolutions = [node for node in nodes if node.op_type == "Conv" and node.input[1] in kernels]
    if not convolutions:
        raise InputError("it has no convolution with fixed weights")
    preprocessing = {node.name for node in ancestors(nodes, convolutions[0].input[:1])}
    network = ancestors(nodes, (node.output[0] for node in convolutions))
    if spare_last_layers:
        # With a bias, a single filter is the last layer for one class or for an angle.
        with_bias = [node for node in nodes if node.op_type == "Conv" and any(node.input[2:])]
        before_last = ancestors(nodes, (node.input[0] for node in (*convolutions, *with_bias)))
        # The quantiser takes an empty list for all nodes.
        if any(node.op_type == "Conv" for node in before_last):
            network = before_last
    return [node.name for node in network if node.name not in preprocessing]
