"""IDF1 and MOTA by py-motmetrics. Rows are MOTChallenge's: frame, id, left, top, width, height, and a flag or score."""

import numpy as np
from pycocotools.mask import iou


def read_rows(path):
    return np.loadtxt(path, delimiter=",", ndmin=2)[:, :7]


def score(truth, tracks, frames):
    import motmetrics

    truth = truth[truth[:, 6] != 0]
    tally = motmetrics.MOTAccumulator(auto_id=True)
    for frame in frames:
        wanted, found = (rows[rows[:, 0] == frame] for rows in (truth, tracks))
        # Its own iou_matrix fails under NumPy 2.
        overlap = np.reshape(iou(wanted[:, 2:6], found[:, 2:6], [0] * len(found)), (len(wanted), len(found)))
        tally.update(wanted[:, 1].astype(int), found[:, 1].astype(int), np.where(overlap >= 0.5, 1 - overlap, np.nan))
    figures = motmetrics.metrics.create().compute(tally, metrics=["idf1", "mota", "num_switches"])
    return tuple(figures.iloc[0].tolist())


def rows_of(frame, boxes, ids):
    return [
        (frame, track, left + 1, top + 1, right - left, bottom - top, 1)
        for (left, top, right, bottom), track in zip(boxes, ids, strict=True)
        if track > 0
    ]
