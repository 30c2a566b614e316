"""Reads a folder of `jsk-dl extract --format yolo` with Ultralytics' own loader, and writes what that has as JSON."""

import json
import os
import sys

os.environ["YOLO_OFFLINE"] = "true"

from ultralytics.data.dataset import YOLODataset
from ultralytics.data.utils import check_det_dataset

data_yaml, task, result = sys.argv[1:]
data = check_det_dataset(data_yaml, autodownload=False)
dataset = YOLODataset(img_path=data["train"], data=data, task=task, augment=False)
images = {}
for entry in dataset.labels:
    images[os.path.basename(entry["im_file"])] = {
        "labels": [data["names"][int(class_id)] for class_id in entry["cls"].ravel()],
        "boxes": entry["bboxes"].tolist(),
        "polygons": [polygon.tolist() for polygon in entry["segments"]],
        "keypoints": None if entry["keypoints"] is None else entry["keypoints"].tolist(),
    }
with open(result, "w") as file:
    json.dump({"images": images, "flip_idx": data.get("flip_idx")}, file)
