"""The host's side of the kernels' C structs: a frame's request, its result, and the arguments of each launch."""

import math
import struct
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError, Result, result_dtype
from jsk_dl_perception.engines.cuda.compiler.hardware import TILE_BLOCK_SIZE, Tile
from jsk_dl_perception.engines.cuda.compiler.plan import (
    BLOCK_SIZE,
    MAX_SLICES,
    PLAIN_TILE,
    Activation,
    Buffer,
    ChannelSlice,
    Convolution,
    GpuOutputs,
    Step,
    ceil_div,
)
from jsk_dl_perception.images.encodings import LAYOUTS, Frame
from jsk_dl_perception.images.preprocess import Canvas, fit_to_canvas
from jsk_dl_perception.settings import MAX_DETECTIONS

#: The address of each buffer's first copy.
Addresses = Mapping[Buffer, int]
#: The bytes of each host buffer.
HostMemory = Mapping[Buffer, NDArray[np.uint8]]

# kernels/request.cuh
_REQUEST = struct.Struct("=Q2d11i2f2i12x")
_RESULT = struct.Struct("=2i")
_DETECTION = result_dtype({})
RESULT_BYTES = _RESULT.size + MAX_DETECTIONS * _DETECTION.itemsize
# kernels/values.cuh
_BATCHED = struct.Struct("=Qq")
# kernels/im2col.cuh
_CHANNEL_SLICE = struct.Struct("=Qq3i4x")
_FAST_DIVISOR = struct.Struct("=Ii")
_CONVOLUTION_NUMBERS = struct.Struct("=16i2f")
# It ends after every channel, so it is never chosen, and its pitch of 0 turns a residual off.
_NO_SLICE = _CHANNEL_SLICE.pack(0, 0, 2**31 - 1, 0, 0)


def request_bytes(class_count: int) -> int:
    """Return the size of a request to a model with this many classes."""
    return _REQUEST.size + class_count


def write_request(
    target: NDArray[np.uint8], pixels_address: int, frame: Frame, canvas: Canvas, params: DetectionParams
) -> None:
    """Write the request for a frame whose contiguous pixels are at `pixels_address` on the device."""
    transform = fit_to_canvas(frame.size, canvas)
    # Through the reciprocal, as OpenCV does it.
    scales = [1 / (resized / source) for resized, source in zip(transform.size, frame.size, strict=True)]
    channels, rgb_order = LAYOUTS[frame.layout]
    channel_order = rgb_order if canvas.channels == "rgb" else rgb_order[::-1]
    _REQUEST.pack_into(
        target.data,
        0,
        pixels_address,
        *scales,
        *frame.size,
        channels,
        *channel_order,
        *transform.offset,
        *transform.size,
        canvas.pad,
        params.score_thresh,
        params.nms_thresh,
        min(params.max_detections, MAX_DETECTIONS),
        params.multi_label,
    )
    target[_REQUEST.size :] = params.class_mask(len(target) - _REQUEST.size)


def read_result(outputs: GpuOutputs, host: HostMemory, frame_index: int, precision: str) -> Result:
    """Return a copy of what the gather kernels wrote for one frame of a batch.

    Raises NotFiniteError if the network gave NaN or infinity. `precision` is for that error's advice.
    """
    memory = host[outputs.detections].data
    start = frame_index * outputs.detections.batch_stride
    count, not_finite = _RESULT.unpack_from(memory, start)
    if not_finite:
        raise NotFiniteError(precision)
    detections = np.frombuffer(memory, _DETECTION, count, start + _RESULT.size)
    if not outputs.extras:
        return detections.copy()
    result = np.empty(count, outputs.dtype)
    result[list(_DETECTION.names or ())] = detections
    for name, buffer in outputs.extras.items():
        field = result[name]
        values = np.frombuffer(host[buffer].data, np.float32, field.size, frame_index * buffer.batch_stride)
        if not np.isfinite(values).all():
            raise NotFiniteError(precision)
        field[:] = values.reshape(field.shape)
    return result


class KernelCall(NamedTuple):
    """A kernel's launch for one frame. A batch has a row of this many blocks for each frame."""

    kernel: str
    blocks: int
    block_size: int
    #: The bytes of each argument.
    arguments: list[bytes]


def kernel_call(step: Step, addresses: Addresses, tile: Tile | None = None) -> KernelCall:
    """Return the launch that runs a step on our own kernels. A convolution without a tile takes the plain kernel."""
    if not isinstance(step, Convolution):
        buffers = [_pack_buffer(buffer, addresses) for buffer in step.buffers]
        scalars = [struct.pack("=f" if isinstance(value, float) else "=i", value) for value in step.scalars]
        return KernelCall(step.kernel, step.blocks, step.block_size, buffers + scalars)
    arguments = [_pack_convolution(step, addresses)]
    if tile:
        return KernelCall(tile.kernel, tile.blocks(step.spec), TILE_BLOCK_SIZE, arguments)
    filters, height, width = step.spec.output
    blocks = ceil_div(filters, PLAIN_TILE) * ceil_div(height * width, PLAIN_TILE)
    return KernelCall("conv_plain", blocks, BLOCK_SIZE, arguments)


def _pack_convolution(step: Convolution, addresses: Addresses) -> bytes:
    spec = step.spec
    slices = []
    start = 0
    for channel_slice in step.inputs:
        slices.append(_pack_slice(channel_slice, start, addresses))
        start += channel_slice.channels
    numbers = _CONVOLUTION_NUMBERS.pack(
        len(slices),
        *spec.input,
        *spec.output,
        *spec.kernel_size,
        *spec.strides,
        *spec.dilations,
        *spec.pads[:2],
        spec.activation is Activation.SILU,
        1 if spec.activation is Activation.LINEAR else spec.negative_slope,
        6 if spec.activation is Activation.RELU6 else math.inf,
    )
    fields = [
        *slices,
        _NO_SLICE * (MAX_SLICES - len(slices)),
        _pack_slice(step.residual, 0, addresses) if step.residual else _NO_SLICE,
        _pack_buffer(step.output, addresses),
        struct.pack("=2Q", addresses[step.weights], addresses[step.bias]),
        _pack_divisor(spec.input.channels),
        _pack_divisor(spec.kernel_size[1]),
        _pack_divisor(spec.output.width),
        numbers,
    ]
    return b"".join(fields)


def _pack_buffer(buffer: Buffer, addresses: Addresses) -> bytes:
    return _BATCHED.pack(addresses[buffer], buffer.batch_stride)


def _pack_slice(channel_slice: ChannelSlice, start: int, addresses: Addresses) -> bytes:
    """Pack a slice that supplies the channels from `start` on of a convolution's input."""
    buffer = channel_slice.buffer
    address = addresses[buffer] + (channel_slice.first_channel - start) * buffer.dtype.itemsize
    end = start + channel_slice.channels
    return _CHANNEL_SLICE.pack(address, buffer.batch_stride, end, channel_slice.pitch, channel_slice.upsample_shift)


def _pack_divisor(divisor: int) -> bytes:
    """Pack Granlund and Montgomery's multiplier, which is exact for every dividend below 2**31."""
    shift = (divisor - 1).bit_length()
    return _FAST_DIVISOR.pack(ceil_div(1 << (31 + shift), divisor), shift)
