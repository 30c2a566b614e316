"""How far a run has come, and what it has measured."""

from dataclasses import dataclass, field
from typing import Any

_LOSS_POINTS, _VALIDATIONS = 200, 20


@dataclass
class Journal:
    """It counts images, so that a run can go on with another batch size."""

    #: In the training set.
    images: int
    seen: int = 0
    step: int = 0
    #: Each has `step`, `epoch` and the mean `loss` since the one before.
    losses: list[dict[str, Any]] = field(default_factory=list)
    #: Each has `step`, `epoch` and the figures.
    validations: list[dict[str, Any]] = field(default_factory=list)
    validated_at: int = 0
    loss_sum: float = 0
    loss_count: int = 0

    @property
    def position(self) -> dict[str, Any]:
        """The step and the epoch."""
        return {"step": self.step, "epoch": round(self.seen / self.images, 3)}

    def is_done(self, epochs: int) -> bool:
        """Whether so many have passed."""
        return self.seen >= epochs * self.images

    def add_step(self, loss: float, images: int, epochs: int) -> None:
        """Count a step."""
        before, span = self.seen, -(-epochs * self.images // _LOSS_POINTS)
        self.seen, self.step = before + images, self.step + 1
        self.loss_sum, self.loss_count = self.loss_sum + loss, self.loss_count + 1
        if self.seen // span > before // span or self.is_done(epochs):
            self.losses.append(self.position | {"loss": self.loss_sum / self.loss_count})
            self.loss_sum, self.loss_count = 0, 0

    def wants_validation(self, epochs: int) -> bool:
        """Every few epochs, and at the end."""
        if self.is_done(epochs):
            return not self.validations or self.validated_at != self.seen
        span = -(-epochs // _VALIDATIONS) * self.images
        return self.seen // span > self.validated_at // span

    def add_validation(self, figures: dict[str, Any]) -> None:
        """Note the figures of the weights as they are now."""
        self.validations.append(self.position | figures)
        self.validated_at = self.seen
