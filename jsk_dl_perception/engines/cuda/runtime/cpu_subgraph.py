"""Run the part of a plan that is left to ONNX Runtime. This module needs no GPU."""

from typing import Any, NamedTuple

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from jsk_dl_perception.engines.base import Job, NotFiniteError
from jsk_dl_perception.engines.cuda.compiler.plan import Buffer, CpuSubgraph
from jsk_dl_perception.engines.cuda.compiler.results import HostMemory
from jsk_dl_perception.engines.postprocessing import Postprocessor
from jsk_dl_perception.engines.results import Result
from jsk_dl_perception.graph.ir import static_shape
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.models.model import Model


class _Input(NamedTuple):
    name: str
    buffer: Buffer
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class CpuSubgraphRunner:
    """Finishes a frame on the CPU, from what the kernels wrote to host memory."""

    def __init__(self, subgraph: CpuSubgraph, model: Model, precision: str, threads: int) -> None:
        self._precision = precision
        self._postprocessor = Postprocessor(model, threads, precision)
        self._session = open_session(subgraph.model, threads)
        self._inputs = [
            _Input(
                name=value.name,
                buffer=subgraph.inputs[value.name],
                shape=static_shape(value.type) or (),
                dtype=tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type),
            )
            for value in subgraph.model.graph.input
        ]

    def run(self, host: HostMemory, job: Job) -> Result:
        """Return the frame's detections on the model's canvas, best first. Raises NotFiniteError for NaN."""
        inputs = {}
        for name, buffer, shape, dtype in self._inputs:
            values = host[buffer][: buffer.size].view(np.float32).reshape(shape)
            # An NMS inside the subgraph would turn NaN into an empty scene.
            if np.isnan(values).any():
                raise NotFiniteError(self._precision)
            inputs[name] = values.astype(dtype, copy=False)
        frame, params = job
        return self._postprocessor.run(self._session.run(inputs), frame.size, params)
