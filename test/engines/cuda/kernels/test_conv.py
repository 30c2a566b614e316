"""The package's own convolution kernels, and batches."""

from itertools import product

import pytest

from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.plan import ConvolutionSpec, MapShape
from jsk_dl_perception.engines.cuda.compiler.tiles import TILES
from support.emulator import EmulatedRunner
from support.layers import dense, matmuls, with_neck
from support.networks import KEEP_ALL, Network, assert_agrees, noise, prepare
from support.oracle import table_of


def with_long_sums():
    """Return a model whose sums outlast every tile's stages, and whose sides and channels fit no tile."""
    net = Network(size=(19, 9))
    wide = net.conv(net.image, 3, 104)
    same = net.conv(wide, 104, 24, (3, 3), pads=[1] * 4)
    same = net.op("Relu", net.op("Add", same, net.slice(wide, 8, 32)))
    halved = net.op("Relu", net.conv(wide, 104, 40, (3, 3), strides=[2, 2], pads=[1, 0, 1, 1]))
    joined = net.conv(net.op("Concat", wide, same, wide, wide, axis=1), 336, 24)
    return net.values_as_boxes(same, halved, joined)


def kind_of(tile):
    return type(tile), tile.uses_wgmma, getattr(tile, "stride", 0)


#: Emulating all tiles takes a minute, so the first of each kind stands for the others.
FIRST_OF_EACH_KIND = {kind_of(tile): tile for tile in reversed(TILES)}.values()


@pytest.mark.parametrize(
    "tile",
    [pytest.param(tile, marks=() if tile in FIRST_OF_EACH_KIND else pytest.mark.slow) for tile in TILES],
    ids=lambda tile: tile.kernel,
)
@pytest.mark.parametrize("build", [with_neck, with_long_sums])
def test_each_tile(build, tile):
    model = build()
    assert_agrees(EmulatedRunner(model, "fp16", convolutions=[tile]), model, noise(19, 9), tolerance=3e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("build", [with_neck, with_long_sums])
def test_every_tile_gives_exactly_the_same_values_on_a_gpu(build, monkeypatch):
    model = build()
    frame = noise(19, 9)
    runner = prepare("gpu", model, "fp16", use_cudnn=False)
    assert_agrees(runner, model, frame, tolerance=3e-3)
    expected = runner.run(frame, KEEP_ALL)
    by_the_rule = Hardware.best_tile
    for tile in TILES:

        def best_tile(self, spec, batch_size, tile=tile):
            return tile if tile in self.usable_tiles(spec) else by_the_rule(self, spec, batch_size)

        monkeypatch.setattr(Hardware, "best_tile", best_tile)
        assert prepare("gpu", model, "fp16", use_cudnn=False).run(frame, KEEP_ALL).equals(expected), tile.kernel


@pytest.mark.parametrize("stride", [1, 2])
def test_a_direct_tiles_rectangle_fits_its_kernel_for_every_shape_of_output(stride):
    sides = [1, 2, 3, 7, 13, 20, 33, 80, 334]
    for tile, height, width in product(TILES, sides, sides):
        shape = MapShape(16, height, width)
        spec = ConvolutionSpec(shape, shape, (3, 3), (stride, stride), (1, 1), (1,) * 4, True, is_direct=True)
        if tile.suits(spec):
            rectangle = tile.rectangle(spec)
            assert 0 < rectangle.width * rectangle.height <= tile.pixels
            assert rectangle.patch_width * rectangle.patch_height <= (stride**2 + 1) * tile.pixels
            assert Hardware(use_tiles=True).best_tile(spec, 1)


@pytest.mark.gpu
def test_cudnns_plans_for_batches_are_used_and_change_nothing(monkeypatch):
    from jsk_dl_perception.engines.cuda.runtime.gpu import Cudnn, CudnnPlan

    frames_at_once = []
    build = Cudnn.build

    def build_and_watch(self, spec, precision):
        plan = build(self, spec, precision)
        return CudnnPlan(lambda *args: (frames_at_once.append(spec.images), plan.run(*args)), plan.workspace_size)

    monkeypatch.setattr(Cudnn, "build", build_and_watch)
    monkeypatch.setattr(Hardware, "prefers_cudnn", lambda *_: True)
    net = Network(size=(64, 32))
    model = net.values_as_boxes(net.conv(net.op("Relu", net.conv(net.image, 3, 64)), 64, 16))
    runner = prepare("gpu", model, "fp16")
    # Each layer's plan for eight frames runs once to be checked, and once more if a graph takes it.
    assert frames_at_once.count(8) > 2
    jobs = [(noise(64 + index, 32), KEEP_ALL) for index in range(8)]
    alone = [runner.run(*job) for job in jobs]
    for batch_size in range(2, 9):
        assert all(found.equals(alone[index]) for index, found in enumerate(runner.run_batch(jobs[:batch_size])))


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
