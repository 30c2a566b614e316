"""The measurements behind OWL-ViT's default `score_thresh` and `track_thresh`.

    python benchmarks/owlvit_thresholds.py coco_val/instances.json vtest.avi eth_sunnyday.mp4

It prints F1 for each score threshold, and HOTA for each track threshold, with bare words and with an article before
them. The images are in `images` beside their labels, and a video's labels in NAME.mot.txt. It needs the eval extra.
"""

import argparse
import json
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from jsk_dl_perception import Detector, Tracker
from jsk_dl_perception.boxes import pairwise_iou
from jsk_dl_perception.images.files import find_sources, read_frames
from jsk_dl_perception.metrics.tracks import TrackRows, score_tracks

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support import mot

SCORE_THRESHOLDS = (0.05, 0.07, 0.1, 0.12, 0.15, 0.25)
TRACK_THRESHOLDS = (0.1, 0.15, 0.2, 0.3, 0.7)
MIN_IOU = 0.5


def f1_scores(found_by_frame, objects_by_frame):
    """Return F1 for each threshold. The objects are rows of x1, y1, x2, y2, class id and whether it is a crowd."""
    outcomes = []
    for found, objects in zip(found_by_frame, objects_by_frame, strict=True):
        is_crowd = objects[:, 5] > 0
        ious = pairwise_iou(found.boxes, objects[:, :4], is_crowd) * (found.class_ids[:, None] == objects[:, 4])
        for score, row in zip(found.scores, ious, strict=True):
            of_objects = np.where(is_crowd, 0, row)
            if of_objects.max(initial=0) >= MIN_IOU:
                outcomes.append((score, 1))
                ious[:, of_objects.argmax()] = 0
            elif row.max(initial=0) < MIN_IOU:
                outcomes.append((score, 0))
    scores, are_true = np.array(outcomes).T
    object_count = sum((objects[:, 5] == 0).sum() for objects in objects_by_frame)
    return [2 * are_true[scores > each].sum() / (object_count + (scores > each).sum()) for each in SCORE_THRESHOLDS]


def hota(frames, found_by_frame, truth, track_thresh):
    tracker = Tracker()
    parts = []
    for frame, found in zip(frames, found_by_frame, strict=True):
        thresholds = replace(found.thresholds, track=track_thresh)
        tracked = tracker.update(replace(found, thresholds=thresholds), frame.pixels, frame.index / frame.rate)
        tracked = tracked[(tracked.track_ids > 0) & (tracked.scores > thresholds.score)]
        parts.append((np.full(len(tracked), frame.index + 1), tracked.track_ids, tracked.boxes))
    return score_tracks(truth, TrackRows(*map(np.concatenate, zip(*parts, strict=True)))).hota


def on_images(detector, labels_path, article):
    labels = json.loads(labels_path.read_text())
    class_ids = {category["id"]: index for index, category in enumerate(labels["categories"])}
    detector.label_names = [article + category["name"] for category in labels["categories"]]
    objects = {image["id"]: [] for image in labels["images"]}
    for each in labels["annotations"]:
        left, top, width, height = each["bbox"]
        row = [left, top, left + width, top + height, class_ids[each["category_id"]], each["iscrowd"]]
        objects[each["image_id"]].append(row)
    paths = [labels_path.with_name("images") / image["file_name"] for image in labels["images"]]
    found = list(detector.detect_many(cv2.imread(str(path)) for path in paths))
    return f1_scores(found, [np.reshape(rows, (-1, 6)) for rows in objects.values()])


def on_video(detector, video, article, frame_count):
    frames = list(islice(read_frames(*find_sources([str(video)])), frame_count))
    truth = mot.track_rows(mot.read_rows(video.with_suffix(".mot.txt")))
    truth = TrackRows(*(column[truth.frames <= len(frames)] for column in truth))
    detector.label_names = [f"{article}person"]
    found = list(detector.detect_many([frame.pixels for frame in frames]))
    objects = [np.pad(truth.boxes[truth.frames == frame.index + 1], ((0, 0), (0, 2))) for frame in frames]
    return f1_scores(found, objects), [hota(frames, found, truth, each) for each in TRACK_THRESHOLDS]


def print_table(title, thresholds, rows):
    print(f"{title:<32}", *(f"{each:5g}" for each in thresholds))
    for name, values in {**rows, "mean": np.mean(list(rows.values()), axis=0)}.items():
        print(f"{name:<32}", *(f"{value:5.3f}" for value in values))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("labels", type=Path)
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--model", default="owlvit-base-patch32")
    parser.add_argument("--frames", type=int, default=250, help="From the start of each video.")
    options = parser.parse_args()
    f1_rows = {}
    hota_rows = {}
    with Detector(options.model, label_names=["person"], score_thresh=0.01) as detector:
        for article in ("", "a "):
            f1_rows[f"images, '{article}NAME'"] = on_images(detector, options.labels, article)
            for video in options.videos:
                name = f"{video.stem}, '{article}person'"
                f1_rows[name], hota_rows[name] = on_video(detector, video, article, options.frames)
    print_table("F1 by score_thresh", SCORE_THRESHOLDS, f1_rows)
    print_table("HOTA by the model's track_thresh", TRACK_THRESHOLDS, hota_rows)


if __name__ == "__main__":
    main()
