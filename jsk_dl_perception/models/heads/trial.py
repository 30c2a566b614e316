"""Checks that the values of a trial run are what a head takes them for. Each raises MisreadError with the reason.

The run is on noise, and the weights may be untrained. So a check fails only on what most rows show, and one that
needs statistics passes when there are few rows.
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError

Values = NDArray[Any]
BoxForm = Literal["corners", "centres and sizes"]
#: The width and height of the frame, for boxes that run from 0 to 1.
FRACTIONS = (1, 1)

# How far a score may lie outside 0 to 1.
_SCORE_TOLERANCE = 0.05
_MIN_ROWS = 20
# The share of boxes that must be sound.
_MOST = 0.7
_NEARLY_ALL = 0.95
# Fractions of the frame stay below this, and pixels do not.
_MAX_FRACTION = 2
# The rest are in fractions of the frame: how far outside it a box's centre may lie, how far into it the cells of a
# feature map reach at least, and the standard deviation of positions that are spread over it.
_MARGIN = 0.25
_MIN_REACH = 0.25
_MIN_SPREAD = 0.1
_EXPORT_DECODED = "export it with its box decoding inside"


class MisreadError(InputError):
    """A head would misread an export's outputs."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(f"{reason}; {remedy}")
        self.reason = reason


def are_scores(values: Values) -> bool:
    """Return whether the values run from 0 to 1."""
    return not (np.abs(values - 0.5) > 0.5 + _SCORE_TOLERANCE).any()


def check_scores(scores: Values) -> None:
    """Check that the scores run from 0 to 1."""
    if not are_scores(scores):
        raise MisreadError(
            f"its scores run from {np.nanmin(scores):.3g} to {np.nanmax(scores):.3g}, so they are logits or no scores",
            "export it with its sigmoid or softmax inside, and the columns in the head's order",
        )


def check_logits(logits: Values) -> None:
    """Check that no sigmoid or softmax has been applied yet."""
    if ((logits >= 0) & (logits <= 1)).all() and np.unique(logits).size >= _MIN_ROWS:
        raise MisreadError("its logits run from 0 to 1, so they are scores already", "export it without that last step")


def check_class_ids(class_ids: Values, first: int = 0) -> None:
    """Check that the class ids are whole numbers that count from `first`."""
    if (class_ids[np.isfinite(class_ids)] % 1).any():
        raise MisreadError("its class ids are not whole numbers", "export it with the columns in the head's order")
    if (class_ids < first).any():
        raise MisreadError(f"it gives the class id {np.nanmin(class_ids):g}", f"export it with ids from {first}")


def is_last_column_background(scores: Values) -> bool:
    """Return whether nearly all rows are sure of the last column, as on noise they are of the background."""
    return len(scores) >= _MIN_ROWS and bool(np.mean(scores[:, -1] > 0.5) > _NEARLY_ALL)


def check_boxes(boxes: Values, form: BoxForm, frame_size: tuple[int, int]) -> None:
    """Check that boxes [N, 4] have this form, and lie in a frame of this size, which may be FRACTIONS."""
    boxes = _distinct_boxes(boxes)
    if not len(boxes):
        return
    largest = np.quantile(np.abs(boxes).max(axis=1), _NEARLY_ALL)
    if frame_size != FRACTIONS and largest < _MAX_FRACTION:
        raise MisreadError(
            "its boxes are fractions of the frame or offsets, not pixels", f"{_EXPORT_DECODED}, in pixels"
        )
    boxes = boxes / np.tile(frame_size, 2)
    centres, sizes = _centres_and_sizes(boxes, form)
    if not _are_most(np.abs(centres - 0.5) < 0.5 + _MARGIN) or not _are_most(sizes >= 0):
        raise _unsound_boxes(boxes, form, frame_size)
    if form != "corners" and _are_corners(boxes):
        raise MisreadError("its boxes are corners, not centres and sizes", "export it without that conversion")


