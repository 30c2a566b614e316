"""The interface between the trainer and a kind of detector, and the box matching that the losses share."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from jsk_dl_perception.boxes import Array, area, intersection, iou
from jsk_dl_perception.models.model import Model
from jsk_dl_perception.training.checkpoints import Arrays
from jsk_dl_perception.training.data.augmentation import CLASS_COLUMN, IGNORED, TARGET_COLUMNS, Augmentation
from jsk_dl_perception.training.data.batches import Batch

# IoU is computed for this many targets of each image at a time, so that a crowded image takes no more memory.
_CHUNK_SIZE = 8


class Architecture(Protocol):
    """A detector with a given number of classes. Its weights are named as the constants of its ONNX graph."""

    #: The canvas sizes to train on. The exported model has the first.
    sizes: Sequence[tuple[int, int]]
    augmentation: Augmentation
    #: The Darknet cfg that a checkpoint must hold to rebuild the network. Empty for SSD.
    cfg: str

    def learning_rate_factor(self, name: str) -> float:
        """Return the factor on the learning rate for the weights of this name."""

    def build(self, size: tuple[int, int]) -> tuple[Model, list[str]]:
        """Return the model for one canvas size, and the names of the tensors that `loss` takes.

        The trainer supplies the weights, so those in the model's graph are not used.
        """

    def loss(self, outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        """Return the batch's loss, averaged over the boxes that are matched to a target."""

    def export(self, weights: Arrays) -> tuple[Model, dict[str, bytes]]:
        """Return the model with these weights, and the files of the architecture's own format by their suffix."""


def target_ious(boxes: Tensor, targets: Sequence[Array]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield chunks of targets [images, chunk, 5], each with its IoU [images, chunk, N] with the boxes.

    `boxes` is [images or 1, N, 4]. Ignored targets are left out, and rows without area fill the chunks up.
    """
    counted = [rows[rows[:, CLASS_COLUMN] != IGNORED] for rows in targets]
    for chunk in _chunks(counted, boxes.device):
        yield chunk, iou(boxes[:, None], chunk[:, :, None], torch)


def in_ignored_region(boxes: Tensor, targets: Sequence[Array]) -> Tensor:
    """Return a mask [images, N] of the boxes that lie mainly in a crowd or on a difficult object."""
    regions = [rows[rows[:, CLASS_COLUMN] == IGNORED] for rows in targets]
    inside = torch.zeros(len(targets), boxes.shape[1], dtype=torch.bool, device=boxes.device)
    for chunk in _chunks(regions, boxes.device):
        inside |= intersection(boxes[:, None], chunk[:, :, None], torch).amax(1) > area(boxes) / 2
    return inside


def _chunks(targets: Sequence[Array], device: torch.device) -> list[Tensor]:
    """Return all images' targets as tensors [images, _CHUNK_SIZE, 5], padded with zeros."""
    length = math.ceil(max(map(len, targets)) / _CHUNK_SIZE) * _CHUNK_SIZE
    padded = np.zeros((len(targets), length, TARGET_COLUMNS), np.float32)
    for index, rows in enumerate(targets):
        padded[index, : len(rows)] = rows
    uploaded = torch.from_numpy(padded).to(device)
    return [uploaded[:, start : start + _CHUNK_SIZE] for start in range(0, length, _CHUNK_SIZE)]
