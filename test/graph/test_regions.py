"""An R-CNN's operators on ONNX Runtime, on cases that are worked out by hand. test/peers/ has the models' own tools."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.graph.regions import roi_align, roi_max_pool, select_proposals
from jsk_dl_perception.graph.sessions import open_session

OPSETS = (11, 17)
# Best first: one that is small, one that stays, one that overlaps it, and two that are apart.
BOXES = np.float32([[0, 0, 1, 9], [0, 0, 10, 10], [0, 0, 10, 9], [20, 0, 30, 10], [40, 0, 50, 10]])
SCORES = np.float32([5, 4, 3, 2, 1])


def run(write, opset=17, **inputs):
    """Run what `write` adds to a builder, in a graph whose inputs have no fixed size."""
    builder = Builder(helper.make_model(onnx.GraphProto(), opset_imports=[helper.make_opsetid("", opset)]))
    outputs = [helper.make_empty_tensor_value_info(name) for name in write(builder)]
    types = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * np.ndim(inputs[name])) for name in inputs]
    return open_session(builder.finish(types, outputs)).run({name: np.float32(inputs[name]) for name in inputs})


def proposals(opset=17, boxes=BOXES, scores=SCORES, **settings):
    settings = {"pre_nms_count": 4, "count": 4, "nms_thresh": 0.7, "min_size": 2, **settings}
    return run(lambda builder: select_proposals(builder, ["b"], ["s"], **settings), opset, b=boxes, s=scores)


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize(
    ("settings", "rows"),
    [({}, [1, 3]), ({"min_size_first": True}, [1, 3, 4]), ({"min_score": 2.5}, [1]), ({"pre_nms_count": 9}, [1, 3, 4])],
)
def test_which_boxes_become_proposals(opset, settings, rows):
    boxes, factors = proposals(opset, **settings)
    padding = 4 - len(rows)
    assert boxes.tolist() == BOXES[rows].tolist() + [[0] * 4] * padding
    assert factors.tolist() == [1] * len(rows) + [0] * padding


def test_levels_do_not_suppress_each_other():
    def write(builder):
        return select_proposals(builder, ["b", "b"], ["s", "t"], pre_nms_count=9, count=3, nms_thresh=0.7, min_size=2)

    boxes, _ = run(write, b=BOXES, s=SCORES, t=[0, 0, 3.5, 0, 9])
    assert boxes.tolist() == BOXES[[4, 1, 2]].tolist()


@pytest.mark.parametrize(
    "broken", [{"scores": [5, 4, 3, 2, np.nan]}, {"scores": SCORES * np.inf}, {"boxes": BOXES * np.nan}]
)
def test_a_broken_network_gives_nan_and_boxes_that_are_safe_to_pool(broken):
    boxes, factors = proposals(**broken)
    assert np.isnan(factors).all()
    assert np.isfinite(boxes).all()


@pytest.mark.parametrize("opset", OPSETS)
def test_roi_align_reads_the_level_of_a_boxs_size_with_no_shift(opset):
    # A cell holds its column, and 1000 for each level.
    maps = {f"map{level}": np.tile(np.arange(64 >> level) + 1000 * level, (1, 1, 64 >> level, 1)) for level in range(3)}
    boxes = [[0, 0, side, side] for side in (448, 100, 224, 223, 447)]
    (pooled,) = run(
        lambda builder: [roi_align(builder, list(maps), [1 / 8, 1 / 16, 1 / 32], "boxes", size=1, sampling_ratio=2)],
        opset,
        boxes=boxes,
        **maps,
    )
    np.testing.assert_allclose(pooled.ravel(), [2007, 50 / 8, 1007, 111.5 / 8, 1000 + 223.5 / 16])


def test_roi_max_pool_rounds_as_chainer_does():
    columns = np.tile(np.arange(40), (1, 1, 2, 1))
    # 6.5 is rounded to the even 6. The last bin of 29 cells takes one more, and a bin outside the map is 0.
    boxes = [[0, 0, 13, 2], [0, 0, 56, 2], [72, 0, 84, 2]]
    (pooled,) = run(lambda builder: [roi_max_pool(builder, "map", 0.5, "boxes", size=7)], boxes=boxes, map=columns)
    assert pooled[:, 0, 0].tolist() == [[0, 1, 2, 3, 4, 5, 6], [4, 8, 12, 16, 20, 24, 29], [36, 37, 38, 39, 0, 0, 0]]
