import math

import numpy as np
import pytest
from safetensors.numpy import load_file

from jsk_dl_perception.models.importers.darknet.cfg import parse_cfg
from jsk_dl_perception.training.data.augmentation import IGNORED
from jsk_dl_perception.training.data.batches import Batch
from jsk_dl_perception.training.ssd.graph import Graph
from jsk_dl_perception.training.yolo.design import Design
from support import shapes
from support.machine import ROOT

pytest.importorskip("torch", reason="needs the train extra: run scripts/test --train")
import torch

from jsk_dl_perception.training.ssd.loss import multibox_loss
from jsk_dl_perception.training.yolo.loss import assign, yolo_loss


def rows(*objects):
    return np.array(objects, np.float32).reshape(-1, 5)


def iou(a, b):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def by_the_paper(offsets, logits, priors, objects):
    """One image's summed loss and its number of matches, a box at a time."""
    table = np.array([[iou(prior, each) for each in objects] for prior in priors])
    matches = {index: row.argmax() for index, row in enumerate(table) if row.max() >= 0.5}
    matches |= {column.argmax(): number for number, column in enumerate(table.T)}
    surprise = np.log(np.exp(logits).sum(axis=1, keepdims=True)) - logits
    total = 0
    for index, number in matches.items():
        box = objects[number]
        prior = priors[index]
        for axis in (0, 1):
            side = prior[axis + 2] - prior[axis]
            own = box[axis + 2] - box[axis]
            shift = (box[axis] + own / 2 - prior[axis] - side / 2) / side
            for miss in (offsets[index, axis] - shift / 0.1, offsets[index, axis + 2] - math.log(own / side) / 0.2):
                total += miss**2 / 2 if abs(miss) < 1 else abs(miss) - 0.5
        total += surprise[index, int(box[4]) + 1]
    negatives = sorted(surprise[index, 0] for index in range(len(priors)) if index not in matches)
    return total + sum(negatives[-3 * len(matches) :]), len(matches)


@pytest.fixture
def priors(tmp_path):
    return Graph(300, 1, load_file(shapes.resnet(tmp_path / "r")), 0).priors


def test_the_multibox_loss_is_the_papers(priors):
    random = np.random.default_rng(0)
    # Nearly equal overlaps would let the two choose differently.
    priors = priors[::3] + random.uniform(-1, 1, priors[::3].shape)
    corners = random.uniform(0, 180, (13, 2))
    objects = np.column_stack([corners, corners + random.uniform(5, 120, (13, 2)), random.integers(0, 3, 13)])
    objects = [rows(*objects[:10]), rows(*objects[10:])]
    offsets, logits = random.normal(0, 2, (2, 2, len(priors), 4))
    total, count = np.sum([by_the_paper(offsets[n], logits[n], priors, objects[n]) for n in (0, 1)], axis=0)
    tensors = (torch.tensor(each, dtype=torch.float32) for each in (offsets, logits, priors))
    assert multibox_loss(*tensors, objects).item() == pytest.approx(total / count, rel=1e-4)


def test_ssd_learns_from_an_empty_image_and_not_from_a_crowd(priors):
    logits = torch.randn(2, len(priors), 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    objects = [rows(), rows([0, 0, 200, 300, IGNORED])]
    multibox_loss(torch.zeros(2, len(priors), 4), logits, torch.tensor(priors).float(), objects).backward()
    taught = logits.grad[..., 0].numpy() < 0
    assert taught.sum(axis=1).tolist() == [16, 16]
    inner = (priors > 0).all(axis=1) & (priors[:, 2] < 200) & (priors[:, 3] < 300)
    assert (taught & inner).any(axis=1).tolist() == [True, False]


def grids_of(text=shapes.CFG):
    return Design(parse_cfg(text, ROOT / "m.cfg"), 2).build((96, 64))[1]


def test_an_object_goes_to_its_cell_and_its_likest_anchor():
    # The heads have 6 x 4 and 12 x 8 cells of three anchors: 72 and 288 boxes.
    large = [50, 10, 86, 54, 1]
    small = [82, 50, 96, 64, 0]
    batch = Batch(np.empty((3, 64, 96, 3)), [rows(large), rows([0, 0, 9, 9, IGNORED]), rows(small)])
    places, objects = assign(grids_of(), batch)
    assert places.tolist() == [(2 * 6 + 4) * 3 + 2, 2 * 360 + 72 + (7 * 12 + 11) * 3]
    assert objects.tolist() == [large, small]
    # 24 x 32 is 0.48 of the large object, and 32 x 24 too, but 20 x 28 is only 0.35.
    places, _ = assign(grids_of(shapes.CFG.replace("random=1", "iou_thresh=.4")), batch)
    assert places[:-1].tolist() == [48, 49, 50]


def test_yolo_punishes_every_box_but_those_on_an_object_or_a_crowd():
    boxes = torch.tensor([0.0, 0, 9, 9]).repeat(1, 360, 1)
    logits = torch.zeros(1, 360, 7, requires_grad=True)
    boxes[0, 50], boxes[0, 100], boxes[0, 200] = torch.tensor([[50, 10, 68, 54], [50, 12, 86, 54], [2, 42, 12, 52]])
    batch = Batch(np.empty((1, 64, 96, 3)), [rows([50, 10, 86, 54, 1], [0, 40, 30, 64, IGNORED])])
    loss = yolo_loss(boxes, logits.split([72, 288], dim=1), grids_of(), batch)
    loss.backward()
    # 358 objectnesses and two classes at one half, and a box with half of its object.
    assert loss.item() == pytest.approx(360 * math.log(2) + 4 * 0.5)
    assert logits.grad[0, [50, 100, 200, 300], 4].tolist() == [-0.5, 0, 0, 0.5]
    assert logits.grad[0, 50, 5:].tolist() == [0.5, -0.5]
