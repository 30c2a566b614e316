"""Simplify a graph before it is lowered, and write as convolutions the layers that run fastest as such."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from jsk_dl_perception.engines.cuda.compiler.decomposition import decompose_attention, decompose_einsum
from jsk_dl_perception.engines.cuda.compiler.fusion import fold_batch_norm
from jsk_dl_perception.engines.cuda.compiler.plan import ceil_div
from jsk_dl_perception.graph.folding import fold_constants
from jsk_dl_perception.graph.ir import STANDARD_DOMAINS, Graph, attributes
from jsk_dl_perception.graph.regions import ROI_ALIGN, ROI_MAX_POOL, region_operator

# From this opset on, Slice takes its bounds as inputs.
_SLICE_INPUTS_OPSET = 10
_DECOMPOSITIONS = {"Attention": decompose_attention, "Einsum": decompose_einsum}


def simplify(graph: Graph) -> Graph:
    """Return the graph as the lowerings want it. Its inputs must have fixed shapes."""
    graph = fold_constants(graph)
    rewriter = _Rewriter(graph)
    for node in graph.nodes:
        rewriter.add(node)
    if rewriter.has_changed:
        # This infers the shapes of the new tensors, and drops the nodes that have lost their readers.
        graph = fold_constants(rewriter.graph)
    return fold_batch_norm(graph)


class _Rewriter:
    """Builds the rewritten `graph` from the nodes of a folded one, which are added in their order."""

    def __init__(self, original: Graph) -> None:
        self.graph = replace(original, nodes=[], constants=dict(original.constants))
        self.has_changed = False
        # What has been computed from pooled regions.
        self._per_region: set[str] = set()
        # For a matrix with a row for each region, the feature maps [regions, C, H, W] of which it is the flat form.
        self._maps: dict[str, tuple[str, tuple[int, ...]]] = {}

    def add(self, node: NodeProto) -> None:
        """Append a node, or others that compute the same."""
        if region_operator(node) in (ROI_ALIGN, ROI_MAX_POOL) or not self._per_region.isdisjoint(node.input):
            self._per_region.update(node.output)
        if self._rewrite(node):
            self.has_changed = True
        else:
            self.graph.nodes.append(node)

    def _rewrite(self, node: NodeProto) -> bool:
        input_shape = self.graph.shape(node.input[0]) if node.input else None
        output_shape = self.graph.shape(node.output[0])
        if input_shape is None or output_shape is None:
            return False
        if node.op_type in _DECOMPOSITIONS and node.domain in STANDARD_DOMAINS:
            result = _DECOMPOSITIONS[node.op_type](self.graph, node, partial(self._op, node))
            if result:
                # The last of the new nodes yields it.
                self.graph.nodes[-1].output[0] = node.output[0]
            return bool(result)
        has_constant_weights = all(name in self.graph.constants for name in node.input[1:] if name)
        if node.op_type == "ConvTranspose" and has_constant_weights and len(input_shape) == 4:
            return self._rewrite_transposed_convolution(node, input_shape, output_shape)
        if node.input[0] not in self._per_region or len(output_shape) != 2:
            return False
        if node.op_type == "Gemm" and has_constant_weights:
            return self._rewrite_fully_connected(node, input_shape, output_shape)
        if node.op_type == "Relu" and node.input[0] in self._maps:
            maps, shape = self._maps[node.input[0]]
            self._flatten(self._op(node, "Relu", maps), shape, node)
            return True
        if node.op_type in ("Flatten", "Identity", "Reshape") and input_shape[:1] == output_shape[:1]:
            if len(input_shape) == 4:
                self._maps[node.output[0]] = (node.input[0], input_shape)
            elif node.input[0] in self._maps:
                self._maps[node.output[0]] = self._maps[node.input[0]]
        return False

    def _rewrite_fully_connected(
        self, node: NodeProto, input_shape: tuple[int, ...], output_shape: tuple[int, ...]
    ) -> bool:
        """Write a head's Gemm as a convolution whose filters cover a region. A matrix product would stay in FP32."""
        settings = attributes(node)
        regions, filters = output_shape
        weights = self.graph.constants[node.input[1]]
        bias = self.graph.constants[node.input[2]] if any(node.input[2:]) else np.zeros(filters, weights.dtype)
        is_plain = not settings.get("transA") and settings.get("alpha", 1) == settings.get("beta", 1) == 1
        if not is_plain or bias.shape not in ((filters,), (1, filters)):
            return False
        if node.input[0] in self._maps:
            maps, shape = self._maps[node.input[0]]
        else:
            shape = (*input_shape, 1, 1)
            maps = self._op(node, "Reshape", node.input[0], np.array(shape))
        weights = (weights if settings.get("transB") else weights.T).reshape(filters, *shape[1:])
        self._flatten(self._op(node, "Conv", maps, weights, bias.ravel()), (regions, filters, 1, 1), node)
        return True

    def _flatten(self, maps: str, shape: tuple[int, ...], node: NodeProto) -> None:
        """Make the flat form of feature maps a node's output."""
        self._maps[node.output[0]] = (maps, shape)
        self.graph.nodes.append(helper.make_node("Flatten", [maps], node.output))

    def _rewrite_transposed_convolution(
        self, node: NodeProto, input_shape: tuple[int, ...], output_shape: tuple[int, ...]
    ) -> bool:
        """Write a ConvTranspose as a convolution with filters for each pixel of a stride's square, and a shuffle."""
        settings = attributes(node)
        stride, other_stride = settings.get("strides", (1, 1))
        is_plain = settings.get("group", 1) == 1 and set(settings.get("dilations", [1])) == {1}
        has_own_pads = settings.get("auto_pad", "NOTSET") in ("NOTSET", "VALID") and "output_shape" not in settings
        if not is_plain or not has_own_pads or stride != other_stride or self.graph.opset < _SLICE_INPUTS_OPSET:
            return False

        weights = _subpixel_weights(self.graph.constants[node.input[1]], stride)
        bias = [np.tile(self.graph.constants[name], stride * stride) for name in node.input[2:] if name]
        starts = np.array(settings.get("pads", (0, 0))[:2])
        ends = starts + output_shape[2:]
        sizes = np.array([ceil_div(end, stride) for end in ends])
        pads = [*np.subtract(weights.shape[2:], 1).tolist(), *np.maximum(sizes - input_shape[2:], 0).tolist()]
        result = self._op(node, "Conv", node.input[0], weights, *bias, pads=pads)
        result = self._op(node, "DepthToSpace", result, blocksize=stride)
        result = self._op(node, "Slice", result, starts, ends, np.array([2, 3]))
        self.graph.nodes.append(helper.make_node("Identity", [result], node.output))
        return True

    def _op(self, replaced: NodeProto, op_type: str, *inputs: str | NDArray[Any], **settings: Any) -> str:
        """Add one of the nodes that replace another, and return its output. An input is a name or a constant."""
        output = f"{replaced.output[0]}/jsk_dl/{op_type}{len(self.graph.nodes)}"
        names = []
        for position, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{output}/{position}")
            if not isinstance(value, str):
                self.graph.constants[names[-1]] = value
        self.graph.nodes.append(helper.make_node(op_type, names, [output], **settings))
        return output


def _subpixel_weights(weights: NDArray[Any], stride: int) -> NDArray[Any]:
    """Turn a ConvTranspose's weights into a convolution's, with filters in the order that DepthToSpace reads."""
    channels, filters, height, width = weights.shape
    padded = np.pad(weights, ((0, 0), (0, 0), (0, -height % stride), (0, -width % stride)))
    rows = ceil_div(height, stride)
    columns = ceil_div(width, stride)
    taps = padded.reshape(channels, filters, rows, stride, columns, stride)[:, :, ::-1, :, ::-1]
    return taps.transpose(3, 5, 1, 0, 2, 4).reshape(stride * stride * filters, channels, rows, columns)
