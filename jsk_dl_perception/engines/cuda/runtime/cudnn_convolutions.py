"""Run a plan's convolutions on cuDNN, so that a frame's result never depends on the size of its batch.

cuDNN's plan for a batch is much faster than its plan for one frame run several times, but may add in another order.
So it is used only where it has given exactly the same values.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from jsk_dl_perception.engines.cuda.compiler.plan import ALIGNMENT, Convolution, ConvolutionSpec
from jsk_dl_perception.engines.cuda.compiler.structs import Addresses
from jsk_dl_perception.engines.cuda.runtime.gpu import Cudnn, CudnnPlan, Gpu, allocate
from jsk_dl_perception.engines.cuda.runtime.trial import TrialMemory

# Each plan lengthens a load, so other sizes are put together from these and single frames.
_BATCH_SIZES = (4, 8)
# cuDNN's frontend holds the GIL while it builds a plan. This pause after each lets waiting frames through.
_PAUSE_SECONDS = 0.003


class CudnnConvolutions:
    """cuDNN's plans for some steps. A CUDA graph that has captured them needs this object for as long as it lives."""

    def __init__(self, gpu: Gpu, cudnn: Cudnn, steps: Sequence[Convolution], precision: str) -> None:
        self._gpu = gpu
        self._cudnn = cudnn
        self._precision = precision
        self._steps = {step.spec: step for step in steps}
        # By the frames that they take at once.
        self._plans: dict[int, dict[ConvolutionSpec, CudnnPlan]] = {}
        self._workspaces: dict[int, Any] = {}
        self._keep(1, {spec: plan for spec in self._steps if (plan := self._build(spec))})

    def runs(self, step: Convolution) -> bool:
        """Return whether a step is meant for cuDNN, and cuDNN has a plan for it."""
        return step.for_cudnn and step.spec in self._plans[1]

    def prepare_batch(self, batch_size: int) -> None:
        """Build and check any plans for this many frames. It touches no memory that frames use."""
        # In FP32 cuDNN has every layer, and their plans would triple the time that a fallback takes.
        if batch_size not in _BATCH_SIZES or self._precision != "fp16":
            return
        with suppress(MemoryError):
            plans = {spec: self._batched_plan(self._steps[spec], batch_size) for spec in self._plans[1]}
            self._keep(batch_size, {spec: plan for spec, plan in plans.items() if plan})

    def run(self, step: Convolution, addresses: Addresses, batch_size: int) -> None:
        """Enqueue a step on the loading stream, with the largest plans that fit the batch."""
        done = 0
        while done < batch_size:
            size = max(size for size, plans in self._plans.items() if size <= batch_size - done and step.spec in plans)
            first_frame = [addresses[buffer] + done * buffer.batch_stride for buffer in step.buffers]
            self._plans[size][step.spec].run(first_frame, self._workspaces[size].ptr)
            done += size

    def _build(self, spec: ConvolutionSpec) -> CudnnPlan | None:
        plan = self._cudnn.build(spec, self._precision)
        time.sleep(_PAUSE_SECONDS)
        return plan

    def _keep(self, batch_size: int, plans: dict[ConvolutionSpec, CudnnPlan]) -> None:
        self._workspaces[batch_size] = _allocate_workspace(*plans.values())
        self._plans[batch_size] = plans

    def _batched_plan(self, step: Convolution, batch_size: int) -> CudnnPlan | None:
        """Return a plan for a batch, if there is one that gives each frame what the plan for one frame does."""
        # cuDNN is slow unless each frame follows the last without a gap.
        if any(buffer.batch_stride not in (0, buffer.size) for buffer in step.buffers):
            return None
        batched = self._build(replace(step.spec, images=step.spec.images * batch_size))
        if batched is None:
            return None
        single = self._plans[1][step.spec]
        workspace = _allocate_workspace(single, batched)
        memory = TrialMemory(step, batch_size, self._gpu.loading_stream)
        addresses = [memory.addresses[buffer] for buffer in step.buffers]
        batched.run(addresses, workspace.ptr)
        together = memory.read_output(batch_size)
        single.run(addresses, workspace.ptr)
        alone = memory.read_output(1)
        return batched if np.all(together == alone) else None


def _allocate_workspace(*plans: CudnnPlan) -> Any:
    return allocate(max([ALIGNMENT, *(plan.workspace_size for plan in plans)]))
