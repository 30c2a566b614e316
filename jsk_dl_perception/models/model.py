"""`Model`, the one form that every importer yields and every engine runs, and the two ends of its graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.images.preprocess import FRAME_SIZE, Canvas
from jsk_dl_perception.models.built_in_nms import BuiltInNms
from jsk_dl_perception.models.descriptor import DEFAULT_PAD, InputSpec, Provenance
from jsk_dl_perception.models.extras import KEYPOINTS, MASK_WEIGHTS, check_extras
from jsk_dl_perception.models.text_encoder import TextEncoder
from jsk_dl_perception.settings import USUAL_THRESHOLDS, ModelThresholds

#: The graph's input: the canvas, [1, height, width, 3].
PIXELS = "jsk_dl/pixels"
#: A second input of `Model.padded`: float32 [2], the width and the height that the frame takes of the canvas.
EXTENT = "jsk_dl/extent"
#: A second input of a model with a `text_encoder`: float32 [prompts, size]. A row of zeros is no prompt, and scores 0.
PROMPT_EMBEDDINGS = "jsk_dl/prompt_embeddings"
#: The first output, [N, 4]: x1, y1, x2, y2 on the canvas.
BOXES = "jsk_dl/boxes"
#: The second output, [N, class_count], without a background class.
SCORES = "jsk_dl/scores"
#: The last output of a model with MASK_WEIGHTS: [1, weights, height, width], whose cells tile the canvas.
PROTOTYPES = "jsk_dl/prototypes"
#: The inputs of a `MaskHead`: float32 [K, 4] on the canvas, and float32 [K], of the detections that NMS has kept.
KEPT_BOXES = "jsk_dl/kept_boxes"
KEPT_CLASS_IDS = "jsk_dl/kept_class_ids"
#: The output of a `MaskHead`: [K, side, side], the probability that each cell of a box is part of its object.
BOX_MASKS = "jsk_dl/box_masks"

#: The `nms_thresh` of a model that needs no NMS, or has done its own: no IoU is above it.
NO_NMS = 1.0
NHWC_TO_NCHW = (0, 3, 1, 2)
NCHW_TO_NHWC = (0, 2, 3, 1)
# ITU-R BT.601 in OpenCV's fixed point, which float32 holds exactly.
_LUMA = np.array([9798, 19235, 3735]) / 32768


@dataclass(frozen=True)
class NmsRules:
    """How a model's own tool departs from plain NMS, which is the default. The export stores the fields' names."""

    #: DIoU-NMS takes the centres' squared distance, over that of the far corners and to this power, off the IoU.
    distance_power: float = 0.0
    #: Only this many of each class's best candidates take part. 0 is all.
    class_limit: int = 0
    #: Whether each class has a box of its own, as in an R-CNN. BOXES is then [N * class_count, 4], in the order of the
    #: scores, and every score is a candidate whatever `multi_label` is.
    box_per_class: bool = False
    #: The threshold of a file's own NMS that the engine runs in its place. `nms_thresh` can only tighten it.
    max_iou: float = 1.0
    #: The NMS of an export that has been cut before it. It runs first, and what it keeps are the candidates.
    built_in: BuiltInNms | None = None


@dataclass(frozen=True)
class MaskHead:
    """The part of a Mask R-CNN that runs after NMS, on the kept boxes alone."""

    #: From KEPT_BOXES, KEPT_CLASS_IDS and `features` to BOX_MASKS. K is any number from 1 to `Model.box_limit`.
    graph: onnx.ModelProto
    #: Its other inputs, which are the last outputs of `Model.graph`.
    features: tuple[str, ...]
    #: A mask gets a border of one empty cell, and is resized to its box, which has grown alike. With this, the box's
    #: corners are truncated and the mask also covers the far corner's column and row, as in Detectron. Without it they
    #: are rounded, as in ChainerCV.
    covers_far_corner: bool = True


@dataclass(frozen=True)
class Licence:
    """The terms of a model's weights, which also hold for its exports and for what is trained from it."""

    name: str
    #: Whether the file states none, so that this is the one that its maker's weights are known to have.
    is_assumed: bool = False


@dataclass(frozen=True)
class Model:
    """A graph from PIXELS to BOXES, SCORES and the extra outputs. Thresholds and NMS are the engine's work.

    Raises InputError for an extra output with a bad name or shape.
    """

    graph: onnx.ModelProto
    canvas: Canvas
    class_count: int
    nms_thresh: float
    #: The class names that the file holds.
    names: list[str] | None = None
    #: The most boxes that the model's own post-processing lets through.
    box_limit: int | None = None
    nms_rules: NmsRules = NmsRules()
    provenance: Provenance | None = None
    #: For `short_side`: builds a graph of one size that gives the same result for a frame in its top left corner.
    padded: Callable[[], onnx.ModelProto] | None = None
    #: The shape of one box's values in each extra output, by name. They follow SCORES in the graph's outputs.
    extras: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    #: One for each keypoint, if the model has KEYPOINTS.
    keypoint_names: list[str] | None = None
    #: A model that has one also has a `box_limit`.
    mask_head: MaskHead | None = None
    licence: Licence | None = None
    thresholds: ModelThresholds = USUAL_THRESHOLDS
    #: Of an open-vocabulary model. Each frame's prompts are then its classes, and `class_count` is their limit.
    text_encoder: TextEncoder | None = None

    def __post_init__(self) -> None:
        check_extras(self.extras)

    @property
    def has_masks(self) -> bool:
        """Whether each detection gets a mask."""
        return MASK_WEIGHTS in self.extras or self.mask_head is not None


