"""The part of a plan that runs on ONNX Runtime."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from onnx.helper import tensor_dtype_to_np_dtype

from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError, Result
from jsk_dl_perception.engines.cuda.compiler.plan import Buffer, CpuSubgraph
from jsk_dl_perception.engines.nms import postprocess
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.graph.traversal import static_shape


class CpuSubgraphRunner:
    """Finishes a frame on the CPU, from what the kernels wrote to host memory."""

    def __init__(self, tail: CpuSubgraph, precision: str, threads: int) -> None:
        self._precision = precision
        self._suppression = tail.nms_rules
        self._extras = tail.extras
        self._session = open_session(tail.graph, threads)
        self._inputs = [
            (
                v.name,
                tail.inputs[v.name],
                static_shape(v.type) or (),
                tensor_dtype_to_np_dtype(v.type.tensor_type.elem_type),
            )
            for v in tail.graph.graph.input
        ]

    def run(self, memory: Mapping[Buffer, NDArray[np.uint8]], query: DetectionParams) -> Result:
        """The frame's detections on the model's canvas, best first."""
        inputs = {}
        for name, buffer, shape, dtype in self._inputs:
            values = memory[buffer][: buffer.size].view(np.float32).reshape(shape)
            # An NMS inside the tail would turn NaN into an empty scene.
            if np.isnan(values).any():
                raise NotFiniteError(self._precision)
            inputs[name] = values.astype(dtype, copy=False)
        boxes, scores, *extras = self._session.run(inputs)
        return postprocess(
            boxes, scores, query, self._suppression, self._precision, dict(zip(self._extras, extras, strict=True))
        )
