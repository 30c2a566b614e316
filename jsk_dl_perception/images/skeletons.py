"""Which of an object's keypoints are drawn, and the limbs that join them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

#: A keypoint that scores less is the model's guess at a part that it does not see.
MIN_KEYPOINT_SCORE = 0.5
# The skeleton of COCO's persons, as chains of keypoints.
_COCO_CHAINS = (
    "left_shoulder left_ear left_eye nose right_eye right_ear right_shoulder",
    "left_eye right_eye",
    "left_wrist left_elbow left_shoulder right_shoulder right_elbow right_wrist",
    "left_ankle left_knee left_hip right_hip right_knee right_ankle",
    "left_shoulder left_hip",
    "right_shoulder right_hip",
)
_COCO_LIMBS = [limb for chain in _COCO_CHAINS for limb in pairwise(chain.split())]


class Skeleton(NamedTuple):
    """What is drawn of one object's keypoints, in the frame's pixels."""

    #: [points, 2]
    points: NDArray[Any]
    #: [limbs, 2, 2]: the two ends of each.
    limbs: NDArray[Any]


def is_seen(keypoints: NDArray[Any]) -> NDArray[np.bool_]:
    """Return which of keypoints [..., 3] have a position and score at least MIN_KEYPOINT_SCORE."""
    return np.asarray(np.isfinite(keypoints[..., :2]).all(axis=-1) & (keypoints[..., 2] >= MIN_KEYPOINT_SCORE))


def skeleton(keypoints: NDArray[Any], names: Sequence[str] | None) -> Skeleton:
    """Return those of one object's keypoints [K, 3] that are seen. They have limbs if COCO's names are among theirs."""
    seen = is_seen(keypoints)
    limbs = limb_indices(names or ())
    return Skeleton(keypoints[seen, :2], keypoints[limbs[seen[limbs].all(axis=1)], :2])


def limb_indices(names: Sequence[str]) -> NDArray[np.int64]:
    """Return the two keypoints [limbs, 2] of each of COCO's limbs, or no limb unless all of its names are there."""
    index_of = {name.lower().replace(" ", "_").replace("-", "_"): index for index, name in enumerate(names)}
    if not all(name in index_of for limb in _COCO_LIMBS for name in limb):
        return np.zeros((0, 2), np.int64)
    return np.array([(index_of[start], index_of[end]) for start, end in _COCO_LIMBS], np.int64)
