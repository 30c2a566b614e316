"""The YOLO heads that give a row for every cell, and leave NMS to their caller."""

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.heads.base import Decoded, Head, corners_of, rows_of
from jsk_dl_perception.models.heads.export import Export, literal_in
from jsk_dl_perception.models.model import corners

LETTERBOXED = InputSpec(std=(255,) * 3, resize="letterbox")
_YOLOX = InputSpec(channels="bgr", resize="letterbox_top_left")
_ANCHORS = 3


def _grid(size: tuple[int, int], cells: float) -> NDArray[np.float32] | None:
    """Column, row and stride of each cell of the feature pyramid that has this many cells."""
    for strides in ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32)):
        levels = [(stride, -(-size[0] // stride), -(-size[1] // stride)) for stride in strides]
        if sum(width * height for _, width, height in levels) == cells:
            return np.array([(x, y, s) for s, w, h in levels for y in range(h) for x in range(w)], np.float32)
    return None


def _gives_pixels_and_scores(export: Export, axis: int) -> bool:
    """Whether a trial run speaks for it. Keypoints and mask weights are no scores, and raw boxes no pixels."""
    if literal_in(export.proto, "task") == "detect":
        return True
    values = np.moveaxis(export.results[export.table()[0]][0], axis - 1, 0)
    return not (0 < np.abs(values[:4]).max() < 2 or (np.abs(values[4:] - 0.5) > 0.55).any())


def _class_count(export: Export, axis: int, first: int) -> int:
    """Columns after the scores, such as keypoints, are left out where the count is known."""
    _, *sides = export.table()
    if export.class_count is None and not _gives_pixels_and_scores(export, axis):
        raise InputError(
            "its output is not boxes in pixels and scores from 0 to 1; "
            "if keypoints or masks follow the scores, set `class_count` in a descriptor"
        )
    return min(export.class_count or sides[axis - 1], sides[axis - 1] - first)


def _with_objectness(builder: Builder, rows: str, centres: str, sizes: str, count: int, nms_thresh: float) -> Decoded:
    scores = builder.op("Mul", builder.slice(rows, 5, 5 + count), builder.slice(rows, 4, 5))
    return Decoded(corners(builder, centres, sizes), scores, count, nms_thresh)


def _decode_raw(builder: Builder, export: Export) -> Decoded:
    name, cells, columns = export.table()
    grid = _grid(export.size, cells)
    assert grid is not None
    rows = rows_of(builder, name, columns)
    strides = grid[:, 2:]
    centres = builder.op("Mul", builder.op("Add", builder.slice(rows, 0, 2), grid[:, :2]), strides)
    sizes = builder.op("Mul", builder.op("Exp", builder.slice(rows, 2, 4)), strides)
    return _with_objectness(builder, rows, centres, sizes, columns - 5, 0.65)


def _decode_applied(builder: Builder, export: Export, nms_thresh: float) -> Decoded:
    name, _, columns = export.table()
    rows = rows_of(builder, name, columns)
    parts = builder.slice(rows, 0, 2), builder.slice(rows, 2, 4)
    return _with_objectness(builder, rows, *parts, _class_count(export, 2, 5), nms_thresh)


def _decode_yolov8(builder: Builder, export: Export) -> Decoded:
    name, columns, _ = export.table()
    count = _class_count(export, 1, 4)
    rows = rows_of(builder, builder.op("Transpose", name, perm=[0, 2, 1]), columns)
    boxes = corners_of(builder, rows)
    return Decoded(boxes, builder.slice(rows, 4, 4 + count), count, 0.7)


def _has_rows(export: Export) -> bool:
    return export.table()[2] > 5


def _fits_yolox(export: Export) -> bool:
    return len(export.outputs) == 1 and _has_rows(export) and _grid(export.size, export.table()[1]) is not None


def _is_yolov5(export: Export) -> bool:
    # Older exports also give each level's raw map, with five axes. Prototype masks have four.
    alone = all(len(shape) in (3, 5) for shape in export.outputs.values())
    return (
        alone and _grid(export.size, export.table()[1] / _ANCHORS) is not None and _gives_pixels_and_scores(export, 2)
    )


def _is_yolov8(export: Export) -> bool:
    if literal_in(export.proto, "end2end") is True:
        # With its last nodes cut off it has this shape too, but corners in place of centres and sizes.
        return False
    name, _, cells = export.table()
    # Pose and oriented-box exports have the same shape, but join a third part to the boxes and scores.
    join = export.producer(name)
    join = export.producer(join.input[0]) if join.op_type == "Cast" else join
    if (
        len(export.outputs) > 1
        or _grid(export.size, cells) is None
        or (join.op_type == "Concat" and len(join.input) > 2)
    ):
        return False
    return _gives_pixels_and_scores(export, 1)


HEADS = {
    # Raw and decoded YOLOX have the same shape. Only the arithmetic after the last convolution differs.
    "yolox": Head(
        lambda _: _YOLOX, _fits_yolox, _decode_raw, lambda e: not e.ends_with("Exp", "Pow", "Sub", "Softmax")
    ),
    "yolox_decoded": Head(
        lambda _: _YOLOX,
        _has_rows,
        lambda builder, export: _decode_applied(builder, export, 0.65),
        lambda export: _fits_yolox(export) and export.ends_with("Exp") and _gives_pixels_and_scores(export, 2),
    ),
    "yolov5": Head(lambda _: LETTERBOXED, _has_rows, lambda b, export: _decode_applied(b, export, 0.45), _is_yolov5),
    "yolov8": Head(lambda _: LETTERBOXED, lambda export: export.table()[1] > 4, _decode_yolov8, _is_yolov8),
}
