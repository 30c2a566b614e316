"""From matches to a result's `metrics`, whose JSON keys are public, and to the curves of its report."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.evaluation.scoring.matching import BACKGROUND, Matches
from jsk_dl_perception.evaluation.scoring.measures import KeypointMeasure
from jsk_dl_perception.metrics import coco, voc

#: The recalls, and the score thresholds, at which curves are drawn.
_CURVE_STEPS = np.arange(101) / 100
#: The IoU thresholds for which the precision-recall curve over all classes is drawn.
_CURVE_IOUS = (0.5, 0.75, 0.9)


@dataclass(frozen=True)
class Scores:
    """The metrics of one detector by one measure, and their curves."""

    #: What they were computed from.
    matches: Matches
    #: As the JSON has them.
    metrics: dict[str, Any]
    #: The precision at every hundredth of recall: COCO's mean over the classes, and VOC's for each class.
    curves_by_iou: dict[float, Array]
    curves_by_class: dict[str, Array]
    #: At every hundredth of the score threshold, from 0 to 0.99.
    operating_points: list[voc.OperatingPoint]


def compute_scores(matches: Matches, min_score: float) -> Scores:
    """Compute all metrics. `min_score` is the score above which the detections were kept."""
    rows = matches.detections
    measure = matches.matcher.measure
    operating_threshold = matches.matcher.operating_threshold
    accumulated = coco.accumulate(rows, matches.object_counts_by_area, measure.protocol)
    per_class: list[dict[str, Any]] = []
    curves_by_class = {}
    for class_id, name in enumerate(matches.matcher.classes.names):
        is_of_class = rows["class_id"] == class_id
        scores = rows["score"][is_of_class]
        outcomes = rows["outcome"][is_of_class]
        object_count = int(matches.object_counts[class_id])
        voc_aps: dict[str, float | None] = dict.fromkeys(voc.RECALL_POINTS)
        if object_count:
            recall, precision = voc.precision_recall_curve(scores, outcomes, object_count)
            curves_by_class[name] = voc.precision_at(_CURVE_STEPS, recall, precision)
            for key, points in voc.RECALL_POINTS.items():
                voc_aps[key] = float(voc.average_precision(recall, precision, points))
        coco_curves = accumulated.precision_curves[..., class_id]
        per_class.append(
            {
                "name": name,
                "objects": object_count,
                "AP": _mean(coco_curves),
                "AP50": _mean(coco_curves[0]),
                "voc": voc_aps,
                **_key_points(voc.ThresholdSweep(scores, outcomes, object_count), operating_threshold, min_score),
            }
        )

    sweep = voc.ThresholdSweep(rows["score"], rows["outcome"], int(matches.object_counts.sum()))
    metrics = {
        **accumulated.summarise(),
        "voc": _mean_voc_aps(per_class),
        **_key_points(sweep, operating_threshold, min_score),
        "per_class": per_class,
        "confusion": _confusion_matrix(matches),
    }
    if isinstance(measure, KeypointMeasure):
        metrics["sigmas"] = measure.sigmas.tolist()
    return Scores(
        matches=matches,
        metrics=metrics,
        curves_by_iou=_curves_by_iou(accumulated, matches.object_counts_by_area),
        curves_by_class=curves_by_class,
        operating_points=[sweep.at(threshold) for threshold in _CURVE_STEPS[:-1].tolist()],
    )


def _mean(values: Array) -> float | None:
    """Return the mean, or None if there are no values or they are pycocotools' -1 for "no objects"."""
    return float(values.mean()) if values.size and values.min() >= 0 else None


def _mean_voc_aps(per_class: list[dict[str, Any]]) -> dict[str, float | None]:
    aps = [entry["voc"] for entry in per_class if entry["objects"]]
    return {key: _mean(np.array([each[key] for each in aps])) for key in voc.RECALL_POINTS}


def _key_points(sweep: voc.ThresholdSweep, operating_threshold: float, min_score: float) -> dict[str, Any]:
    """Return the JSON of the operating points at the operating threshold and at the best F1."""
    best = sweep.best_f1(min_score)
    return {
        "working": _point_as_json(sweep.at(operating_threshold)),
        "best_f1": _point_as_json(best) if best else None,
    }


def _point_as_json(point: voc.OperatingPoint) -> dict[str, float | None]:
    return {
        "score_thresh": point.threshold,
        "precision": point.precision,
        "recall": point.recall,
        "f1": point.f1,
        "hits": point.true_positives,
        "misses": point.false_negatives,
        "false_alarms": point.false_positives,
    }


def _curves_by_iou(accumulated: coco.Accumulated, object_counts_by_area: Array) -> dict[float, Array]:
    has_objects = object_counts_by_area[:, coco.ALL_AREAS] > 0
    if not has_objects.any():
        return {}
    curves = dict(zip(coco.IOU_THRESHOLDS.round(2).tolist(), accumulated.precision_curves, strict=True))
    return {iou: curves[iou][:, has_objects].mean(axis=1) for iou in _CURVE_IOUS}


def _confusion_matrix(matches: Matches) -> dict[str, Any]:
    """Return the matrix as JSON. Rows are labelled classes and columns detected ones, each with the background last."""
    class_ids = sorted({class_id for cell in matches.confusion for class_id in cell} - {BACKGROUND})
    axis = [*class_ids, BACKGROUND]
    return {
        "classes": [matches.matcher.classes.names[class_id] for class_id in class_ids],
        "matrix": [[matches.confusion[row, column] for column in axis] for row in axis],
    }
