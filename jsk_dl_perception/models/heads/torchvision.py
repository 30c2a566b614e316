"""The head of torchvision's SSD and Faster R-CNN, which normalise, resize and run NMS inside."""

from functools import cached_property

from onnx import TensorProto

from jsk_dl_perception.graph.ir import Builder, ancestors
from jsk_dl_perception.models.descriptor import InputSpec
from jsk_dl_perception.models.heads.base import (
    UNIT_RANGE,
    Head,
    SelectedOutputs,
    scores_by_class,
    unknown_class_count,
    with_zero_row,
)
from jsk_dl_perception.models.heads.trial import check_boxes, check_scores
from jsk_dl_perception.models.model import NO_NMS, Decoded


class Torchvision(Head):
    """Three outputs: boxes [N, 4] in pixels, class ids [N] that count from 1, and scores [N]."""

    name = "torchvision"
    any_size = True
    float_resize = True

    def fits(self) -> bool:
        return self._outputs is not None

    def is_certain(self) -> bool:
        # The ONNX Model Zoo's Faster R-CNN has the same outputs, but takes BGR with the mean taken off.
        first_convolved = [node.input[0] for node in self.export.nodes("Conv")[:1]]
        preprocessing = ancestors(self.export.proto.graph.node, first_convolved)
        return {"Sub", "Div", "Resize"} <= {node.op_type for node in preprocessing}

    def check(self) -> None:
        assert self._outputs
        check_scores(self.export.rows_on_noise(self._outputs.scores, 1))
        # The few boxes that pass a model's own NMS on noise are weaker evidence than its structure.
        if not self.is_certain():
            check_boxes(self.export.rows_on_noise(self._outputs.boxes, 4), "corners", self.export.size)

    def assumed_input(self) -> InputSpec:
        # SSD is trained on stretched frames. The others keep a frame's shape, and pad with its mean.
        return InputSpec(std=UNIT_RANGE, resize="letterbox_top_left" if self.export.nodes("RoiAlign") else "stretch")

    def decode(self, builder: Builder) -> Decoded:
        assert self._outputs
        class_count = self.export.class_count or self._class_count()
        boxes = with_zero_row(builder, self._outputs.boxes, 4)
        class_ids = with_zero_row(builder, self._outputs.class_ids, 1)
        scores = with_zero_row(builder, self._outputs.scores, 1)
        scores = scores_by_class(builder, class_ids, scores, range(1, class_count + 1), boxes)
        return Decoded(boxes, scores, class_count, NO_NMS, nms_in_file=True)

    @cached_property
    def _outputs(self) -> SelectedOutputs | None:
        """Their names are whatever the user gave, and their order differs between models."""
        types = {value.name: value.type.tensor_type.elem_type for value in self.export.proto.graph.output}
        integers = [name for name, elem_type in types.items() if elem_type == TensorProto.INT64]
        if len(types) != 3 or len(integers) != 1:
            return None
        shapes = self.export.output_shapes
        scores, boxes = sorted(types.keys() - integers, key=lambda name: len(shapes[name]))
        if len(shapes[scores]) != 1 or shapes[boxes][1:] != (4,):
            return None
        return SelectedOutputs(boxes, integers[0], scores)

    def _class_count(self) -> int:
        softmaxes = self.export.postprocessing_nodes("Softmax")
        if len(softmaxes) != 1:
            raise unknown_class_count()
        with_background = self.export.run_on_noise(softmaxes[0].output)[0].shape[-1]
        return int(with_background) - 1
