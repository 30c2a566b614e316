"""The host's side of the structs in kernels/request.cuh."""

import struct
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError, Result, result_dtype
from jsk_dl_perception.engines.cuda.compiler.plan import Buffer, Plan
from jsk_dl_perception.images.encodings import LAYOUTS, Frame
from jsk_dl_perception.images.preprocess import Canvas, fit_to_canvas
from jsk_dl_perception.settings import MAX_DETECTIONS

_REQUEST = struct.Struct("=Q2d11i2f2i12x")
_RESULT = struct.Struct("=2i")
_DETECTION = result_dtype({})
RESULT_BYTES = _RESULT.size + MAX_DETECTIONS * _DETECTION.itemsize


def request_bytes(class_count: int) -> int:
    """The size of a request to a model with this many classes."""
    return _REQUEST.size + class_count


def write_request(
    target: NDArray[np.uint8], address: int, frame: Frame, canvas: Canvas, query: DetectionParams
) -> None:
    """Fill in a request for a frame whose packed pixels are at `address` on the device."""
    placement = fit_to_canvas(frame.size, canvas)
    channels, rgb = LAYOUTS[frame.layout]
    _REQUEST.pack_into(
        target.data,
        0,
        address,
        # Through the reciprocal, as OpenCV does it.
        *(1 / (fitted / source) for fitted, source in zip(placement.size, frame.size, strict=True)),
        *frame.size,
        channels,
        *(rgb if canvas.channels == "rgb" else rgb[::-1]),
        *placement.offset,
        *placement.size,
        canvas.pad,
        query.score_thresh,
        query.nms_thresh,
        min(query.max_detections, MAX_DETECTIONS),
        query.multi_label,
    )
    target[_REQUEST.size :] = query.wanted(len(target) - _REQUEST.size)


def read_result(plan: Plan, host: Mapping[Buffer, NDArray[np.uint8]], frame: int, precision: str) -> Result:
    """Return a copy of what the gather kernels wrote to host memory for one frame of a batch."""
    memory = host[plan.result].data
    start = frame * plan.result.step
    count, not_finite = _RESULT.unpack_from(memory, start)
    if not_finite:
        raise NotFiniteError(precision)
    detections = np.frombuffer(memory, _DETECTION, count, start + _RESULT.size)
    if not plan.extras:
        return detections.copy()
    result = np.empty(count, plan.result_dtype)
    result[list(_DETECTION.names or ())] = detections
    for name, buffer in plan.extras.items():
        field = result[name]
        field[:] = np.frombuffer(host[buffer].data, np.float32, field.size, frame * buffer.step).reshape(field.shape)
        if not np.isfinite(field).all():
            raise NotFiniteError(precision)
    return result
