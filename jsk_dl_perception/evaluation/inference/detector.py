"""The detector of an evaluation: how it is configured, what identifies it, and its fixed back end."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.detector import Detector
from jsk_dl_perception.engines.backends import Backend, backend_named
from jsk_dl_perception.engines.base import DetectionParams, Job
from jsk_dl_perception.errors import DetectorError, InputError
from jsk_dl_perception.evaluation.inference.shapes import NO_SHAPES, ShapeKinds
from jsk_dl_perception.files import checksum
from jsk_dl_perception.images.encodings import Frame, Pixels, to_frame
from jsk_dl_perception.images.ignore_mask import IgnoreMask
from jsk_dl_perception.images.preprocess import fit_to_canvas
from jsk_dl_perception.models.descriptor import Descriptor, InputSpec, RcnnSpec
from jsk_dl_perception.models.extras import ORIENTED_BOX
from jsk_dl_perception.models.model_files import external_data_of
from jsk_dl_perception.processor import FrameProcessor
from jsk_dl_perception.regions import FrameRegions
from jsk_dl_perception.settings import USUAL_THRESHOLDS, ModelThresholds, PixelRange, ProcessorSettings, Rectangle

# COCO's protocol: precision is followed down to scores that no robot would act on.
AP_SCORE_THRESH = 0.001
AP_MAX_DETECTIONS = 100


@dataclass(frozen=True)
class DetectorConfig:
    """What it takes to load the detector of an evaluation, in this process or on a cluster."""

    settings: ProcessorSettings
    #: A resize mode in place of the model's own.
    resize: str | None = None
    #: Whether AP is to be computed, to whose protocol the settings then give way.
    for_ap: bool = False
    #: Frames a second for the tracker, in place of the recordings' own times.
    frame_rate: float | None = None

    @property
    def effective_settings(self) -> ProcessorSettings:
        """The settings with which a run's detections are made. Its tracks are made with `settings` themselves."""
        untracked = replace(self.settings, track=False)
        if not self.for_ap:
            return untracked
        given = self.settings.score_thresh
        return replace(
            untracked,
            score_thresh=AP_SCORE_THRESH if given is None else min(AP_SCORE_THRESH, given),
            max_detections=max(AP_MAX_DETECTIONS, self.settings.max_detections),
            multi_label=True,
        )


@dataclass(frozen=True)
class TrackingIdentity:
    """What decides the tracks, beside the detector. The first three are the user's, where AP has its own."""

    score_thresh: float
    max_detections: int
    multi_label: bool
    track_thresh: float | None
    track_timeout: float
    frame_rate: float | None


@dataclass(frozen=True)
class DetectorIdentity:
    """Everything that decides a detector's results.

    Its JSON form names the checkpoints, so a change to the fields' names would orphan those that users have kept.
    """

    sha256: str
    config_sha256: str | None
    head: str
    #: What the descriptor says, with the size and the resize mode that are in use.
    input: InputSpec
    #: The name of each of the model's classes, and the ids of those that are reported.
    names: list[str]
    class_ids: list[int]
    #: The name of the back end.
    rung: str
    score_thresh: float
    nms_thresh: float
    max_detections: int
    multi_label: bool
    match_aspect: bool
    pixel_range: PixelRange = "auto"
    shapes: ShapeKinds = NO_SHAPES
    rcnn: RcnnSpec = field(default_factory=RcnnSpec)
    tracking: TrackingIdentity | None = None
    agnostic_nms: bool = False
    roi: Rectangle | None = None
    ignore_mask_sha256: str | None = None
    tile_size: int = 0

    def to_json(self) -> dict[str, object]:
        """Return the fields by name, ready for `json.dumps`."""
        fields = asdict(self)
        # These are left out at their defaults, so that checkpoints without the keys are found.
        if self.pixel_range == "auto":
            del fields["pixel_range"]
        if not self.shapes:
            del fields["shapes"]
        if self.rcnn == RcnnSpec():
            del fields["rcnn"]
        for name in ("match_aspect", "tracking", "agnostic_nms", "roi", "ignore_mask_sha256", "tile_size"):
            if not fields[name]:
                del fields[name]
        return fields


