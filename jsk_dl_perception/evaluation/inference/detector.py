"""A detector whose figures mean one thing from the first frame to the last."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.detector import Detector
from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.files import checksum
from jsk_dl_perception.images.encodings import Frame, to_frame
from jsk_dl_perception.images.preprocess import fit_to_canvas
from jsk_dl_perception.models.descriptor import Descriptor
from jsk_dl_perception.processor import FrameProcessor, TimedFrame
from jsk_dl_perception.settings import ProcessorSettings

# COCO's protocol: precision is followed down to scores that no robot would act on.
AP_SCORE_THRESH = 0.001
AP_MAX_DETECTIONS = 100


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


class SteadyDetector:
    """Stays on the rung on which it loaded. A frame that fails there is an error."""

    def __init__(self, setup: Setup) -> None:
        self._warm_for = (0, 0)
        settings = ProcessorSettings.parse(setup.arguments)
        self._detector = detector = Detector.from_settings(settings, resize=setup.resize, fixed_backend=True)
        self._processor = FrameProcessor(detector, settings)
        self._loaded = detector.model_info
        self.label_names = detector.label_names
        params = self._processor.params
        self.device = detector.device
        self.precision = detector.precision
        self.rung = detector.rung
        descriptor = detector.descriptor
        canvas = self._loaded.canvas
        names = list(self.label_names)
        identity = {
            "sha256": _checksum_of_weights(descriptor),
            "config_sha256": checksum(Path(descriptor.config)) if descriptor.config else None,
            "head": self._loaded.head,
            "input": asdict(descriptor.input) | {"size": list(canvas.size), "resize": canvas.resize},
            "names": names,
            "class_ids": list(params.classes) if params.classes else list(range(len(names))),
            "rung": self.rung,
            "score_thresh": params.score_thresh,
            "nms_thresh": params.nms_thresh,
            "max_detections": params.max_detections,
            "multi_label": params.multi_label,
        }
        # Left out where it is off, so that checkpoints without the key are found.
        identity |= {"match_aspect": True} if canvas.step else {}
        self.description = Description(setup.settings["model"], self.device, self.precision, identity)

    def detect(self, pixels: NDArray[Any], encoding: str = "bgr8") -> Detections:
        """A failure is never the recording's fault, so it is no InputError."""
        try:
            return self._processor.process(TimedFrame(to_frame(pixels, encoding)))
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

    def close(self) -> None:
        """Release the model."""
        self._detector.close()

    def __enter__(self) -> "SteadyDetector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _checksum_of_weights(descriptor: Descriptor) -> str:
    """Training changes only an export's external data, if it has any."""
    path = Path(descriptor.weights)
    if descriptor.config or path.suffix.lower() != ".onnx":
        return checksum(path)
    # Imported here, since scoring recorded detections need not wait for ONNX.
    from jsk_dl_perception.models.importers.onnx_file import external_data

    return checksum(path, *external_data(path))
