"""Score tracks with py-motmetrics.

A row is MOTChallenge's: frame, track id, left, top, width, height, and last a score or, in ground truth, a flag that
is 0 for an object to ignore. Frames and pixels count from 1.
"""

import numpy as np
from pycocotools.mask import iou

from jsk_dl_perception.metrics.tracks import TrackRows

FRAME = 0
TRACK_ID = 1
BOX = slice(2, 6)
FLAG = 6
MIN_IOU = 0.5


def read_rows(path):
    """Return the rows of a MOT file."""
    return np.loadtxt(path, delimiter=",", ndmin=2)[:, : FLAG + 1]


def rows_of(frame, boxes, track_ids):
    """Return the rows of one frame's boxes, without those that belong to no track."""
    return [
        (frame, track_id, left + 1, top + 1, right - left, bottom - top, 1)
        for (left, top, right, bottom), track_id in zip(boxes, track_ids, strict=True)
        if track_id > 0
    ]


def track_rows(rows):
    """Return MOT rows as the package's own metrics take them, without those whose flag is 0."""
    rows = rows[rows[:, FLAG] != 0]
    corners, sizes = np.hsplit(rows[:, BOX], 2)
    boxes = np.hstack([corners, corners + sizes]) - 1
    return TrackRows(rows[:, FRAME].astype(int), rows[:, TRACK_ID].astype(int), boxes)


def score(ground_truth, tracks, frames):
    """Return IDF1, MOTA and the number of id switches, over the frames with these numbers."""
    import motmetrics

    ground_truth = ground_truth[ground_truth[:, FLAG] != 0]
    accumulator = motmetrics.MOTAccumulator(auto_id=True)
    for frame in frames:
        objects = ground_truth[ground_truth[:, FRAME] == frame]
        found = tracks[tracks[:, FRAME] == frame]
        # Its own iou_matrix fails under NumPy 2.
        is_crowd = [0] * len(found)
        ious = np.reshape(iou(objects[:, BOX], found[:, BOX], is_crowd), (len(objects), len(found)))
        distances = np.where(ious >= MIN_IOU, 1 - ious, np.nan)
        accumulator.update(objects[:, TRACK_ID].astype(int), found[:, TRACK_ID].astype(int), distances)
    metrics = motmetrics.metrics.create().compute(accumulator, metrics=["idf1", "mota", "num_switches"])
    return tuple(metrics.iloc[0].tolist())
