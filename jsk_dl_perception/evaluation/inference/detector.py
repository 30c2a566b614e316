"""A detector whose figures mean one thing from the first frame to the last."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from jsk_dl_perception.detector import Detections, Detector
from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.files import checksum
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.preprocess import fit_to_canvas
from jsk_dl_perception.models.descriptor import Descriptor
from jsk_dl_perception.models.names import class_ids

# COCO's protocol: precision is followed down to scores that no robot would act on.
AP_SCORE_THRESH, AP_MAX_DETECTIONS = 0.001, 100


@dataclass(frozen=True)
class Setup:
    """The arguments of `Detector`, parsed. With `for_ap` they give way to the protocol of AP."""

    settings: dict[str, Any]
    resize: str | None = None
    for_ap: bool = False

    @property
    def arguments(self) -> dict[str, Any]:
        """What the detector is opened with."""
        if not self.for_ap:
            return self.settings
        return self.settings | {
            "score_thresh": min(AP_SCORE_THRESH, self.settings["score_thresh"]),
            "max_detections": max(AP_MAX_DETECTIONS, self.settings["max_detections"]),
            "multi_label": True,
        }


@dataclass(frozen=True)
class Description:
    """A loaded detector. `identity` is all that decides its detections, as JSON's types."""

    model: str
    device: str
    precision: str
    identity: dict[str, Any]

    @property
    def wanted(self) -> list[str]:
        """The classes that it reports."""
        return [self.identity["names"][index] for index in self.identity["class_ids"]]


class SteadyDetector(Detector):
    """Stays on the rung on which it loaded. A frame that fails there is an error."""

    def __init__(self, setup: Setup) -> None:
        self._resize, self._warm_for = setup.resize, (0, 0)
        super().__init__(**setup.arguments)
        self._ladder.hold()
        descriptor, canvas, names = self._descriptor, self._loaded.canvas, list(self.label_names)
        identity = {
            "sha256": _checksum_of_weights(descriptor),
            "config_sha256": checksum(Path(descriptor.config)) if descriptor.config else None,
            "head": self._loaded.head,
            "input": asdict(descriptor.input) | {"size": list(canvas.size), "resize": canvas.resize},
            "names": names,
            "class_ids": class_ids(self.classes, names) if self.classes else list(range(len(names))),
            "rung": self.rung,
            "score_thresh": self.score_thresh,
            "nms_thresh": self.nms_thresh,
            "max_detections": self._query.max_detections,
            "multi_label": self._multi_label,
        }
        # Left out where it is off, so that checkpoints without the key are found.
        identity |= {"match_aspect": True} if canvas.step else {}
        self.description = Description(setup.settings["model"], self.device, self.precision, identity)

    def detect(self, pixels: NDArray[Any], encoding: str = "bgr8") -> Detections:
        """A failure is never the recording's fault, so it is no InputError."""
        try:
            return super().detect(pixels, encoding)
        except DetectorError as error:
            lower = "; ask for a lower rung with --precision fp32, --no-use-cudnn or --device cpu"
            raise DetectorError(
                f"{error}. A run keeps one device and precision, so it ends here" + lower * (self.rung != "cpu")
            ) from None

    def warm_up(self, frame: Frame) -> None:
        """Have the load behind it that a new shape of frame may need, which is no part of a frame's latency."""
        size = fit_to_canvas(frame.size, self._loaded.canvas).canvas
        if self._loaded.backend.only_size and size != self._warm_for:
            self.detect(frame.pixels, frame.layout)
            self._warm_for = size

    def _locate(self, model: str) -> Descriptor:
        found = super()._locate(model)
        self._descriptor = replace(found, input=replace(found.input, resize=self._resize or found.input.resize))
        return self._descriptor


def _checksum_of_weights(descriptor: Descriptor) -> str:
    """Training changes only an export's external data, if it has any."""
    path = Path(descriptor.weights)
    if descriptor.config or path.suffix.lower() != ".onnx":
        return checksum(path)
    # Imported here, since scoring recorded detections need not wait for ONNX.
    from jsk_dl_perception.models.importers.onnx_file import external_data

    return checksum(path, *external_data(path))
