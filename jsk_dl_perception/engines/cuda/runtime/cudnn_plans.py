"""Dense convolutions on cuDNN, through its frontend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jsk_dl_perception.engines.cuda.compiler.plan import ConvolutionShape
from jsk_dl_perception.engines.cuda.runtime.libraries import import_frontend


@dataclass(frozen=True)
class CudnnPlan:
    """A built convolution. `run` takes the addresses of source, weights, bias and target, and of a workspace."""

    run: Callable[[Sequence[int], int], None]
    workspace: int


class Cudnn:
    """The process's one cuDNN handle, which only the loading thread may use."""

    def __init__(self, stream: int) -> None:
        self._cudnn = import_frontend()
        self._handle = self._cudnn.create_handle()
        self._cudnn.set_stream(handle=self._handle, stream=stream)
        version = self._cudnn.backend_version()
        self.version = f"{version // 10000}.{version // 100 % 100}"

    def build(self, shape: ConvolutionShape, precision: str) -> CudnnPlan | None:
        """A plan for the convolution, or None if cuDNN has none."""
        cudnn = self._cudnn
        handle = self._handle
        single = cudnn.data_type.FLOAT
        graph = cudnn.pygraph(
            handle=handle,
            io_data_type=cudnn.data_type.HALF if precision == "fp16" else single,
            intermediate_data_type=single,
            compute_data_type=single,
        )
        source = graph.tensor(**_nhwc(1, *shape.source))
        weights = graph.tensor(**_nhwc(shape.target[0], shape.source[0], *shape.taps))
        bias = graph.tensor(**_nhwc(1, shape.target[0], 1, 1)) if shape.biased else None
        target = graph.conv_fprop(
            image=source,
            weight=weights,
            pre_padding=list(shape.pads[:2]),
            post_padding=list(shape.pads[2:]),
            stride=list(shape.strides),
            dilation=list(shape.dilations),
        )
        if bias is not None:
            target = graph.bias(input=target, bias=bias)
        if shape.activation == "relu":
            target = graph.relu(input=target)
        layout = _nhwc(1, *shape.target)
        target.set_output(True).set_dim(layout["dim"]).set_stride(layout["stride"])

        # On FP32 data tensor cores round to TF32, which is no more exact than FP16.
        unwanted = [cudnn.numerical_note.NONDETERMINISTIC] + [cudnn.numerical_note.TENSOR_CORE] * (precision == "fp32")
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes(unwanted)
            graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
            graph.check_support()
            graph.build_plans()
        except cudnn.cudnnGraphNotSupportedError:
            return None

        def run(addresses: Sequence[int], workspace: int) -> None:
            pairs = zip((source, weights, bias, target), addresses, strict=True)
            graph.execute(
                {tensor: address for tensor, address in pairs if tensor is not None}, workspace, handle=handle
            )

        return CudnnPlan(run, graph.get_workspace_size())


def _nhwc(count: int, channels: int, *sides: int) -> dict[str, list[int]]:
    height, width = sides
    return {
        "dim": [count, channels, height, width],
        "stride": [height * width * channels, 1, width * channels, channels],
    }
