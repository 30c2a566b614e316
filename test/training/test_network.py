"""PyTorch's reading of a graph, beside ONNX Runtime's."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from jsk_dl_perception import InputError
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.models.importers.darknet.cfg import parse_cfg
from jsk_dl_perception.models.importers.feature_maps import FeatureMap
from jsk_dl_perception.models.model import BOXES, PIXELS, SCORES
from jsk_dl_perception.training.ssd.graph import Graph
from jsk_dl_perception.training.ssd.resnet import ResNet
from jsk_dl_perception.training.yolo.design import Design
from jsk_dl_perception.training.yolo.start import start_arrays
from support import darknet_files as darknet
from support import shapes
from support.machine import ROOT, shared

pytest.importorskip("torch", reason="needs the train extra: run scripts/test --train")
import torch

from jsk_dl_perception.training import rungs
from jsk_dl_perception.training.data.batches import Batch
from jsk_dl_perception.training.network import Network
from jsk_dl_perception.training.ssd.architecture import Ssd
from jsk_dl_perception.training.trainer import Trainer
from jsk_dl_perception.training.yolo.architecture import Yolo

CFGS = darknet.SMALL | {"pools": darknet.CFG.replace("height=16", "height=32")}


def noise(size, count=2):
    return np.random.default_rng(0).integers(0, 256, (count, *size[::-1], 3), np.uint8)


def assert_agrees(model, arrays):
    pixels = noise(model.canvas.size)
    session = open_session(model.graph, 1)
    network = Network(model.graph, [BOXES, SCORES], set(arrays), rungs.CPU.device)
    found = network(torch.from_numpy(pixels), {name: torch.tensor(array) for name, array in arrays.items()})
    for index, each in enumerate(pixels):
        for ours, theirs in zip(found, session.run({PIXELS: each[None]}), strict=True):
            assert theirs.std() > 0.003
            np.testing.assert_allclose(ours[index], theirs, rtol=1e-3, atol=2e-4 * theirs.max())


def seeded(design):
    """Each array different from what it would be if it were left out, and heads that differ from cell to cell."""
    random = np.random.default_rng(0)
    arrays = start_arrays(design, {}, 0)
    for name, array in arrays.items():
        if int(name.partition(".")[0]) in design.slots:
            arrays[name] = array * 10 * (array.ndim > 1)
        elif array.ndim == 1:
            array += random.uniform(-0.3, 0.3, array.shape).astype("f4")
    return arrays


@pytest.mark.parametrize("name", CFGS)
def test_every_kind_of_layer_runs_at_any_size_and_learns(name):
    design = Design(parse_cfg(CFGS[name], ROOT / "m.cfg"), 3)
    arrays = seeded(design)
    for size in ((96, 64), (64, 160)):
        assert_agrees(design.build(size, arrays)[0], arrays)
    learner = Trainer(Yolo(design, flip=True), arrays, {}, rungs.CPU)
    losses = []
    # One image, so that a pooled map has a single value.
    batch = Batch(noise((64, 96), 1), [np.array([[10, 20, 30, 50, 2]], np.float32)])
    for _ in range(12):
        losses.append(learner.attempt(batch))
        learner.apply(0.003)
    assert losses[-1] < 0.95 * losses[0]
    assert [
        name for name, array in learner.arrays().items() if "kernel" in name and (array == arrays[name]).all()
    ] == []


@pytest.mark.parametrize("name", ["yolo-fastest-1.1", "cfg-only/yolov4-tiny", "cfg-only/yolov7-tiny"])
def test_published_cfgs_take_a_step_at_their_smallest_size(name):
    path = shared(f"models/darknet/{name}.cfg")
    design = Design(parse_cfg(path.read_text().replace("[yolo]", "[yolo]\nrandom=1"), path), 2)
    family = Yolo(design, flip=True)
    arrays = start_arrays(design, {}, 0)
    batch = Batch(noise(min(family.sizes), 1), [np.array([[10, 20, 90, 50, 1]], np.float32)])
    assert len(family.sizes) > 5 and 1 < Trainer(family, arrays, {}, rungs.CPU).attempt(batch) < 1000


@pytest.mark.parametrize(("side", "bottleneck", "boxes"), [(300, False, 8732), (512, True, 24564)])
def test_ssd_has_the_papers_boxes(side, bottleneck, boxes, tmp_path):
    start = load_file(shapes.resnet(tmp_path / "r", bottleneck=bottleneck))
    arrays = Graph(side, 2, start, 0).arrays
    graph = Graph(
        side, 2, {name: array * (3 if "ssd.o" in name or "ssd.l" in name else 1) for name, array in arrays.items()}, 1
    )
    assert len(graph.priors) == boxes
    assert_agrees(graph.model, graph.arrays)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"layer2.0.se.fc1.weight": np.zeros(4)}, "which no plain ResNet has"),
        ({"layer3.0.bn2.running_var": None}, r"it has no layer3\.0\.bn2\.running_var"),
        ({"layer2.0.conv1.weight": np.zeros((12, 5, 3, 3))}, "does not fit its neighbours"),
    ],
)
def test_another_backbone_is_refused(change, said, tmp_path):
    arrays = load_file(shapes.resnet(tmp_path / "r")) | change
    with pytest.raises(InputError, match=said):
        list(
            ResNet(Builder(), {k: v for k, v in arrays.items() if v is not None}).stages(
                FeatureMap("x", (1, 3, 64, 64))
            )
        )


def test_ssds_own_layers_learn_more_slowly_on_a_wide_backbone(tmp_path):
    graph = Graph(300, 1, load_file(shapes.resnet(tmp_path / "r", (4, 8, 8, 1024), bottleneck=True)), 0)
    learner = Trainer(Ssd(graph, flip=True), graph.arrays, {}, rungs.CPU)
    learner.attempt(Batch(noise((300, 300), 1), [np.array([[10, 20, 30, 50, 0]], np.float32)]))
    learner.apply(0.01)
    # Adam's first step is as long as its rate.
    moved = [np.abs(learner.arrays()[name] - graph.arrays[name]).max() for name in ("bn1.bias", "ssd.logits0.bias")]
    assert moved == pytest.approx([0.01, 0.005], rel=0.01)
