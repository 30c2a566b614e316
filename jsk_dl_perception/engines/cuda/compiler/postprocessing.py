"""The steps after the network: NMS, gathering the kept rows into host memory, and masks."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from jsk_dl_perception.engines.cuda.compiler.built_in_nms import SUPPRESS_BLOCK_SIZE, add_built_in_nms
from jsk_dl_perception.engines.cuda.compiler.expressions import Tensor, constant, from_row_major
from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.network import add_network
from jsk_dl_perception.engines.cuda.compiler.plan import BLOCK_SIZE, Buffer, GpuOutputs, Launch, MaskOutputs, ceil_div
from jsk_dl_perception.engines.cuda.compiler.program import Program
from jsk_dl_perception.engines.cuda.compiler.results import RESULT_BYTES, mask_windows_bytes
from jsk_dl_perception.engines.cuda.compiler.rewriting import simplify
from jsk_dl_perception.engines.results import result_dtype
from jsk_dl_perception.graph.ir import Graph
from jsk_dl_perception.models.extras import MASK_WEIGHTS, ORIENTED_BOX
from jsk_dl_perception.models.model import (
    BOX_MASKS,
    BOXES,
    KEPT_BOXES,
    KEPT_CLASS_IDS,
    PIXELS,
    PROTOTYPES,
    SCORES,
    MaskHead,
    Model,
    extra_output,
)
from jsk_dl_perception.settings import MAX_DETECTIONS

_UINT8 = np.dtype(np.uint8)
_FLOAT32 = np.dtype(np.float32)
# A MaskPlace of kernels/masks.cu.
_MASK_PLACE_BYTES = 40
# A frame whose masks take more than a page runs again for each further one. That costs more with a mask head, whose
# batches are small. These hold 18 and 72 masks that each fill a 720p frame.
_PROTOTYPE_PAGE_WORDS = 1 << 19
_MASK_HEAD_PAGE_WORDS = 1 << 21


class _Selection(NamedTuple):
    """What NMS leaves for the steps after it."""

    request: Buffer
    #: The number of detections, and then the index of each in the scores.
    kept: Buffer
    boxes: Buffer
    class_count: int
    #: A score's index, divided by this, is the row of its box.
    classes_per_box: int

    @property
    def max_count(self) -> int:
        """The most detections that there can be."""
        return self.kept.count - 1


def add_postprocessing(
    program: Program, model: Model, graph: Graph, tensors: dict[str, Tensor], request: Buffer, hardware: Hardware
) -> GpuOutputs:
    """Add the steps that store the network's outputs, run NMS, and write the kept rows and masks to host memory."""
    outputs = {name: tensors.get(name) or constant(graph.constants[name]) for name in graph.outputs}
    boxes = program.store_row_major(outputs[BOXES])
    scores = program.store_row_major(outputs[SCORES])
    extras = {name: program.store_row_major(outputs[extra_output(name)]) for name in model.extras}
    _, class_count = outputs[SCORES].shape
    selection = _add_nms(program, model, request, boxes, scores, class_count, extras.get(ORIENTED_BOX))

    detections = Buffer(_UINT8, RESULT_BYTES, on_host=True)
    buffers = (detections, request, selection.kept, boxes, scores)
    program.steps.append(Launch("gather_detections", buffers, 1, scalars=(class_count, selection.classes_per_box)))
    gathered = {}
    for name, shape_per_box in model.extras.items():
        if name != MASK_WEIGHTS:
            width = math.prod(shape_per_box)
            gathered[name] = Buffer(_FLOAT32, selection.max_count * width, on_host=True)
            extra_buffers = (gathered[name], selection.kept, extras[name])
            program.steps.append(Launch("gather_extra", extra_buffers, blocks=1, scalars=(class_count, width)))

    masks = None
    if model.mask_head:
        box_masks = _add_mask_head(program, model.mask_head, selection, outputs, hardware)
        masks = _add_box_masks(program, selection, box_masks, model.mask_head.covers_far_corner)
    elif MASK_WEIGHTS in extras:
        _, height, width, _ = graph.shape(PIXELS) or ()
        masks = _add_prototype_masks(program, selection, outputs[PROTOTYPES], extras[MASK_WEIGHTS], (width, height))
    return GpuOutputs(detections, gathered, result_dtype(model.extras, model.has_masks), masks)


