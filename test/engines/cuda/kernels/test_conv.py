"""The package's own convolution kernels, and batches."""

import pytest

from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.cuda.compiler.hardware import TILES, Hardware
from support.emulator import EmulatedRunner
from support.layers import dense, matmuls, with_neck
from support.networks import KEEP_ALL, Network, assert_agrees, noise, prepare
from support.oracle import table_of


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: tile.kernel)
def test_each_tile(where, tile, monkeypatch):
    monkeypatch.setattr(Hardware, "best_tile", lambda *_: tile)
    model = with_neck()
    runner = prepare(where, model, "fp16") if where == "gpu" else EmulatedRunner(model, "fp16", convolutions=tile)
    assert_agrees(runner, model, tolerance=3e-3)


def test_the_plain_kernel(where):
    model = with_neck()
    assert_agrees(prepare(where, model, "fp32", use_cudnn=False), model)


def test_more_slices_than_a_kernel_takes_are_stored_first(where):
    net = Network()
    nine_maps = [net.conv(net.image, 3, 8) for _ in range(9)]
    model = net.values_as_boxes(net.conv(net.op("Concat", *nine_maps, axis=1), 72, 4))
    assert_agrees(prepare(where, model, "fp32", use_cudnn=False), model)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_frame_gets_exactly_the_same_result_in_a_batch(where, precision):
    net = Network()
    x = net.conv(net.image, 3, 16)
    model = net.values_as_boxes(dense(net, x, 16), matmuls(net, x, 16))
    if where == "gpu":
        runner = prepare(where, model, precision)
    else:
        runner = EmulatedRunner(model, precision, convolutions="plain", capacity=3)
    jobs = [
        (noise(), KEEP_ALL),
        (noise(33, 20, "mono8", 1), DetectionParams(0, 1, 7)),
        (noise(9, 40, "bgra8", 4), KEEP_ALL),
    ]
    alone = [table_of(runner.run(*job)).tolist() for job in jobs]
    assert [len(rows) for rows in alone] == [240, 7, 240]
    assert alone[0] != alone[2]
    for batch_size in range(2, runner.capacity + 1):
        results = runner.run_batch((jobs * 3)[:batch_size])
        assert [table_of(result).tolist() for result in results] == (alone * 3)[:batch_size]
