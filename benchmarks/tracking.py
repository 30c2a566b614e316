"""The tracker beside the BoT-SORT of the `trackers` package, with its motion compensation, on the same detections.

    python benchmarks/tracking.py scores yolov8n.onnx vtest.avi vtest.mot.txt [--swing 40]
    python benchmarks/tracking.py speed yolov8n.onnx eth_sunnyday.mp4
    python benchmarks/tracking.py crowd

scores: HOTA, IDF1 and MOTA, as means over several seeds of half a pixel of noise on the boxes. With --swing, the frames
        are a window that swings from side to side, by up to so many pixels a frame.
speed:  the time for one 720p frame of a video.
crowd:  time and memory for more and more objects.

It needs the eval extra and `trackers`.
"""

import argparse
import sys
import tracemalloc
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from frames import frames_720p, milliseconds, take_turns

from jsk_dl_perception import Detections, Detector, Tracker
from jsk_dl_perception.images.files import find_sources, read_frames

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support.moving_camera import crop_boxes

SCORE_THRESH = 0.25
SWING_TRAVEL = 200


def ours(rate, **settings):
    tracker = Tracker(**settings)

    def follow(frame):
        pixels, found, seconds = frame
        tracked = tracker.update(found, pixels, seconds)
        return tracked.boxes, tracked.scores, tracked.track_ids

    return follow


def theirs(rate, **settings):
    import supervision
    from trackers import BoTSORTTracker

    tracker = BoTSORTTracker(frame_rate=rate, enable_cmc=True, **settings)

    def follow(frame):
        pixels, found, _ = frame
        given = supervision.Detections(found.boxes, confidence=found.scores, class_id=found.class_ids)
        tracked = tracker.update(given, pixels)
        return tracked.xyxy, tracked.confidence if len(tracked) else np.zeros(0), tracked.tracker_id + 1

    return follow


TRACKERS = {
    "ours": ours,
    "ours, track_thresh 0.7": partial(ours, track_thresh=0.7),
    "BoT-SORT": theirs,
    "BoT-SORT, tracks from 0.25": partial(theirs, track_activation_threshold=0.25, high_conf_det_threshold=0.25),
}


def open_detector(options):
    return Detector(options.model, device=options.device, label_names="coco", classes="person", score_thresh=0.1)


def read_clip(options):
    """Return each frame with its detections and time, the ground truth in the same pixels, and the frame rate."""
    from jsk_dl_perception.metrics.tracks import TrackRows
    from support import mot

    truth = mot.track_rows(mot.read_rows(options.truth))
    clip = []
    parts = []
    with open_detector(options) as detector:
        for picture in read_frames(*find_sources([options.video])):
            pixels = picture.pixels
            numbers, track_ids, boxes = (column[truth.frames == picture.index + 1] for column in truth)
            visible = slice(None)
            if options.swing:
                radius = SWING_TRAVEL / 2
                left = round(radius * (1 + np.sin(picture.index * options.swing / radius)))
                width = pixels.shape[1] - SWING_TRAVEL
                pixels = np.ascontiguousarray(pixels[:, left : left + width])
                boxes, visible = crop_boxes(boxes, left, width)
            parts.append((numbers[visible], track_ids[visible], boxes[visible]))
            clip.append((pixels, detector.detect(pixels), picture.index / picture.rate))
    return clip, TrackRows(*map(np.concatenate, zip(*parts, strict=True))), picture.rate


def score_once(clip, truth, follow, seed):
    """Return HOTA, IDF1, MOTA, the number of ids, and the share of the published boxes that have one."""
    from jsk_dl_perception.metrics.tracks import TrackRows, score_tracks

    random = np.random.default_rng(seed)
    parts = []
    for number, (pixels, found, seconds) in enumerate(clip, 1):
        noisy = replace(found, boxes=np.float32(random.normal(found.boxes, 0.5)))
        boxes, box_scores, track_ids = follow((pixels, noisy, seconds))
        kept = (track_ids > 0) & (box_scores > SCORE_THRESH)
        parts.append((np.full(kept.sum(), number), track_ids[kept], boxes[kept]))
    tracks = TrackRows(*map(np.concatenate, zip(*parts, strict=True)))
    result = score_tracks(truth, tracks)
    published = sum((found.scores > SCORE_THRESH).sum() for _, found, _ in clip)
    return result.hota, result.idf1, result.mota, len(set(tracks.track_ids)), len(tracks.boxes) / published


def scores(options):
    clip, truth, rate = read_clip(options)
    for name, start in TRACKERS.items():
        runs = np.array([score_once(clip, truth, start(rate), seed) for seed in range(options.seeds)])
        hota, idf1, mota, ids, share = runs.mean(axis=0)
        print(
            f"{name:<27} HOTA {hota:.3f}  IDF1 {idf1:.3f} ({runs[:, 1].min():.3f} to {runs[:, 1].max():.3f})  "
            f"MOTA {mota:.3f}  {ids:.0f} ids  {share:.0%} of the boxes have one",
            flush=True,
        )


def speed(options):
    with open_detector(options) as detector:
        pictures = frames_720p(options.video, 340)
        clip = [(pixels, detector.detect(pixels), index / 14) for index, pixels in enumerate(pictures)]
    # The first turn, which warms up, takes the last frames.
    clip = clip[20:] + clip[:20]
    times = take_turns({"ours": ours(14), "BoT-SORT": theirs(14)}, clip, len(clip) - 20)
    for name, measured in times.items():
        median, p99 = np.percentile(measured, [50, 99])
        print(f"{name:<9} median {median:6.2f} ms   mean {np.mean(measured):6.2f} ms   p99 {p99:6.2f} ms")


def walkers(count, frames):
    """Yield objects that cross each other's paths in a 720p frame. Together they cover about half of it."""
    random = np.random.default_rng(0)
    size = np.array([1, 2]) * np.sqrt(1280 * 720 / count / 4)
    starts = random.uniform(0, 1, (count, 2)) * ((1280, 720) - size)
    speeds = random.normal(0, size[0], (count, 2))
    pixels = np.zeros((720, 1280, 3), np.uint8)
    for seconds in np.arange(frames) / 30:
        corners = starts + speeds * seconds
        boxes = np.float32(random.normal(np.hstack([corners, corners + size]), size[0] / 40))
        yield pixels, Detections(boxes, np.full(count, 0.9, "f4"), np.zeros(count, "i4"), ["person"] * count), seconds


def crowd(_):
    for count in (50, 500, 5000):
        frames = list(walkers(count, 30))
        median = np.median(milliseconds(ours(30), frames))
        tracemalloc.start()
        milliseconds(ours(30), frames)
        print(f"{count:>5} objects   median {median:6.2f} ms   {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB")
        tracemalloc.stop()


def main():
    cases = {case.__name__: case for case in (scores, speed, crowd)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    for name in ("model", "video", "truth"):
        parser.add_argument(name, nargs="?")
    parser.add_argument("--swing", type=float, default=0)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    cases[options.case](options)


if __name__ == "__main__":
    main()
