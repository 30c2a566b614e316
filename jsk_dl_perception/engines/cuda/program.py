"""A plan while it is being written: it puts formulas into memory, and collects the kernels and steps for that."""

import math
from importlib.resources import files

import numpy as np

from .formulas import Code, Tensor, in_memory, unravel
from .plan import BLOCK, Buffer, Convolution, Launch, padded

KERNEL_FILES = (
    "half.cuh",
    "values.cuh",
    "map.cuh",
    "request.cuh",
    "paint.cu",
    "convolve.cu",
    "multiply.cu",
    "select.cu",
)
NVRTC_OPTIONS = ("--std=c++17",)
_C_TYPES = {"float16": "half_t", "float32": "float", "uint8": "unsigned char"}


def kernel_file(name: str) -> str:
    """The text of one file of kernels/."""
    return (files(__package__) / "kernels" / name).read_text()


class Program:
    """The steps so far, and the generated kernels that they launch."""

    def __init__(self, precision: str) -> None:
        self.dtype = np.dtype(np.float16 if precision == "fp16" else np.float32)
        self.steps: list[Launch | Convolution] = []
        # By their code, so that layers of one shape share a kernel.
        self._kernels: dict[str, str] = {}

    def source(self) -> str:
        """The CUDA source of every kernel that the steps launch."""
        half, *others = map(kernel_file, KERNEL_FILES)
        generated = (f'extern "C" __global__ void {name}{code}' for code, name in self._kernels.items())
        return "\n".join([half, f"typedef {_C_TYPES[self.dtype.name]} feature_t;", *others, *generated])

    def new_map(self, channels: int, height: int, width: int) -> Buffer:
        """A buffer for a feature map."""
        return Buffer(self.dtype, padded(channels) * height * width)

    def store_map(self, tensor: Tensor) -> Buffer:
        """Have a tensor [1, C, H, W] in memory as a feature map, from where its later readers take it too."""
        if tensor.feature_map and tensor.feature_map.dtype == self.dtype:
            return tensor.feature_map
        _, channels, height, width = tensor.shape
        code, buffer = Code(), self.new_map(channels, height, width)
        value = code.read(tensor, ("0", "c", "y", "x"), tensor.wide)
        kernel = f"map_{'groups' if tensor.wide else 'channels'}<{channels}, {height}, {width}>"
        self._launch(kernel, "int c, int y, int x", code, value, buffer, buffer.count // 8)
        vars(tensor).update(vars(in_memory(buffer, tensor.shape, True)))
        return buffer

    def store_flat(self, tensor: Tensor, on_host: bool = False) -> Buffer:
        """Write a tensor to memory as row-major float32."""
        if tensor.flat and not on_host:
            return tensor.flat
        code, buffer = Code(), Buffer(np.dtype(np.float32), math.prod(tensor.shape), on_host=on_host)
        value = code.read(tensor, unravel("i", tensor.shape))
        self._launch(f"map_flat<{buffer.count}>", "int i", code, value, buffer, buffer.count)
        if not on_host:
            computed, stored = tensor.formula, in_memory(buffer, tensor.shape, False).formula
            # Earlier readers may still ask for eight channels at once, which are not neighbours in this layout.
            tensor.formula = lambda code, index, wide: (computed if wide else stored)(code, index, wide)
            tensor.cost, tensor.flat = 1, buffer
        return buffer

    def _launch(self, template: str, index: str, code: Code, value: str, target: Buffer, threads: int) -> None:
        arguments = [f"{_C_TYPES[target.dtype.name]}* __restrict__ target"]
        arguments += [f"const {_C_TYPES[b.dtype.name]}* __restrict__ {code.pointer(b)}" for b in code.buffers]
        lines = [f"({', '.join(arguments)}) {{", f"  {template}(target, [=]({index}) {{", *code.lines]
        text = "\n".join([*lines, f"    return {value};", "  });", "}\n"])
        name = self._kernels.setdefault(text, f"formula_{len(self._kernels)}")
        self.steps.append(Launch(name, (target, *code.buffers), -(-threads // BLOCK)))