def _add_nms(
    program: Program,
    model: Model,
    request: Buffer,
    boxes: Buffer,
    scores: Buffer,
    class_count: int,
    oriented_boxes: Buffer | None,
) -> _Selection:
    """Add the steps of NMS."""
    rules = model.nms_rules
    classes_per_box = 1 if rules.box_per_class else class_count
    max_count = min(MAX_DETECTIONS, scores.count)
    if model.mask_head and model.box_limit:
        max_count = min(max_count, model.box_limit)
    kept = Buffer(np.dtype(np.int32), 1 + max_count)
    blocks = ceil_div(scores.count, BLOCK_SIZE)
    steps = program.steps
    if rules.built_in:
        compared, keys = add_built_in_nms(program, rules.built_in, request, boxes, scores, class_count, oriented_boxes)
    else:
        compared = boxes
        keys = Buffer(np.dtype(np.uint64), scores.count)
        counts = (scores.count, class_count, classes_per_box)
        steps.append(Launch("nms_find_candidates", (keys, request, boxes, scores), blocks, counts))
    if rules.class_limit:
        steps.append(Launch("nms_limit_per_class", (keys, request), blocks, (class_count, rules.class_limit)))
    buffers = (kept, request, compared, keys)
    if oriented_boxes:
        suppress = Launch("nms_suppress_oriented", (*buffers, oriented_boxes), 1, (max_count, class_count))
    else:
        scalars = (max_count, class_count, classes_per_box, float(rules.distance_power), float(rules.max_iou))
        suppress = Launch("nms_suppress", buffers, 1, scalars)
    steps.append(replace(suppress, block_size=SUPPRESS_BLOCK_SIZE))
    return _Selection(request, kept, boxes, class_count, classes_per_box)


def _add_mask_head(
    program: Program, head: MaskHead, selection: _Selection, features: dict[str, Tensor], hardware: Hardware
) -> Tensor:
    """Add the steps of a mask head, which runs on the most boxes that there can be, and return its output.

    Raises NotImplementedError if one of its operators cannot be lowered.
    """
    count = selection.max_count
    boxes = Buffer(_FLOAT32, count * 4)
    class_ids = Buffer(_FLOAT32, count)
    program.steps += [
        Launch("gather_boxes", (boxes, selection.kept, selection.boxes), 1, (count, selection.classes_per_box)),
        Launch("gather_class_ids", (class_ids, selection.kept), 1, (count, selection.class_count)),
    ]
    tensors = {name: features[name] for name in head.features}
    tensors[KEPT_BOXES] = from_row_major(boxes, (count, 4))
    tensors[KEPT_CLASS_IDS] = from_row_major(class_ids, (count,))
    graph = Graph.of(head.graph)
    for name, tensor in tensors.items():
        graph.types[name] = helper.make_tensor_type_proto(TensorProto.FLOAT, tensor.shape)
    if left_over := add_network(program, simplify(graph), tensors, hardware):
        raise NotImplementedError(f"the {left_over[0].op_type} in its mask head cannot run on the GPU")
    return tensors[BOX_MASKS]


def _add_box_masks(program: Program, selection: _Selection, box_masks: Tensor, covers_far_corner: bool) -> MaskOutputs:
    """Add the steps that paste a mask head's probabilities [K, side, side] into the frame."""
    side = box_masks.shape[-1]
    inputs = (program.store_row_major(box_masks),)
    return _add_masks(program, selection, "box", _MASK_HEAD_PAGE_WORDS, (side, covers_far_corner), inputs, (side,))


def _add_prototype_masks(
    program: Program, selection: _Selection, prototypes: Tensor, weights: Buffer, canvas_size: tuple[int, int]
) -> MaskOutputs:
    """Add the steps that make masks of prototypes [1, C, H, W] and each box's weights."""
    _, channels, height, width = prototypes.shape
    cells_per_pixel = (width / canvas_size[0], height / canvas_size[1])
    inputs = (program.store_feature_map(prototypes), weights)
    sizes = (selection.class_count, channels, height, width)
    return _add_masks(program, selection, "prototype", _PROTOTYPE_PAGE_WORDS, cells_per_pixel, inputs, sizes)


def _add_masks(
    program: Program,
    selection: _Selection,
    kind: str,
    page_words: int,
    place_scalars: tuple[float, ...],
    fill_inputs: tuple[Buffer, ...],
    fill_scalars: tuple[int, ...],
) -> MaskOutputs:
    """Add one `kind` of the two kernels of kernels/masks.cu, with the arguments that only that kind has."""
    places = Buffer(_UINT8, selection.max_count * _MASK_PLACE_BYTES)
    windows = Buffer(_UINT8, mask_windows_bytes(selection.max_count), on_host=True)
    page = Buffer(np.dtype(np.uint32), page_words, on_host=True)
    shared = (windows, selection.request, selection.kept)
    place_buffers = (places, *shared, selection.boxes)
    fill_buffers = (page, *shared, places, *fill_inputs)
    program.steps += [
        Launch(f"place_{kind}_masks", place_buffers, 1, (selection.classes_per_box, *place_scalars)),
        Launch(f"fill_{kind}_masks", fill_buffers, ceil_div(page_words, BLOCK_SIZE), (page_words, *fill_scalars)),
    ]
    return MaskOutputs(windows, page)
