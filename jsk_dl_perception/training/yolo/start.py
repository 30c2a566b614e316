"""The arrays that a YOLO starts from: those of a file where they fit, and new ones elsewhere."""

import logging
import math
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.models.importers.darknet.weights import Weights
from jsk_dl_perception.models.limits import MAX_CLASSES
from jsk_dl_perception.training.yolo.design import Design

_LOG = logging.getLogger(__name__)
# About one box in a hundred is an object at first, so that the many empty cells do not swamp the first steps.
_OBJECTNESS = -4.6


def read_weights(path: Path, design: Design) -> dict[str, Any]:
    """A file that ends after some layer, or a whole one for any number of classes. Only its size tells which."""
    try:
        weights = Weights(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    ends = accumulate(map(math.prod, design.shapes.values()))
    # Layers after a head stand at another place for each number of classes, so a partial file must end before them.
    names = list(design.shapes)[: list(design.shapes).index(f"{min(design.slots)}.bias")]
    for count, (name, end) in enumerate(zip(names, ends, strict=False), 1):
        if end == weights.left and name.endswith("kernel"):
            return {each: weights.take(each, design.shapes[each]) for each in names[:count]}
    for_a_class = design.with_classes(design.class_count + 1).count - design.count
    classes = design.class_count + (weights.left - design.count) / for_a_class
    if not (classes.is_integer() and 1 <= classes <= MAX_CLASSES):
        raise InputError(
            f"{path} is neither the weights of {design.sections[0].path.name}, for any number of classes, nor those of "
            "its layers before the first head; it is cut off or belongs to another cfg"
        )
    return {name: weights.take(name, shape) for name, shape in design.with_classes(int(classes)).shapes.items()}


def start_arrays(design: Design, known: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """A head for other classes keeps what it knows of boxes and objectness."""
    random = np.random.default_rng(seed)
    arrays = {}
    taken = set[int]()
    for name, shape in design.shapes.items():
        layer = int(name.partition(".")[0])
        old = known.get(name)
        slots = design.slots.get(layer, 0)
        if old is None or old.shape != shape:
            arrays[name] = _new(random, name, shape, slots)
        if old is None:
            continue
        if old.shape == shape:
            arrays[name] = old
        elif slots and old.shape[1:] == shape[1:] and len(old) % slots == 0 and len(old) > 5 * slots:
            arrays[name].reshape(slots, -1, *shape[1:])[:, :5] = old.reshape(slots, -1, *shape[1:])[:, :5]
        else:
            raise InputError(f"--weights has {name} of shape {list(old.shape)}, but the cfg needs {list(shape)}")
        taken.add(layer)
    if known and not taken:
        raise InputError(f"--weights has no layer of {design.sections[0].path.name}")
    layers = sum(name.endswith("kernel") for name in design.shapes)
    _LOG.info("%d of the %d convolutions start from --weights", len(taken), layers)
    return arrays


def _new(random: np.random.Generator, name: str, shape: tuple[int, ...], slots: int) -> NDArray[np.float32]:
    if name.endswith("kernel"):
        return random.normal(0, math.sqrt((0.01 if slots else 1) / math.prod(shape[1:])), shape).astype(np.float32)
    values = np.full(shape, name.endswith(("scale", "variance")), np.float32)
    if slots and name.endswith("bias"):
        values.reshape(slots, -1)[:, 4] = _OBJECTNESS
        values.reshape(slots, -1)[:, 5:] = -math.log(max(shape[0] // slots - 6, 1))
    return values
