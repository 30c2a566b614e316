"""The `metrics` of a result."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.evaluation.scoring.matching import NOTHING, Matches
from jsk_dl_perception.metrics import coco, voc
from jsk_dl_perception.metrics.precision_recall import PrecisionRecall

#: The points of recall, and the thresholds, at which curves are drawn.
STEPS = np.arange(101) / 100


@dataclass(frozen=True)
class Scores:
    """`metrics` is as the JSON has it. The curves are precisions at STEPS of recall, and `sweep` is at STEPS too."""

    metrics: dict[str, Any]
    curves_by_iou: dict[float, Array]
    curves_by_class: dict[str, Array]
    sweep: list[dict[str, Any]]


def compute_scores(marks: Matches, floor: float) -> Scores:
    """`floor` is the score above which the detections were kept."""
    marker = marks.marker
    rows = marks.detections
    accumulated = coco.accumulate(rows, marks.objects_by_area)
    precision = accumulated.precision[:, :, :, 0, -1]
    per_class = list[dict[str, Any]]()
    curves = {}
    for index, name in enumerate(marker.classes.names):
        own = rows["name"] == index
        objects = int(marks.objects[index])
        scores = rows["score"][own]
        outcomes = rows["outcome"][own]
        sweep = PrecisionRecall(scores, outcomes, objects)
        curve = voc.curve(scores, outcomes, max(objects, 1))
        aps = {key: float(voc.average_precision(*curve, at)) if objects else None for key, at in voc.POINTS.items()}
        entry = {
            "name": name,
            "objects": objects,
            "AP": _mean(precision[..., index]),
            "AP50": _mean(precision[0, :, index]),
        }
        per_class.append(entry | {"voc": aps, "working": sweep.at(marker.working), "best_f1": sweep.best(floor)})
        if objects:
            curves[name] = voc.precision_at(STEPS, *curve)
    sweep = PrecisionRecall(rows["score"], rows["outcome"], int(marks.objects.sum()))
    labelled = [c for c in per_class if c["objects"]]
    metrics = accumulated.figures() | {
        "voc": {key: _mean(np.array([each["voc"][key] for each in labelled])) for key in voc.POINTS},
        "working": sweep.at(marker.working),
        "best_f1": sweep.best(floor),
        "per_class": per_class,
        "confusion": _confusion(marks),
    }
    present = precision[:, :, marks.objects_by_area[:, 0] > 0]
    by_iou = {round(coco.PARAMS.iouThrs[at], 2): present[at].mean(axis=1) for at in (0, 5, 8) if present.size}
    return Scores(metrics, by_iou, curves, [sweep.at(float(step)) for step in STEPS[:-1]])


def _mean(values: Array) -> float | None:
    return float(values.mean()) if values.size and values.min() >= 0 else None


def _confusion(marks: Matches) -> dict[str, Any]:
    """Rows are labelled classes and columns detected ones. The last of each is the background."""
    seen = sorted({name for cell in marks.confusion for name in cell} - {NOTHING})
    matrix = [[marks.confusion[row, column] for column in (*seen, NOTHING)] for row in (*seen, NOTHING)]
    return {"classes": [marks.marker.classes.names[index] for index in seen], "matrix": matrix}
