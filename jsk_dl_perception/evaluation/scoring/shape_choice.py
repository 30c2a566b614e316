"""Which kinds of shape are scored: those that both the detector and the labels have, if they mean the same."""

from dataclasses import dataclass, field

import numpy as np

from jsk_dl_perception.datasets.labels.annotations import NORMAL
from jsk_dl_perception.datasets.labels.classes import ClassMapping
from jsk_dl_perception.evaluation.inference.shapes import ShapeKinds
from jsk_dl_perception.evaluation.scoring.ground_truth import GroundTruth
from jsk_dl_perception.evaluation.scoring.keypoint_pairing import MismatchError, pair_keypoints
from jsk_dl_perception.evaluation.scoring.measures import (
    MaskMeasure,
    Measure,
    OrientedMeasure,
    has_keypoints,
    has_shape,
)

#: Each kind's key in the JSON, and what to call it in a sentence.
SHAPE_TITLES = {"masks": "masks", "keypoints": "keypoints", "oriented": "oriented boxes"}


@dataclass
class ShapeChoice:
    """What becomes of each kind of shape that either side has, by the keys of SHAPE_TITLES."""

    measures: dict[str, Measure] = field(default_factory=dict)
    #: Why a kind has no measure.
    not_scored: dict[str, str] = field(default_factory=dict)
    #: What in the labels bears on the metrics of shapes.
    problems: list[str] = field(default_factory=list)


def choose_shapes(detected: ShapeKinds, ground_truth: GroundTruth, classes: ClassMapping) -> ShapeChoice:
    """Return the measures for a detector's shapes. Only the objects of the scored classes count."""
    is_scored = np.array([name in classes.of_labels for name in ground_truth.names], bool)
    objects = ground_truth.objects[is_scored[ground_truth.objects["class_id"]]]
    has_mask = has_shape(objects, "segmentation")
    has_pose = has_keypoints(objects)
    choice = ShapeChoice()

    def both_have(key: str, in_detector: bool, in_labels: bool) -> bool:
        if in_detector and not in_labels:
            choice.not_scored[key] = "the labels have none"
        elif in_labels and not in_detector:
            choice.not_scored[key] = "the detector gives none"
        return in_detector and in_labels

    if both_have("masks", detected.masks, bool(has_mask.any())):
        choice.measures["masks"] = MaskMeasure()
        must_be_found = objects["kind"] == NORMAL
        if lacking := np.count_nonzero(must_be_found & ~has_mask):
            total = np.count_nonzero(must_be_found)
            choice.problems.append(f"{lacking} of {total} objects have no mask, so the metrics of masks ignore them")
    if both_have("keypoints", bool(detected.keypoint_names), bool(has_pose.any())):
        try:
            measure = pair_keypoints(detected.keypoint_names, objects[has_pose], ground_truth, choice.problems)
            choice.measures["keypoints"] = measure
        except MismatchError as error:
            choice.not_scored["keypoints"] = str(error)
            choice.problems.append(f"keypoints are not scored: {error}")
    if both_have("oriented", detected.oriented, bool(has_shape(objects, "corners").any())):
        choice.measures["oriented"] = OrientedMeasure()
    return choice
