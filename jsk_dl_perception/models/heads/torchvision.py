"""torchvision's SSD and Faster R-CNN, which normalise, resize and choose their boxes inside."""

from onnx import TensorProto

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.graph.ir import ancestors
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.heads.base import UNCOUNTED, Decoded, Head, by_class, rows_of
from jsk_dl_perception.models.heads.export import Export


def _outputs(export: Export) -> tuple[str, str, str] | None:
    """Boxes, labels and scores. Their names are whatever the user gave, and their order differs between models."""
    kinds = {value.name: value.type.tensor_type.elem_type for value in export.proto.graph.output}
    labels = [name for name, kind in kinds.items() if kind == TensorProto.INT64]
    if len(kinds) != 3 or len(labels) != 1:
        return None
    scores, boxes = sorted(kinds.keys() - labels, key=lambda name: len(export.outputs[name]))
    return (boxes, labels[0], scores) if (len(export.outputs[scores]), export.outputs[boxes][1:]) == (1, (4,)) else None


def _normalises(export: Export) -> bool:
    # The ONNX Model Zoo's Faster R-CNN has the same outputs, but takes BGR with the mean taken off.
    stem = ancestors(export.proto.graph.node, (node.input[0] for node in export.nodes("Conv")[:1]))
    return {"Sub", "Div", "Resize"} <= {node.op_type for node in stem}


def _input(export: Export) -> InputSpec:
    # SSD is trained on stretched frames. The others keep a frame's shape, and pad with its mean.
    return InputSpec(std=(255,) * 3, resize="letterbox_top_left" if export.nodes("RoiAlign") else "stretch")


def _class_count(export: Export) -> int:
    shares = [node for node in export.tail if node.op_type == "Softmax"]
    if len(shares) != 1:
        raise InputError(UNCOUNTED)
    return int(export.probe(shares[0].output)[0].shape[-1]) - 1


def _decode(builder: Builder, export: Export) -> Decoded:
    count = export.class_count or _class_count(export)
    # A row that scores 0 spares the nodes below empty tensors, which some of them refuse.
    boxes, ids, scores = (
        builder.op("Concat", rows_of(builder, name, columns), [[0.0] * columns], axis=0)
        for name, columns in zip(_outputs(export) or (), (4, 1, 1), strict=True)
    )
    return Decoded(boxes, by_class(builder, ids, scores, range(1, count + 1), boxes), count, 1.0, nms_in_file=True)


HEADS = {
    "torchvision": Head(
        _input, lambda export: _outputs(export) is not None, _decode, _normalises, flexible=True, float_resize=True
    )
}