def check_boxes_of_cells(boxes: Values, form: BoxForm, frame_size: tuple[int, int]) -> None:
    """Check, beyond `check_boxes`, that the boxes follow the cells of feature maps across the frame, with x first."""
    check_boxes(boxes, form, frame_size)
    if len(_distinct_boxes(boxes)) < _MIN_ROWS:
        return
    centres, _ = _centres_and_sizes(_distinct_boxes(boxes), form)
    if (np.quantile(centres, _NEARLY_ALL, axis=0) < _MIN_REACH * np.array(frame_size)).any():
        raise MisreadError("its boxes all lie at one edge, so no grid has been applied to them", _EXPORT_DECODED)
    if first_axis(boxes, form) == "y":
        raise MisreadError("its boxes have y before x", "export it with x first")


def first_axis(boxes: Values, form: BoxForm) -> Literal["x", "y"] | None:
    """Return which coordinate comes first in the boxes of feature maps' cells, or None if they do not show it.

    Cells are listed row by row. So x jumps back at the end of each row, and y only at the end of each map.
    """
    centres, _ = _centres_and_sizes(boxes[np.isfinite(boxes).all(axis=1)], form)
    if len(centres) < _MIN_ROWS:
        return None
    low, high = np.quantile(centres, [1 - _NEARLY_ALL, _NEARLY_ALL], axis=0)
    first, second = (np.diff(centres, axis=0) < (low - high) / 2).sum(axis=0) + 1
    if first > 2 * second:
        return "x"
    return "y" if second > 2 * first else None


def rise_together(first: Values, second: Values, correlation: float) -> bool:
    """Return whether each column of one array [N, 2] correlates at least so well with that of the other."""
    first = first - first.mean(axis=0)
    second = second - second.mean(axis=0)
    return bool(((first * second).mean(axis=0) > correlation * first.std(axis=0) * second.std(axis=0)).all())


def _distinct_boxes(boxes: Values) -> Values:
    """Return each box once, without padding and without those that have overflowed, which the first frame reports."""
    is_padding = (boxes == boxes[:, :1]).all(axis=1) & (boxes[:, 0] <= 0)
    return np.unique(boxes[np.isfinite(boxes).all(axis=1) & ~is_padding], axis=0)


def _centres_and_sizes(boxes: Values, form: BoxForm) -> tuple[Values, Values]:
    if form == "corners":
        return (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    return boxes[:, :2], boxes[:, 2:]


def _are_most(conditions: Values) -> bool:
    """Return whether most rows meet all their conditions."""
    return bool(conditions.all(axis=1).mean() >= _MOST)


def _are_corners(boxes: Values) -> bool:
    """Return whether the last two columns lie beyond the first two and move with them, as sizes do not."""
    starts = boxes[:, :2]
    ends = boxes[:, 2:]
    if len(boxes) < _MIN_ROWS or starts.std(axis=0).min() < _MIN_SPREAD:
        return False
    return (ends >= starts).all(axis=1).mean() > _NEARLY_ALL and rise_together(starts, ends, correlation=0.3)


def _unsound_boxes(boxes: Values, form: BoxForm, frame_size: tuple[int, int]) -> MisreadError:
    """Return the error for boxes, in fractions of the frame, that lie outside it or have negative sizes."""
    if not _are_most(boxes > -_MARGIN / 10):
        return MisreadError("its boxes are still offsets from priors or cells", _EXPORT_DECODED)
    if _are_most(boxes[:, :2] < 1 + _MARGIN):
        return MisreadError(f"its boxes have negative sizes when read as {form}", f"export it with boxes as {form}")
    if frame_size == FRACTIONS:
        return MisreadError("its boxes are pixels, not fractions of the frame", "export it with boxes from 0 to 1")
    return MisreadError(
        "its boxes lie outside the frame", "export it with its grids and strides applied once, for this input size"
    )
