"""SSD's heads: plain scores and boxes, TFLite's, and that of TensorFlow's detection API."""

import onnx
from onnx import TensorProto

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.graph.ir import ancestors, attributes, walk_nodes
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.heads.base import UNCOUNTED, Decoded, Head, by_class, in_pixels, rows_of
from jsk_dl_perception.models.heads.export import Export

_TF_NAMES = ("detection_boxes", "detection_classes", "detection_scores")


def _ssd_outputs(export: Export) -> tuple[str, str] | None:
    shapes = export.outputs
    if len(shapes) != 2 or any(len(shape) != 3 for shape in shapes.values()):
        return None
    # With three classes and the background both have four columns, and only the names tell them apart.
    boxes, scores = sorted(shapes, key=lambda name: (shapes[name][2] != 4, "box" not in name.lower()))
    settled = shapes[scores][2] != 4 or ("box" in boxes.lower()) != ("box" in scores.lower())
    if not settled:
        boxes, scores = sorted(shapes, key=lambda name: export.producer(name).op_type == "Softmax")
        settled = export.producer(scores).op_type == "Softmax" != export.producer(boxes).op_type
    fits = shapes[boxes][2] == 4 and shapes[boxes][1] == shapes[scores][1] and shapes[scores][2] > 1
    return (boxes, scores) if settled and fits else None


def _decode_ssd(builder: Builder, export: Export) -> Decoded:
    boxes, scores = _ssd_outputs(export) or ("", "")
    columns = export.outputs[scores][2]
    foreground = builder.slice(rows_of(builder, scores, columns), 1, columns)
    return Decoded(in_pixels(builder, rows_of(builder, boxes, 4)), foreground, columns - 1, 0.3)


def _has_softmax_and_priors(export: Export) -> bool:
    # Without these the outputs are logits or offsets, which would give wrong boxes and no error.
    boxes, scores = _ssd_outputs(export) or ("", "")
    decodes = any(node.op_type == "Exp" for node in ancestors(export.proto.graph.node, [boxes]))
    return decodes and export.producer(scores).op_type == "Softmax"


def _fits_tflite(export: Export) -> bool:
    return len(export.proto.graph.output) == 4 and len(export.nodes("NonMaxSuppression")) == 1


def _tflite_input(export: Export) -> InputSpec:
    # TensorFlow's float models for TFLite take values from -1 to 1.
    return (
        InputSpec() if export.image.elem_type == TensorProto.UINT8 else InputSpec(mean=(127.5,) * 3, std=(127.5,) * 3)
    )


def _decode_tflite(builder: Builder, export: Export) -> Decoded:
    # The graph is cut before its NMS, so that ours runs in its place: on the GPU, and with live thresholds.
    (nms,) = export.nodes("NonMaxSuppression")
    boxes, scores = nms.input[:2]
    inferred = onnx.shape_inference.infer_shapes(export.proto, data_prop=True).graph.value_info
    class_count = next((v.type.tensor_type.shape.dim[1].dim_value for v in inferred if v.name == scores), 0)
    class_count = class_count or export.probe([scores])[0].shape[1]
    iou = export.constant(nms.input[3]) if len(nms.input) > 3 else None
    if iou is None or attributes(nms).get("center_point_box"):
        raise InputError("its NonMaxSuppression is not that of a TFLite SSD, with corner boxes and fixed settings")
    rows = rows_of(builder, builder.op("Transpose", scores, perm=[0, 2, 1]), class_count)
    limit = max(shape[1] for shape in export.outputs.values() if len(shape) > 1)
    boxes = in_pixels(builder, rows_of(builder, boxes, 4), y_first=True)
    return Decoded(boxes, rows, class_count, iou.item(), limit, nms_in_file=True)


def _tf_outputs(export: Export) -> list[str]:
    """Boxes, classes and scores, or nothing."""
    named = {value.name.split(":")[0]: value.name for value in export.proto.graph.output}
    if found := [named[key] for key in _TF_NAMES if key in named]:
        return found * (len(found) == 3)
    looped = any(node.op_type == "NonMaxSuppression" for node in walk_nodes(export.nodes("Loop")))
    if not looped or sorted(map(len, export.outputs.values())) != [1, 2, 2, 3]:
        return []
    # Renamed, the classes still show as whole numbers from 1, which scores are not.
    _, scores, ids, boxes = sorted(export.results.items(), key=lambda item: (item[1].ndim, item[1].min(initial=1)))
    counted = (ids[1] >= 1).all() and not (ids[1] % 1).any() and (scores[1] < 1).any()
    return [boxes[0], ids[0], scores[0]] * bool(counted and boxes[1].shape[2] == 4)


def _tf_class_count(export: Export) -> int:
    # TensorFlow 2 also gives every class's score, with the background's. Before, there is one NMS node for each class.
    if table := export.named("detection_multiclass_scores"):
        return export.outputs[table][-1] - 1
    if count := sum(node.op_type == "NonMaxSuppression" for node in walk_nodes(export.proto.graph.node)):
        return count
    raise InputError(UNCOUNTED)


def _decode_tf(builder: Builder, export: Export) -> Decoded:
    count = export.class_count or _tf_class_count(export)
    boxes, ids, scores = (
        rows_of(builder, name, columns) for name, columns in zip(_tf_outputs(export), (4, 1, 1), strict=True)
    )
    table = by_class(builder, ids, scores, range(1, count + 1), boxes)
    return Decoded(in_pixels(builder, boxes, y_first=True), table, count, 1.0, nms_in_file=True)


HEADS = {
    "tf_detection_api": Head(lambda _: InputSpec(), lambda export: bool(_tf_outputs(export)), _decode_tf),
    "tflite_ssd": Head(_tflite_input, _fits_tflite, _decode_tflite),
    "ssd": Head(
        lambda _: InputSpec(mean=(127,) * 3, std=(128,) * 3),
        lambda export: _ssd_outputs(export) is not None,
        _decode_ssd,
        _has_softmax_and_priors,
    ),
}
