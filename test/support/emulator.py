"""Runs a plan's real kernels on the CPU, compiled by g++, in the plan's own memory layout."""

import ctypes
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from jsk_dl_perception.engines.cuda.compiler import compile_model
from jsk_dl_perception.engines.cuda.convolutions import PRECOMPILED
from jsk_dl_perception.engines.cuda.memory import plan_memory
from jsk_dl_perception.engines.cuda.plan import ACTIVATIONS, Convolution
from jsk_dl_perception.engines.cuda.program import kernel_file
from jsk_dl_perception.engines.cuda.request import read_result, write_request
from jsk_dl_perception.engines.cuda.tail import TailRunner


def aligned(size):
    # 0xff is NaN in both precisions, so a value that is read before it is written spoils the result.
    raw = np.full(size + 256, 0xFF, np.uint8)
    return raw[-raw.ctypes.data % 256 :][:size]


class EmulatedRunner:
    """With `use_cudnn`, NumPy does the convolutions that cuDNN would; without, our own kernel does."""

    def __init__(self, model, precision="fp32", use_cudnn=True):
        if not shutil.which("g++"):
            pytest.skip("g++ is needed to run kernels without a GPU")
        self.canvas, self.precision = model.canvas, precision
        self.plan = plan = compile_model(model, precision, PRECOMPILED if use_cudnn else ACTIVATIONS)
        self.steps = [s.as_launch() if isinstance(s, Convolution) and not use_cudnn else s for s in plan.steps]
        arena = plan_memory(plan)
        block = aligned(arena.size)
        self.memory = {buffer: block[offset : offset + buffer.size] for buffer, offset in arena.offsets.items()}
        for buffer in (buffer for step in plan.steps for buffer in step.buffers):
            if buffer.on_host:
                self.memory[buffer] = aligned(buffer.size)
            elif buffer.data is not None:
                self.memory[buffer][:] = buffer.data.reshape(-1).view(np.uint8)
        self.tail = TailRunner(plan.tail, precision, 1) if plan.tail else None
        self.library = self.build()

    def build(self):
        source = Path(__file__).with_name("cuda_on_cpu.h").read_text()
        source += self.plan.source.replace(kernel_file("half.cuh"), "")
        launches = {step.kernel: step for step in self.steps if not isinstance(step, Convolution)}
        for name, step in launches.items():
            arguments = ", ".join(f"a[{index}]" for index in range(len(step.buffers) + len(step.scalars)))
            barriers = str(name in ("convolve", "multiply", "suppress")).lower()
            source += (
                f'extern "C" void run_{name}(int blocks, int block, Argument* a) '
                f"{{ run_grid(blocks, block, {barriers}, [=] {{ {name}({arguments}); }}); }}\n"
            )
        with tempfile.TemporaryDirectory() as folder:
            # Hidden and static symbols keep one library's kernels and state apart from another's.
            flags = [
                "-std=c++17",
                "-O1",
                "-shared",
                "-fPIC",
                "-fno-strict-aliasing",
                "-fno-gnu-unique",
                "-Wl,-Bsymbolic",
            ]
            subprocess.run(
                ["g++", *flags, "-x", "c++", "-", "-o", f"{folder}/plan.so"], input=source.encode(), check=True
            )
            return ctypes.CDLL(f"{folder}/plan.so")

    def run(self, frame, query):
        pixels = np.ascontiguousarray(frame.pixels)
        write_request(self.memory[self.plan.request], pixels.ctypes.data, frame, self.canvas, query)
        for step in self.steps:
            if isinstance(step, Convolution):
                self.convolve(step)
            else:
                # Two warps exercise the same code as sixteen, in an eighth of the time.
                self.launch(replace(step, block=64) if step.kernel == "suppress" else step)
        if self.tail:
            return self.tail.run(self.memory, query)
        return read_result(self.memory[self.plan.result], self.precision)

    def launch(self, step):
        scalars = [int(np.float32(v).view(np.uint32)) if isinstance(v, float) else v for v in step.scalars]
        arguments = np.array([self.memory[buffer].ctypes.data for buffer in step.buffers] + scalars, np.int64)
        getattr(self.library, f"run_{step.kernel}")(step.blocks, step.block, ctypes.c_void_p(arguments.ctypes.data))

    def convolve(self, step):
        shape = step.shape
        source, weights, bias, target = (self.memory[buffer].view(buffer.dtype) for buffer in step.buffers)
        (channels, height, width), (top, left, bottom, right) = shape.source, shape.pads
        image = np.pad(source.astype("f4").reshape(height, width, channels), ((top, bottom), (left, right), (0, 0)))
        reach = [(taps - 1) * gap + 1 for taps, gap in zip(shape.taps, shape.dilations, strict=True)]
        windows = np.lib.stride_tricks.sliding_window_view(image, reach, (0, 1))
        windows = windows[:: shape.strides[0], :: shape.strides[1], :, :: shape.dilations[0], :: shape.dilations[1]]
        result = np.tensordot(windows, weights.astype("f4").reshape(-1, *shape.taps, channels), ([3, 4, 2], [1, 2, 3]))
        result += bias * shape.biased
        below_zero = {"linear": 1, "relu": 0, "leaky": shape.slope}
        if shape.activation == "silu":
            target[:] = (result * (1 + np.tanh(result / 2)) / 2).ravel()
        else:
            target[:] = np.where(result < 0, result * below_zero[shape.activation], result).ravel()
