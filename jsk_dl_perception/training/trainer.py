"""A network's tensors with their optimiser. A step changes nothing until it is applied, so it can be abandoned."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.images.encodings import Pixels
from jsk_dl_perception.models.model import BOXES, SCORES
from jsk_dl_perception.training.architecture import Architecture, Arrays
from jsk_dl_perception.training.data.batches import Batch
from jsk_dl_perception.training.network import Network, statistics_of
from jsk_dl_perception.training.rungs import Rung

_DECAY = 0.05
_LONGEST_GRADIENT = 10.0
_FIRST_SCALE = 1024.0
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")
_SCALER = ("scale", "_growth_tracker")


class DivergedError(ArithmeticError):
    """A loss, a gradient or an output is NaN or infinite."""


class Trainer:
    """`moments` are what `optimiser_arrays` gave, or empty."""

    def __init__(self, family: Architecture, arrays: Arrays, moments: Mapping[str, Any], rung: Rung) -> None:
        self.model, _ = family.graph(family.sizes[0])
        self._family, self._rung, statistics = family, rung, statistics_of(self.model.graph)
        # In one order, since the sum of the gradients' squares rounds differently in another.
        self._tensors = {name: torch.tensor(arrays[name], device=rung.device) for name in sorted(arrays)}
        self._learnt = {name: each.requires_grad_() for name, each in self._tensors.items() if name not in statistics}
        alike = defaultdict[tuple[float, float], list[Tensor]](list)
        for name, each in self._learnt.items():
            alike[_DECAY * (each.ndim > 1), family.pace(name)].append(each)
        groups = [{"params": some, "weight_decay": decay, "pace": pace} for (decay, pace), some in alike.items()]
        self._optimiser = torch.optim.AdamW(groups, fused=True)
        self._scaler = torch.amp.GradScaler(rung.device.type, _FIRST_SCALE, enabled=rung.is_mixed)
        self._restore(moments)
        self._detector = Network(self.model.graph, [BOXES, SCORES], set(arrays), rung.device)
        self._networks = dict[tuple[int, int], Network]()
        self._measured = dict[str, Tensor]()

    def attempt(self, batch: Batch) -> float:
        """Work out a step, and give its loss."""
        if batch.size not in self._networks:
            model, outputs = self._family.graph(batch.size)
            self._networks[batch.size] = Network(model.graph, outputs, set(self._tensors), self._rung.device)
        self._optimiser.zero_grad()
        self._measured = {}
        with self._rung.autocast():
            tensors = self._networks[batch.size](self._upload(batch.pixels), self._tensors, self._measured)
        loss = self._family.loss(tensors, batch)
        torch.autograd.backward(self._scaler.scale(loss))
        self._scaler.unscale_(self._optimiser)
        length = torch.nn.utils.clip_grad_norm_(self._learnt.values(), _LONGEST_GRADIENT)
        if not math.isfinite(value := loss.item()):
            raise DivergedError(f"the loss is {value}")
        # In FP16 the scaler passes over such a step, and scales the next one less.
        if not length.isfinite() and self._scaler.get_scale() <= 1:
            raise DivergedError("the gradient is not finite")
        return value

    def apply(self, rate: float) -> None:
        """Take the step that was attempted."""
        for group in self._optimiser.param_groups:
            group["lr"] = rate * group["pace"]
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._tensors.update(self._measured)

    def detect(self, pixels: Pixels) -> Sequence[Array]:
        """Boxes and scores for canvases of the model's own size."""
        with torch.no_grad(), self._rung.autocast():
            results = [each.cpu().numpy() for each in self._detector(self._upload(pixels), self._tensors)]
        if not all(np.isfinite(each).all() for each in results):
            raise DivergedError("the network's output is not finite")
        return results

    def arrays(self) -> Arrays:
        """The network's, which on the CPU change with the next step."""
        arrays = {name: each.detach().cpu().numpy() for name, each in self._tensors.items()}
        if bad := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
            raise DivergedError(f"{bad[0]} is not finite")
        return arrays

    def optimiser_arrays(self) -> dict[str, Any]:
        """All else that the next step depends on."""
        states = ((name, self._optimiser.state.get(each, {})) for name, each in self._learnt.items())
        arrays = {f"{key}/{name}": state[key].cpu().numpy() for name, state in states for key in _MOMENTS if state}
        return arrays | {key: np.array(value) for key, value in self._scaler.state_dict().items() if key in _SCALER}

    def _restore(self, moments: Mapping[str, Any]) -> None:
        for name, each in self._learnt.items():
            if f"step/{name}" in moments:
                state = {key: torch.tensor(moments[f"{key}/{name}"], device=each.device) for key in _MOMENTS}
                self._optimiser.state[each] = state
        if self._rung.is_mixed and _SCALER[0] in moments:
            self._scaler.load_state_dict(self._scaler.state_dict() | {key: moments[key].item() for key in _SCALER})

    def _upload(self, pixels: Pixels) -> Tensor:
        return torch.from_numpy(pixels).to(self._rung.device)
