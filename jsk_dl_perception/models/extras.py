"""A model's extra per-box outputs: the names and shapes that they may have. Clients import this, and never ONNX."""

from collections.abc import Mapping, Sequence

from jsk_dl_perception.errors import InputError

#: The fields that a detection can have in an engine's result. Each extra output is one more field.
RESERVED_NAMES = ("box", "score", "class_id", "mask_window")

# These have a meaning to the engines, and so do not arrive in `Detections.extras`.
#: [keypoints, 3]: x and y on the canvas, and a score.
KEYPOINTS = "keypoints"
#: [5], on the canvas, as oriented_boxes.py defines it. NMS runs on these, and the model's boxes must enclose them.
ORIENTED_BOX = "oriented_box"
#: [weights]: an object's mask is the part of its box in which this weighted sum of the prototypes is positive.
MASK_WEIGHTS = "mask_weights"


def check_extras(shapes: Mapping[str, Sequence[int]]) -> None:
    """Raise InputError unless each extra output can be a field of an engine's result."""
    for name, shape in shapes.items():
        if name in RESERVED_NAMES or not name.isidentifier():
            raise InputError(
                f"an extra output cannot be named {name[:60]!r}: "
                f"it needs one word other than {', '.join(RESERVED_NAMES)}"
            )
        if any(length < 1 for length in shape) or not _suits_engines(name, list(shape)):
            raise InputError(f"the extra output {name[:60]!r} cannot have the shape {list(shape[:8])}")


def _suits_engines(name: str, shape: list[int]) -> bool:
    """Return whether an extra output has the shape that the engines expect of its name, if they expect any."""
    expected = {KEYPOINTS: [*shape[:1], 3], ORIENTED_BOX: [5], MASK_WEIGHTS: shape[:1] or [1]}
    return shape == expected.get(name, shape)
