"""The steps of the NMS that an export had inside, whose kernels are in kernels/built_in_nms.cu and nms.cu."""

import numpy as np

from jsk_dl_perception.engines.cuda.compiler.plan import BLOCK_SIZE, Buffer, Launch, ceil_div
from jsk_dl_perception.engines.cuda.compiler.program import Program
from jsk_dl_perception.models.built_in_nms import BuiltInNms
from jsk_dl_perception.models.model import NO_NMS

SUPPRESS_BLOCK_SIZE = 512
_KEY = np.dtype(np.uint64)
# Of the kernels in which each warp takes one candidate after another.
_BLOCKS = 256


def add_built_in_nms(
    program: Program,
    nms: BuiltInNms,
    request: Buffer,
    boxes: Buffer,
    scores: Buffer,
    class_count: int,
    oriented_boxes: Buffer | None,
) -> tuple[Buffer, Buffer]:
    """Add the steps, and return the boxes and the keys of the candidates that are left for the user's NMS."""
    steps = program.steps
    box_limit = min(nms.box_limit, scores.count)
    blocks = ceil_div(scores.count, BLOCK_SIZE)
    own_request = Buffer(request.dtype, request.count)
    # Gaussians are suppressed by a kernel of their own, after which the greedy one only takes the best.
    greedy_thresh = NO_NMS if nms.gaussian_scale else float(nms.iou_thresh)
    settings = (class_count, float(nms.score_thresh), greedy_thresh, box_limit, nms.multi_label, nms.agnostic)
    steps.append(Launch("built_in_nms_request", (own_request, request), 1, settings))

    keys = Buffer(_KEY, scores.count)
    counts = (scores.count, class_count, class_count)
    steps.append(Launch("nms_find_candidates", (keys, own_request, boxes, scores), blocks, counts))
    if nms.gaussian_scale or nms.candidate_limit:
        survivors = Buffer(_KEY, scores.count)
        buffers = (survivors, own_request, keys)
        scalars = (_BLOCKS, class_count, nms.candidate_limit or scores.count)
        if nms.gaussian_scale:
            assert oriented_boxes
            measure = (float(nms.gaussian_scale), float(nms.iou_thresh))
            steps.append(Launch("nms_suppress_gaussians", (*buffers, oriented_boxes), _BLOCKS, (*scalars, *measure)))
        else:
            steps.append(Launch("nms_suppress_beyond_limit", buffers, _BLOCKS, scalars))
        keys = survivors

    kept = Buffer(np.dtype(np.int32), 1 + box_limit)
    plain_nms = (box_limit, class_count, class_count, 0.0, NO_NMS)
    steps.append(Launch("nms_suppress", (kept, own_request, boxes, keys), 1, plain_nms, SUPPRESS_BLOCK_SIZE))
    keys_left = Buffer(_KEY, box_limit)
    boxes_left = Buffer(boxes.dtype, boxes.count)
    width, height = nms.clip_to or (0, 0)
    all_buffers = (keys_left, boxes_left, request, own_request, kept, boxes, scores)
    sizes = (class_count, float(width), float(height))
    steps.append(Launch("built_in_nms_candidates", all_buffers, ceil_div(box_limit, BLOCK_SIZE), sizes))
    return boxes_left, keys_left