@dataclass(frozen=True)
class DetectorInfo:
    """What is known of a loaded detector. Unlike the detector, it can be sent to another process."""

    #: The model as the user named it.
    model: str
    device: str
    precision: str
    identity: DetectorIdentity
    ignore_mask: IgnoreMask | None = None
    thresholds: ModelThresholds = USUAL_THRESHOLDS

    @property
    def backend(self) -> Backend:
        """The back end on which it runs."""
        return backend_named(self.identity.rung)

    @property
    def keypoint_names(self) -> list[str] | None:
        """The names of its keypoints, if it has any."""
        return list(self.identity.shapes.keypoint_names) or None

    @property
    def reported_classes(self) -> list[str]:
        """The names of the classes that it reports, each once."""
        return list(dict.fromkeys(self.identity.names[class_id] for class_id in self.identity.class_ids))


class FixedBackendDetector:
    """A detector that stays on the back end on which it loaded, so that all frames of a run are comparable.

    Raises InputError for a bad setting or model, and DetectorError if it cannot run.
    """

    def __init__(self, config: DetectorConfig) -> None:
        settings = config.effective_settings
        self._detector = Detector.from_settings(settings, resize=config.resize, fixed_backend=True)
        self._processor = FrameProcessor(self._detector, settings)
        self._tracking_settings = config.settings
        self._tracking_params = self.new_tracking_processor().params
        self._checked_size: tuple[int, int] | None = None
        self._warm_canvas_size: tuple[int, int] | None = None
        self._of_thread = threading.local()
        self.info = DetectorInfo(
            model=settings.model,
            device=self._detector.device,
            precision=self._detector.precision,
            identity=_identify(self._processor, config),
            ignore_mask=self._processor.params.ignore_mask,
            thresholds=self._detector.model_info.thresholds,
        )

    def detect(self, frame: Frame, score_thresh: float | None = None) -> Detections:
        """Find the objects in a frame, perhaps above another threshold. Any number of threads may call it at once.

        Raises InputError if `roi`, `ignore_mask` or `tile_size` does not suit the frame. Any other failure is not the
        recording's fault, and is a plain DetectorError.
        """
        params = self._processor.params
        return self._detect(frame, params if score_thresh is None else replace(params, score_thresh=score_thresh))

    def detect_many(self, frames: Iterable[Frame], in_flight: int) -> Iterator[Detections]:
        """Yield what `detect` returns for each frame, and take up to `in_flight` frames before their results come."""
        params = self._processor.params
        unsuitable: list[InputError] = []

        def jobs() -> Iterator[Job]:
            try:
                for frame in frames:
                    yield self._job(frame, params)
            except InputError as error:
                unsuitable.append(error)

        try:
            yield from self._detector.detect_frames(jobs(), in_flight)
        except DetectorError as error:
            raise self._end_of_run(error) from None
        if unsuitable:
            raise unsuitable[0]

    def reuse_frame(self, shape: tuple[int, int, int]) -> Pixels:
        """Return this thread's array in shared memory, from which `detect` takes a frame without a copy."""
        pixels: Pixels | None = getattr(self._of_thread, "pixels", None)
        if pixels is None or pixels.shape != shape:
            pixels = self._of_thread.pixels = self._detector.allocate_frame(shape)
        return pixels

    def detect_for_tracking(self, frame: Frame) -> Detections:
        """Like `detect`, but return the boxes that a node would hand to its tracker.

        They cannot be picked from those for AP, where a box's other classes take part in NMS.
        """
        return self._detect(frame, self._tracking_params)

    def new_tracking_processor(self) -> FrameProcessor:
        """Return a processor with a tracker of its own, whose `track` takes what `detect_for_tracking` returns."""
        return FrameProcessor(self._detector, self._tracking_settings)

    def _detect(self, frame: Frame, params: DetectionParams) -> Detections:
        # Outside the `try`, so that its error stays an InputError.
        job = self._job(frame, params)
        try:
            return self._detector.detect_frame(*job)
        except DetectorError as error:
            raise self._end_of_run(error) from None

    def _job(self, frame: Frame, params: DetectionParams) -> Job:
        """Return a frame's job. Raises InputError if the parameters do not suit the frame."""
        if frame.size != self._checked_size:
            FrameRegions(frame, params, self._detector.model_info)
            self._checked_size = frame.size
        return to_frame(frame.pixels, frame.layout), params

    def _end_of_run(self, error: DetectorError) -> DetectorError:
        message = f"{error}. A run keeps one device and precision, so it ends here"
        if not self.info.backend.is_last_resort:
            message += "; ask for a lower rung with --precision fp32, --no-use-cudnn or --device cpu"
        return DetectorError(message)

    @property
    def loads_for_each_size(self) -> bool:
        """Whether a frame of a new shape may need the model to be loaded anew."""
        return self._detector.model_info.backend.only_size is not None

    def warm_up(self, frame: Frame) -> None:
        """Run the frame once if its shape needs the model to be loaded anew, which is no part of its latency."""
        model_info = self._detector.model_info
        canvas_size = fit_to_canvas(frame.size, model_info.canvas).canvas
        if self.loads_for_each_size and canvas_size != self._warm_canvas_size:
            self.detect(frame)
            self._warm_canvas_size = canvas_size

    def close(self) -> None:
        """Release the model."""
        self._detector.close()

    def __enter__(self) -> "FixedBackendDetector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _identify(processor: FrameProcessor, config: DetectorConfig) -> DetectorIdentity:
    detector = processor.detector
    descriptor = detector.descriptor
    canvas = detector.model_info.canvas
    params = processor.params
    width, height = canvas.size
    return DetectorIdentity(
        sha256=_checksum_of_weights(descriptor),
        config_sha256=checksum(Path(descriptor.config)) if descriptor.config else None,
        head=detector.model_info.head,
        input=replace(descriptor.input, size=(width, height), resize=canvas.resize),
        names=list(detector.label_names),
        class_ids=list(params.classes or range(len(detector.label_names))),
        rung=detector.rung,
        score_thresh=params.score_thresh,
        nms_thresh=params.nms_thresh,
        max_detections=params.max_detections,
        multi_label=params.multi_label,
        match_aspect=bool(canvas.step),
        pixel_range=processor.settings.pixel_range,
        shapes=ShapeKinds(
            masks=detector.model_info.has_masks,
            keypoint_names=tuple(detector.keypoint_names or ()),
            oriented=ORIENTED_BOX in detector.model_info.extras,
        ),
        rcnn=descriptor.rcnn,
        tracking=_identify_tracking(config, detector.model_info.thresholds) if config.settings.track else None,
        agnostic_nms=params.agnostic_nms,
        roi=params.roi,
        ignore_mask_sha256=checksum(params.ignore_mask.path) if params.ignore_mask else None,
        tile_size=params.tile_size,
    )


def _identify_tracking(config: DetectorConfig, thresholds: ModelThresholds) -> TrackingIdentity:
    settings = config.settings
    return TrackingIdentity(
        score_thresh=thresholds.resolve_score(settings.score_thresh),
        max_detections=settings.max_detections,
        multi_label=settings.multi_label,
        track_thresh=settings.track_thresh,
        track_timeout=settings.track_timeout,
        frame_rate=config.frame_rate,
    )


def _checksum_of_weights(descriptor: Descriptor) -> str:
    """Return the sha256 of the weights and of an ONNX file's external data, which is all that training changes."""
    return checksum(Path(descriptor.weights), *external_data_of(descriptor))
