"""The kinds of YOLO row, and telling them apart. All values after the class are fractions of the frame.

- A box has its centre's x and y, its width and its height.
- A polygon has x and y of each corner. An oriented box is a polygon of four.
- A pose has a box, and then for each keypoint x, y and perhaps a visibility of 0, 1 or 2.

A score, a track's id, or both may follow.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.datasets.labels.annotations import Annotation
from jsk_dl_perception.datasets.labels.formats.data_yaml import DataYaml
from jsk_dl_perception.datasets.labels.formats.outlines import (
    Box,
    Point,
    as_quadrilateral,
    box_from_centre,
    enclosing_box,
    pair_up,
)
from jsk_dl_perception.datasets.labels.formats.parts import VISIBLE
from jsk_dl_perception.errors import InputError

BOX_VALUES = 4
_MAX_TRAILING_VALUES = 2
# Keypoints may lie a little outside their box, and in a few rows far outside.
_KEYPOINT_MARGIN = 0.1
_MIN_SHARE_INSIDE = 0.8


class Row(NamedTuple):
    """One line of a file."""

    where: str
    class_number: int
    values: Sequence[float]

    @property
    def is_long(self) -> bool:
        """Whether it has more than a box and a score."""
        return len(self.values) > BOX_VALUES + 1

    @property
    def possible_track_id(self) -> int:
        """The last value, if the row may end in a score and a track's id, which pass for one more corner. Else 0."""
        last = self.values[-1]
        return int(last) if self.is_long and len(self.values) % 2 == 0 and last.is_integer() and last > 0 else 0


class RowLayout(NamedTuple):
    """How the long rows of a data set are read."""

    #: For each number of values that a pose row has, how many keypoints those are, and how many values each has.
    pose_shapes: Mapping[int, tuple[int, int]]
    #: Whether some end in a score and a track's id.
    is_tracked: bool = False

    def parse(self, row: Row, class_id: int) -> Annotation:
        """Return a row's object."""
        if shape := self.pose_shapes.get(len(row.values)):
            keypoints = _parse_keypoints(row.values[BOX_VALUES:], *shape)
            return Annotation(box_from_centre(*row.values[:BOX_VALUES]), class_id, keypoints=keypoints)
        has_track_id = self.is_tracked and row.possible_track_id
        count = len(row.values) - (_MAX_TRAILING_VALUES if has_track_id else len(row.values) % 2)
        if count <= BOX_VALUES:
            return Annotation(box_from_centre(*row.values[:BOX_VALUES]), class_id)
        values = row.values[:count]
        polygons = [np.array(values)]
        box = enclosing_box(pair_up(values))
        return Annotation(box, class_id, segmentation=polygons, corners=as_quadrilateral(polygons))


def _parse_keypoints(values: Sequence[float], count: int, dimensions: int) -> NDArray[np.float64]:
    """Return x, y and COCO's visibility of each keypoint."""
    written = np.reshape(values[: count * dimensions], (count, dimensions))
    points = written[:, :2]
    is_at_origin = (points == 0).all(axis=1)
    if dimensions == 2:
        is_missing = is_at_origin | (points < 0).any(axis=1)
        return np.column_stack([points, np.where(is_missing, 0, VISIBLE)])
    # A model's rows have a score in its place, and may put a keypoint of a low score at 0, 0.
    visibilities = written[:, 2]
    return np.column_stack([points, np.where(is_at_origin & (visibilities < 1), 0, np.ceil(visibilities))])


