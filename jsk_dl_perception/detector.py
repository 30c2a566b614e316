"""`Detector`: the client through which Python programs, the nodes and the command line run a model."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.engines.backends import fallback_order
from jsk_dl_perception.engines.base import DetectionParams, Job
from jsk_dl_perception.engines.results import Result
from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.images.encodings import Frame, to_frame
from jsk_dl_perception.images.ignore_mask import IgnoreMask, read_ignore_mask
from jsk_dl_perception.models.catalog import resolve_model
from jsk_dl_perception.models.model_files import model_files
from jsk_dl_perception.models.names import check_keypoint_names, check_names, class_ids, read_names
from jsk_dl_perception.models.owlvit_files import is_open_vocabulary
from jsk_dl_perception.models.prompts import Prompt, PromptTokenizer, read_phrases
from jsk_dl_perception.regions import FrameRegions
from jsk_dl_perception.settings import (
    DETECTOR,
    USUAL_THRESHOLDS,
    DetectorSettings,
    Names,
    PixelRange,
    Rectangle,
    device_name,
)
from jsk_dl_perception.worker.client.calls import FRAMES_PER_STREAM, Calls
from jsk_dl_perception.worker.client.fallback import FallbackClient
from jsk_dl_perception.worker.file_stamp import FileStamp
from jsk_dl_perception.worker.frame_memory import allocate_frame, find_frame
from jsk_dl_perception.worker.messages import LoadRequest

_LOG = logging.getLogger(__name__)
NamesArgument = str | os.PathLike[str] | Sequence[str | int] | None
RangeArgument = str | Sequence[int] | None
RectangleArgument = str | Sequence[int] | NDArray[Any] | None
PathArgument = str | os.PathLike[str] | None
_Value = TypeVar("_Value")
_Self = TypeVar("_Self", bound="Detector")
_LOAD_TRIES = 5
_MAX_DEFAULT_THREADS = 4
# With `agnostic_nms`, for a model that needs no NMS or does its own, and so has no threshold. It is YOLOv8's.
_AGNOSTIC_NMS_THRESH = 0.7
# Goes with a request that is only for prompts.
_NO_FRAME = Frame(np.zeros((1, 1, 1), np.uint8), "mono8")


class _Vocabulary(NamedTuple):
    """A name for each class id, and for an open-vocabulary model its prompt."""

    names: tuple[str, ...]
    prompts: tuple[Prompt, ...] = ()


class _Unset(float):
    """The default of an argument that the model decides. To a program that reads it, it is the usual number."""


_UNSET_SCORE_THRESH = _Unset(USUAL_THRESHOLDS.score)


class _LiveSetting(Generic[_Value]):
    """An attribute of `Detector` that can be assigned while frames flow. Assigning None restores its default."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, detector: "Detector | None", _: type) -> _Value:
        value: Any = self if detector is None else getattr(detector.settings, self._name)
        result: _Value = value
        return result

    def __set__(self, detector: "Detector", value: object) -> None:
        detector.change_settings({self._name: value})


