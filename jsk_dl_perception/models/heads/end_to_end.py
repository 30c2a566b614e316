"""Exports that choose their own boxes, and give rows of box, score and class: YOLOv10, YOLO26, and any with NMS."""

from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.graph.ir import attributes
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.heads.base import UNCOUNTED, Decoded, Head, by_class, corners_of, in_pixels, rows_of
from jsk_dl_perception.models.heads.export import Export, literal_in
from jsk_dl_perception.models.heads.yolo import LETTERBOXED


def _is_rt_detr(export: Export) -> bool:
    """Its boxes are centres and sizes from 0 to 1, and its frames are stretched."""
    return bool(export.nodes("GridSample"))


def _chooses(export: Export) -> bool:
    if len(export.outputs) > 1 or export.table()[2] != 6:
        return False
    arguments = literal_in(export.proto, "args")
    if literal_in(export.proto, "end2end") is True or (isinstance(arguments, dict) and arguments.get("nms") is True):
        return True
    if not export.ends_with("TopK", "NonMaxSuppression"):
        return False
    # Without metadata, the class must be seen to come last: it is the one part that is cast from integers.
    joins = [node for node in export.tail if node.op_type == "Concat" and len(node.input) in (3, 4)]
    casts = ([export.producer(name).op_type == "Cast" for name in join.input[:3]] for join in joins)
    return [False, False, True] in casts or _candidates(export) is not None


def _candidates(export: Export) -> tuple[str, str, int] | None:
    """The boxes and the scores of which the output is just the best, as a trial run proves, and the class count."""
    readers = ("Flatten", "Gather", "GatherElements", "ReduceMax", "Reshape")
    if not export.ends_with("TopK") or export.ends_with("NonMaxSuppression") or export.table()[2] != 6:
        return None
    names = list(dict.fromkeys(node.input[0] for node in export.tail if node.op_type in readers))
    output, *values = export.probe([export.table()[0], *names])
    floats = ((name, value) for name, value in zip(names, values, strict=True) if value.dtype.kind == "f")
    tables = {name: value[0].astype(output.dtype) for name, value in floats if value.ndim == 3 and value.size}
    pairs = product(tables.items(), repeat=2)
    return next(((a, b, s.shape[1]) for (a, boxes), (b, s) in pairs if _is_best_of(output[0], boxes, s)), None)


def _is_best_of(rows: NDArray[Any], boxes: NDArray[Any], scores: NDArray[Any]) -> bool:
    if boxes.shape != (len(scores), 4) or not np.array_equal(np.sort(scores, None)[::-1][: len(rows)], rows[:, 4]):
        return False
    if not ((rows[:, 5] >= 0) & (rows[:, 5] < scores.shape[1])).all():
        return False
    return all((boxes[scores[:, int(row[5])] == row[4]] == row[:4]).all(axis=1).any() for row in rows)


def _class_count(export: Export) -> int:
    names = literal_in(export.proto, "names")
    if export.class_count or isinstance(names, dict | list):
        return export.class_count or len(names)
    choices = [node for node in export.tail if node.op_type == "ArgMax"]
    if len(choices) != 1:
        raise InputError(UNCOUNTED)
    return int(export.probe(choices[0].input)[0].shape[attributes(choices[0]).get("axis", 0)])


def _decode(builder: Builder, export: Export) -> Decoded:
    name, limit, columns = export.table()
    if found := _candidates(export):
        # The graph is cut before its choice, which ours then makes on the GPU.
        count = found[2]
        boxes = rows_of(builder, found[0], 4)
        scores = rows_of(builder, found[1], count)
    else:
        rows = rows_of(builder, name, columns)
        count = _class_count(export)
        boxes = builder.slice(rows, 0, 4)
        scores = by_class(builder, builder.slice(rows, 5, 6), builder.slice(rows, 4, 5), range(count))
    if _is_rt_detr(export):
        boxes = in_pixels(builder, corners_of(builder, boxes))
    return Decoded(boxes, scores, count, 1.0, limit if found else None, nms_in_file=True)


HEADS = {
    "finished": Head(
        lambda export: InputSpec(std=(255,) * 3) if _is_rt_detr(export) else LETTERBOXED,
        lambda export: export.table()[2] >= 6,
        _decode,
        _chooses,
    )
}
