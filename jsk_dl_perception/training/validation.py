"""The AP of the network in training. Preprocessing, NMS and the metrics are those of `jsk-dl eval`."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.datasets.labels.classes import ClassMapping
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.postprocessing import Postprocessor
from jsk_dl_perception.engines.results import Result, to_detections
from jsk_dl_perception.evaluation.inference.detector import AP_MAX_DETECTIONS, AP_SCORE_THRESH
from jsk_dl_perception.evaluation.scoring.ground_truth import GroundTruth
from jsk_dl_perception.evaluation.scoring.matching import FrameMatcher, match_frames
from jsk_dl_perception.evaluation.scoring.scores import compute_scores
from jsk_dl_perception.images.encodings import Frame, Pixels
from jsk_dl_perception.images.preprocess import Canvas, fit_to_canvas, preprocess
from jsk_dl_perception.models.model import Model
from jsk_dl_perception.training.checkpoints import ClassScores, Scores
from jsk_dl_perception.training.config import TrainingConfig
from jsk_dl_perception.training.data.examples import Example, images_as_run
from jsk_dl_perception.training.trainer import Trainer

#: Called whenever the device has answered, with whether it is asked again at once. Silence after True is a hang.
Heartbeat = Callable[[bool], None]
_MAX_READER_THREADS = 4
# NMS first tries so many of the best scores, which nearly always fill the list of detections.
_NMS_CANDIDATES = 2000
# The matcher needs these for figures at one operating point, which training does not report.
_OPERATING_THRESHOLD = 0.5
_MATCH_IOU = 0.5


class Validator:
    """Scores a trainer's weights on a set of examples. Close it when the run ends."""

    def __init__(self, config: TrainingConfig, class_names: list[str], heartbeat: Heartbeat) -> None:
        self._batch_size = config.batch_size
        self._class_names = class_names
        self._heartbeat = heartbeat
        self._readers = ThreadPoolExecutor(min(config.threads, _MAX_READER_THREADS))

    def score(self, trainer: Trainer, examples: Sequence[Example]) -> Scores:
        """Return COCO's AP and AP50, in all and for each class."""
        names = self._class_names
        run = images_as_run([example.path for example in examples], [example.size for example in examples], names)
        run.set_detections(self._detect(trainer, examples))
        ids = {name: class_id for class_id, name in enumerate(names)}
        classes = ClassMapping(names, ids, ids, [], [])
        matcher = FrameMatcher([run], _ground_truth(examples, names), classes, _OPERATING_THRESHOLD, _MATCH_IOU)
        metrics = compute_scores(match_frames(matcher, np.arange(len(examples))), AP_SCORE_THRESH).metrics
        per_class = [
            ClassScores(name=row["name"], objects=row["objects"], AP=row["AP"], AP50=row["AP50"])
            for row in metrics["per_class"]
        ]
        self._heartbeat(True)
        return Scores(AP=metrics["AP"], AP50=metrics["AP50"], per_class=per_class)

    def close(self) -> None:
        """End the threads that read images."""
        self._readers.shutdown(wait=False, cancel_futures=True)

    def _detect(self, trainer: Trainer, examples: Sequence[Example]) -> Iterator[Detections]:
        model = trainer.model
        for start in range(0, len(examples), self._batch_size):
            batch = examples[start : start + self._batch_size]
            canvases = np.stack(list(self._readers.map(partial(_read_onto_canvas, model.canvas), batch)))
            for example, boxes, scores in zip(batch, *trainer.predict(canvases), strict=True):
                transform = fit_to_canvas(example.size, model.canvas)
                yield to_detections(_nms(boxes, scores, model), transform, self._class_names)
            # After the last batch comes the scoring, which may take any time.
            self._heartbeat(start + len(batch) < len(examples))


def _read_onto_canvas(canvas: Canvas, example: Example) -> Pixels:
    return preprocess(Frame(example.read_pixels(), "bgr8"), canvas)


def _nms(boxes: Array, scores: Array, model: Model) -> Result:
    """Return one image's detections on the canvas, with the settings that AP is defined for."""
    params = DetectionParams(AP_SCORE_THRESH, model.nms_thresh, AP_MAX_DETECTIONS, multi_label=True)
    postprocess = partial(Postprocessor(model).run, [boxes, scores], model.canvas.size)
    # A young network scores most of its boxes above the threshold. If the best fill the list, the rest cannot count.
    if scores.size > _NMS_CANDIDATES:
        higher_thresh = np.partition(scores.ravel(), -_NMS_CANDIDATES)[-_NMS_CANDIDATES]
        if higher_thresh > AP_SCORE_THRESH:
            result = postprocess(replace(params, score_thresh=higher_thresh))
            if len(result) == AP_MAX_DETECTIONS:
                return result
    return postprocess(params)


def _ground_truth(examples: Sequence[Example], class_names: list[str]) -> GroundTruth:
    """Return the examples' objects as the ground truth of one run that has a frame for each example."""
    return GroundTruth(
        frames=np.array([(0, index) for index in range(len(examples))], np.int64),
        ends=np.cumsum([len(example.objects) for example in examples]),
        objects=np.concatenate([example.objects for example in examples]),
        names=class_names,
    )
