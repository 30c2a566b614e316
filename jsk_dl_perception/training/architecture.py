"""What the trainer asks of a kind of detector."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from jsk_dl_perception.models.model import Model
from jsk_dl_perception.training.data.augmentation import Augmentation
from jsk_dl_perception.training.data.batches import Batch

#: A network's stored numbers, by the names of their constants in its graph.
Arrays = dict[str, NDArray[np.float32]]


class Architecture(Protocol):
    """A detector with a given number of classes."""

    #: The sizes of canvas to train on, of which the first is the one that it will run at.
    sizes: Sequence[tuple[int, int]]
    augmentation: Augmentation
    #: What a checkpoint must hold besides the arrays.
    cfg: str

    def pace(self, name: str) -> float:
        """The share of the learning rate that an array gets."""

    def graph(self, size: tuple[int, int]) -> tuple[Model, list[str]]:
        """The model for one size, and the tensors in it that `loss` takes. The arrays in it are not used."""

    def loss(self, tensors: Sequence[Tensor], batch: Batch) -> Tensor:
        """One number, for each object."""

    def export(self, arrays: Arrays) -> tuple[Model, dict[str, bytes]]:
        """The finished model, and the files of the family's own format by their suffix."""
