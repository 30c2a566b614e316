"""DETR's kind of head: each query gives logits, and a centre and a size from 0 to 1."""

from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.heads.base import Decoded, Head, corners_of, in_pixels, rows_of
from jsk_dl_perception.models.heads.export import Export

IMAGENET = InputSpec(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))
SHORT_SIDE = InputSpec(size=(1333, 800), resize="short_side")
# COCO's ids run from 1 to 90, so a model that is trained on them never uses its first column.
_COCO_COLUMNS = 91


def foreground(columns: int, class_count: int | None) -> range:
    """Which of the columns that stand for classes are in use."""
    return range(int(columns == _COCO_COLUMNS != class_count), columns)


def softmax_scores(builder: Builder, logits: str, classes: range) -> str:
    """Scores from logits whose last column is "no object"."""
    scores = builder.slice(builder.op("Softmax", logits, axis=1), classes.start, classes.stop)
    # A query stands for one object, so it keeps only its best class, with `multi_label` too.
    return builder.op("Mul", scores, builder.op("Hardmax", scores, axis=1))


def _outputs(export: Export) -> tuple[str, str] | None:
    """Boxes and logits. An export from transformers may give hidden states too."""
    shapes = export.outputs
    if {"pred_boxes", "logits"} <= shapes.keys():
        boxes = "pred_boxes"
        logits = "logits"
    elif len(shapes) == 2 and all(len(shape) == 3 for shape in shapes.values()):
        boxes, logits = sorted(
            shapes,
            key=lambda name: (shapes[name][2] != 4, "box" not in name, export.producer(name).op_type != "Sigmoid"),
        )
    else:
        return None
    return (boxes, logits) if len(shapes[logits]) == 3 and shapes[boxes] == (*shapes[logits][:2], 4) else None


def _decode(builder: Builder, export: Export, softmax: bool) -> Decoded:
    boxes, logits = _outputs(export) or ("", "")
    _, queries, columns = export.outputs[logits]
    rows = rows_of(builder, logits, columns)
    classes = foreground(columns - softmax, export.class_count)
    if softmax:
        scores = softmax_scores(builder, rows, classes)
    else:
        scores = builder.op("Sigmoid", builder.slice(rows, classes.start, classes.stop))
    boxes = in_pixels(builder, corners_of(builder, rows_of(builder, boxes, 4)))
    return Decoded(boxes, scores, len(classes), 1.0, queries, nms_in_file=True)


def _is_joined(export: Export) -> bool:
    """Before 8.4, Ultralytics' RT-DETR gave one row for each query: its box, then its scores."""
    sampled = len(export.outputs) == 1 and export.table()[2] > 4 and bool(export.nodes("GridSample"))
    return sampled and not export.ends_with("TopK", "ArgMax", "NonMaxSuppression")


def _decode_sigmoid(builder: Builder, export: Export) -> Decoded:
    if not _is_joined(export):
        return _decode(builder, export, False)
    name, queries, columns = export.table()
    rows = rows_of(builder, name, columns)
    boxes = in_pixels(builder, corners_of(builder, rows))
    return Decoded(boxes, builder.slice(rows, 4, columns), columns - 4, 1.0, queries, nms_in_file=True)


def _is_named_so(export: Export) -> bool:
    return "pred_boxes" in export.outputs and bool({"logits", "pred_logits"} & export.outputs.keys())


def _is_detr(export: Export) -> bool:
    # The successors that score with a sigmoid all refine their boxes from reference points, through a logarithm.
    squashed = export.producer((_outputs(export) or ("", ""))[0]).op_type == "Sigmoid"
    attends = bool(export.nodes("MatMul", "Attention")) and squashed
    return (_is_named_so(export) or attends) and not export.nodes("Log", "GridSample")


def _is_rt_detr(export: Export) -> bool:
    # Deformable DETR samples its maps too, but is trained on normalised pixels. Only it has group norm.
    plain = not export.nodes("InstanceNormalization", "GroupNormalization")
    named = _is_named_so(export) and bool(export.nodes("GridSample") and export.nodes("MaxPool"))
    return plain and (named or _is_joined(export))


def _fits(export: Export) -> bool:
    return _outputs(export) is not None


HEADS = {
    "detr": Head(lambda _: IMAGENET, _fits, lambda b, export: _decode(b, export, True), _is_detr, flexible=True),
    "rt_detr": Head(
        lambda _: InputSpec(std=(255,) * 3),
        lambda export: _fits(export) or _is_joined(export),
        _decode_sigmoid,
        _is_rt_detr,
        flexible=True,
    ),
}
