"""Where an evaluation's detections come from: a model that is run, or the messages that a node published."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from jsk_dl_perception.datasets.labels.annotations import Annotations, Labels, check_track_ids
from jsk_dl_perception.datasets.labels.classes import ClassMapping, match_classes, normalise_name, warn_of_unused
from jsk_dl_perception.datasets.labels.reading import LabelSource, read_labels
from jsk_dl_perception.datasets.playback import open_playback
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.detections import Detections
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.checkpoints import Checkpoints
from jsk_dl_perception.evaluation.inference.detector import DetectorConfig, DetectorInfo
from jsk_dl_perception.evaluation.inference.executor import Executor, run_playback
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.evaluation.inference.shapes import ShapeKinds
from jsk_dl_perception.evaluation.scoring.ground_truth import class_names, join_to_frames
from jsk_dl_perception.evaluation.scoring.measures import as_oriented_boxes, has_shape
from jsk_dl_perception.settings import USUAL_THRESHOLDS


@dataclass(frozen=True)
class RecordedDetections:
    """Detections that some node published, on a topic of the recording or of another bag."""

    location: LabelSource
    #: Names for the classes that the messages give by number.
    names: Sequence[str] | None = None
    #: Whether a frame without a message had no detections. If not, it is skipped: the node may have dropped it.
    unanswered_is_empty: bool = False
    #: The classes to keep. None keeps all.
    classes: Sequence[str] | None = None
    #: Whether their ids are to be scored as tracks.
    are_tracked: bool = False

    @property
    def title(self) -> str:
        """What to call them in a result."""
        return ":".join(str(part) for part in (self.location.path, self.location.topic) if part)

    def read(self, recording: Recording, topic: str | None, show_progress: bool = True) -> Run:
        """Return the recording's frames with these detections. Raises InputError if no message belongs to a frame."""
        own_topic = None if self.location.path else self.location.topic
        with open_playback(recording, topic, detections_topic=own_topic) as playback:
            messages = read_labels(self.location, self.names, playback.bag)
            if self.are_tracked:
                check_track_ids(messages, "record a node that tracks, or score a --model")
            run = run_playback(playback, None, show_progress)
        run.add_losses(messages.losses)
        joined = join_to_frames(messages, [run], messages.problems)
        by_frame = {frame_index: messages.frames[number] for number, (_, frame_index) in joined.items()}
        if not by_frame:
            raise InputError(
                f"no message of {messages.origin} has the header of a frame: the first has {messages.frames[0].title}, "
                f"and the first frame is {run.title(0)}. The node must copy each image's header"
            )
        run.names = messages.names
        run.lists_classes = messages.lists_classes
        is_oriented = any(has_shape(message.objects, "corners").any() for message in by_frame.values())
        found_by_frame = self._detections_by_frame(run, messages, by_frame, is_oriented)
        run.set_detections(found_by_frame, ShapeKinds(oriented=is_oriented))
        run.notes = messages.problems
        if unjoined := len(messages.frames) - len(by_frame):
            run.notes.append(f"{messages.origin}: {unjoined} of {len(messages.frames)} messages belong to no frame")
        return run

    def _detections_by_frame(
        self, run: Run, messages: Labels, by_frame: Mapping[int, Annotations], is_oriented: bool
    ) -> Iterator[Detections | None]:
        """Yield each frame's detections or None, and mark the frames without a usable message as skipped."""
        for index in range(len(run.frames)):
            if not run.frames["done"][index]:
                yield None
            elif index not in by_frame:
                if not self.unanswered_is_empty:
                    run.skip(index, f"{messages.origin} has no message for it")
                yield None
            else:
                found = by_frame[index].to_detections(messages.names)
                is_finite = np.isfinite(found.boxes).all() and np.isfinite(found.scores).all()
                if not is_finite:
                    run.skip(index, "a box or score of its detections is not finite")
                elif is_oriented:
                    objects = by_frame[index].objects
                    best_first = objects[np.argsort(-objects["score"], kind="stable")]
                    found = replace(found, oriented_boxes=as_oriented_boxes(best_first))
                yield found if is_finite else None


