"""Resize and Upsample, with nearest or linear interpolation, one axis at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.cuda.compiler.expressions import Code, Index, Tensor, constant, with_axis
from jsk_dl_perception.engines.cuda.compiler.operators.context import (
    ANY_COST,
    Lowering,
    LoweringContext,
    UnsupportedError,
)

#: Where in the input each output along one axis lies.
Coordinates = NDArray[np.float32]
_NEAREST_MODES: dict[str, Callable[[Coordinates], NDArray[Any]]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda coordinates: np.ceil(coordinates - 0.5),
    "round_prefer_ceil": lambda coordinates: np.floor(coordinates + 0.5),
}
_UPSAMPLE_BY_TWO = (1, 1, 2, 2)


def _lower_resize(context: LoweringContext) -> list[Tensor]:
    input_shape = context.input_shape(0)
    coordinates = _coordinates_of_each_axis(context)
    source = context.input(0, ANY_COST) if input_shape == context.output_shape else context.input(0)
    result = source
    for axis, axis_coordinates in enumerate(coordinates):
        result = _interpolate(result, axis, axis_coordinates)
    if source.slices and all(map(_is_repetition, coordinates, input_shape, _UPSAMPLE_BY_TWO)):
        # A convolution can do this upsampling as it reads.
        result.slices = tuple(replace(each, upsample_shift=each.upsample_shift + 1) for each in source.slices)
    return [result]


def _coordinates_of_each_axis(context: LoweringContext) -> list[Coordinates]:
    """Return the coordinates that a node's attributes ask for. They are whole numbers in the mode `nearest`."""
    attributes = context.attributes
    # Upsample, and Resize before opset 11, have one way only.
    is_legacy = context.node.op_type != "Resize" or context.graph.opset < 11
    transformation = "asymmetric" if is_legacy else attributes.get("coordinate_transformation_mode", "half_pixel")
    round_to_nearest = _NEAREST_MODES["floor" if is_legacy else attributes.get("nearest_mode", "round_prefer_floor")]
    mode = attributes.get("mode", "nearest")
    scales = context.attribute_or_input("scales", 1 if is_legacy else 2, default=[])
    keeps_aspect = attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    is_legacy_downscale = is_legacy and min(scales, default=1) < 1
    if "axes" in attributes or attributes.get("antialias") or keeps_aspect or is_legacy_downscale:
        raise UnsupportedError

    result = []
    for axis, (input_size, output_size) in enumerate(zip(context.input_shape(0), context.output_shape, strict=True)):
        scale = scales[axis] if scales else output_size / input_size
        if mode not in ("nearest", "linear") and scale != 1:
            raise UnsupportedError
        coordinates = _transform("asymmetric" if scale == 1 else transformation, input_size, output_size, scale)
        if mode == "nearest":
            coordinates = round_to_nearest(coordinates)
        result.append(np.clip(coordinates, 0, input_size - 1))
    return result


def _transform(transformation: str, input_size: int, output_size: int, scale: float) -> Coordinates:
    """Apply ONNX's `coordinate_transformation_mode`. In float32, since a tie must fall as it does in ONNX Runtime."""
    outputs = np.arange(output_size, dtype=np.float32)
    half = np.float32(0.5)
    if transformation == "asymmetric":
        return outputs / np.float32(scale)
    if transformation == "align_corners" or (transformation == "pytorch_half_pixel" and output_size == 1):
        return outputs * np.float32(input_size - 1) / np.float32(max(output_size - 1, 1))
    if transformation in ("half_pixel", "pytorch_half_pixel"):
        return (outputs + half) / np.float32(scale) - half
    raise UnsupportedError


def _is_repetition(coordinates: Coordinates, input_size: int, factor: int) -> bool:
    """Return whether the coordinates take each input in turn, `factor` times."""
    return np.array_equal(coordinates, np.arange(input_size).repeat(factor))


def _interpolate(source: Tensor, axis: int, coordinates: Coordinates) -> Tensor:
    """Return the source at these coordinates along an axis, interpolated linearly where they are not whole."""
    input_size = source.shape[axis]
    factor = len(coordinates) // input_size
    repeats = _is_repetition(coordinates, input_size, factor)
    if repeats and factor == 1:
        return source
    table = constant(coordinates)
    has_fractions = bool((coordinates % 1).any())

    def emit(code: Code, index: Index, vector: bool) -> str:
        def read(position: str) -> str:
            return code.read(source, with_axis(index, axis, position), vector)

        if repeats:
            return read(f"{index[axis]} / {factor}")
        coordinate = code.read(table, [index[axis]])
        whole = code.integer(f"static_cast<int>({coordinate})")
        first = read(whole)
        if not has_fractions:
            return first
        second = read(f"min({whole} + 1, {input_size - 1})")
        return f"Add({first}, Mul(Sub({second}, {first}), {coordinate} - {whole}))"

    shape = with_axis(source.shape, axis, len(coordinates))
    reads = 2 if has_fractions else 1
    return Tensor(shape, emit, vectorizable=source.vectorizable and axis != 1, cost=1 + reads * source.cost)


OPERATORS: dict[str, Lowering] = {"Resize": _lower_resize, "Upsample": _lower_resize}
