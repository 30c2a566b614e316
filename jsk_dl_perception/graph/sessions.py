"""ONNX Runtime sessions with a thread limit, whose failures name their cause."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.builder import Builder


@dataclass(frozen=True)
class Session:
    """A graph that is ready to run on the CPU."""

    _session: Any

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """The graph's outputs, in their order."""
        try:
            return list(self._session.run(None, inputs))
        # ONNX Runtime's errors have no common base.
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot run the model: {error}") from None


def is_quantized(graph: onnx.ModelProto) -> bool:
    """Whether some of its feature maps are integers."""
    return any(node.op_type == "QuantizeLinear" for node in graph.graph.node)


@cache
def _sums_saturate() -> bool:
    """Whether products of 8 bits are added in 16, as on x86 processors without VNNI."""
    builder = Builder()
    total = builder.op("MatMulInteger", "values", np.full((64, 16), 127, np.int8))
    inputs = [helper.make_tensor_value_info("values", TensorProto.UINT8, [16, 64])]
    session = open_session(builder.finish(inputs, [helper.make_empty_tensor_value_info(total)]))
    return bool((session.run({"values": np.full((16, 64), 255, np.uint8)})[0] != 64 * 255 * 127).any())


def open_session(graph: onnx.ModelProto, threads: int = 1, optimise: bool = True) -> Session:
    """Prepare a graph. `optimise` is wasted on one that runs only once."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Otherwise the pool spins between frames, on cores that the robot needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if is_quantized(graph) and _sums_saturate():
        # Weights then become unsigned, which is exact but slower.
        options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _open(graph, options)


def save_simplified(graph: onnx.ModelProto, path: Path) -> None:
    """Write the graph after those of ONNX Runtime's optimisations that leave it standard ONNX."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    _open(graph, options)


def _open(graph: onnx.ModelProto, options: Any) -> Session:
    options.log_severity_level = 4
    try:
        return Session(onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"]))
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot load the model: {error}") from None
