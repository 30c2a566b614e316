"""`Trainer`: a network's weights with their optimiser."""

import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.images.encodings import Pixels
from jsk_dl_perception.models.model import BOXES, SCORES
from jsk_dl_perception.training.architectures.base import Architecture
from jsk_dl_perception.training.backend import TorchBackend
from jsk_dl_perception.training.checkpoints import Arrays, first_not_finite
from jsk_dl_perception.training.data.batches import Batch
from jsk_dl_perception.training.network import Network, running_statistics

_WEIGHT_DECAY = 0.05
_MAX_GRADIENT_NORM = 10.0
_INITIAL_LOSS_SCALE = 1024.0
# PyTorch's own names for the state of AdamW and of the gradient scaler. Checkpoints store them.
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
_SCALER_STATE = ("scale", "_growth_tracker")


class DivergedError(ArithmeticError):
    """A loss, a gradient, a weight or an output is NaN or infinite."""


class Trainer:
    """Takes AdamW's steps on one back end. `optimiser_state` is what the method of that name returned, if anything.

    A step has two halves, and the first changes nothing that a checkpoint holds, so that it can be abandoned.
    """

    def __init__(
        self, architecture: Architecture, weights: Arrays, backend: TorchBackend, optimiser_state: Arrays | None = None
    ) -> None:
        #: The model at the size that it is exported at. The weights in its graph are not the trained ones.
        self.model, _ = architecture.build(architecture.sizes[0])
        self._architecture = architecture
        self._backend = backend
        # In one order, since the sum of the gradients' squares rounds differently in another.
        self._weights = {name: torch.tensor(weights[name], device=backend.device) for name in sorted(weights)}
        statistics = running_statistics(self.model.graph)
        self._parameters = {
            name: tensor.requires_grad_() for name, tensor in self._weights.items() if name not in statistics
        }
        self._optimiser = self._create_optimiser()
        self._scaler = torch.amp.GradScaler(backend.device.type, _INITIAL_LOSS_SCALE, enabled=backend.mixed_precision)
        self._restore(optimiser_state or {})
        self._inference_network = Network(self.model.graph, [BOXES, SCORES], self._weights, backend.device)
        self._training_networks: dict[tuple[int, int], Network] = {}
        self._new_statistics: dict[str, Tensor] = {}

    def compute_gradients(self, batch: Batch) -> float:
        """Run the forward and the backward pass, and return the loss. Raises DivergedError."""
        network = self._training_network(batch.size)
        self._optimiser.zero_grad()
        self._new_statistics = {}
        with self._backend.autocast():
            outputs = network(self._upload(batch.pixels), self._weights, self._new_statistics)
        loss = self._architecture.loss(outputs, batch)
        torch.autograd.backward(self._scaler.scale(loss))
        self._scaler.unscale_(self._optimiser)
        gradient_norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), _MAX_GRADIENT_NORM)
        value = loss.item()
        if not math.isfinite(value):
            raise DivergedError(f"the loss is {value}")
        # In FP16 the scaler passes over such a step, and scales the next one less.
        if not gradient_norm.isfinite() and self._scaler.get_scale() <= 1:
            raise DivergedError("the gradient is not finite")
        return value

    def apply_gradients(self, learning_rate: float) -> None:
        """Update the weights and batch norm's statistics with what `compute_gradients` found."""
        for group in self._optimiser.param_groups:
            group["lr"] = learning_rate * group["rate_factor"]
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._weights.update(self._new_statistics)

    def predict(self, canvases: Pixels) -> tuple[Array, Array]:
        """Return the boxes and scores before NMS, for canvases of the model's own size. Raises DivergedError."""
        with torch.no_grad(), self._backend.autocast():
            outputs = self._inference_network(self._upload(canvases), self._weights)
        boxes, scores = (tensor.cpu().numpy() for tensor in outputs)
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
            raise DivergedError("the network's output is not finite")
        return boxes, scores

    def weights(self) -> Arrays:
        """Return the weights, or raise DivergedError. On the CPU they are no copies, and change with the next step."""
        weights = {name: tensor.detach().cpu().numpy() for name, tensor in self._weights.items()}
        if name := first_not_finite(weights):
            raise DivergedError(f"{name} is not finite")
        return weights

    def optimiser_state(self) -> Arrays:
        """Return all that the next step depends on, apart from the weights."""
        arrays: Arrays = {}
        for name, parameter in self._parameters.items():
            if state := self._optimiser.state.get(parameter):
                arrays |= {f"{key}/{name}": state[key].cpu().numpy() for key in _ADAM_STATE}
        scaler_state = self._scaler.state_dict()
        return arrays | {key: np.array(scaler_state[key]) for key in _SCALER_STATE if key in scaler_state}

    def _create_optimiser(self) -> torch.optim.AdamW:
        parameters_by_options = defaultdict[tuple[float, float], list[Tensor]](list)
        for name, parameter in self._parameters.items():
            # Only kernels decay, and not biases or batch norm's scales.
            weight_decay = _WEIGHT_DECAY if parameter.ndim > 1 else 0.0
            parameters_by_options[weight_decay, self._architecture.learning_rate_factor(name)].append(parameter)
        groups = [
            {"params": parameters, "weight_decay": weight_decay, "rate_factor": rate_factor}
            for (weight_decay, rate_factor), parameters in parameters_by_options.items()
        ]
        return torch.optim.AdamW(groups, fused=True)

    def _restore(self, saved: Arrays) -> None:
        for name, parameter in self._parameters.items():
            if f"step/{name}" in saved:
                state = {key: torch.tensor(saved[f"{key}/{name}"], device=parameter.device) for key in _ADAM_STATE}
                self._optimiser.state[parameter] = state
        if self._backend.mixed_precision and "scale" in saved:
            self._scaler.load_state_dict(self._scaler.state_dict() | {key: saved[key].item() for key in _SCALER_STATE})

    def _training_network(self, size: tuple[int, int]) -> Network:
        if size not in self._training_networks:
            model, outputs = self._architecture.build(size)
            self._training_networks[size] = Network(model.graph, outputs, self._weights, self._backend.device)
        return self._training_networks[size]

    def _upload(self, pixels: Pixels) -> Tensor:
        return torch.from_numpy(pixels).to(self._backend.device)
