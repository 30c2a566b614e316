"""From the runs' tracks and the ground truth to `metrics.tracks`, whose JSON keys are public.

Each class is scored by itself in each sequence, and the counts are added. Only labelled frames count.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.datasets.labels.annotations import CROWD, NORMAL, Table
from jsk_dl_perception.datasets.labels.classes import ClassMapping
from jsk_dl_perception.detections import NO_TRACK
from jsk_dl_perception.evaluation.inference.run import Run
from jsk_dl_perception.evaluation.scoring.ground_truth import GroundTruth
from jsk_dl_perception.evaluation.scoring.matching import scored_class_ids
from jsk_dl_perception.metrics.tracks import TrackRows, TrackScores, combine_scores, score_tracks

_SHARES = ("HOTA", "IDF1", "MOTA", "DetA", "AssA")
_COUNTS = ("objects", "misses", "false_alarms", "id_switches")


def compute_track_metrics(
    runs: Sequence[Run], ground_truth: GroundTruth, classes: ClassMapping, operating_threshold: float
) -> dict[str, Any]:
    """Return the metrics of the tracked boxes that score above the threshold: in all, by class and by recording."""
    by_class: list[list[TrackScores]] = [[] for _ in classes.names]
    by_run: list[list[TrackScores]] = [[] for _ in runs]
    labelled_to_scored = scored_class_ids(ground_truth.names, classes.of_labels)
    for run_index, numbers in _sequences(runs, ground_truth):
        run = runs[run_index]
        frame_indices = ground_truth.frames[numbers, 1]
        of_frames = [ground_truth.objects_in(number) for number in numbers]
        objects = np.concatenate(of_frames)
        object_frames = np.repeat(frame_indices, [len(each) for each in of_frames])
        is_reported = run.tracks["score"] > np.float32(operating_threshold)
        tracks = run.tracks[is_reported & np.isin(run.tracks["frame"], frame_indices)]
        object_classes = labelled_to_scored[objects["class_id"]]
        track_classes = scored_class_ids(run.names, classes.of_detector)[tracks["name"]]
        for class_id, of_class in enumerate(by_class):
            is_of_class = object_classes == class_id
            class_tracks = tracks[track_classes == class_id]
            if is_of_class.any() or len(class_tracks):
                scores = _score_sequence(objects[is_of_class], object_frames[is_of_class], class_tracks)
                of_class.append(scores)
                by_run[run_index].append(scores)
    return {
        **_as_json([scores for of_class in by_class for scores in of_class]),
        "per_class": [{"name": name, **_as_json(parts)} for name, parts in zip(classes.names, by_class, strict=True)],
        "per_source": [
            {"path": str(run.recording.path), **_as_json(parts)} for run, parts in zip(runs, by_run, strict=True)
        ],
    }


def count_untracked(ground_truth: GroundTruth) -> int:
    """Return how many objects would have to be found, but have no track id."""
    objects = ground_truth.objects
    return int(np.count_nonzero((objects["kind"] == NORMAL) & (objects["track_id"] == NO_TRACK)))


def _sequences(runs: Sequence[Run], ground_truth: GroundTruth) -> Iterator[tuple[int, list[int]]]:
    """Yield the index of each sequence's run, and its frames' numbers. Each folder of images is a sequence."""
    numbers = defaultdict[tuple[int, str], list[int]](list)
    for number, (run_index, index) in enumerate(ground_truth.frames.tolist()):
        run = runs[run_index]
        folder = run.tag(index).rpartition("/")[0] if run.recording.kind == "images" else ""
        numbers[run_index, folder].append(number)
    for (run_index, _), of_sequence in numbers.items():
        yield run_index, of_sequence


def _score_sequence(objects: Table, object_frames: Array, tracks: Table) -> TrackScores:
    # Some labels number each class by itself, and --class-map may merge classes.
    _, object_ids = np.unique(np.column_stack([objects["class_id"], objects["track_id"]]), axis=0, return_inverse=True)
    return score_tracks(
        TrackRows(object_frames, object_ids.ravel(), objects["box"]),
        TrackRows(tracks["frame"], tracks["track_id"], tracks["box"]),
        is_ignored=(objects["kind"] != NORMAL) | (objects["track_id"] == NO_TRACK),
        is_crowd=objects["kind"] == CROWD,
        is_dropped=objects["is_dropped"],
    )


def _as_json(parts: Sequence[TrackScores]) -> dict[str, Any]:
    """Return the metrics of these parts together. Without objects there are only counts."""
    if not parts:
        return dict.fromkeys(_SHARES) | dict.fromkeys(_COUNTS, 0)
    scores = combine_scores(parts)
    shares = scores.hota, scores.idf1, scores.mota, scores.detection_accuracy, scores.association_accuracy
    counts = scores.objects, scores.false_negatives, scores.false_positives, scores.id_switches
    return {
        **{key: share if scores.objects else None for key, share in zip(_SHARES, shares, strict=True)},
        **dict(zip(_COUNTS, counts, strict=True)),
    }
