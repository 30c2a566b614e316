"""How far a network's boxes overlap a batch's objects."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.training.data.augmentation import IGNORED

# So many objects of each image at a time, so that a crowded image takes no more memory than another.
_CHUNK = 8
_TINY = 1e-9


def area(boxes: Tensor) -> Tensor:
    """Of corner boxes along the last axis."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def common(boxes: Tensor, others: Tensor) -> Tensor:
    """The area that both cover."""
    width, height = (
        (boxes[..., axis + 2].minimum(others[..., axis + 2]) - boxes[..., axis].maximum(others[..., axis])).relu()
        for axis in (0, 1)
    )
    return width * height


def padded(objects: Sequence[Array], device: torch.device, ignored: bool = False) -> Tensor:
    """[images, objects, 5] of the objects that count, or of the others. The padding has no area."""
    chosen = [rows[(rows[:, 4] == IGNORED) == ignored] for rows in objects]
    table = np.zeros((len(chosen), -(-max(map(len, chosen)) // _CHUNK) * _CHUNK, 5), np.float32)
    for target, rows in zip(table, chosen, strict=True):
        target[: len(rows)] = rows
    return torch.from_numpy(table).to(device)


def ious(boxes: Tensor, objects: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """A few objects [images, few, 5] at a time, with their IoU [images, few, N] with boxes [images or 1, N, 4]."""
    for start in range(0, objects.shape[1], _CHUNK):
        few = objects[:, start : start + _CHUNK]
        shared = common(boxes[:, None], few[:, :, None])
        yield few, shared / (area(boxes)[:, None] + area(few)[:, :, None] - shared + _TINY)


def in_ignored(boxes: Tensor, objects: Sequence[Array]) -> Tensor:
    """[images, N]: whether a box lies mainly in a crowd or on a difficult object."""
    regions = padded(objects, boxes.device, ignored=True)
    inside = torch.zeros(len(objects), boxes.shape[1], dtype=torch.bool, device=boxes.device)
    for start in range(0, regions.shape[1], _CHUNK):
        inside |= common(boxes[:, None], regions[:, start : start + _CHUNK, None]).amax(1) > area(boxes) / 2
    return inside
