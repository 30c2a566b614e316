"""Resize and Upsample, by the nearest value or linear, one axis at a time."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.cuda.compiler.context import LoweringContext, UnsupportedError
from jsk_dl_perception.engines.cuda.compiler.formulas import Code, Index, Tensor, constant

Places = NDArray[np.float32]
_ROUNDINGS: dict[str, Callable[[Places], NDArray[Any]]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}


def _places(mapping: str, before: int, after: int, scale: float) -> Places:
    """Where each output lies in the source. In float32, since a tie must fall as it does in ONNX Runtime."""
    steps = np.arange(after, dtype=np.float32)
    half = np.float32(0.5)
    if mapping == "asymmetric":
        return steps / np.float32(scale)
    if mapping == "align_corners" or (mapping == "pytorch_half_pixel" and after == 1):
        return steps * np.float32(before - 1) / np.float32(max(after - 1, 1))
    if mapping in ("half_pixel", "pytorch_half_pixel"):
        return (steps + half) / np.float32(scale) - half
    raise UnsupportedError


def _sampled(source: Tensor, axis: int, places: Places) -> Tensor:
    """The source at these places along an axis, with straight lines between its values."""
    size = source.shape[axis]
    table = constant(places)
    factor = len(places) // size
    between = bool((places % 1).any())
    repeats = np.array_equal(places, np.arange(size).repeat(factor))
    if repeats and factor == 1:
        return source

    def formula(code: Code, index: Index, wide: bool) -> str:
        def read(at: str) -> str:
            return code.read(source, (*index[:axis], at, *index[axis + 1 :]), wide)

        if repeats:
            return read(f"{index[axis]} / {factor}")
        place = code.read(table, [index[axis]])
        low = code.integer(f"static_cast<int>({place})")
        if not between:
            return read(low)
        first = read(low)
        second = read(f"min({low} + 1, {size - 1})")
        return f"plus({first}, times(minus({second}, {first}), {place} - {low}))"

    shape = (*source.shape[:axis], len(places), *source.shape[axis + 1 :])
    return Tensor(shape, formula, source.wide and axis != 1, 1 + source.cost * (1 + between))


def _resize(site: LoweringContext) -> list[Tensor]:
    before = site.graph.shape(site.node.input[0]) or ()
    options = site.attributes
    # Upsample, and Resize before opset 11, have one way only.
    modern = site.node.op_type == "Resize" and site.graph.opset >= 11
    mapping = options.get("coordinate_transformation_mode", "half_pixel") if modern else "asymmetric"
    rounding = _ROUNDINGS[options.get("nearest_mode", "round_prefer_floor") if modern else "floor"]
    mode = options.get("mode", "nearest")
    scales = site.option("scales", 2 if modern else 1, [])
    unusual = "axes" in options or options.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    if unusual or options.get("antialias") or (not modern and min(scales, default=1) < 1):
        raise UnsupportedError
    plans = []
    for axis, (size, after) in enumerate(zip(before, site.shape, strict=True)):
        scale = scales[axis] if scales else after / size
        places = _places("asymmetric" if scale == 1 else mapping, size, after, scale)
        if mode not in ("nearest", "linear") and scale != 1:
            raise UnsupportedError
        plans.append(np.clip(rounding(places) if mode == "nearest" else places, 0, size - 1))
    result = source = site.operand(0, math.inf) if before == site.shape else site.operand(0)
    for axis, places in enumerate(plans):
        result = _sampled(result, axis, places)
    doubled = (np.arange(size).repeat(factor) for size, factor in zip(before, (1, 1, 2, 2), strict=True))
    if source.parts and all(map(np.array_equal, plans, doubled)):
        result.parts = tuple(replace(part, shift=part.shift + 1) for part in source.parts)
    return [result]


OPERATORS: dict[str, Callable[[LoweringContext], list[Tensor]]] = {"Resize": _resize, "Upsample": _resize}
