"""ChainerCV's VOC AP for each class, over all points and over 11. Reads and prints JSON."""

import json
import sys

import numpy as np
from chainercv.evaluations import eval_detection_voc

iou, pairs = json.load(sys.stdin)
# A row is a box, a class id, and then a detection's score or whether an object is difficult.
ground_truth = [np.array(objects).reshape(-1, 6) for objects, _ in pairs]
detections = [np.array(found).reshape(-1, 6) for _, found in pairs]
arguments = (
    [rows[:, :4] for rows in detections],
    [rows[:, 4].astype(int) for rows in detections],
    [rows[:, 5] for rows in detections],
    [rows[:, :4] for rows in ground_truth],
    [rows[:, 4].astype(int) for rows in ground_truth],
    [rows[:, 5].astype(bool) for rows in ground_truth],
)
print(json.dumps([eval_detection_voc(*arguments, iou, eleven)["ap"].tolist() for eleven in (False, True)]))
