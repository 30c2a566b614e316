"""`Result`, an engine's answer for one frame, and its conversion to `Detections` in the frame's pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.preprocess import ResizeTransform
from jsk_dl_perception.masks import PackedMasks, packed_sizes
from jsk_dl_perception.models.extras import KEYPOINTS, MASK_WEIGHTS, ORIENTED_BOX
from jsk_dl_perception.oriented_boxes import enclosing_boxes
from jsk_dl_perception.settings import MAX_DETECTIONS

Floats = NDArray[np.float32]
#: The field of a result's row that holds its mask's window in the frame.
MASK_WINDOW = "mask_window"
#: The most that one frame's packed masks may take. It is a thousand masks that each fill a 4K frame.
MAX_MASK_BYTES = 1 << 30
# The same as struct Detection in cuda/kernels/request.cuh.
_DETECTION_FIELDS = [("box", np.float32, (4,)), ("score", np.float32), ("class_id", np.int32)]


@dataclass(frozen=True, eq=False)
class Result:
    """One frame's detections, best first. All but the masks are on the model's canvas."""

    #: A structured array of `result_dtype`.
    rows: NDArray[np.void]
    #: The masks in the rows' windows, one after the other, as `PackedMasks` holds them. None if the model has none.
    mask_bits: NDArray[np.uint8] | None = None
    #: For a tiled frame, how many rows each of its views has. Each view is best first, on a canvas of its own.
    counts: Sequence[int] = ()

    @classmethod
    def of_views(cls, views: Sequence["Result"]) -> "Result":
        """Join the results of a tiled frame's views, and keep the best MAX_DETECTIONS rows.

        Raises InputError if their masks are above the limit.
        """
        counts = [len(view) for view in views]
        if sum(counts) > MAX_DETECTIONS:
            best = np.argsort(-np.concatenate([view["score"] for view in views]), kind="stable")[:MAX_DETECTIONS]
            counts = np.bincount(np.repeat(np.arange(len(views)), counts)[best], minlength=len(views)).tolist()
            views = [view.split(count)[0] for view, count in zip(views, counts, strict=True)]
        # As bytes, since NumPy would compare the fields of every part.
        rows = np.frombuffer(b"".join(view.rows.tobytes() for view in views), views[0].rows.dtype)
        bits = [view.mask_bits for view in views if view.mask_bits is not None]
        if bits:
            mask_byte_count(rows[MASK_WINDOW])
        return cls(rows, np.concatenate(bits) if bits else None, counts)

    def split(self, count: int) -> tuple["Result", "Result"]:
        """Return the first `count` rows and the others, each with their masks."""
        if self.mask_bits is None:
            return Result(self.rows[:count]), Result(self.rows[count:])
        size = int(packed_sizes(self.rows[MASK_WINDOW][:count]).sum())
        return Result(self.rows[:count], self.mask_bits[:size]), Result(self.rows[count:], self.mask_bits[size:])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, field: str) -> NDArray[Any]:
        """Return one field of all rows."""
        return self.rows[field]

    def equals(self, other: "Result") -> bool:
        """Return whether two results of one model are exactly the same."""
        if not np.array_equal(self.rows, other.rows):
            return False
        return self.mask_bits is None or other.mask_bits is None or np.array_equal(self.mask_bits, other.mask_bits)


def result_dtype(extras: Mapping[str, Sequence[int]], has_masks: bool = False) -> np.dtype[np.void]:
    """Return the fields of one detection, for a model with these extra outputs and their shapes for one box."""
    fields: list[Any] = [(name, np.float32, tuple(shape)) for name, shape in extras.items() if name != MASK_WEIGHTS]
    if has_masks:
        fields.append((MASK_WINDOW, np.int32, (4,)))
    return np.dtype([*_DETECTION_FIELDS, *fields])


def mask_byte_count(windows: NDArray[np.int32]) -> int:
    """Return the bytes that the masks in these windows take. Raises InputError if they are above the limit."""
    size = int(packed_sizes(windows).sum())
    if size > MAX_MASK_BYTES:
        raise InputError(
            f"the frame's {len(windows)} masks would take {size >> 20} MiB, and the limit is {MAX_MASK_BYTES >> 20}; "
            "lower max_detections, or raise score_thresh"
        )
    return size


def to_detections(result: Result, transform: ResizeTransform, label_names: Sequence[str]) -> Detections:
    """Return an engine's result as detections in the frame's pixels."""
    found = to_source(result, transform, label_names)
    visible = has_area(found)
    return found if all(visible) else found[np.array(visible)]


def has_area(found: Detections) -> list[bool]:
    """Return whether each box has an area. One that lay wholly in the letterbox's padding has none left."""
    # On a few boxes Python is faster than NumPy.
    return [left < right and top < bottom for left, top, right, bottom in found.boxes.tolist()]


def to_source(result: Result, transform: ResizeTransform, label_names: Sequence[str]) -> Detections:
    """Return every row of a result in the frame's pixels, also those that lie outside it."""
    class_ids = result["class_id"].copy()
    labels = [label_names[class_id] for class_id in class_ids.tolist()]
    extras = {name: result[name].copy() for name in (result.rows.dtype.names or ())[len(_DETECTION_FIELDS) :]}
    keypoints = None
    oriented_boxes = None
    masks = None
    if KEYPOINTS in extras:
        keypoints = _keypoints_to_source(extras.pop(KEYPOINTS), transform)
    if result.mask_bits is not None:
        masks = PackedMasks.from_bits(transform.source, extras.pop(MASK_WINDOW), result.mask_bits)
    if ORIENTED_BOX in extras:
        oriented_boxes = _oriented_boxes_to_source(extras.pop(ORIENTED_BOX), transform)
        boxes = enclosing_boxes(oriented_boxes).clip(0, transform.source * 2).astype(np.float32)
    else:
        boxes = transform.to_source(result["box"])
    return Detections(
        boxes,
        result["score"].copy(),
        class_ids,
        labels,
        extras=extras,
        keypoints=keypoints,
        oriented_boxes=oriented_boxes,
        packed_masks=masks,
    )


def _keypoints_to_source(keypoints: Floats, transform: ResizeTransform) -> Floats:
    """Map keypoints [N, K, 3] from the canvas to the frame in place, and clip them to it as the boxes are."""
    points = (keypoints[..., :2] - transform.offset) / transform.scale
    keypoints[..., :2] = np.minimum(np.maximum(points, 0), transform.source)
    return keypoints


def _oriented_boxes_to_source(boxes: Floats, transform: ResizeTransform) -> Floats:
    """Map oriented boxes [N, 5] from the canvas to the frame.

    Undoing a stretch shears a box. The result is the rectangle with the same centre, long axis and area.
    """
    scale_x, scale_y = transform.scale
    centres = (boxes[:, :2] - transform.offset) / transform.scale
    widths, heights, angles = boxes[:, 2:].T.astype(np.float64)
    is_wide = widths >= heights
    long_angles = np.where(is_wide, angles, angles + np.pi / 2)
    along = np.cos(long_angles) + 1j * np.sin(long_angles)
    mapped = along.real / scale_x + 1j * along.imag / scale_y
    long_scales = np.abs(mapped)
    short_scales = 1 / (scale_x * scale_y * long_scales)
    widths = widths * np.where(is_wide, long_scales, short_scales)
    heights = heights * np.where(is_wide, short_scales, long_scales)
    return np.column_stack([centres, widths, heights, angles + np.angle(mapped / along)]).astype(np.float32)
