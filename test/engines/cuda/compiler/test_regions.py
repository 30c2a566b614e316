"""An R-CNN's operators and heads against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper

from jsk_dl_perception.engines.base import NotFiniteError
from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.cuda.compiler.plan import Convolution
from jsk_dl_perception.engines.cuda.compiler.tiles import TILES
from jsk_dl_perception.graph.regions import ROI_ALIGN, roi_align
from support.emulator import EmulatedRunner
from support.networks import KEEP_ALL, Network, assert_agrees, noise, prepare
from support.regions import from_frame, random_boxes, with_heads, with_pooling, with_proposals


def assert_agrees_on_gpu_alone(where, model, **options):
    assert compile_model(model, "fp32").cpu_subgraph is None
    assert_agrees(prepare(where, model), model, **options)


@pytest.mark.parametrize(
    ("sizes", "settings"),
    [
        # Two rounds of merging, a level that is shorter than top-k, and more left after NMS than is wanted.
        ((9300, 1100, 40), {"pre_nms_count": 600, "count": 300, "min_size": 2.0}),
        # NMS in several parts, and padding.
        ((2500,), {"pre_nms_count": 1300, "count": 1400, "min_size": 16.0, "min_size_first": True, "min_score": -0.2}),
    ],
)
def test_proposals(where, sizes, settings):
    random = np.random.default_rng(0)
    boxes = [random_boxes(random, size, 600) for size in sizes]
    # Many are equal, as they are in FP16.
    scores = [random.normal(size=size).round(1) for size in sizes]
    scores[-1][:5] = -np.inf
    assert_agrees_on_gpu_alone(where, with_proposals(boxes, scores, nms_thresh=0.6, **settings), tolerance=0)


def test_a_chain_of_overlaps_keeps_every_other_proposal(where):
    boxes = np.array([[0, 0, 10, 10]]) + np.arange(600)[:, None] * [1, 0, 1, 0]
    model = with_proposals([boxes], [-np.arange(600)], pre_nms_count=600, count=300, nms_thresh=0.7)
    found = prepare(where, model).run(noise(), KEEP_ALL)
    np.testing.assert_array_equal(found["box"][:300], boxes[::2])


@pytest.mark.parametrize(("broken", "value"), [("scores", np.nan), ("scores", np.inf), ("boxes", np.nan)])
def test_a_broken_proposal_is_no_empty_scene(where, broken, value):
    random = np.random.default_rng(0)
    levels = {"boxes": random_boxes(random, 40, 100), "scores": -np.arange(40.0)}
    levels[broken][-1] = value
    model = with_proposals(
        [levels["boxes"]], [levels["scores"]], pre_nms_count=8, count=4, nms_thresh=0.7, min_size=500
    )
    with pytest.raises(NotFiniteError):
        prepare(where, model).run(noise(), KEEP_ALL)


def test_pooling(where):
    assert_agrees_on_gpu_alone(where, with_pooling())


@pytest.mark.parametrize("use_cudnn", [True, False])
def test_heads(where, use_cudnn):
    model = with_heads()
    assert_agrees(prepare(where, model, "fp32", use_cudnn), model)


SMALLEST_TILES = [tile for tile in TILES if tile.pixels == 32]


@pytest.mark.extended
def test_heads_on_tensor_cores(where):
    model = with_heads()
    runner = (
        prepare(where, model, "fp16") if where == "gpu" else EmulatedRunner(model, "fp16", convolutions=SMALLEST_TILES)
    )
    assert_agrees(runner, model, tolerance=3e-3)


@pytest.mark.parametrize("use_cudnn", [True, False])
def test_fully_connected_layers_and_a_resnet_block_are_nothing_but_convolutions(use_cudnn):
    plan = compile_model(with_heads(), "fp16", Hardware(use_cudnn))
    assert plan.cpu_subgraph is None
    first = next(index for index, step in enumerate(plan.steps) if step in plan.convolutions and step.spec.images > 1)
    assert all(isinstance(step, Convolution) for step in plan.steps[first : first + 2])
    block = next(index for index, step in enumerate(plan.steps) if step in plan.convolutions and step.residual)
    assert [step.spec.residual_first for step in plan.steps[block - 2 : block + 1]] == [False, False, True]
    assert plan.steps[first].spec.input == (16 * 4 * 4, 1, 1)


@pytest.mark.parametrize(("name", "value"), [("sampling_ratio", "two"), ("scales", [1.0, 0.5])])
def test_a_node_whose_attributes_are_damaged_gets_no_kernel(name, value):
    model = with_pooling()
    node = next(node for node in model.graph.graph.node if node.op_type.startswith(ROI_ALIGN))
    attribute = next(attribute for attribute in node.attribute if attribute.name == name)
    attribute.CopyFrom(helper.make_attribute(name, value))
    assert compile_model(model, "fp16").cpu_subgraph.first_op_type == node.op_type


def test_regions_that_32_bits_cannot_index_stay_off_the_gpu():
    net = Network()
    pooled = roi_align(net, [net.conv(net.image, 3, 2048)], [1], from_frame(net, np.zeros((1024, 4))), size=32)
    plan = compile_model(net.values_as_boxes(net.op("GlobalAveragePool", pooled)), "fp16")
    assert plan.cpu_subgraph.first_op_type.startswith(ROI_ALIGN)
