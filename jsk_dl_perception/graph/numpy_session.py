"""Run a graph with ONNX's reference implementation, where ONNX Runtime does not start.

It serves what the GPU engine needs of the CPU: constant folding, trial runs, the self-test, and what follows a network.
The operators that the reference computes one value at a time, wrongly for old opsets, or not at all, are written here.
ONNX finds each by the name of its class.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.inliner import inline_local_functions
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.graph.regions import HALF_PIXEL_OPSET

Array = NDArray[Any]
_SOFTMAX_ON_ONE_AXIS = 13


class NumpySession:
    """A graph that is ready to run without ONNX Runtime. Raises InputError if it cannot be loaded."""

    def __init__(self, graph: onnx.ModelProto, why: str) -> None:
        """`why` says what is wrong with ONNX Runtime."""
        self._what_failed = f"ONNX Runtime does not start ({why}), and NumPy cannot run the model in its place"
        operators = [BatchNormalization, Conv, MaxPool, MaxRoiPool, NonMaxSuppression, RoiAlign, Sigmoid, Softmax]
        try:
            # The reference would not use these operators inside a function.
            inlined = inline_local_functions(graph) if graph.functions else graph
            self._evaluator = ReferenceEvaluator(inlined, new_ops=operators)
        # Its errors have no common base.
        except Exception as error:
            raise InputError(f"{self._what_failed}: {one_line(error)}") from None

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        """Return the graph's outputs, in their order. Raises InputError if it fails."""
        try:
            # Infinity and NaN are results, as they are in ONNX Runtime.
            with np.errstate(all="ignore"):
                return [np.asarray(value) for value in self._evaluator.run(None, dict(inputs))]
        except Exception as error:
            raise InputError(f"{self._what_failed}: {one_line(error)}") from None


