"""The host's side of kernels/request.cuh: writing a frame's request, and reading its result."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError
from jsk_dl_perception.engines.cuda.compiler.plan import (
    Buffer,
    GpuOutputs,
    ceil_div,
)
from jsk_dl_perception.engines.results import MASK_WINDOW, Result, mask_byte_count, result_dtype
from jsk_dl_perception.images.encodings import LAYOUTS, Frame
from jsk_dl_perception.images.preprocess import Canvas, fit_to_canvas
from jsk_dl_perception.images.tiles import Crop
from jsk_dl_perception.settings import MAX_DETECTIONS

Bytes = NDArray[np.uint8]
#: The bytes of each host buffer.
HostMemory = Mapping[Buffer, Bytes]

# kernels/request.cuh
_REQUEST = struct.Struct("=2Qq4d12i2f3i8xi")
_MASK_PAGE = struct.Struct("=i")
_RESULT = struct.Struct("=2i")
_DETECTION = result_dtype({})
RESULT_BYTES = _RESULT.size + MAX_DETECTIONS * _DETECTION.itemsize
# kernels/masks.cu
_MASK_WINDOWS = struct.Struct("=i12x")
_WINDOW = np.dtype((np.int32, 4))


class PromptsOnDevice(NamedTuple):
    """Where a frame's prompt embeddings lie, and how many there are."""

    address: int
    rows: int


NO_PROMPTS = PromptsOnDevice(0, 0)


def request_bytes(class_count: int) -> int:
    """Return the size of a request to a model with this many classes."""
    return _REQUEST.size + class_count


def mask_windows_bytes(max_count: int) -> int:
    """Return the size of the `MaskWindows` of this many detections."""
    return _MASK_WINDOWS.size + max_count * _WINDOW.itemsize


def whole_of(frame: Frame) -> Frame:
    """Return the frame that has to be on the device for this one to run."""
    return frame.whole if isinstance(frame, Crop) else frame


def write_request(
    target: Bytes,
    whole_address: int,
    frame: Frame,
    canvas: Canvas,
    params: DetectionParams,
    prompts: PromptsOnDevice = NO_PROMPTS,
) -> None:
    """Write the request for a frame. `whole_of(frame)` lies at `whole_address` on the device, without gaps."""
    transform = fit_to_canvas(frame.size, canvas)
    # Through the reciprocal, as OpenCV does it.
    scales = [1 / factor for factor in transform.resize_factors]
    channels, rgb_order = LAYOUTS[frame.layout]
    channel_order = rgb_order if canvas.channels == "rgb" else rgb_order[::-1]
    row_bytes = whole_of(frame).size[0] * channels
    offset = frame.top * row_bytes + frame.left * channels if isinstance(frame, Crop) else 0
    _REQUEST.pack_into(
        target.data,
        0,
        whole_address + offset,
        *prompts,
        *scales,
        *transform.scale,
        *frame.size,
        channels,
        row_bytes,
        *channel_order,
        *transform.offset,
        *transform.size,
        canvas.pad,
        params.score_thresh,
        params.nms_thresh,
        min(params.max_detections, MAX_DETECTIONS),
        params.multi_label,
        params.agnostic_nms,
        0,
    )
    target[_REQUEST.size :] = params.class_mask(len(target) - _REQUEST.size)


def read_results(
    outputs: GpuOutputs, host: HostMemory, requests: Sequence[Bytes], run: Callable[[], None], precision: str
) -> list[Result]:
    """Return a copy of what the kernels wrote for each frame of a batch.

    `run` runs the batch again from its `requests`, which is needed for each further page that its masks take.
    Raises NotFiniteError if the network gave NaN or infinity. `precision` is for that error's advice.
    """
    frames = range(len(requests))
    rows = [_read_rows(outputs, host, index, precision) for index in frames]
    masks = outputs.masks
    if masks is None:
        return list(map(Result, rows))
    bits = [np.empty(mask_byte_count(each[MASK_WINDOW]), np.uint8) for each in rows]
    page_size = masks.page.size
    try:
        for page in range(ceil_div(max(map(len, bits)), page_size)):
            if page:
                _ask_for_mask_page(requests, page)
                run()
            for index in frames:
                if _MASK_WINDOWS.unpack_from(host[masks.windows].data, index * masks.windows.batch_stride)[0]:
                    raise NotFiniteError(precision)
                part = bits[index][page * page_size :][:page_size]
                part[:] = host[masks.page][index * masks.page.batch_stride :][: len(part)]
    finally:
        _ask_for_mask_page(requests, 0)
    return list(map(Result, rows, bits))


def _ask_for_mask_page(requests: Sequence[Bytes], page: int) -> None:
    for request in requests:
        _MASK_PAGE.pack_into(request.data, _REQUEST.size - _MASK_PAGE.size, page)


def _read_rows(outputs: GpuOutputs, host: HostMemory, frame_index: int, precision: str) -> NDArray[np.void]:
    """Return a copy of one frame's detections, without their masks' bits."""
    memory = host[outputs.detections].data
    start = frame_index * outputs.detections.batch_stride
    count, not_finite = _RESULT.unpack_from(memory, start)
    if not_finite:
        raise NotFiniteError(precision)
    detections = np.frombuffer(memory, _DETECTION, count, start + _RESULT.size)
    if not outputs.extras and not outputs.masks:
        return detections.copy()
    rows = np.empty(count, outputs.dtype)
    for name in _DETECTION.names or ():
        rows[name] = detections[name]
    for name, buffer in outputs.extras.items():
        field = rows[name]
        values = np.frombuffer(host[buffer].data, np.float32, field.size, frame_index * buffer.batch_stride)
        if not np.isfinite(values).all():
            raise NotFiniteError(precision)
        field[:] = values.reshape(field.shape)
    if outputs.masks:
        windows = outputs.masks.windows
        start = frame_index * windows.batch_stride + _MASK_WINDOWS.size
        rows[MASK_WINDOW] = np.frombuffer(host[windows].data, _WINDOW, count, start)
    return rows
