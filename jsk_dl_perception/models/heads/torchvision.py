"""The head of torchvision's SSD, Faster R-CNN and Mask R-CNN, which normalise, resize and run NMS inside."""

from dataclasses import replace
from functools import cached_property

from onnx import TensorProto

from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.graph.ir import Builder, ancestors
from jsk_dl_perception.images.preprocess import Canvas
from jsk_dl_perception.models.descriptor import DESCRIPTOR, InputSpec, Provenance
from jsk_dl_perception.models.heads.base import (
    UNIT_RANGE,
    Head,
    SelectedOutputs,
    scores_by_class,
    unknown_class_count,
    with_zero_row,
)
from jsk_dl_perception.models.heads.nms_cut import NmsCut, find_nms_cut
from jsk_dl_perception.models.heads.nms_trials import NmsForm
from jsk_dl_perception.models.heads.rcnn.layout import (
    Layout,
    UnknownLayoutError,
    box_outputs,
    has_keypoint_head,
    later_head_nodes,
    read_layout,
)
from jsk_dl_perception.models.heads.rcnn.proof import prove
from jsk_dl_perception.models.heads.rcnn.rebuild import rebuild
from jsk_dl_perception.models.heads.trial import check_boxes, check_scores
from jsk_dl_perception.models.model import NO_NMS, Decoded, Model, build_model


class Torchvision(Head):
    """Three outputs: boxes [N, 4] in pixels, class ids [N] that count from 1, and scores [N]. Masks may follow.

    An R-CNN is rebuilt with fixed shapes where that can be proved right, and an SSD is cut before its NMS. Any other
    export is read from those outputs.
    """

    name = "torchvision"
    any_size = True
    float_resize = True

    def fits(self) -> bool:
        return isinstance(self._layout, Layout) or self._outputs is not None

    def is_certain(self) -> bool:
        # The ONNX Model Zoo's Faster R-CNN has the same outputs, but takes BGR with the mean taken off.
        first_convolved = [node.input[0] for node in self.export.nodes("Conv")[:1]]
        preprocessing = ancestors(self.export.proto.graph.node, first_convolved)
        return {"Sub", "Div", "Resize"} <= {node.op_type for node in preprocessing}

    def check(self) -> None:
        if isinstance(self._layout, Layout):
            return
        assert self._outputs
        check_scores(self.export.rows_on_noise(self._outputs.scores, 1))
        # The few boxes that pass a model's own NMS on noise are weaker evidence than its structure.
        if not self.is_certain():
            check_boxes(self.export.rows_on_noise(self._outputs.boxes, 4), "corners", self.export.size)

    def assumed_input(self) -> InputSpec:
        # SSD is trained on stretched frames. The others keep a frame's shape, and pad with its mean.
        return InputSpec(std=UNIT_RANGE, resize="letterbox_top_left" if self.export.nodes("RoiAlign") else "stretch")

    def build(self, builder: Builder, canvas: Canvas, provenance: Provenance) -> Model:
        if loss := self._loss():
            if provenance.origins["head"] != DESCRIPTOR:
                raise InputError(f"{loss}; to use its boxes alone, set `head: {self.name}` in a descriptor")
            provenance = replace(provenance, caution=loss)
        if not isinstance(self._layout, Layout):
            # The cut holds the factor from the network's size to the input's, so that must be fixed.
            cut = None if canvas.resize == "short_side" else self._find_nms_cut()
            return build_model(builder, canvas, cut.decode(builder)[0] if cut else self.decode(builder), provenance)
        if canvas.resize == "short_side":
            canvas = replace(canvas, scaling="torchvision")
        return build_model(builder, canvas, rebuild(builder, self.export.proto, self._layout, canvas), provenance)

    def decode(self, builder: Builder) -> Decoded:
        assert self._outputs
        class_count = self.export.class_count or self._class_count()
        boxes = with_zero_row(builder, self._outputs.boxes, 4)
        class_ids = with_zero_row(builder, self._outputs.class_ids, 1)
        scores = with_zero_row(builder, self._outputs.scores, 1)
        scores = scores_by_class(builder, class_ids, scores, range(1, class_count + 1), boxes)
        return Decoded(boxes, scores, class_count, NO_NMS, nms_in_file=True)

    def _find_nms_cut(self) -> NmsCut | None:
        assert self._outputs
        export = self.export
        if export.nodes("RoiAlign"):
            return None
        class_count = export.class_count or self._class_count()
        form = NmsForm(class_count, frame=export.size, has_background=True, multi_label=True)
        return find_nms_cut(export, form, self._outputs, SelectedOutputs.to_rows)

    @cached_property
    def _layout(self) -> Layout | str:
        """The layout of an R-CNN that can be rebuilt, or else why it cannot."""
        if not self.export.nodes("RoiAlign"):
            return "it has no ROIAlign"
        try:
            layout = read_layout(self.export.proto)
            prove(self.export, layout)
        except (InputError, UnknownLayoutError) as error:
            return one_line(error)
        return layout

    def _loss(self) -> str | None:
        """Return which of the export's results the model would lack, and why, or None."""
        nodes = self.export.proto.graph.node
        if has_keypoint_head(nodes):
            return "it is a Keypoint R-CNN, whose keypoints are not supported"
        if later_head_nodes(nodes) and isinstance(self._layout, str):
            return f"its masks cannot be made, since it is not built as torchvision's Mask R-CNN is ({self._layout})"
        return None

    @cached_property
    def _outputs(self) -> SelectedOutputs | None:
        """Their names are whatever the user gave, and their order differs between models."""
        proto = self.export.proto
        names = box_outputs(proto)
        types = {value.name: value.type.tensor_type.elem_type for value in proto.graph.output if value.name in names}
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
        if later_head_nodes(self.export.proto.graph.node):
            # The layers of the masks or the keypoints come after it.
            softmaxes = self.export.nodes("Softmax")[-1:]
        if len(softmaxes) != 1:
            raise unknown_class_count()
        with_background = self.export.run_on_noise(softmaxes[0].output)[0].shape[-1]
        return int(with_background) - 1
