"""A model with INT8 convolutions, made by ONNX Runtime's quantiser."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import version_converter
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.graph.ir import ancestors, node_inputs, walk_nodes
from jsk_dl_perception.graph.sessions import is_quantized, open_session, save_simplified
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.preprocess import preprocess
from jsk_dl_perception.models.model import PIXELS, Model

# The first with a scale for each channel.
_OPSET = 13


class _Canvases(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, canvases: Iterator[NDArray[Any]]) -> None:
        self._canvases = canvases

    def get_next(self) -> dict[str, NDArray[Any]] | None:
        return next(({PIXELS: canvas[None]} for canvas in self._canvases), None)


def quantize_model(model: Model, frames: Iterable[Frame]) -> Model:
    """The model with the ranges of its feature maps taken from the frames. Box decoding stays in FP32."""
    if is_quantized(model.graph):
        raise InputError("it is quantised already; give the model that it was made from")
    # It would advise the preparation that has been done, and print what it tidies up.
    onnxruntime.set_default_logger_severity(3)
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            graph = _prepared(model.graph, path)
            chosen = _body(graph)
            onnx.save(graph, path)
            quantize_static(
                path,
                path,
                _Canvases(preprocess(frame, model.canvas) for frame in frames),
                nodes_to_quantize=chosen,
                per_channel=True,
                # Signed ones are slower than FP32 on x86.
                activation_type=QuantType.QUInt8,
                weight_type=QuantType.QInt8,
            )
            graph = _in_order(onnx.load(path))
        open_session(graph)
        return replace(model, graph=graph, padded=None)
    except InputError:
        raise
    # The errors of ONNX and its runtime have no common base.
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot quantise it: {one_line(error)}") from None
    finally:
        logging.disable(logging.NOTSET)


def _prepared(original: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """The graph with batch norm in its weights, and with a name for each node, by which it is chosen."""
    recent = Builder(original).opset >= _OPSET
    save_simplified(original if recent else version_converter.convert_version(original, _OPSET), path)
    graph = onnx.load(path)
    # ONNX Runtime lists its own operator sets, though none is used.
    used = {node.domain for node in walk_nodes(graph.graph.node)} | {""}
    opsets = [entry for entry in graph.opset_import if entry.domain in used]
    del graph.opset_import[:]
    graph.opset_import.extend(opsets)
    for index, node in enumerate(graph.graph.node):
        node.name = f"{node.op_type}_{index}"
    return graph


def _in_order(graph: onnx.ModelProto) -> onnx.ModelProto:
    """The quantiser sorts nodes without regard to what a Loop's body reads."""
    nodes = list(graph.graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = {index: [makers[name] for name in node_inputs(node) if name in makers] for index, node in enumerate(nodes)}
    del graph.graph.node[:]
    graph.graph.node.extend(nodes[index] for index in TopologicalSorter(needs).static_order())
    return graph


def _body(graph: onnx.ModelProto) -> list[str]:
    """The nodes between the first and the last convolutions. One with a single filter is box arithmetic."""
    nodes = list(graph.graph.node)
    filters = {tensor.name: tensor.dims[:1] for tensor in graph.graph.initializer}
    convolutions = [node for node in nodes if node.op_type == "Conv" and filters.get(node.input[1], [1]) != [1]]
    if not convolutions:
        raise InputError("it has no convolution with fixed weights")
    before = {node.name for node in ancestors(nodes, convolutions[0].input[:1])}
    return [
        node.name for node in ancestors(nodes, (node.output[0] for node in convolutions)) if node.name not in before
    ]


quantized = quantize_model  # TEMPORARY
