"""SSD as the trainer sees it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jsk_dl_perception.models.model import Model
from jsk_dl_perception.training.architecture import Arrays
from jsk_dl_perception.training.data.augmentation import Augmentation, ssd_colours, ssd_window
from jsk_dl_perception.training.data.batches import Batch
from jsk_dl_perception.training.ssd.graph import MEAN, Graph
from jsk_dl_perception.training.ssd.loss import multibox_loss

_RESNET18_WIDTH = 512


class Ssd:
    """A `Family`."""

    cfg = ""

    def __init__(self, graph: Graph, flip: bool) -> None:
        self.sizes: Sequence[tuple[int, int]] = [graph.model.canvas.size]
        self.augmentation = Augmentation(ssd_window, ssd_colours, tuple(map(round, MEAN)), flip)
        self._model = graph.model
        self._outputs = [graph.offsets, graph.logits]
        self._pace = min(1, _RESNET18_WIDTH / graph.width)
        self._priors = torch.tensor(graph.priors, dtype=torch.float32)

    def pace(self, name: str) -> float:
        """Adam moves each weight about as far, so a layer on a wider map would move its outputs too far."""
        return self._pace if name.startswith("ssd.") else 1

    def graph(self, size: tuple[int, int]) -> tuple[Model, list[str]]:
        """It has only one size."""
        return self._model, self._outputs

    def loss(self, tensors: Sequence[Tensor], batch: Batch) -> Tensor:
        """The multibox loss."""
        offsets, logits = tensors
        self._priors = self._priors.to(offsets.device)
        return multibox_loss(offsets, logits, self._priors, batch.objects)

    def export(self, arrays: Arrays) -> tuple[Model, dict[str, bytes]]:
        """It has no format of its own."""
        return Graph(self.sizes[0][0], self._model.class_count, arrays, seed=0).model, {}
