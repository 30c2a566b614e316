"""Build dense convolutions with cuDNN's frontend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jsk_dl_perception.engines.cuda.compiler.plan import Activation, ConvolutionSpec
from jsk_dl_perception.engines.cuda.runtime.libraries import import_frontend


@dataclass(frozen=True)
class CudnnPlan:
    """A convolution that is ready to run."""

    #: Takes the addresses of the input, the weights, the bias and the output, and then that of a workspace.
    run: Callable[[Sequence[int], int], None]
    workspace_size: int


class Cudnn:
    """The process's one cuDNN handle, which only the loading thread may use."""

    def __init__(self, stream: int) -> None:
        self._cudnn = import_frontend()
        self._handle = self._cudnn.create_handle()
        self._cudnn.set_stream(handle=self._handle, stream=stream)
        version = self._cudnn.backend_version()
        self.version = f"{version // 10000}.{version // 100 % 100}"

    def build(self, spec: ConvolutionSpec, precision: str) -> CudnnPlan | None:
        """Return a plan for the convolution, or None if cuDNN has none."""
        cudnn = self._cudnn
        handle = self._handle
        graph = cudnn.pygraph(
            handle=handle,
            io_data_type=cudnn.data_type.HALF if precision == "fp16" else cudnn.data_type.FLOAT,
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
        )
        image = graph.tensor(**_nhwc_layout(1, *spec.input))
        weights = graph.tensor(**_nhwc_layout(spec.output.channels, spec.input.channels, *spec.kernel_size))
        bias = graph.tensor(**_nhwc_layout(1, spec.output.channels, 1, 1)) if spec.has_bias else None
        output = graph.conv_fprop(
            image=image,
            weight=weights,
            pre_padding=list(spec.pads[:2]),
            post_padding=list(spec.pads[2:]),
            stride=list(spec.strides),
            dilation=list(spec.dilations),
        )
        if bias is not None:
            output = graph.bias(input=output, bias=bias)
        if spec.activation is Activation.RELU:
            output = graph.relu(input=output)
        layout = _nhwc_layout(1, *spec.output)
        output.set_output(True).set_dim(layout["dim"]).set_stride(layout["stride"])
        if not self._choose_kernel(graph, precision):
            return None

        def run(addresses: Sequence[int], workspace: int) -> None:
            pairs = zip((image, weights, bias, output), addresses, strict=True)
            tensors = {tensor: address for tensor, address in pairs if tensor is not None}
            graph.execute(tensors, workspace, handle=handle)

        return CudnnPlan(run, graph.get_workspace_size())

    def _choose_kernel(self, graph: Any, precision: str) -> bool:
        """Have cuDNN's heuristics pick a deterministic, precompiled kernel. Return whether there is one."""
        cudnn = self._cudnn
        unwanted = [cudnn.numerical_note.NONDETERMINISTIC]
        if precision == "fp32":
            # On FP32 data tensor cores round to TF32, which is no more exact than FP16.
            unwanted.append(cudnn.numerical_note.TENSOR_CORE)
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes(unwanted)
            graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
            graph.check_support()
            graph.build_plans()
        except cudnn.cudnnGraphNotSupportedError:
            return False
        return True


def _nhwc_layout(count: int, channels: int, height: int, width: int) -> dict[str, list[int]]:
    """Return the arguments that describe an NHWC tensor to cuDNN, which lists the axes as NCHW."""
    return {
        "dim": [count, channels, height, width],
        "stride": [height * width * channels, 1, width * channels, channels],
    }
