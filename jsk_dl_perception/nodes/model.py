"""A node's detector, with the settings under which it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..detector import Detector
from ..images.encodings import Frame
from ..scene.tracking import detection_threshold
from ..settings import DETECTOR


class NodeDetector(Detector):
    """Takes all its live settings at once, between two frames."""

    def __init__(self, settings: Mapping[str, Any], trial: Frame | None = None) -> None:
        """With a `trial` frame it has done all that such a frame needs, such as loading again for its shape."""
        super().__init__(**{name: settings[name] for name in DETECTOR})
        self._adopted: object = None
        try:
            if trial:
                self.detect(trial.pixels, trial.layout)
        except BaseException:
            self.close()
            raise

    def adopt(self, settings: Mapping[str, Any]) -> None:
        """Run the next frames with these."""
        if settings is not self._adopted:
            live = {name: settings[name] for name, setting in DETECTOR.items() if setting.live}
            self._change(**live | {"score_thresh": detection_threshold(settings)})
            self._query, self._adopted = replace(self._query, priority=settings["priority"]), settings


@dataclass(frozen=True)
class Setup:
    """A change replaces it whole, so that no frame sees half of one."""

    detector: NodeDetector
    settings: Mapping[str, Any]
