"""An evaluation from start to end: its plan, the reading of labels, the runs, and their scores."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from jsk_dl_perception.datasets.bags.bag import Bag
from jsk_dl_perception.datasets.labels.annotations import Labels, check_track_ids
from jsk_dl_perception.datasets.labels.classes import ClassMapping
from jsk_dl_perception.datasets.labels.reading import LabelSource, read_labels
from jsk_dl_perception.datasets.recordings import Recording
from jsk_dl_perception.errors import InputError, require_extra
from jsk_dl_perception.evaluation.forking import useful_process_count
from jsk_dl_perception.evaluation.inference.detector import DetectorInfo
from jsk_dl_perception.evaluation.inference.executor import Executor
from jsk_dl_perception.evaluation.scoring.ground_truth import GroundTruth, gather_ground_truth, why_nothing_is_labelled
from jsk_dl_perception.evaluation.scoring.matching import FrameMatcher, match_frames
from jsk_dl_perception.evaluation.scoring.measures import BOX_MEASURE, Measure
from jsk_dl_perception.evaluation.scoring.regions import ignore_out_of_view
from jsk_dl_perception.evaluation.scoring.scores import Scores, compute_scores
from jsk_dl_perception.evaluation.scoring.shape_choice import ShapeChoice, choose_shapes
from jsk_dl_perception.evaluation.scoring.tracks import compute_track_metrics, count_untracked
from jsk_dl_perception.evaluation.sources import DetectionSource

_MAX_ERRORS_SHOWN = 5
_FORMATS_WITH_TRACKS = "give MOT's rows, CVAT for video, COCO with `track_id`, or a topic whose detections have an `id`"


@dataclass(frozen=True)
class Plan:
    """The recordings of an evaluation, their labels, and the rules of scoring."""

    recordings: Sequence[Recording]
    #: The image topic of the bags.
    topic: str | None = None
    #: None at all, one for all recordings, or one for each.
    labels: Sequence[LabelSource] = ()
    #: Names for the classes that the labels give by number.
    ground_truth_names: Sequence[str] | None = None
    #: New names for classes of the labels or of the detector.
    class_map: Mapping[str, str] = field(default_factory=dict)
    unlabelled_is_empty: bool = False
    #: The IoU of a true positive, for all metrics but COCO's.
    iou_threshold: float = 0.5
    #: Whether tracks are scored too.
    scores_tracks: bool = False

    def __post_init__(self) -> None:
        if self.scores_tracks:
            if not self.labels:
                raise InputError("--track needs --labels to score against; `jsk-dl detect --track` needs none")
            require_extra("eval", "motrics")
        if len(self.labels) not in (0, 1, len(self.recordings)):
            raise InputError(
                f"--labels is given {len(self.labels)} times for {len(self.recordings)} recordings; "
                "give it once for all, or once for each in their order"
            )

    @property
    def files(self) -> list[Path]:
        """The files of the recordings and of the labels."""
        inputs: list[Recording | LabelSource] = [*self.recordings, *self.labels]
        return [file for each in inputs for file in each.files]

    def read_labels(self, executor: Executor) -> dict[Recording, Labels | InputError]:
        """Return each recording's labels, or nothing if the plan has none.

        Raises InputError for a bad label file. A bad topic is the fault of its bag alone, so its error is returned.
        """
        recordings_by_source: dict[LabelSource, list[Recording]] = {}
        for recording, source in zip(self.recordings, cycle(self.labels)):
            recordings_by_source.setdefault(source, []).append(recording)
        # The files come first, so that a bad one is found before any bag is read.
        read = partial(_read_labels, self.ground_truth_names, self.scores_tracks)
        in_files = {source: read(source, None) for source in recordings_by_source if source.path}
        labels: dict[Recording, Labels | InputError] = {}
        for source, recordings in recordings_by_source.items():
            if source in in_files:
                labels.update(dict.fromkeys(recordings, in_files[source]))
            else:
                labels.update(executor.map(partial(read, source), recordings))
        return labels


def _read_labels(
    names: Sequence[str] | None, needs_track_ids: bool, source: LabelSource, recording: Recording | None
) -> Labels:
    """Read labels from files, or from a topic of the recording itself. Raises InputError."""
    with Bag(recording.path) if recording and recording.kind == "bag" else nullcontext() as bag:
        labels = read_labels(source, names, bag)
    if needs_track_ids:
        check_track_ids(labels, _FORMATS_WITH_TRACKS)
    return labels


@dataclass
class Result:
    """One detection source's runs over a plan's recordings, with their scores once `score_against` has been called."""

    plan: Plan
    source: DetectionSource
    #: How long reading and detecting took.
    seconds: float
    failures: dict[Recording, InputError] = field(default_factory=dict)
    ground_truth: GroundTruth | None = None
    classes: ClassMapping | None = None
    #: Those of the boxes, if some frame has labels. If labels were given and none has, `error` says why.
    scores: Scores | None = None
    error: str | None = None
    #: Which kinds of shape are scored, and their scores by their keys in the JSON.
    shape_choice: ShapeChoice = field(default_factory=ShapeChoice)
    shape_scores: dict[str, Scores] = field(default_factory=dict)
    #: As the JSON has them, if the plan scores tracks.
    track_metrics: dict[str, Any] | None = None

    def score_against(self, labels: Sequence[Labels], classes: ClassMapping) -> None:
        """Join the labels, of which each run has one entry, and compute all the metrics that the plan asks for."""
        runs = self.source.runs
        detector = self.source.detector

        def gather(clip: bool) -> GroundTruth:
            gathered = gather_ground_truth(runs, labels, self.plan.unlabelled_is_empty, clip=clip)
            return ignore_out_of_view(gathered, runs, detector) if isinstance(detector, DetectorInfo) else gathered

        ground_truth = gather(clip=True)
        self.score(ground_truth, classes)
        if self.plan.scores_tracks and self.scores:
            # MOTChallenge's figures are for the boxes as they were labelled.
            unclipped = gather(clip=False)
            self.track_metrics = compute_track_metrics(runs, unclipped, classes, self.source.operating_threshold)
            if count := count_untracked(ground_truth):
                ground_truth.problems.insert(0, f"{count} objects have no track id, and are ignored in scoring tracks")

    def score(self, ground_truth: GroundTruth, classes: ClassMapping) -> None:
        """Match the detections to the ground truth, and compute their metrics."""
        self.ground_truth = ground_truth
        self.classes = classes
        runs = self.source.runs
        if not len(ground_truth.frames):
            self.error = why_nothing_is_labelled(ground_truth, runs)
            return

        def score_by(measure: Measure) -> Scores:
            thresholds = self.source.operating_threshold, self.plan.iou_threshold
            matcher = FrameMatcher(runs, ground_truth, classes, *thresholds, measure)
            matches = match_frames(matcher, np.arange(len(ground_truth.frames)), useful_process_count())
            return compute_scores(matches, self.source.min_score)

        self.scores = score_by(BOX_MEASURE)
        self.shape_choice = choose_shapes(self.source.shapes, ground_truth, classes)
        self.shape_scores = {key: score_by(measure) for key, measure in self.shape_choice.measures.items()}


def evaluate(plan: Plan, source: DetectionSource, checkpoint_folder: Path | None = None) -> Result:
    """Run the source over the plan's recordings, and score it if there are labels.

    A bad recording is passed over, and listed in the result's `failures`. Raises InputError if all are bad.
    """
    outcomes = plan.read_labels(source.executor)
    failures = {recording: outcome for recording, outcome in outcomes.items() if isinstance(outcome, InputError)}
    labels = {recording: outcome for recording, outcome in outcomes.items() if isinstance(outcome, Labels)}
    source.check_classes(list(labels.values()), plan.class_map)

    start = time.perf_counter()
    usable = [recording for recording in plan.recordings if recording not in failures]
    failures |= source.run(usable, plan.topic, checkpoint_folder)
    result = Result(plan, source, seconds=time.perf_counter() - start, failures=failures)
    if not source.runs:
        raise _combine_errors([failures[recording] for recording in plan.recordings])

    if plan.labels:
        labels_of_runs = [labels[run.recording] for run in source.runs]
        result.score_against(labels_of_runs, source.map_classes(labels_of_runs, plan.class_map))
    return result


def _combine_errors(errors: Sequence[InputError]) -> InputError:
    lines = [str(error) for error in errors[:_MAX_ERRORS_SHOWN]]
    if len(errors) > _MAX_ERRORS_SHOWN:
        lines.append(f"and {len(errors) - _MAX_ERRORS_SHOWN} more")
    return InputError("\n".join(lines))
