"""The host's side of the structs in kernels/request.cuh."""

import struct

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.base import COLUMNS, DetectionParams, NotFiniteError, Rows
from jsk_dl_perception.images.encodings import LAYOUTS, Frame
from jsk_dl_perception.images.preprocess import Canvas, fit_to_canvas
from jsk_dl_perception.settings import MAX_DETECTIONS

_REQUEST = struct.Struct("=Q2d11i2f2i12x")
_RESULT = struct.Struct("=2i")
RESULT_BYTES = _RESULT.size + MAX_DETECTIONS * COLUMNS * 4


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


def read_result(source: NDArray[np.uint8], precision: str) -> Rows:
    """A copy of the detections that the kernels wrote."""
    count, not_finite = _RESULT.unpack_from(source.data)
    if not_finite:
        raise NotFiniteError(precision)
    return np.frombuffer(source.data, np.float32, count * COLUMNS, _RESULT.size).reshape(-1, COLUMNS).copy()
