"""ONNX Runtime sessions with a thread limit, whose failures name their cause."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray

from ..errors import InputError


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


def open_session(graph: onnx.ModelProto, threads: int = 1, optimise: bool = True) -> Session:
    """Prepare a graph. `optimise` is wasted on one that runs only once."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # Otherwise the pool spins between frames, on cores that the robot needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return Session(onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"]))
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot load the model: {error}") from None
