"""An evaluation from its plan to its figures."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from jsk_dl_perception.datasets.labels.annotations import Labels
from jsk_dl_perception.datasets.labels.classes import ClassMapping
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.evaluation.plan import Plan
from jsk_dl_perception.evaluation.scoring.ground_truth import GroundTruth, gather_ground_truth, why_nothing_is_labelled
from jsk_dl_perception.evaluation.scoring.matching import FrameMatcher, Matches, match_frames
from jsk_dl_perception.evaluation.scoring.scores import Scores, compute_scores
from jsk_dl_perception.evaluation.sources import DetectionSource


@dataclass
class Result:
    """`marks` and `figures` are there if some frame has labels. If labels were given and none has, `error` says why."""

    plan: Plan
    side: DetectionSource
    seconds: float
    failures: dict[Recording, InputError] = field(default_factory=dict)
    truth: GroundTruth | None = None
    classes: ClassMapping | None = None
    marks: Matches | None = None
    figures: Scores | None = None
    error: str | None = None

    def score(self, truth: GroundTruth, classes: ClassMapping) -> None:
        """Work out the figures."""
        self.truth = truth
        self.classes = classes
        if not len(truth.frames):
            self.error = why_nothing_is_labelled(truth, self.side.runs)
            return
        marker = FrameMatcher(self.side.runs, truth, classes, self.side.working, self.plan.iou)
        self.marks = match_frames(marker, np.arange(len(truth.frames)))
        self.figures = compute_scores(self.marks, self.side.floor)


def evaluate(plan: Plan, side: DetectionSource, checkpoints: Path | None = None) -> Result:
    """One bad recording among several is passed over. If all are bad, InputError says why."""
    read = plan.read_labels(side.crew)
    failures = {recording: outcome for recording, outcome in read.items() if isinstance(outcome, InputError)}
    labels = {recording: outcome for recording, outcome in read.items() if isinstance(outcome, Labels)}
    side.check_classes(plan, list(labels.values()))
    start = time.perf_counter()
    failures |= side.run([each for each in plan.recordings if each not in failures], plan.topic, checkpoints)
    result = Result(plan, side, time.perf_counter() - start, failures)
    if not side.runs:
        raise _all_of([failures[recording] for recording in plan.recordings])
    if plan.labels:
        of_runs = [labels[run.recording] for run in side.runs]
        classes = side.match(plan, of_runs)
        result.score(gather_ground_truth(side.runs, of_runs, plan.unlabelled_is_empty), classes)
    return result


def _all_of(errors: Sequence[InputError]) -> InputError:
    return InputError("\n".join(map(str, errors[:5])) + f"\nand {len(errors) - 5} more" * (len(errors) > 5))