class Detector:
    """A model on the shared worker. The arguments are described in docs/settings.md.

    Raises InputError for a bad argument or model, and DetectorError if it cannot run.
    docs/python.md lists the members that are public. The others are for the package's own use.
    """

    score_thresh = _LiveSetting[float]()
    nms_thresh = _LiveSetting[float]()
    max_detections = _LiveSetting[int]()
    classes = _LiveSetting[Names | None]()
    pixel_range = _LiveSetting[PixelRange]()
    agnostic_nms = _LiveSetting[bool]()
    roi = _LiveSetting[Rectangle | None]()
    ignore_mask = _LiveSetting[str | None]()
    tile_size = _LiveSetting[int]()

    def __init__(
        self,
        model: str | os.PathLike[str] | None = "yolox-nano",
        *,
        label_names: NamesArgument = None,
        device: str | None = "cuda",
        cpu_fallback: bool | None = True,
        precision: str | None = "auto",
        use_cudnn: bool | None = True,
        cpu_threads: int | None = None,
        multi_label: bool | None = False,
        score_thresh: float | None = _UNSET_SCORE_THRESH,
        nms_thresh: float | None = None,
        max_detections: int | None = 100,
        classes: NamesArgument = None,
        match_aspect: bool | None = False,
        pixel_range: RangeArgument = "auto",
        agnostic_nms: bool | None = False,
        roi: RectangleArgument = None,
        ignore_mask: PathArgument = None,
        tile_size: int | None = 0,
    ) -> None:
        if score_thresh is _UNSET_SCORE_THRESH:
            score_thresh = None
        self._load(DetectorSettings.parse(locals()))

    @classmethod
    def from_settings(
        cls, settings: DetectorSettings, *, resize: str | None = None, fixed_backend: bool = False
    ) -> "Detector":
        """Load a model with settings that have been parsed.

        `resize` replaces the model's own resize mode. With `fixed_backend`, the detector stays on the back end on
        which it loaded, and a frame that fails there is an error.
        """
        detector = cls.__new__(cls)
        detector._load(settings, resize, fixed_backend)
        return detector

    def _load(self, settings: DetectorSettings, resize: str | None = None, fixed_backend: bool = False) -> None:
        """Load the model, and again if one of its files changes meanwhile, so that all are of one version."""
        for _ in range(_LOAD_TRIES):
            stamp = FileStamp(model_files(settings.model, settings.label_names))
            try:
                self._load_once(settings, stamp, resize, fixed_backend)
                return
            except DetectorError:
                if stamp.is_current():
                    raise
        raise DetectorError(f"the files of {settings.model} keep changing; load it once they have been written")

    def _load_once(self, settings: DetectorSettings, stamp: FileStamp, resize: str | None, fixed_backend: bool) -> None:
        descriptor = resolve_model(settings.model)
        # A download changes the files too, which is better found before the load than after it.
        stamp.check_current()
        if resize:
            descriptor = replace(descriptor, input=replace(descriptor.input, resize=resize))
        self._is_open_vocabulary = is_open_vocabulary(descriptor)
        self.descriptor = descriptor
        # Before the load, which is too long a wait for such an error.
        names = self._read_names(settings)
        threads = settings.cpu_threads or min(_MAX_DEFAULT_THREADS, len(os.sched_getaffinity(0)))
        device = device_name(settings.device)
        backends = fallback_order(device, settings.precision, settings.use_cudnn, settings.cpu_fallback)
        request = LoadRequest.for_current_files(descriptor, backends[0], threads, settings.match_aspect)

        self._client = FallbackClient(settings.model, request, device, backends)
        try:
            self._calls = Calls(self._client)
            if fixed_backend:
                self._client.fix_backend()
            #: The model as it was first loaded.
            self.model_info = info = self._client.active.model_info
            self._tokenizer = None
            if descriptor.config and info.prompt_limits:
                self._tokenizer = PromptTokenizer(Path(descriptor.config), info.prompt_limits)
            stamp.check_current()
            params = self._params_of(settings, self._vocabulary_of(names), _read_mask(settings))
            keypoint_names = check_keypoint_names(descriptor.keypoint_names, info.keypoint_names, params.label_names)
            #: One name for each keypoint. None if the model has none.
            self.keypoint_names = tuple(keypoint_names) if keypoint_names else None
            if info.caution:
                _LOG.warning("%s: %s", settings.model, info.caution)
            self.encode_prompts(params)
            self._apply_settings(settings, params)
        except BaseException:
            self.close()
            raise

    @property
    def label_names(self) -> tuple[str, ...]:
        """One name for each class id. For an open-vocabulary model, assigning others changes what it looks for."""
        return self._params.label_names

    @label_names.setter
    def label_names(self, names: NamesArgument) -> None:
        self.change_settings({"label_names": names})

    @property
    def device(self) -> str:
        """`cpu` or `cuda:N`: what is in use now, which may not be what was asked for."""
        return self._client.active.model_info.backend.device

    @property
    def precision(self) -> str:
        """`fp16` or `fp32`: what is in use now."""
        return self._client.active.model_info.backend.precision

    @property
    def rung(self) -> str:
        """The name of the active back end: `cudnn-fp16`, `cudnn-fp32`, `cuda-fp16`, `cuda-fp32` or `cpu`."""
        return self._client.active.model_info.backend.name

    @property
    def rung_reason(self) -> str:
        """Why that back end is in use."""
        return self._client.active.fallback_reason or _first_backend_reason(self.settings)

    @property
    def stepped_down(self) -> bool:
        """Whether the back end is lower than the one that the settings ask for."""
        return self._client.active.fallback_reason is not None

    @property
    def fallback_reason(self) -> str | None:
        """Why the CPU is used though a GPU was asked for, or None."""
        active = self._client.active
        return active.fallback_reason if active.model_info.backend.device == "cpu" else None

    @property
    def worker_faults(self) -> int:
        """How often the worker has had to be replaced."""
        return self._client.faults.count

    def allocate_frame(self, shape: Iterable[int]) -> NDArray[np.uint8]:
        """Return an array of zeros in shared memory. Frames that are written into it reach the worker with no copy.

        A frame may be written again once its detections have come. Raises InputError for a bad shape.
        """
        return allocate_frame(shape)

    def detect(
        self,
        pixels: NDArray[Any],
        encoding: str = "bgr8",
        *,
        score_thresh: float | None = None,
        nms_thresh: float | None = None,
        max_detections: int | None = None,
        classes: NamesArgument = None,
        pixel_range: RangeArgument = None,
        agnostic_nms: bool | None = None,
        roi: RectangleArgument = None,
        ignore_mask: PathArgument = None,
        tile_size: int | None = None,
        label_names: NamesArgument = None,
    ) -> Detections:
        """Find the objects in one frame. Any number of threads may call it at once.

        A setting that is given holds for this call alone. `classes=[]`, `roi=[]` and `ignore_mask=""` unset them.
        """
        params = self._call_params(_given_settings(locals()))
        return self.detect_frame(self._to_frame(pixels, encoding, pixel_range), params)

    def detect_many(
        self,
        frames: Iterable[NDArray[Any]],
        encoding: str = "bgr8",
        *,
        score_thresh: float | None = None,
        nms_thresh: float | None = None,
        max_detections: int | None = None,
        classes: NamesArgument = None,
        pixel_range: RangeArgument = None,
        agnostic_nms: bool | None = None,
        roi: RectangleArgument = None,
        ignore_mask: PathArgument = None,
        tile_size: int | None = None,
        label_names: NamesArgument = None,
    ) -> Iterator[Detections]:
        """Yield each frame's detections in order, reading one frame ahead. The settings are those of `detect`."""
        given = _given_settings(locals())

        def job_of(pixels: NDArray[Any]) -> Job:
            # Made for each frame, so that a setting that is assigned meanwhile holds from the next frame on.
            params = self._call_params(given)
            frame = self._to_frame(pixels, encoding, pixel_range)
            if params.ignore_mask and not find_frame(frame):
                # Such a frame may have to run again, when the source has already reused its buffer.
                frame = Frame(frame.pixels.copy(), frame.layout)
            return frame, params

        # An iterator may write its next frame over the last one, as a camera does.
        return self.detect_frames(map(job_of, frames), reuses_memory=type(frames) not in (list, tuple, np.ndarray))

    def detect_frame(
        self, frame: Frame, params: DetectionParams, meanwhile: Callable[[], object] | None = None
    ) -> Detections:
        """Find the objects in a frame that has been checked and converted. `meanwhile` is called while it runs."""
        regions = FrameRegions(frame, params, self.model_info)
        return self._to_detections(regions, self._calls.run(*regions.job, meanwhile))

    def detect_frames(
        self, jobs: Iterable[Job], in_flight: int = FRAMES_PER_STREAM, reuses_memory: bool = False
    ) -> Iterator[Detections]:
        """Yield each job's detections in order, with up to `in_flight` of them at the worker. 16 keep a GPU busy.

        With `ignore_mask`, or in memory from `allocate_frame`, a frame's pixels must stay as they are until its
        detections come. With `reuses_memory`, no job is asked for until those of a frame in such memory have.
        """
        waiting: deque[FrameRegions] = deque()

        def worker_jobs() -> Iterator[Job]:
            for frame, params in jobs:
                waiting.append(FrameRegions(frame, params, self.model_info))
                yield waiting[-1].job

        with closing(self._calls.run_stream(worker_jobs(), in_flight, reuses_memory)) as results:
            for result in results:
                yield self._to_detections(waiting.popleft(), result)

    def detection_params(self, settings: DetectorSettings, priority: int = 0) -> DetectionParams:
        """Turn settings into the parameters of a frame for this model.

        Raises InputError for bad `label_names`, an unknown class, or an `ignore_mask` that cannot be read.
        """
        has_new_names = settings.label_names != self._given_settings.label_names
        return self._params_of(settings, self._vocabulary_for(settings, has_new_names), _read_mask(settings), priority)

    def encode_prompts(self, params: DetectionParams) -> None:
        """Wait until the worker has the embeddings of any prompts, so that no frame will have to wait for them."""
        if params.prompts:
            self._calls.run(_NO_FRAME, replace(params, prompts_only=True))

    def change_settings(self, values: Mapping[str, object]) -> None:
        """Run the next calls of `detect` with these values of live settings. Raises InputError for a bad one."""
        settings, params = self._with_values(values)
        if params.prompts != self._params.prompts:
            self.encode_prompts(params)
        self._apply_settings(settings, params)

    def close(self) -> None:
        """Release the model. The worker ends soon after its last detector closes."""
        self._client.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _to_frame(self, pixels: NDArray[Any], encoding: str, pixel_range: RangeArgument) -> Frame:
        chosen = self.settings.pixel_range if pixel_range is None else DETECTOR["pixel_range"].parse(pixel_range)
        return to_frame(pixels, encoding, chosen)

    def _apply_settings(self, settings: DetectorSettings, params: DetectionParams) -> None:
        self._given_settings = settings
        self._params = params
        #: The settings in force, with the model's own thresholds where none were given.
        self.settings = replace(settings, score_thresh=params.score_thresh, nms_thresh=params.nms_thresh)

    def _call_params(self, values: Mapping[str, object]) -> DetectionParams:
        return self._with_values(values)[1] if values else self._params

    def _with_values(self, values: Mapping[str, object]) -> tuple[DetectorSettings, DetectionParams]:
        """Return the detector's settings with these values, which are parsed first, and their parameters."""
        parsed = {name: DETECTOR[name].parse(value) for name, value in values.items()}
        settings = replace(self._given_settings, **parsed)
        # The detector keeps the names and the mask that it has read, whatever has become of their files.
        vocabulary = self._vocabulary_for(settings, has_new_names="label_names" in values)
        ignore_mask = _read_mask(settings) if "ignore_mask" in values else self._params.ignore_mask
        return settings, self._params_of(settings, vocabulary, ignore_mask)

    def _vocabulary_for(self, settings: DetectorSettings, has_new_names: bool) -> _Vocabulary:
        if has_new_names:
            return self._vocabulary_of(self._read_names(settings))
        return _Vocabulary(self._params.label_names, self._params.prompts)

    def _read_names(self, settings: DetectorSettings) -> Sequence[str]:
        """Return the names that the settings or else the descriptor give, if any."""
        given = settings.label_names or self.descriptor.label_names
        if self._is_open_vocabulary:
            return read_phrases(given)
        return read_names(given) if given else ()

    def _vocabulary_of(self, names: Sequence[str]) -> _Vocabulary:
        if self._tokenizer:
            numbered = tuple(name or str(class_id) for class_id, name in enumerate(names))
            return _Vocabulary(numbered, tuple(map(self._tokenizer.encode, names)))
        info = self.model_info
        return _Vocabulary(check_names(names or info.names, info.class_count, info.head))

    def _params_of(
        self, settings: DetectorSettings, vocabulary: _Vocabulary, ignore_mask: IgnoreMask | None, priority: int = 0
    ) -> DetectionParams:
        info = self.model_info
        nms_thresh = settings.nms_thresh
        if nms_thresh is None:
            nms_thresh = _AGNOSTIC_NMS_THRESH if settings.agnostic_nms and info.nms_thresh >= 1 else info.nms_thresh
        # A model's own limit holds for each tile, and not for their sum.
        box_limit = None if settings.tile_size else info.box_limit
        return DetectionParams(
            score_thresh=info.thresholds.resolve_score(settings.score_thresh),
            nms_thresh=nms_thresh,
            max_detections=min(settings.max_detections, box_limit or settings.max_detections),
            multi_label=settings.multi_label,
            classes=None if settings.classes is None else class_ids(settings.classes, vocabulary.names),
            priority=priority,
            agnostic_nms=settings.agnostic_nms,
            tile_size=settings.tile_size,
            prompts=vocabulary.prompts,
            label_names=vocabulary.names,
            roi=settings.roi,
            ignore_mask=ignore_mask,
        )

    def _to_detections(self, regions: FrameRegions, result: Result) -> Detections:
        found = regions.detections(result)
        while regions.widen(result, found):
            result = self._calls.run(*regions.job)
            found = regions.detections(result)
        return found


def _given_settings(arguments: Mapping[str, object]) -> dict[str, object]:
    """Return those of a call's arguments that change its parameters."""
    return {
        name: value
        for name, value in arguments.items()
        if value is not None and name in DETECTOR and name != "pixel_range"
    }


def _read_mask(settings: DetectorSettings) -> IgnoreMask | None:
    return read_ignore_mask(settings.ignore_mask) if settings.ignore_mask else None


def _first_backend_reason(settings: DetectorSettings) -> str:
    if settings.device == "cpu":
        return "device is cpu"
    if not settings.use_cudnn:
        return "use_cudnn is false"
    return "it is the best for this GPU" if settings.precision == "auto" else f"precision is {settings.precision}"
