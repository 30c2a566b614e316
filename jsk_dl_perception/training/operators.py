"""The ONNX operators that the package's own graphs have, in PyTorch and for a batch.

Those graphs take one frame. A tensor of four axes has the batch as its first, and any other gets one put in front.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# The gradient of a box that no object uses is 0 times this power, which must not be infinite.
_LARGEST_EXPONENT = 20


def _axis(tensor: Tensor, axis: int) -> int:
    return axis + (tensor.ndim != 4)


def _convolve(x: Tensor, kernel: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    strides = given.get("strides", [1, 1])
    pads = given.get("pads", [0] * 4)
    if x.is_cpu and kernel.shape[2:] == (1, 1) and not any(pads) and strides != [1, 1]:
        # With few channels, the gradient of such a strided one corrupts the heap in PyTorch 2.13's oneDNN.
        x = x[:, :, :: strides[0], :: strides[1]]
        strides = [1, 1]
    return functional.conv2d(x, kernel, bias, strides, pads[:2], groups=given.get("group", 1))


def _max_pool(x: Tensor, kernel_shape: list[int], strides: list[int], pads: list[int]) -> Tensor:
    near, _, far, _ = pads
    size = kernel_shape[0]
    stride = strides[0]
    # PyTorch pads both ends alike. Darknet pads the far end more, though a window seldom reaches that.
    alike = all((side + near + far - size) // stride == (side + 2 * near - size) // stride for side in x.shape[2:])
    if alike and near <= size // 2:
        return functional.max_pool2d(x, size, stride, near)
    return functional.max_pool2d(functional.pad(x, [near, far] * 2, value=-math.inf), size, stride)


def _reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    result = x.reshape(len(x), *shape[len(shape) == 4 :])
    # Rows are what a head decodes, which FP16 is too coarse for.
    return result.float() if len(shape) == 2 else result


def _transpose(x: Tensor, perm: Sequence[int]) -> Tensor:
    return x.permute(*perm) if x.ndim == 4 else x.permute(0, *(axis + 1 for axis in perm))


def _slice(x: Tensor, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int]) -> Tensor:
    return x.narrow(_axis(x, axes[0]), starts[0], ends[0] - starts[0])


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Cast": lambda x, to: x.float(),
    "Concat": lambda *parts, axis: torch.cat(parts, _axis(parts[0], axis)) if len(parts) > 1 else parts[0],
    "Conv": _convolve,
    "Div": torch.div,
    "Exp": lambda x: x.clamp(max=_LARGEST_EXPONENT).exp(),
    "Floor": torch.floor,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "Identity": lambda x: x,
    "LeakyRelu": lambda x, alpha: functional.leaky_relu(x, alpha),
    "MaxPool": _max_pool,
    "Mish": functional.mish,
    "Mul": torch.mul,
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Resize": lambda x, _, scales, **__: functional.interpolate(x, scale_factor=tuple(scales[2:])),
    # In FP16 it would round to 1, and lose its gradient.
    "Sigmoid": lambda x: x.float().sigmoid(),
    "Slice": _slice,
    "Softmax": lambda x, axis: x.softmax(_axis(x, axis)),
    "Sub": torch.sub,
    "Swish": functional.silu,
    "Tanh": torch.tanh,
    "Transpose": _transpose,
}
#: These take a tensor, and then lists of numbers.
TAKE_LISTS = ("Reshape", "Resize", "Slice")