class Conv(OpRun):
    """A convolution, as one matrix product for each position in the kernel."""

    def _run(self, image: Array, weights: Array, bias: Array | None = None, **attributes: Any) -> tuple[Array]:
        groups = attributes["group"]
        kernel = weights.shape[2:]
        grouped = weights.astype(np.float32).reshape(groups, len(weights) // groups, weights.shape[1], -1)
        total: Any = 0
        for position, window in enumerate(_windows(image.astype(np.float32), kernel, 0, attributes)):
            columns = window.reshape(len(image), groups, weights.shape[1], -1)
            total += grouped[..., position].copy() @ columns
        total = total.reshape(len(image), len(weights), -1)
        if bias is not None:
            total += bias[:, None]
        return (total.reshape(*total.shape[:2], *window.shape[2:]).astype(image.dtype),)


class MaxPool(OpRun):
    """The largest value of each window, without its index."""

    def _run(self, image: Array, **attributes: Any) -> tuple[Array]:
        windows = _windows(image, attributes["kernel_shape"], image.min(), attributes)
        return (reduce(np.maximum, windows),)


class BatchNormalization(OpRun):
    """Normalisation with the stored statistics. Before opset 14, the reference mixes in those of the frame."""

    def _run(self, image: Array, *parameters: Array, epsilon: float, **_: Any) -> tuple[Array]:
        scale, bias, mean, variance = (each.reshape(-1, *[1] * (image.ndim - 2)) for each in parameters)
        return (((image - mean) / np.sqrt(variance + epsilon) * scale + bias).astype(image.dtype),)


class Softmax(OpRun):
    """The softmax along an axis. Before opset 13 it is taken over all later axes too, which the reference ignores."""

    def _run(self, logits: Array, axis: int) -> tuple[Array]:
        axes: tuple[int, ...] = (axis,)
        if self.run_params["opsets"][""] < _SOFTMAX_ON_ONE_AXIS:
            first = axis % logits.ndim if self.onnx_node.attribute else 1
            axes = tuple(range(first, logits.ndim))
        powers = np.exp(logits - logits.max(axes, keepdims=True))
        return (powers / powers.sum(axes, keepdims=True),)


class Sigmoid(OpRun):
    """The logistic function."""

    def _run(self, values: Array) -> tuple[Array]:
        return (np.asarray(1 / (1 + np.exp(-values)), values.dtype),)


class NonMaxSuppression(OpRun):
    """Greedy NMS for each frame and class. The rows of the result are frame, class and box."""

    def _run(self, boxes: Array, scores: Array, *limits: Array | None, center_point_box: int = 0) -> tuple[Array]:
        given = [None if limit is None else limit.item() for limit in limits]
        most, iou_threshold, score_threshold = [*given, None, None, None][:3]
        corners = boxes.reshape(*boxes.shape[:2], 2, 2)
        if center_point_box:
            corners = boxes[:, :, None, :2] + boxes[:, :, None, 2:] * np.array([[-0.5], [0.5]], boxes.dtype)
        lows = corners.min(axis=2)
        highs = corners.max(axis=2)

        rows = []
        for frame, class_id in np.ndindex(scores.shape[:2]):
            order = np.argsort(-scores[frame, class_id], kind="stable")
            if score_threshold is not None:
                order = order[scores[frame, class_id, order] > score_threshold]
            for _ in range(min(most or 0, len(order))):
                rows.append((frame, class_id, order[0]))
                overlaps = _iou_with_first(lows[frame, order], highs[frame, order])
                order = order[1:][~(overlaps[1:] > (iou_threshold or 0))]
                if not len(order):
                    break
        return (np.array(rows, np.int64).reshape(-1, 3),)


class RoiAlign(OpRun):
    """The average of each bin's bilinear samples, as a matrix product along each axis."""

    def _run(self, maps: Array, boxes: Array, frames: Array, **attributes: Any) -> tuple[Array]:
        if attributes["mode"] != "avg":
            raise NotImplementedError("RoiAlign only averages")
        has_modes = self.run_params["opsets"][""] >= HALF_PIXEL_OPSET
        shifts = has_modes and attributes["coordinate_transformation_mode"] == "half_pixel"
        corners = boxes * np.float32(attributes["spatial_scale"]) - np.float32(0.5 if shifts else 0)
        lengths = corners[:, 2:] - corners[:, :2]
        if not shifts:
            lengths = lengths.clip(min=1)
        bins = (attributes["output_height"], attributes["output_width"])
        ratio = attributes["sampling_ratio"]
        pooled = np.empty((len(boxes), maps.shape[1], *bins), maps.dtype)
        for index, ((left, top), (width, height)) in enumerate(zip(corners[:, :2], lengths, strict=True)):
            rows, row_weights = _bin_weights(top, height, bins[0], ratio, maps.shape[2])
            columns, column_weights = _bin_weights(left, width, bins[1], ratio, maps.shape[3])
            cells = maps[frames[index]][:, rows[:, None], columns]
            pooled[index] = row_weights @ cells @ column_weights.T
        return (pooled,)


class MaxRoiPool(OpRun):
    """The largest value in each region, or 0 if that is empty. graph/regions.py needs no more than one bin."""

    def _run(self, maps: Array, regions: Array, pooled_shape: list[int], spatial_scale: float) -> tuple[Array]:
        if list(pooled_shape) != [1, 1]:
            raise NotImplementedError("MaxRoiPool only has one bin")
        pooled = np.zeros((len(regions), maps.shape[1], 1, 1), maps.dtype)
        corners = np.floor(regions[:, 1:] * spatial_scale + 0.5).astype(int)
        ends = np.maximum(corners[:, 2:], corners[:, :2]) + 1
        for index, (left, top, right, bottom) in enumerate(np.hstack([corners[:, :2], ends]).clip(min=0)):
            window = maps[int(regions[index, 0]), :, top:bottom, left:right]
            if window.size:
                pooled[index] = window.max(axis=(1, 2), keepdims=True)
        return (pooled,)


def _bin_weights(start: float, length: float, bins: int, sampling_ratio: int, cells: int) -> tuple[Array, Array]:
    """Return the cells that RoiAlign reads along one axis, and their weights [bins, those cells]."""
    count = sampling_ratio or max(int(np.ceil(length / bins)), 1)
    samples = start + (np.arange(bins * count) + 0.5) * length / (bins * count)
    weights = (1 - np.abs(samples.clip(0, cells - 1)[:, None] - np.arange(cells))).clip(min=0)
    weights[(samples < -1) | (samples > cells)] = 0
    (used,) = weights.any(axis=0).nonzero()
    return used, weights[:, used].reshape(bins, count, len(used)).mean(axis=1, dtype=np.float32)


def _iou_with_first(lows: Array, highs: Array) -> Array:
    areas = (highs - lows).prod(axis=1)
    common = (np.minimum(highs, highs[0]) - np.maximum(lows, lows[0])).clip(min=0).prod(axis=1)
    return np.asarray(common / (areas + areas[0] - common))


def _windows(
    image: Array, kernel: Sequence[int], padding_value: float, attributes: Mapping[str, Any]
) -> Iterator[Array]:
    """Yield, for each position in the kernel, the input that it meets at every position of the output."""
    rank = len(kernel)
    strides = attributes.get("strides") or [1] * rank
    dilations = attributes.get("dilations") or [1] * rank
    pads = attributes.get("pads") or [0] * 2 * rank
    auto_pad = attributes.get("auto_pad") or "NOTSET"

    padding = [(0, 0), (0, 0)]
    slices = [[slice(None)], [slice(None)]]
    for axis, size in enumerate(image.shape[2:]):
        stride = strides[axis]
        reach = (kernel[axis] - 1) * dilations[axis] + 1
        before = pads[axis]
        if auto_pad.startswith("SAME"):
            count = -(-size // stride)
            missing = max((count - 1) * stride + reach - size, 0)
            before = missing // 2 if auto_pad == "SAME_UPPER" else missing - missing // 2
        else:
            count, rest = divmod(before + size + pads[rank + axis] - reach, stride)
            count += 1
            # A window that would start in the padding at the end is left out.
            if attributes.get("ceil_mode") and rest and count * stride < before + size:
                count += 1
        padding.append((before, max((count - 1) * stride + reach - size - before, 0)))
        starts = range(0, reach, dilations[axis])
        slices.append([slice(start, start + (count - 1) * stride + 1, stride) for start in starts])

    padded = np.pad(image, padding, constant_values=padding_value)
    for window in product(*slices):
        yield padded[window]
