"""Where and how PyTorch computes, and the trial that a rung must pass."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jsk_dl_perception.engines.base import EngineOptions
from jsk_dl_perception.errors import BackendError, GpuUnavailableError, one_line

# A share of each tensor's length. FP16 is off by about a thousandth, and a broken stack by far more.
_TOLERANCE = 0.01
_TENSOR_CORES = (7, 0)


@dataclass(frozen=True)
class Rung:
    """`name` is that of the same rung in inference."""

    name: str
    device: torch.device

    @property
    def is_mixed(self) -> bool:
        """Whether convolutions run in FP16."""
        return self.name.endswith("fp16")

    def autocast(self) -> torch.autocast:
        """The context for a forward pass."""
        return torch.autocast(self.device.type, torch.float16, enabled=self.is_mixed)


CPU = Rung("cpu", torch.device("cpu"))


def build_facts() -> dict[str, Any]:
    """What this PyTorch was built for. The question does not start CUDA."""
    flags = getattr(torch._C, "_cuda_getArchFlags", str)() or ""
    return {"version": str(torch.__version__), "cuda": torch.version.cuda or "", "architectures": flags.split()}


def choose(device: str, options: EngineOptions) -> Rung:
    """Start the device. Raises GpuUnavailableError if no rung on it can work."""
    if device == "cpu":
        return CPU
    try:
        # This comes first, since a build for the CPU has a clear error for it.
        capability = torch.cuda.get_device_capability(device)
        torch.cuda.set_device(device)
    except Exception as error:
        raise GpuUnavailableError(f"PyTorch cannot start CUDA: {one_line(error)}", stack=True) from None
    # Timing each new size would cost seconds, and could choose differently when a run is resumed.
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.enabled = options.use_cudnn
    mixed = options.precision == "fp16" or (options.precision == "auto" and capability >= _TENSOR_CORES)
    return Rung(EngineOptions("fp16" if mixed else "fp32", options.use_cudnn).rung, torch.device(device))


def check(rung: Rung) -> None:
    """Raise BackendError unless two convolutions and their gradients come out as on the CPU."""
    try:
        pairs = zip(_convolve(rung), _convolve(CPU), strict=True)
        error = float(torch.stack([(found - expected).norm() / expected.norm() for found, expected in pairs]).max())
        if not error <= _TOLERANCE:
            raise ArithmeticError(f"it differs from the CPU's by {error:.0%}")
    except Exception as error:
        raise BackendError(f"a test convolution failed on {rung.name}: {one_line(error)}", stack=True) from None


def _convolve(rung: Rung) -> list[Tensor]:
    random = torch.Generator().manual_seed(0)
    shapes = [(2, 8, 16, 16), (32, 8, 3, 3), (32,), (32,), (16, 32, 3, 3)]
    inputs = [torch.randn(shape, generator=random).to(rung.device).requires_grad_() for shape in shapes]
    x, first, scale, bias, second = inputs
    with rung.autocast():
        hidden = functional.conv2d(x.contiguous(memory_format=torch.channels_last), first, padding=1)
        y = functional.conv2d(functional.batch_norm(hidden, None, None, scale, bias, training=True).tanh(), second)
    gradients = torch.autograd.grad(y.float().square().mean(), inputs)
    return [each.detach().float().cpu() for each in (y, *gradients)]
