"""A tiny model that takes a frame through every stage of an engine, and the comparison of answers with the CPU's."""

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured as as_table

from jsk_dl_perception.engines.base import DetectionParams, Engine, EngineOptions, Result
from jsk_dl_perception.engines.cpu import CpuEngine
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.model import Model, finish_graph, make_canvas, normalise

_SIDE = 8
_FILTERS = 16
# The second convolution's sums are so long that it goes to cuDNN, while in FP16 the first takes our own kernel.
_BETWEEN = 512
_ROWS = _SIDE * _SIDE * _FILTERS // 4
# A share of the largest value. FP16 is off by about a thousandth, and a broken stack by far more.
_TOLERANCE = 0.01


def _probe_model() -> Model:
    builder = Builder()
    random = np.random.default_rng(0)
    form = InputSpec(size=(_SIDE, _SIDE), std=(255,) * 3)
    tensor = normalise(builder, form)
    for channels, filters in ((3, _BETWEEN), (_BETWEEN, _FILTERS)):
        weights = random.normal(0, channels**-0.5 / 2, (filters, channels, 3, 3))
        bias = random.normal(0, 0.3, filters)
        tensor = builder.op("Relu", builder.op("Conv", tensor, weights, bias, pads=[1] * 4))
    # The convolutions' values come out as boxes, and fixed scores keep them in order.
    boxes = builder.op("Reshape", tensor, [_ROWS, 4])
    scores = builder.constant(np.linspace(1, 0.5, _ROWS)[:, None])
    return Model(finish_graph(builder, make_canvas(form), boxes, scores), make_canvas(form), 1, 1.0)


def check_convolution(engine: Engine, options: EngineOptions) -> None:
    """Run real convolutions on the engine, and raise ArithmeticError unless the CPU agrees with them."""
    model = _probe_model()
    query = DetectionParams(0, 1, _ROWS)
    frame = Frame(np.random.default_rng(1).integers(0, 256, (_SIDE, _SIDE, 3), np.uint8), "bgr8")
    found, expected = (each.prepare(model, options).run(frame, query) for each in (engine, CpuEngine()))
    if found.shape != expected.shape:
        raise ArithmeticError(f"it gave {len(found)} rows in place of {len(expected)}")
    error = np.abs(as_table(found) - as_table(expected)).max() / np.abs(as_table(expected)).max()
    if not error <= _TOLERANCE:
        raise ArithmeticError(f"it differs from the CPU's by {error:.0%}")


def check_agreement(found: Result, expected: Result, most: int, side: int) -> None:
    """Raise ArithmeticError unless a real model's `most` best rows are mainly among the CPU's longer list.

    Rounding lets rows of nearly equal score change places, so some may be missing. `side` is the canvas's.
    """
    if len(found) < min(len(expected), most) / 2:
        raise ArithmeticError(f"it gives {len(found)} boxes where the CPU gives {min(len(expected), most)}")
    box_error = np.abs(found["box"][:, None] - expected["box"]).max(axis=2)
    score_error = np.abs(found["score"][:, None] - expected["score"])
    near = (box_error <= 0.03 * side) & (score_error <= 0.005 + 0.25 * expected["score"])
    if (strangers := np.count_nonzero(~near.any(axis=1))) > len(found) / 2:
        raise ArithmeticError(f"{strangers} of its {len(found)} best boxes are not among the CPU's")
