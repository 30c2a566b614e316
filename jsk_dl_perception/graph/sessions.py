"""ONNX Runtime sessions with a thread limit, whose failures name their cause."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.graph.onnx_runtime import OnnxRuntimeError, import_onnxruntime

_LOG_FATAL_ONLY = 4


class Session(Protocol):
    """A graph that is ready to run on the CPU."""

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """Return the graph's outputs, in their order. Raises InputError if it fails."""


class _OnnxRuntimeSession:
    """A graph in ONNX Runtime. Raises InputError if that cannot load it."""

    def __init__(self, graph: onnx.ModelProto, options: Any) -> None:
        onnxruntime = import_onnxruntime()
        options.log_severity_level = _LOG_FATAL_ONLY
        try:
            self._session = onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
        # ONNX Runtime's errors have no common base.
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot load the model: {error}") from None

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """Return the graph's outputs, in their order. Raises InputError if it fails."""
        try:
            return list(self._session.run(None, inputs))
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot run the model: {error}") from None


def open_session(graph: onnx.ModelProto, threads: int = 1, optimise: bool = True) -> Session:
    """Prepare a graph to run. `optimise` is wasted on one that runs only once.

    Where ONNX Runtime does not start, NumPy stands in, so that the GPU can still be used.
    """
    try:
        onnxruntime = import_onnxruntime()
    except OnnxRuntimeError as error:
        from jsk_dl_perception.graph.numpy_session import NumpySession

        return NumpySession(graph, why=str(error))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Otherwise the pool spins between frames, on cores that the robot needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if is_quantized(graph) and _int8_sums_saturate():
        # Weights then become unsigned, which is exact but slower.
        options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _OnnxRuntimeSession(graph, options)


def save_simplified(graph: onnx.ModelProto, path: Path) -> None:
    """Write the graph after those of ONNX Runtime's optimisations that leave it standard ONNX."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    _OnnxRuntimeSession(graph, options)


def is_quantized(graph: onnx.ModelProto) -> bool:
    """Return whether some of the graph's feature maps are integers."""
    return any(node.op_type == "QuantizeLinear" for node in graph.graph.node)


@cache
def _int8_sums_saturate() -> bool:
    """Return whether products of 8 bits are added in 16, as on x86 processors without VNNI."""
    values = np.full((16, 64), np.iinfo(np.uint8).max, np.uint8)
    weights = np.full((64, 16), np.iinfo(np.int8).max, np.int8)
    builder = Builder()
    product = builder.op("MatMulInteger", "values", weights)
    inputs = [helper.make_tensor_value_info("values", TensorProto.UINT8, values.shape)]
    graph = builder.finish(inputs, [helper.make_empty_tensor_value_info(product)])
    (result,) = open_session(graph).run({"values": values})
    return not np.array_equal(result, values.astype(np.int32) @ weights)