@dataclass(frozen=True)
class ExtraOutput:
    """A per-box output beside boxes and scores, such as keypoints: a tensor that reshapes to [N, *shape]."""

    tensor: str
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Decoded:
    """The tensors that a head's nodes end in, and the settings that come with the head. `Model` describes them."""

    boxes: str
    scores: str
    class_count: int
    nms_thresh: float
    #: Whether the file decides `nms_thresh`, by its own value or by needing no NMS.
    nms_in_file: bool = False
    box_limit: int | None = None
    nms_rules: NmsRules = NmsRules()
    #: By name. The engines gather the rows of the boxes that NMS keeps, which arrive in `Detections.extras`.
    extras: Mapping[str, ExtraOutput] = field(default_factory=dict)
    #: The tensor that becomes PROTOTYPES, for a head with MASK_WEIGHTS.
    prototypes: str | None = None
    #: Its `features` are float32 tensors of the same builder, and keep their names.
    mask_head: MaskHead | None = None
    #: The names that the file holds, for a head with KEYPOINTS. Without them, keypoints are named by their numbers.
    keypoint_names: list[str] | None = None


def extra_output(name: str) -> str:
    """Return the name, in the graph, of one of `Model.extras`."""
    return f"jsk_dl/extras/{name}"


def make_canvas(spec: InputSpec, float_resize: bool = False) -> Canvas:
    """Return the canvas of an input whose size is known."""
    assert spec.size
    return Canvas(
        size=spec.size,
        channels="bgr" if spec.channels == "bgr" else "rgb",
        resize=spec.resize or "stretch",
        pad=DEFAULT_PAD if spec.pad is None else spec.pad,
        float_resize=float_resize,
    )


def normalise(builder: Builder, spec: InputSpec) -> str:
    """Add the nodes from PIXELS to `(pixel - mean) / std`, float32 and NCHW."""
    tensor = builder.op("Transpose", builder.to_float(PIXELS), perm=NHWC_TO_NCHW)
    if spec.channels == "grey":
        # The bias of a half makes the floor round.
        tensor = builder.op("Floor", builder.op("Conv", tensor, _LUMA.reshape(1, 3, 1, 1), [0.5]))
    if spec.mean and any(spec.mean):
        tensor = builder.op("Sub", tensor, _per_channel(spec.mean[: spec.channel_count]))
    if spec.std and set(spec.std) != {1}:
        tensor = builder.op("Div", tensor, _per_channel(spec.std[: spec.channel_count]))
    return tensor


def _per_channel(values: Sequence[float]) -> NDArray[np.float32]:
    # ONNX Runtime does this before the transposition, where three values take many times as long as one.
    if len(set(values)) == 1:
        values = values[:1]
    return np.reshape(values, (1, -1, 1, 1)).astype(np.float32)


def corner_boxes(builder: Builder, centres: str, sizes: str) -> str:
    """Add the nodes that make boxes [N, 4] of centres and sizes [N, 2]."""
    half = builder.op("Mul", sizes, 0.5)
    return builder.op("Concat", builder.op("Sub", centres, half), builder.op("Add", centres, half), axis=1)


def finish_graph(
    builder: Builder,
    canvas: Canvas,
    boxes: str,
    scores: str,
    extras: Mapping[str, ExtraOutput] | None = None,
    prototypes: str | None = None,
    features: Sequence[str] = (),
) -> onnx.ModelProto:
    """Return the builder's graph, with the input and the outputs of a `Model`. `features` are its `MaskHead`'s."""
    builder.op("Identity", boxes, output=BOXES)
    builder.op("Identity", scores, output=SCORES)
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None]) for name in (BOXES, SCORES)]
    for name, extra in (extras or {}).items():
        output = builder.op("Reshape", builder.to_float(extra.tensor), [-1, *extra.shape], output=extra_output(name))
        outputs.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, [None, *extra.shape]))
    if prototypes:
        builder.op("Identity", builder.to_float(prototypes), output=PROTOTYPES)
        outputs.append(helper.make_tensor_value_info(PROTOTYPES, TensorProto.FLOAT, [1, None, None, None]))
    outputs += [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in features]
    spatial_shape: tuple[int | str, ...] = ("height", "width") if canvas.resize == "short_side" else canvas.size[::-1]
    pixel_type = TensorProto.FLOAT if canvas.float_resize else TensorProto.UINT8
    inputs = [helper.make_tensor_value_info(PIXELS, pixel_type, [1, *spatial_shape, 3])]
    if any(FRAME_SIZE in node.input for node in builder.nodes):
        inputs.append(helper.make_tensor_value_info(FRAME_SIZE, TensorProto.FLOAT, [2]))
    return builder.finish(inputs, outputs)


def build_model(builder: Builder, canvas: Canvas, decoded: Decoded, provenance: Provenance) -> Model:
    """Return the model whose graph ends in a head's tensors."""
    features = decoded.mask_head.features if decoded.mask_head else ()
    keypoint_names = decoded.keypoint_names
    if KEYPOINTS in decoded.extras and not keypoint_names:
        keypoint_names = [str(number) for number in range(decoded.extras[KEYPOINTS].shape[0])]
    return Model(
        graph=finish_graph(
            builder, canvas, decoded.boxes, decoded.scores, decoded.extras, decoded.prototypes, features
        ),
        canvas=canvas,
        class_count=decoded.class_count,
        nms_thresh=decoded.nms_thresh,
        box_limit=decoded.box_limit,
        nms_rules=decoded.nms_rules,
        provenance=provenance.with_nms_from_file() if decoded.nms_in_file else provenance,
        extras={name: extra.shape for name, extra in decoded.extras.items()},
        keypoint_names=keypoint_names,
        mask_head=decoded.mask_head,
    )
