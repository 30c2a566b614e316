"""The Python interface, which the nodes and the command line use too."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.base import DetectionParams, EngineOptions
from jsk_dl_perception.errors import DetectorError
from jsk_dl_perception.images.encodings import to_frame
from jsk_dl_perception.images.preprocess import fit_to_canvas
from jsk_dl_perception.models.descriptor import Descriptor
from jsk_dl_perception.models.locate import resolve_model
from jsk_dl_perception.models.names import check_names, class_ids, read_names
from jsk_dl_perception.settings import DETECTOR, device_name
from jsk_dl_perception.worker.client.client import PendingRequest
from jsk_dl_perception.worker.client.fallback import FallbackClient
from jsk_dl_perception.worker.messages import LoadRequest

_LOG = logging.getLogger(__name__)
Names = str | os.PathLike[str] | Sequence[str | int] | None
_Value = TypeVar("_Value")
_Self = TypeVar("_Self", bound="Detector")
# One frame is copied in while the worker runs another; more would only add memory.
_IN_FLIGHT = 2


@dataclass(frozen=True, eq=False)
class Detections:
    """What was found in one frame, best score first. Boxes are x1, y1, x2, y2 in the frame's pixels."""

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int32]
    labels: list[str]

    def __len__(self) -> int:
        return len(self.labels)


class _Live(Generic[_Value]):
    """A setting that can be read and assigned while frames flow. Assigning None restores its default."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, detector: "Detector", _: type) -> _Value:
        return detector._live[self._name] if detector else self  # type: ignore[return-value]

    def __set__(self, detector: "Detector", value: object) -> None:
        detector._change(**{self._name: value})


class Detector:
    """A model on the shared worker. The arguments are described in docs/settings.md.

    Raises InputError for a bad argument or model, and DetectorError if it cannot run.
    """

    score_thresh = _Live[float]()
    nms_thresh = _Live[float]()
    max_detections = _Live[int]()
    classes = _Live[str | list[str] | None]()

    def __init__(
        self,
        model: str | os.PathLike[str] | None = "yolox-nano",
        *,
        label_names: Names = None,
        device: str | None = "cuda",
        cpu_fallback: bool | None = True,
        precision: str | None = "auto",
        use_cudnn: bool | None = True,
        cpu_threads: int | None = None,
        multi_label: bool | None = False,
        score_thresh: float | None = 0.25,
        nms_thresh: float | None = None,
        max_detections: int | None = 100,
        classes: Names = None,
        match_aspect: bool | None = False,
    ) -> None:
        given = locals()
        settings = {name: setting.parse(given[name]) for name, setting in DETECTOR.items()}
        del given
        descriptor = self._locate(settings["model"])
        source = settings["label_names"] or descriptor.label_names
        names = read_names(source) if source else None
        device = device_name(settings["device"])
        threads = settings["cpu_threads"] or min(4, len(os.sched_getaffinity(0)))
        options = EngineOptions(settings["precision"], settings["use_cudnn"], threads)
        order = LoadRequest.of(descriptor, options, settings["match_aspect"])
        self._ladder = FallbackClient(settings["model"], order, device, settings["cpu_fallback"])
        self._first_because = _why_first(device, options)
        loaded = self._loaded = self._ladder.standing.loaded
        try:
            #: One name for each class id.
            self.label_names = check_names(names or loaded.names, loaded.class_count, loaded.head)
            if loaded.caution:
                _LOG.warning("%s: %s", settings["model"], loaded.caution)
            self._multi_label = settings["multi_label"]
            self._live: dict[str, Any] = {}
            self._change(**{name: settings[name] for name, setting in DETECTOR.items() if setting.live})
        except BaseException:
            self.close()
            raise

    def _locate(self, model: str) -> Descriptor:
        return resolve_model(model)

    @property
    def device(self) -> str:
        """`cpu` or `cuda:N`: what is in use now, which may not be what was asked for."""
        return self._ladder.standing.loaded.backend.device

    @property
    def precision(self) -> str:
        """`fp16` or `fp32`: what is in use now."""
        return self._ladder.standing.loaded.backend.precision

    @property
    def rung(self) -> str:
        """`cudnn-fp16`, `cudnn-fp32`, `cuda-fp16`, `cuda-fp32` or `cpu`."""
        return self._ladder.standing.loaded.backend.rung

    @property
    def rung_reason(self) -> str:
        """Why that rung is in use."""
        return self._ladder.standing.trouble or self._first_because

    @property
    def stepped_down(self) -> bool:
        """Whether the rung is lower than the one that the settings ask for."""
        return self._ladder.standing.trouble is not None

    @property
    def fallback_reason(self) -> str | None:
        """Why the CPU is used though a GPU was asked for, or None."""
        standing = self._ladder.standing
        return standing.trouble if standing.loaded.backend.device == "cpu" else None

    @property
    def worker_faults(self) -> int:
        """How often the worker has had to be replaced."""
        return self._ladder.faults.count

    def _change(self, **values: object) -> None:
        live = self._live | {name: DETECTOR[name].parse(value) for name, value in values.items()}
        if live["nms_thresh"] is None:
            live["nms_thresh"] = self._loaded.nms_thresh
        ids = None if live["classes"] is None else class_ids(live["classes"], self.label_names)
        most = min(live["max_detections"], self._loaded.box_limit or live["max_detections"])
        self._live, self._query = (
            live,
            DetectionParams(live["score_thresh"], live["nms_thresh"], most, self._multi_label, ids),
        )

    def detect(self, pixels: NDArray[Any], encoding: str = "bgr8") -> Detections:
        """Find the objects in one frame. Any number of threads may call it at once."""
        return self._collect(self._submit(pixels, encoding))

    def detect_many(self, frames: Iterable[NDArray[Any]], encoding: str = "bgr8") -> Iterator[Detections]:
        """The results for the frames, in order. The next frame is fetched and handed over while one runs."""
        tickets: deque[PendingRequest] = deque()
        source, failure = iter(frames), None
        try:
            while True:
                try:
                    tickets.append(self._submit(next(source), encoding))
                except Exception as error:
                    # The frames before a bad one still get their results.
                    failure = error
                    break
                if len(tickets) == _IN_FLIGHT:
                    yield self._collect(tickets.popleft())
            while tickets:
                yield self._collect(tickets.popleft())
        except (GeneratorExit, DetectorError):
            for ticket in tickets:
                with suppress(DetectorError):
                    self._collect(ticket)
            raise
        if not isinstance(failure, StopIteration):
            raise failure

    def _submit(self, pixels: NDArray[Any], encoding: str) -> PendingRequest:
        return self._ladder.submit(to_frame(pixels, encoding), self._query)

    def _collect(self, ticket: PendingRequest) -> Detections:
        rows = self._ladder.collect(ticket)
        boxes = fit_to_canvas(ticket.frame.size, self._loaded.canvas).to_source(rows[:, :4])
        # A box that lay wholly in the letterbox's padding has no area left.
        inside = [left < right and top < bottom for left, top, right, bottom in boxes.tolist()]
        if not all(inside):
            boxes, rows = boxes[inside], rows[inside]
        ids = rows[:, 5].astype(np.int32)
        return Detections(boxes, rows[:, 4].copy(), ids, [self.label_names[index] for index in ids.tolist()])

    def close(self) -> None:
        """Release the model. The worker ends soon after its last detector closes."""
        self._ladder.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _why_first(device: str, options: EngineOptions) -> str:
    if device == "cpu":
        return "device is cpu"
    if not options.use_cudnn:
        return "use_cudnn is false"
    return "it is the best for this GPU" if options.precision == "auto" else f"precision is {options.precision}"
