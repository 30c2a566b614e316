"""A plan while it is being written: it puts formulas into memory, and collects the kernels and steps for that."""

import math

import numpy as np

from jsk_dl_perception.engines.cuda.compiler.formulas import Code, Tensor, in_memory, unravel
from jsk_dl_perception.engines.cuda.compiler.plan import BLOCK, MOST_PARTS, Buffer, Launch, Part, Step, padded
from jsk_dl_perception.engines.cuda.compiler.sources import C_TYPES, plan_source


class Program:
    """The steps so far, and the generated kernels that they launch."""

    def __init__(self, precision: str) -> None:
        self.dtype = np.dtype(np.float16 if precision == "fp16" else np.float32)
        self.steps: list[Step] = []
        # By their code, so that layers of one shape share a kernel.
        self._kernels: dict[str, str] = {}

    def source(self) -> str:
        """The CUDA source of every kernel that the steps launch."""
        return plan_source(self.dtype.name, {name: code for code, name in self._kernels.items()})

    def new_map(self, channels: int, height: int, width: int) -> Buffer:
        """A buffer for a feature map."""
        return Buffer(self.dtype, padded(channels) * height * width)

    def store_map(self, tensor: Tensor) -> Buffer:
        """Have a tensor [1, C, H, W] in memory as a feature map, from where its later readers take it too."""
        if tensor.feature_map and tensor.feature_map.dtype == self.dtype:
            return tensor.feature_map
        _, channels, height, width = tensor.shape
        code = Code()
        buffer = self.new_map(channels, height, width)
        value = code.read(tensor, ("0", "c", "y", "x"), tensor.wide)
        kernel = f"map_{'groups' if tensor.wide else 'channels'}<{channels}, {height}, {width}>"
        self._launch(kernel, "int c, int y, int x", code, value, buffer, buffer.count // 8)
        vars(tensor).update(vars(in_memory(buffer, tensor.shape, True)))
        return buffer

    def parts_of(self, tensor: Tensor) -> tuple[Part, ...]:
        """Where a convolution of ours can read a tensor as it lies now, if anywhere."""
        usable = len(tensor.parts) <= MOST_PARTS and all(part.buffer.dtype == self.dtype for part in tensor.parts)
        return tensor.parts if usable else ()

    def store_flat(self, tensor: Tensor, on_host: bool = False) -> Buffer:
        """Write a tensor to memory as row-major float32."""
        if tensor.flat and not on_host:
            return tensor.flat
        code = Code()
        buffer = Buffer(np.dtype(np.float32), math.prod(tensor.shape), on_host=on_host)
        value = code.read(tensor, unravel("i", tensor.shape))
        self._launch(f"map_flat<{buffer.count}>", "int i", code, value, buffer, buffer.count)
        if not on_host:
            computed = tensor.formula
            stored = in_memory(buffer, tensor.shape, False).formula
            # Earlier readers may still ask for eight channels at once, which are not neighbours in this layout.
            tensor.formula = lambda code, index, wide: (computed if wide else stored)(code, index, wide)
            tensor.cost = 1
            tensor.flat = buffer
        return buffer

    def _launch(self, template: str, index: str, code: Code, value: str, target: Buffer, threads: int) -> None:
        kinds = {"target": C_TYPES[target.dtype.name]}
        kinds |= {code.pointer(buffer): f"const {C_TYPES[buffer.dtype.name]}" for buffer in code.buffers}
        lines = [f"({', '.join(f'Frames<{kind}> each_{name}' for name, kind in kinds.items())}) {{"]
        lines += [f"  {kind}* __restrict__ {name} = each_{name};" for name, kind in kinds.items()]
        lines += [f"  {template}(target, [=]({index}) {{", *code.lines]
        text = "\n".join([*lines, f"    return {value};", "  });", "}\n"])
        name = self._kernels.setdefault(text, f"formula_{len(self._kernels)}")
        self.steps.append(Launch(name, (target, *code.buffers), -(-threads // BLOCK)))
