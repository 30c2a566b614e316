"""The package's own convolution kernels, and batches."""

import numpy as np
import pytest

from jsk_dl_perception.doctor.probe import _probe_model
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.cuda.compiler.hardware import TILES, Hardware
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.cuda.compiler.plan import Convolution
from support.emulator import EmulatedRunner
from support.layers import NEAREST, dense, products
from support.networks import EVERYTHING, Network, assert_agrees, noise, prepare
from support.oracle import table_of


def neck():
    """Every way to feed a convolution: halves, a residual from a half, an upsampling, and their concatenation."""
    net = Network(size=(14, 10))
    first, second = net.split(net.op("Clip", net.conv(net.op("Mul", net.image, 4.0), 3, 24), 0.0, 6.0), [8, 16], 1)
    inner = net.conv(second, 16, 16, (3, 3), pads=[1] * 4)
    inner = net.op("Add", second, net.op("Mul", inner, net.op("Sigmoid", inner)))
    small = net.op("LeakyRelu", net.conv(inner, 16, 136, (3, 3), strides=[2, 2], pads=[0, 0, 1, 1]), alpha=0.1)
    large = net.op("Resize", net.cut(small, 120, 136), "", np.float32([1, 1, 2, 2]), **NEAREST)
    joined = net.cut(net.op("Concat", first, large, inner, first, axis=1), 8, 48)
    return net.showing(net.conv(joined, 40, 4, (2, 3), pads=[1, 2, 1, 2], dilations=[2, 2]))


def test_a_neck_is_nothing_but_convolutions():
    steps = compile_model(neck(), "fp16").steps[2:6]
    assert [(len(step.source), bool(step.residual), step.shape.activation) for step in steps] == [
        (1, False, "relu6"),
        (1, True, "silu"),
        (1, False, "leaky"),
        (3, False, "linear"),
    ]


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: tile.kernel)
def test_each_tile(where, tile, monkeypatch):
    monkeypatch.setattr(Hardware, "tile_for", lambda *_: tile)
    model = neck()
    runner = prepare(where, model, "fp16") if where == "gpu" else EmulatedRunner(model, "fp16", convolutions=tile)
    assert_agrees(runner, model, tolerance=3e-3)


def test_the_plain_kernel(where):
    assert_agrees(prepare(where, neck(), "fp32", use_cudnn=False), neck())


def test_more_parts_than_a_kernel_takes_are_stored_first(where):
    net = Network()
    model = net.showing(net.conv(net.op("Concat", *(net.conv(net.image, 3, 8) for _ in range(9)), axis=1), 72, 4))
    assert_agrees(prepare(where, model, "fp32", use_cudnn=False), model)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_frame_gets_exactly_the_same_answer_in_a_batch(where, precision):
    net = Network()
    x = net.conv(net.image, 3, 16)
    model = net.showing(dense(net, x, 16), products(net, x, 16))
    runner = prepare(where, model, precision) if where == "gpu" else EmulatedRunner(model, precision, True, "plain", 3)
    jobs = [
        (noise(), EVERYTHING),
        (noise(33, 20, "mono8", 1), DetectionParams(0, 1, 7)),
        (noise(9, 40, "bgra8", 4), EVERYTHING),
    ]
    alone = [table_of(runner.run(*job)).tolist() for job in jobs]
    assert [len(rows) for rows in alone] == [240, 7, 240] and alone[0] != alone[2]
    for count in range(2, runner.capacity + 1):
        assert [table_of(rows).tolist() for rows in runner.run_batch((jobs * 3)[:count])] == (alone * 3)[:count]


def test_the_check_at_startup_tries_both_cudnn_and_a_tile():
    steps = compile_model(_probe_model(), "fp16", Hardware(cudnn=True, tiles=True)).steps
    assert [step.for_cudnn for step in steps if isinstance(step, Convolution)] == [False, True]
