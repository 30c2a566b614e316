"""An R-CNN's choice of proposals, as the steps of kernels/proposals.cu. Its levels are independent of each other."""

from dataclasses import dataclass

import numpy as np

from jsk_dl_perception.engines.cuda.compiler.expressions import Tensor, from_row_major
from jsk_dl_perception.engines.cuda.compiler.operators.context import (
    ANY_COST,
    Lowering,
    LoweringContext,
    UnsupportedError,
)
from jsk_dl_perception.engines.cuda.compiler.operators.movement import columns, concatenate, reshape
from jsk_dl_perception.engines.cuda.compiler.operators.top_k import sort_keys
from jsk_dl_perception.engines.cuda.compiler.plan import BLOCK_SIZE, Buffer, Launch, ceil_div, round_up
from jsk_dl_perception.graph.regions import SELECT_PROPOSALS

# The same as in kernels/proposals.cu.
_SUPPRESSED_AT_ONCE = 512
_WORD_BITS = 32
# A `Proposal` is a box and a score.
_PROPOSAL_WIDTH = 5
# NMS takes a bit for each pair of a level's candidates, which makes 128 MiB for this many.
_MAX_CANDIDATES = 1 << 15

_WORD = np.dtype(np.uint32)
_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class _Ranking:
    """The `count` best of some boxes. `keys` starts with theirs, best first."""

    keys: Buffer
    boxes: Buffer
    count: int


def _lower_select_proposals(context: LoweringContext) -> list[Tensor]:
    settings = context.attributes
    if settings["pre_nms_count"] > _MAX_CANDIDATES:
        raise UnsupportedError
    min_size, *inputs = (context.input(position, ANY_COST) for position in range(len(context.node.input)))
    level_count = len(inputs) // 2
    kept = []
    for boxes, scores in zip(inputs[:level_count], inputs[level_count:], strict=True):
        count = min(settings["pre_nms_count"], scores.shape[0])
        kept.append(_suppress(context, _rank(context, boxes, scores, min_size, count)))

    count = settings["count"]
    boxes, scores = _boxes_and_scores(concatenate(kept, axis=0))
    best = _rank(context, boxes, scores, min_size, count)
    proposals = Buffer(_FLOAT32, count * _PROPOSAL_WIDTH)
    blocks = ceil_div(count, BLOCK_SIZE)
    context.program.steps.append(Launch("proposals_gather", (proposals, best.keys, best.boxes), blocks, (count,)))
    return _boxes_and_scores(from_row_major(proposals, (count, _PROPOSAL_WIDTH)))


def _boxes_and_scores(proposals: Tensor) -> list[Tensor]:
    return [columns(proposals, 0, 4), reshape(columns(proposals, 4, 5), proposals.shape[:1])]


def _rank(context: LoweringContext, boxes: Tensor, scores: Tensor, min_size: Tensor, count: int) -> _Ranking:
    """Add the steps of top-k."""
    program = context.program
    stored_boxes = program.store_row_major(boxes)
    inputs = (stored_boxes, program.store_row_major(scores), program.store_row_major(min_size))
    (total,) = scores.shape
    scalars = (total, context.attributes["min_size_first"], context.attributes["min_score"])
    runs = sort_keys(program, "proposals_sort", inputs, scalars, rows=1, length=total, count=count)
    return _Ranking(runs, stored_boxes, count)


def _suppress(context: LoweringContext, ranking: _Ranking) -> Tensor:
    """Add the steps of NMS, and return the proposals that it keeps, padded to the node's `count`."""
    steps = context.program.steps
    count = ranking.count
    limit = context.attributes["count"]
    overlaps = Buffer(_WORD, ceil_div(count, _WORD_BITS) * count)
    blocks = ceil_div(overlaps.count, BLOCK_SIZE)
    scalars = (count, context.attributes["nms_thresh"])
    steps.append(Launch("proposals_compare", (overlaps, ranking.keys, ranking.boxes), blocks, scalars))

    kept = Buffer(_FLOAT32, limit * _PROPOSAL_WIDTH)
    kept_bits = Buffer(_WORD, round_up(count, _SUPPRESSED_AT_ONCE) // _WORD_BITS)
    buffers = (kept, kept_bits, overlaps, ranking.keys, ranking.boxes)
    steps.append(Launch("proposals_suppress", buffers, 1, (count, limit), block_size=_SUPPRESSED_AT_ONCE))
    return from_row_major(kept, (limit, _PROPOSAL_WIDTH))


OPERATORS: dict[str, Lowering] = {SELECT_PROPOSALS: _lower_select_proposals}
