"""A sheet against the frame that it labels."""

import numpy as np

from ...errors import InputError
from .base import Labels, Sheet, Table

# Tools round, and differ in whether they count pixels from 0 or 1.
_SLACK = 1.0


def fitted(sheet: Sheet, labels: Labels, size: tuple[int, int], problems: list[str]) -> Table:
    """The sheet's objects in the frame's pixels, without the bad ones. A size of 0 x 0 is unknown.

    Raises InputError if the sheet is for a frame of another size.
    """
    if sheet.size and all(size) and sheet.size != size:
        turned = " (was it labelled without its EXIF rotation?)" * (sheet.size == size[::-1])
        raise InputError(
            "{}: labelled as {}x{}, but the frame is {}x{}".format(sheet.title, *sheet.size, *size) + turned
        )
    if labels.relative and not all(size):
        raise InputError(f"{sheet.title}: its boxes are fractions of the frame, but the bag has no images")
    objects = sheet.objects.copy()
    boxes, limits = objects["box"], np.array(size * 2 if all(size) else [np.inf] * 4)
    with np.errstate(invalid="ignore", over="ignore"):
        if labels.relative:
            boxes *= limits
        inside = boxes.clip(0, limits)
        empty = ~(np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1))
        outside = ~empty & (inside[:, 2:] <= inside[:, :2]).any(axis=1)
        beyond = ~empty & ~outside & (np.abs(boxes - inside) > _SLACK).any(axis=1)
    for index in np.flatnonzero(empty | outside | beyond):
        fault = "has no area" if empty[index] else "lies outside the frame" if outside[index] else "reaches outside"
        corners, name = ", ".join(f"{edge:g}" for edge in boxes[index]), labels.names[objects["name"][index]]
        problems.append(f"{sheet.title}: {name} at {corners} {fault}; {'clipped' if beyond[index] else 'left out'}")
    boxes[beyond] = inside[beyond]
    return np.asarray(objects[~(empty | outside)])
