"""The tracker beside the ByteTrack of the `trackers` package, both at their defaults and on the same detections.

    python benchmarks/tracking.py vtest.avi vtest.mot.txt yolox_nano.onnx

It needs trackers, motmetrics and pycocotools.
"""

import argparse
import sys
from itertools import cycle
from pathlib import Path

import numpy as np
import supervision
from frames import frames_720p, milliseconds
from trackers import ByteTrackTracker

from jsk_dl_perception import Detections, Detector, Tracker
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.files import find_sources, read_frames

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support import mot


def ours():
    tracker = Tracker()

    def follow(frame):
        picture, found, seconds = frame
        tracked = tracker.update(found, picture.pixels, seconds)
        return tracked.boxes, tracked.track_ids.clip(min=0)

    return follow


def theirs():
    tracker = ByteTrackTracker()

    def follow(frame):
        found = frame[1]
        tracked = tracker.update(supervision.Detections(found.boxes, confidence=found.scores, class_id=found.class_ids))
        return tracked.xyxy, tracked.tracker_id + 1

    return follow


def crowd(video, count, frames):
    """People who cross each other's paths in a 720p frame. A tenth of their boxes are weak."""
    random = np.random.default_rng(0)
    starts = random.uniform(0, 1, (count, 2))
    speeds = random.normal(0, 0.05, (count, 2))
    pictures = cycle(Frame(pixels, "bgr8") for pixels in frames_720p(video))
    for seconds in np.arange(frames) / 30:
        corners = np.abs((starts + speeds * seconds) % 2 - 1) * (1220, 600) + 10
        boxes = np.hstack([corners, np.add(corners, (40, 100))]) + random.normal(0, 1, (count, 4))
        scores = np.where(random.random(count) < 0.1, 0.3, 0.9).astype(np.float32)
        order = np.argsort(-scores)
        found = Detections(np.float32(boxes[order]), scores[order], np.zeros(count, "i4"), ["person"] * count)
        yield next(pictures), found, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("video", "truth", "model"):
        parser.add_argument(name)
    options = parser.parse_args()
    with Detector(options.model, device="cpu", label_names="coco", classes="person", score_thresh=0.1) as detector:
        pictures = read_frames(*find_sources([options.video]))
        clip = [(Frame(each.pixels, "bgr8"), detector.detect(each.pixels), each.index / each.rate) for each in pictures]
    truth = mot.read_rows(options.truth)
    for step in (1, 2):
        numbers = range(1, len(clip) + 1, step)
        for start in (ours, theirs):
            follow = start()
            rows = [row for number in numbers for row in mot.rows_of(number, *follow(clip[number - 1]))]
            idf1, mota, switches = mot.score(truth, np.array(rows), numbers)
            print(f"1 frame in {step}, {start.__name__:<6}  IDF1 {idf1:.3f}  MOTA {mota:.3f}  {switches:.0f} switches")
    frames = list(crowd(options.video, 50, 2000))
    for start in (ours, theirs):
        median, p99 = np.percentile(milliseconds(start(), frames), [50, 99])
        print(f"50 objects, {start.__name__:<6}  median {median:.2f} ms  p99 {p99:.2f} ms")


if __name__ == "__main__":
    main()
