"""One detector on the recordings: a model that is run, or a node's recorded detections."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from jsk_dl_perception.datasets.labels.annotations import Labels
from jsk_dl_perception.datasets.labels.classes import ClassMapping, match_classes, normalise_name, warn_of_unused
from jsk_dl_perception.datasets.labels.reading import LabelSource, read_labels
from jsk_dl_perception.datasets.playback import open_playback
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.inference.checkpoints import Checkpoints
from jsk_dl_perception.evaluation.inference.detector import Description, Setup
from jsk_dl_perception.evaluation.inference.executor import Executor, LocalExecutor
from jsk_dl_perception.evaluation.inference.run import DETECTION_DTYPE, Run, read_through
from jsk_dl_perception.evaluation.plan import Plan
from jsk_dl_perception.evaluation.scoring.ground_truth import class_names
from jsk_dl_perception.evaluation.scoring.joining import join

# A run made of the detections that some node published, with no model.


@dataclass(frozen=True)
class Recorded:
    """Where the detections are. `names` are for classes that are given by number."""

    place: LabelSource
    names: Sequence[str] | None = None
    unanswered_is_empty: bool = False
    #: The classes to keep. None keeps all.
    classes: Sequence[str] | None = None

    @property
    def title(self) -> str:
        """What to call it in a result."""
        return ":".join(str(part) for part in (self.place.path, self.place.topic) if part)

    def read(self, recording: Recording, topic: str | None, quietly: bool = False) -> Run:
        """A frame without a message is skipped: the node may have dropped it, and then says nothing of it."""
        with open_playback(recording, topic, None if self.place.path else self.place.topic) as playback:
            labels = read_labels(self.place, self.names, playback.bag)
            run = read_through(playback, None, quietly)
        run.lose(labels.losses)
        sheets = {index: labels.sheets[number] for number, (_, index) in join(labels, [run], labels.problems).items()}
        if not sheets:
            raise InputError(
                f"no message of {labels.origin} has the header of a frame: the first has {labels.sheets[0].title}, "
                f"and the first frame is {run.title(0)}. The node must copy each image's header"
            )
        detections = bytearray()
        for index in range(len(run.frames)):
            if run.frames["done"][index] and index in sheets:
                objects = sheets[index].objects
                rows = np.empty(len(objects), DETECTION_DTYPE)
                with np.errstate(over="ignore"):
                    rows["box"] = objects["box"]
                    rows["score"] = objects["score"]
                    rows["name"] = objects["name"]
                if np.isfinite(rows["box"]).all() and np.isfinite(rows["score"]).all():
                    detections += rows[np.argsort(-rows["score"], kind="stable")].tobytes()
                else:
                    run.skip(index, "a box or score of its detections is not finite")
            elif run.frames["done"][index] and not self.unanswered_is_empty:
                run.skip(index, f"{labels.origin} has no message for it")
            run.frames["end"][index] = len(detections) // DETECTION_DTYPE.itemsize
        run.names = labels.names
        run.detections = np.frombuffer(detections, DETECTION_DTYPE)
        run.notes = labels.problems
        run.lists_classes = labels.lists_classes
        if strays := len(labels.sheets) - len(sheets):
            run.notes.append(f"{labels.origin}: {strays} of {len(labels.sheets)} messages belong to no frame")
        return run


_LOG = logging.getLogger(__name__)


@dataclass
class DetectionSource:
    """`working` is the score threshold of the live node. `runs` are in the recordings' order."""

    crew: Executor
    detector: Description | Recorded
    working: float
    runs: list[Run] = field(default_factory=list)
    checkpoints: Checkpoints | None = None

    @classmethod
    def open(cls, crew: Executor, detector: Setup | Recorded, working: float) -> "DetectionSource":
        """Load the model, if there is one."""
        return cls(crew, crew.load(detector) if isinstance(detector, Setup) else detector, working)

    @property
    def floor(self) -> float:
        """The score above which detections were kept, as far as that is known."""
        return float(self.detector.identity["score_thresh"]) if isinstance(self.detector, Description) else 0.0

    @property
    def names(self) -> list[str]:
        """The classes that it reports. Those of recorded detections are known once they have been read."""
        if isinstance(self.detector, Description):
            return list(dict.fromkeys(self.detector.wanted))
        names = list(dict.fromkeys(name for run in self.runs for name in run.names))
        spelt = {normalise_name(name): name for name in names}
        return (
            [spelt.get(normalise_name(name), name) for name in self.detector.classes]
            if self.detector.classes
            else names
        )

    def run(
        self, recordings: Sequence[Recording], topic: str | None, keep_in: Path | None = None
    ) -> dict[Recording, InputError]:
        """Fill `runs`, and give what is wrong with the other recordings. A model's runs are kept in `keep_in`."""
        runs = dict[Recording, Run]()
        failures = dict[Recording, InputError]()
        if isinstance(self.detector, Recorded):
            read = partial(self.detector.read, topic=topic, quietly=not isinstance(self.crew, LocalExecutor))
            outcomes = self.crew.each(read, recordings)
        else:
            if keep_in:
                self.checkpoints = Checkpoints(keep_in, self.detector, topic)
                runs = {recording: run for recording in recordings if (run := self.checkpoints.load(recording))}
            if runs:
                _LOG.info("%d of %d recordings were finished before; %s has them", len(runs), len(recordings), keep_in)
            outcomes = self.crew.detect([recording for recording in recordings if recording not in runs], topic)
        for recording, outcome in outcomes:
            if isinstance(outcome, InputError):
                failures[recording] = outcome
                continue
            runs[recording] = outcome
            if self.checkpoints:
                self.checkpoints.save(outcome)
        self.runs = [runs[recording] for recording in recordings if recording in runs]
        return failures

    def match(self, plan: Plan, labels: Sequence[Labels], only: Sequence[str] | None = None) -> ClassMapping:
        """Pair its classes with those of the labels, or with `only` these of them."""
        unlisted = False
        if isinstance(self.detector, Description):
            for each in labels:
                _name_numbers(each, self.detector.identity["names"])
        elif not self.detector.classes:
            # A node that never says which classes it knows has missed those that it never reports.
            unlisted = not all(run.lists_classes for run in self.runs)
        labelled = class_names(labels) if only is None else only
        return match_classes(labelled, self.names, plan.renames, score_unmatched=unlisted)

    def check_classes(self, plan: Plan, labels: Sequence[Labels]) -> None:
        """Raise now, and not after the run, if the model and the labels have no class in common."""
        if labels and isinstance(self.detector, Description):
            self.match(plan, labels)
            warn_of_unused(plan.renames, [*class_names(labels), *self.names])


def _name_numbers(labels: Labels, names: Sequence[str]) -> None:
    """YOLO's labels often come without names, and then mean the classes of the model that was trained on them."""
    if labels.format == "yolo" and not labels.lists_classes:
        numbers = list(map(int, labels.names))
        labels.lists_classes = True
        if max(numbers, default=0) >= len(names):
            raise InputError(
                f"{labels.origin} has class {max(numbers)}, but the model has {len(names)}; give --truth-names"
            )
        labels.names = [names[number] for number in numbers]
        labels.problems.append(f"{labels.origin} has no class names, so its numbers are taken as the model's")