@dataclass
class DetectionSource:
    """A loaded model or recorded detections, with its runs over the recordings once `run` has been called."""

    executor: Executor
    detector: DetectorInfo | RecordedDetections
    #: The score threshold of the live node, at which precision and recall are counted.
    operating_threshold: float
    #: In the order of the recordings.
    runs: list[Run] = field(default_factory=list)
    checkpoints: Checkpoints | None = None

    @classmethod
    def open(
        cls, executor: Executor, detector: DetectorConfig | RecordedDetections, score_thresh: float | None
    ) -> "DetectionSource":
        """Return a source, after loading its model if it has one. Without a `score_thresh`, the model's holds."""
        loaded = executor.load(detector) if isinstance(detector, DetectorConfig) else detector
        thresholds = loaded.thresholds if isinstance(loaded, DetectorInfo) else USUAL_THRESHOLDS
        return cls(executor, loaded, thresholds.resolve_score(score_thresh))

    @property
    def min_score(self) -> float:
        """The score above which detections were kept, as far as that is known."""
        return self.detector.identity.score_thresh if isinstance(self.detector, DetectorInfo) else 0.0

    @property
    def reported_classes(self) -> list[str]:
        """The classes that it reports. Those of recorded detections are known once they have been read."""
        if isinstance(self.detector, DetectorInfo):
            return self.detector.reported_classes
        names = list(dict.fromkeys(name for run in self.runs for name in run.names))
        if not self.detector.classes:
            return names
        node_spellings = {normalise_name(name): name for name in names}
        return [node_spellings.get(normalise_name(name), name) for name in self.detector.classes]

    @property
    def shapes(self) -> ShapeKinds:
        """What its detections have beside boxes, once it has run. One rotated box makes a node's boxes oriented."""
        return max((run.shapes for run in self.runs), key=bool)

    @property
    def lists_classes(self) -> bool:
        """Whether it says which classes it knows, and not only those that it has found."""
        return all(run.lists_classes for run in self.runs)

    def run(
        self, recordings: Sequence[Recording], topic: str | None, checkpoint_folder: Path | None = None
    ) -> dict[Recording, InputError]:
        """Fill `runs`, and return the errors of the recordings that gave none. Only a model's runs are checkpointed."""
        runs: dict[Recording, Run] = {}
        if isinstance(self.detector, RecordedDetections):
            read = partial(self.detector.read, topic=topic, show_progress=self.executor.is_local)
            outcomes = self.executor.map(read, recordings)
        else:
            if checkpoint_folder:
                self.checkpoints = Checkpoints(checkpoint_folder, self.detector.identity, topic)
                runs = self.checkpoints.load(recordings)
            outcomes = self.executor.detect([recording for recording in recordings if recording not in runs], topic)
        failures = {}
        for recording, outcome in outcomes:
            if isinstance(outcome, InputError):
                failures[recording] = outcome
                continue
            runs[recording] = outcome
            if self.checkpoints:
                self.checkpoints.save(outcome)
        self.runs = [runs[recording] for recording in recordings if recording in runs]
        return failures

    def map_classes(
        self, labels: Sequence[Labels], class_map: Mapping[str, str], only: Sequence[str] | None = None
    ) -> ClassMapping:
        """Pair its classes with those of the labels, or with `only` these of them."""
        score_unmatched = False
        if isinstance(self.detector, DetectorInfo):
            for each in labels:
                _name_yolo_classes(each, self.detector.identity.names)
        elif not self.detector.classes:
            # A node that never says which classes it knows has missed those that it never reports.
            score_unmatched = not self.lists_classes
        labelled = class_names(labels) if only is None else only
        return match_classes(labelled, self.reported_classes, class_map, score_unmatched=score_unmatched)

    def check_classes(self, labels: Sequence[Labels], class_map: Mapping[str, str]) -> None:
        """Raise InputError now, and not after the run, if the model and the labels have no class in common."""
        if labels and isinstance(self.detector, DetectorInfo):
            self.map_classes(labels, class_map)
            warn_of_unused(class_map, [*class_names(labels), *self.reported_classes])


def _name_yolo_classes(labels: Labels, model_names: Sequence[str]) -> None:
    """Give YOLO labels that have only numbers the model's names. They mean the classes of a model trained on them."""
    if labels.format != "yolo" or labels.lists_classes:
        return
    numbers = [int(name) for name in labels.names]
    labels.lists_classes = True
    if max(numbers, default=0) >= len(model_names):
        raise InputError(
            f"{labels.origin} has class {max(numbers)}, but the model has {len(model_names)}; give --truth-names"
        )
    labels.names = [model_names[number] for number in numbers]
    labels.problems.append(f"{labels.origin} has no class names, so its numbers are taken as the model's")