def find_row_layout(long_rows: Sequence[Row], data_yamls: Sequence[DataYaml]) -> RowLayout:
    """Return how to read a data set's long rows. Raises InputError where they only may be polygons."""
    if shapes := sorted({each.keypoint_shape for each in data_yamls if each.keypoint_shape}):
        return _stated_pose_layout(long_rows, shapes)
    # No coordinate is 2, so such a visibility settles it for all rows of that length.
    pose_lengths = {len(row.values) for row in long_rows if _has_visibilities(row.values)}
    pose_shapes = {length: ((length - BOX_VALUES) // 3, 3) for length in pose_lengths}
    others = [row for row in long_rows if len(row.values) not in pose_lengths]
    # An id of 1 is also the y of the frame's lower edge.
    layout = RowLayout(pose_shapes, is_tracked=any(row.possible_track_id > 1 for row in others))
    if not others or any(each.states_polygons for each in data_yamls):
        return layout
    if shape := _likely_keypoint_shape(others):
        raise InputError(
            f"{others[0].where}: this may be a box with keypoints or a polygon; "
            f"in a data.yaml beside the labels, write `kpt_shape: {list(shape)}` or `task: segment`"
        )
    if all(row.possible_track_id == 1 and len(row.values) == BOX_VALUES + 2 for row in others):
        raise InputError(
            f"{others[0].where}: this may be a box with a score and a track's id, or a triangle; "
            "remove the id, or write `task: segment` in a data.yaml beside the labels"
        )
    return layout


def _stated_pose_layout(rows: Sequence[Row], shapes: Sequence[tuple[int, int]]) -> RowLayout:
    lengths = [BOX_VALUES + keypoints * dimensions for keypoints, dimensions in shapes]
    allowed: dict[int, tuple[int, int]] = {}
    for extra in range(_MAX_TRAILING_VALUES + 1):
        for length, shape in zip(lengths, shapes, strict=True):
            allowed.setdefault(length + extra, shape)
    for row in rows:
        if len(row.values) not in allowed:
            raise InputError(
                f"{row.where}: kpt_shape {list(shapes[0])} makes {lengths[0] + 1} numbers a row, "
                f"but there are {len(row.values) + 1}"
            )
    return RowLayout(allowed)


def _has_visibilities(values: Sequence[float]) -> bool:
    visibilities = set(values[BOX_VALUES + 2 :: 3])
    return VISIBLE in visibilities and visibilities <= {0, 1, VISIBLE}


def _likely_keypoint_shape(rows: Sequence[Row]) -> tuple[int, int] | None:
    """Return the kpt_shape with which the rows make more sense than as polygons, if there is one."""
    lengths = {len(row.values) for row in rows}
    if len(lengths) > 1:
        return None
    spare = lengths.pop() - BOX_VALUES
    for trailing in range(_MAX_TRAILING_VALUES + 1):
        for dimensions in (3, 2):
            keypoints, rest = divmod(spare - trailing, dimensions)
            if keypoints > 0 and not rest and _look_like_poses(rows, keypoints, dimensions):
                return keypoints, dimensions
    return None


def _look_like_poses(rows: Sequence[Row], keypoint_count: int, dimensions: int) -> bool:
    inside_count = 0
    is_unlike_polygon = False
    for row in rows:
        x, y, width, height = row.values[:BOX_VALUES]
        values = row.values[BOX_VALUES : BOX_VALUES + keypoint_count * dimensions]
        # A keypoint that is not labelled is at 0, 0 or below.
        keypoints = [each for each in zip(values[::dimensions], values[1::dimensions], strict=True) if max(each) > 0]
        scale = 1 + 2 * _KEYPOINT_MARGIN
        box = box_from_centre(x, y, scale * width, scale * height)
        if all(_is_inside(point, box) for point in keypoints):
            inside_count += 1
            # A small polygon passes that test too. But its first two corners are neither amid the others nor far off.
            is_amid = _is_inside((x, y), enclosing_box(keypoints))
            is_far = not _is_inside((width, height), box_from_centre(x, y, 2 * width, 2 * height))
            is_unlike_polygon = is_unlike_polygon or is_amid or is_far
    return is_unlike_polygon and inside_count >= _MIN_SHARE_INSIDE * len(rows)


def _is_inside(point: Point, box: Box) -> bool:
    x, y = point
    left, top, right, bottom = box
    return left < x < right and top < y < bottom
