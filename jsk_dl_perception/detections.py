"""`Detections`: the objects of one frame, as parallel arrays. Every stage takes and returns this type."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.masks import PackedMasks
from jsk_dl_perception.settings import USUAL_THRESHOLDS, ModelThresholds

#: In `track_ids`, a detection that belongs to no track.
NO_TRACK = -1
Index = int | np.integer[Any] | slice | Sequence[int] | NDArray[Any]


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects found in one frame. Every array has one row for each, and a detector gives the best score first.

    It is indexed like a NumPy array, and the result is again a `Detections`: `found[found.scores > 0.8]`, `found[:3]`.
    An optional array is None until the stage that computes it has run.
    """

    #: [N, 4]: x1, y1, x2, y2 in the frame's pixels.
    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int32]
    labels: list[str]
    #: [N], from the tracker. NO_TRACK for none.
    track_ids: NDArray[np.int64] | None = None
    #: The 3D boxes: centres and sizes [N, 3] in metres, and quaternions [N, 4] as x, y, z, w. NaN without depth.
    centres_3d: NDArray[np.float64] | None = None
    sizes_3d: NDArray[np.float64] | None = None
    rotations_3d: NDArray[np.float64] | None = None
    #: The other per-box outputs of the model's head, by name, as the network computed them.
    extras: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    #: [N, K, 3]: x, y and score. The score is 1 if the model gives none.
    keypoints: NDArray[np.float32] | None = None
    #: [N, 5]: the centre's x and y, width, height, and the angle in radians, clockwise on the screen.
    oriented_boxes: NDArray[np.float32] | None = None
    #: The masks as they come from the worker. The package's own code reads these, and never `masks`.
    packed_masks: PackedMasks | None = None
    #: [N, K, 3]: the keypoints in metres, in the frame of the 3D boxes. NaN without depth.
    keypoints_3d: NDArray[np.float64] | None = None
    #: Those of the model that found them, by which a tracker knows a high score from a low one.
    thresholds: ModelThresholds = USUAL_THRESHOLDS

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """[N, H, W] in the frame's pixels, built when first read. None if the model has no masks."""
        return None if self.packed_masks is None else self.packed_masks.to_full()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Index) -> "Detections":
        """Return the detections that a boolean mask, a slice, an index or an array of indices selects."""
        rows = np.arange(len(self))[index].reshape(-1)
        return Detections(
            labels=[self.labels[row] for row in rows.tolist()],
            extras={name: array[rows] for name, array in self.extras.items()},
            thresholds=self.thresholds,
            **{name: array[rows] for name, array in self._arrays().items()},
        )

    def track_id_list(self) -> list[int | None]:
        """Return each detection's track id, or None where it has none."""
        if self.track_ids is None:
            return [None] * len(self)
        return [None if track_id == NO_TRACK else track_id for track_id in self.track_ids.tolist()]

    def boxes_3d(self) -> list[tuple[int, list[float], list[float], list[float]]]:
        """Return the index, centre, size and rotation of each detection that has a 3D box."""
        if self.centres_3d is None or self.sizes_3d is None or self.rotations_3d is None:
            return []
        rows = zip(self.centres_3d.tolist(), self.sizes_3d.tolist(), self.rotations_3d.tolist(), strict=True)
        return [(index, *row) for index, row in enumerate(rows) if not math.isnan(row[0][0])]

    @classmethod
    def empty(cls) -> "Detections":
        """Return the detections of an empty scene."""
        return cls(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32), [])

    @classmethod
    def concatenate(cls, parts: Iterable["Detections"]) -> "Detections":
        """Join detections in the given order.

        Raises InputError if an optional array is in only some of the parts that hold a detection.
        """
        given = list(parts)
        filled = [part for part in given if len(part)] or given[:1] or [cls.empty()]
        return cls(
            labels=[label for part in filled for label in part.labels],
            extras=_concatenate_by_name([part.extras for part in filled]),
            thresholds=filled[0].thresholds,
            **_concatenate_by_name([part._arrays() for part in filled]),
        )

    def _arrays(self) -> dict[str, Any]:
        """Return the arrays and the packed masks that are set, apart from the extras."""
        arrays = {name: getattr(self, name) for name in _ARRAY_FIELDS}
        return {name: array for name, array in arrays.items() if array is not None}


_ARRAY_FIELDS = [each.name for each in fields(Detections) if each.name not in ("labels", "extras", "thresholds")]


def _concatenate_by_name(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    for part in parts[1:]:
        if unshared := part.keys() ^ parts[0].keys():
            raise InputError(f"the detections cannot be joined: only some of them have {', '.join(sorted(unshared))}")
    return {name: _concatenate(name, [part[name] for part in parts]) for name in parts[0]}


def _concatenate(name: str, parts: list[Any]) -> NDArray[Any] | PackedMasks:
    if isinstance(parts[0], PackedMasks):
        return PackedMasks.concatenate(parts)
    if len({part.shape[1:] for part in parts}) > 1:
        raise InputError(f"the detections cannot be joined: their {name} differ in shape")
    return np.concatenate(parts)
