import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detections, InputError, Tracker
from jsk_dl_perception.boxes import area, pairwise_iou
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.masks import PackedMasks
from jsk_dl_perception.processor import FrameProcessor, TimedFrame
from jsk_dl_perception.settings import USUAL_THRESHOLDS, ModelThresholds, ProcessorSettings
from jsk_dl_perception.tracking.kalman import KalmanFilter
from jsk_dl_perception.tracking.overlaps import overlapping_pairs
from support.spotter import BGR

NAMES = ["cup", "bottle", "vase"]
BLACK = np.zeros((480, 640, 3), np.uint8)


def thing(left, score=0.9, label="cup", colour="red", top=100):
    return (left, top, left + 40, top + 80), score, label, colour


def show(tracker, seconds, *things, size=(640, 480), sequence=None, **settings):
    """The ids of the things that are reported."""
    pixels = np.zeros((*size[::-1], 3), np.uint8)
    for (left, top, right, bottom), _, _, colour in things:
        pixels[int(top) : int(bottom), int(left) : int(right)] = BGR[colour]
    boxes, scores, labels = ([each[column] for each in things] for column in range(3))
    found = Detections(np.float32(boxes).reshape(-1, 4), np.float32(scores), np.zeros(len(things), "i4"), labels)
    tracker.settings = ProcessorSettings.parse(settings)
    tracked = tracker.update(found, pixels, seconds, sequence=sequence)
    assert tracked.boxes.tolist() == found.boxes.tolist()
    return tracked[tracked.scores > 0.25].track_ids.tolist()


@pytest.mark.parametrize("rate", [1, 5, 30, 200])
def test_tracks_age_in_seconds_and_not_in_frames(rate):
    tracker = Tracker()
    for begin, track in ((0, 1), (2.9, 1), (13.9, 2)):
        assert {show(tracker, begin + step / rate, thing(100))[0] for step in range(rate + 1)} == {track}
        for step in range(1, int(1.5 * rate)):
            assert show(tracker, begin + 1 + step / rate) == []


def test_a_model_whose_scores_run_lower_is_tracked_alike_with_its_own_thresholds():
    def tracks(scale, thresholds):
        random = np.random.default_rng(0)
        tracker = Tracker()
        found_by_frame = []
        for step in range(60):
            lefts = np.arange(8) * 35 + step * np.array([3, -1] * 4) + random.normal(70, 4, 8)
            boxes = np.float32([[left, 100, left + 40, 180] for left in lefts])
            scores = np.float32(random.normal(np.linspace(0.8, 0.15, 8), 0.1).clip(0.01, 1) * scale)
            class_ids = random.choice(np.int32([0, 0, 1]), 8)
            found = Detections(boxes, scores, class_ids, [NAMES[each] for each in class_ids], thresholds=thresholds)
            tracked = tracker.update(found[found.scores > 0], BLACK, step / 10)
            found_by_frame.append((tracked.track_ids.tolist(), tracked.labels))
        return found_by_frame

    usual = tracks(1, USUAL_THRESHOLDS)
    assert tracks(1 / 4, ModelThresholds(score=0.25 / 4, track=0.7 / 4)) == usual != tracks(1 / 4, USUAL_THRESHOLDS)


def test_a_moving_object_is_found_again_after_dropped_frames():
    tracker = Tracker()
    times = [*np.arange(15) / 30, 1.5, 1.53, 2.5]
    assert [show(tracker, seconds, thing(200 * seconds)) for seconds in times] == [[1]] * len(times)


def test_a_late_frame_keeps_the_tracks_and_a_new_sequence_or_size_ends_them():
    tracker = Tracker()
    assert [show(tracker, seconds, thing(100)) for seconds in (5, 5.03, 5.01, 5.06)] == [[1]] * 4
    assert show(tracker, 5.1, thing(100), sequence="next") == [2]
    assert show(tracker, 5.2, thing(100), sequence="next", size=(320, 240)) == [3]


def test_a_weak_box_carries_a_track_but_starts_none_and_is_not_reported():
    tracker = Tracker()
    slow = {"track_timeout": 0.25}
    for step in range(-40, 2):
        assert show(tracker, step / 10, thing(100), thing(400, 0.5), track_thresh=0.7) == [1, -1]
    assert [show(tracker, step / 10, thing(100, 0.15), **slow) for step in range(2, 9)] == [[]] * 7
    assert show(tracker, 0.9, thing(100, 0.3), **slow) == [1]
    assert [show(tracker, step / 10, thing(100, 0.05), **slow) for step in range(10, 15)] == [[]] * 5
    assert show(tracker, 1.5, thing(100), thing(400, 0.5), track_thresh=0.4, **slow) == [2, 3]


def test_a_box_that_is_seen_once_leaves_no_track():
    tracker = Tracker()
    assert [show(tracker, 0, thing(100)), show(tracker, 0.1), show(tracker, 0.2, thing(100))] == [[1], [], [2]]


@pytest.mark.parametrize(
    ("scores", "frames"), [((0.3, 0.3), 3), ((0.6, 0.55), 3), ((0.5, 0.44), 6), ((0.26, 0.45), 30)]
)
def test_without_track_thresh_a_box_that_is_published_steadily_gets_an_id(scores, frames):
    tracker = Tracker()
    ids = [show(tracker, n / 10, thing(100), thing(400, scores[n % 2]), thing(250, 0.2)) for n in range(40)]
    assert ids == [[1, -1]] * (frames - 1) + [[1, 2]] * (41 - frames)


def test_that_follows_score_thresh():
    tracker = Tracker()
    tracker.settings = ProcessorSettings(score_thresh=0.05)
    ids = [tracker.update(found_at(100, scores=[0.07]), BLACK, n / 10).track_ids[0] for n in range(4)]
    assert ids == [-1, -1, 1, 1]


def named(*things):
    """Return detections of (left, label, score)."""
    lefts, labels, scores = map(list, zip(*things, strict=True))
    return replace(found_at(*lefts, scores=scores), labels=labels, class_ids=np.int32([NAMES.index(x) for x in labels]))


def processor_of(found, **settings):
    """Return a processor that tracks, and whose detector always finds the same."""
    detector = SimpleNamespace(
        detection_params=lambda *_: DetectionParams(0.25, 0.5, 100),
        detect_frame=lambda *_: found,
        label_names=NAMES,
        model_info=SimpleNamespace(thresholds=USUAL_THRESHOLDS),
    )
    return FrameProcessor(detector, ProcessorSettings(track=True, **settings))


def summary(found):
    assert [NAMES[class_id] for class_id in found.class_ids] == found.labels
    return list(zip(found.track_ids.tolist(), found.labels, strict=True))


def test_a_bottle_that_is_now_and_then_called_a_vase_is_one_bottle():
    tracker = Tracker()
    calls = ["vase", "bottle", "bottle", "bottle", *["vase", "bottle"] * 10, "vase", "vase"]
    results = [summary(tracker.update(named((100, call, 0.8)), BLACK, n / 10)) for n, call in enumerate(calls)]
    assert results == [[(1, "vase")]] * 3 + [[(1, "bottle")]] * 23


def test_a_bottle_that_is_also_called_a_vase_is_one_track_and_is_published_once():
    frames = [
        named((100, "bottle", 0.9), (101, "vase", 0.8), (115, "cup", 0.75)),
        named((101, "vase", 0.9), (100, "bottle", 0.8), (115, "cup", 0.75)),
        named((101, "vase", 0.9), (115, "cup", 0.75), (100, "bottle", 0.15)),
    ]
    tracker = Tracker()
    assert [summary(tracker.update(found, BLACK, n / 10)) for n, found in enumerate(frames)] == [
        [(1, "bottle"), (-1, "vase"), (2, "cup")],
        [(-1, "vase"), (1, "bottle"), (2, "cup")],
        [(1, "bottle"), (2, "cup"), (-1, "bottle")],
    ]
    once = processor_of(None)
    assert [summary(once.track(found, TimedFrame(Frame(BLACK, "bgr8")))) for found in frames] == [
        [(1, "bottle"), (2, "cup")]
    ] * 3
    assert len(processor_of(None, multi_label=True).track(frames[0], TimedFrame(Frame(BLACK, "bgr8")))) == 3


def test_another_thing_in_the_same_place_is_another_track():
    tracker = Tracker()
    assert show(tracker, 0, thing(100)) == show(tracker, 0.1, thing(100)) == [1]
    assert show(tracker, 0.2, thing(100, label="bowl", colour="blue")) == [2]


def test_a_track_never_reports_a_class_that_the_new_model_lacks():
    tracker = Tracker()
    for seconds in (0, 0.1):
        tracker.update(named((100, "bottle", 0.9)), BLACK, seconds)
    tracker.configure(tracker.settings, ["cup"])
    tracked = tracker.update(found_at(100), BLACK, 0.2)
    assert (tracked.track_ids.tolist(), tracked.labels, tracked.class_ids.tolist()) == ([1], ["cup"], [0])


def test_two_that_look_alike_cross_by_their_speeds():
    tracker = Tracker()
    assert {tuple(show(tracker, n / 15, thing(100 + 9 * n), thing(400 - 9 * n, top=104))) for n in range(35)} == {
        (1, 2)
    }


def test_two_that_change_places_unseen_are_told_apart_by_colour():
    tracker = Tracker()
    for seconds in (0, 0.1, 0.2):
        assert show(tracker, seconds, thing(100), thing(130, colour="blue")) == [1, 2]
    assert show(tracker, 1, thing(130), thing(100, colour="blue")) == [1, 2]


def test_a_crowd_keeps_its_ids_in_any_order():
    tracker = Tracker()
    generator = np.random.default_rng(0)
    known = {}
    for step in range(30):
        order = generator.permutation(50).tolist()
        things = [thing(n % 10 * 45 + 4 * step + generator.normal() + 9, top=n // 10 * 90) for n in order]
        ids = dict(zip(order, show(tracker, step / 30, *things), strict=True))
        assert ids == (known := known or ids) and len(set(ids.values())) == 50


def test_a_12_bit_camera_tells_colours_apart_too():
    tracker = Tracker()
    for seconds, lefts in ((0, (100, 130)), (0.1, (100, 130)), (1, (130, 100))):
        pixels = np.zeros((480, 640, 3), np.uint16)
        pixels[100:180, lefts[0] + 10 : lefts[0] + 30, 2] = pixels[100:180, lefts[1] + 10 : lefts[1] + 30, 0] = 4000
        assert tracker.update(found_at(*lefts), pixels, seconds).track_ids.tolist() == [1, 2]


def test_5000_objects_keep_their_ids_without_a_matrix_of_all_pairs():
    generator = np.random.default_rng(0)
    corners = np.stack(np.divmod(np.arange(5000), 50), axis=1) * (12.0, 14.0) + 10
    pixels = np.zeros((720, 1280, 3), np.uint8)
    tracker = Tracker()
    tracemalloc.start()
    for step in range(4):
        boxes = np.hstack([corners, corners + 14]) + step + generator.normal(0, 0.3, (5000, 4))
        found = Detections(np.float32(boxes), np.full(5000, 0.9, "f4"), np.zeros(5000, "i4"), ["cup"] * 5000)
        assert tracker.update(found, pixels, step / 30).track_ids.tolist() == list(range(1, 5001))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5000 * 5000 * np.float16().itemsize


@pytest.mark.parametrize("seed", range(4))
def test_the_pairs_that_overlap_are_those_that_comparing_all_finds(seed):
    generator = np.random.default_rng(seed)
    corners = generator.integers(-50, 600, (700, 2))
    sizes = generator.integers(0, 40, (700, 2)) * generator.choice([1, 1, 1, 20], (700, 2))
    first, second = np.split(np.hstack([corners, corners + sizes]) * (1.0, 0.37)[seed % 2], [300])
    rows, columns = overlapping_pairs(first, second)
    have_area = (area(first)[rows] > 0) & (area(second)[columns] > 0)
    pairs = sorted(np.stack([rows, columns], axis=1)[have_area].tolist())
    assert pairs == np.argwhere(pairwise_iou(first, second) > 0).tolist()


def test_the_filter_is_opencvs_kalman_filter():
    ours = KalmanFilter()
    theirs = cv2.KalmanFilter(2, 1, type=cv2.CV_64F)
    generator = np.random.default_rng(0)
    ours.add(np.array([[-5.0, 0, 5, 10]]))
    theirs.measurementMatrix = np.array([[1.0, 0]])
    theirs.measurementNoiseCov = np.array([[0.25]])
    theirs.errorCovPost = np.diag([1, 18.75**2])
    for step, x in zip(generator.uniform(0.01, 0.5, 20), generator.normal(0, 9, 20), strict=True):
        theirs.transitionMatrix = np.array([[1, step], [0, 1]])
        drift = 30 * 1.875**2 * np.array([[step**3 / 3, step**2 / 2], [step**2 / 2, step]])
        theirs.processNoiseCov = drift + np.diag([7.5 * step, 0])
        ours.predict(step)
        assert ours.boxes[0, 0] + 5 == pytest.approx(theirs.predict()[0, 0])
        ours.correct(np.array([0]), np.array([[x - 5, 0, x + 5, 10]]), np.zeros(1))
        theirs.correct(np.array([[x]]))


def found_at(*lefts, scores=None):
    boxes = np.float32([[left, 100, left + 40, 180] for left in lefts]).reshape(-1, 4)
    return Detections(boxes, np.float32(scores or [0.9] * len(lefts)), np.zeros(len(lefts), "i4"), ["cup"] * len(lefts))


@pytest.mark.parametrize(
    "pixels",
    [
        np.zeros((480, 640), np.uint8),
        np.zeros((480, 640, 2), np.uint8),
        np.zeros((480, 640, 4), np.uint16),
        np.zeros((480, 640, 3), np.uint8)[..., ::-1],
    ],
)
def test_detections_in_any_order_are_tracked_in_any_cameras_frames(pixels):
    tracker = Tracker(track_thresh=0.5)
    first = tracker.update(found_at(0, 100, 200, scores=[0.05, 0.6, 0.9]), pixels, 0)
    second = tracker.update(found_at(202, 2, 102, scores=[0.9, 0.05, 0.6]), pixels, 0.1)
    assert first.track_ids.tolist() == [-1, 1, 2]
    assert second.track_ids.tolist() == [2, -1, 1]
    assert tracker.update(found_at(), pixels, 0.2).track_ids.shape == (0,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pixels": None}, "must be a NumPy array, not NoneType"),
        ({"pixels": np.zeros((480, 640, 3))}, "must be uint8 or uint16"),
        ({"pixels": np.zeros((3, 480, 640), np.uint8)}, r"not uint8 \[3, 480, 640\]"),
        ({"pixels": np.zeros((0, 0, 3), np.uint8)}, "0x0"),
        ({"seconds": float("nan")}, "seconds must be a finite number"),
        ({"found": found_at(np.nan)}, "not finite"),
    ],
)
def test_bad_input_is_refused_and_spares_the_tracks(change, message):
    tracker = Tracker()
    good = {"found": found_at(100), "pixels": np.zeros((480, 640, 3), np.uint8), "seconds": 0}
    tracker.update(**good)
    with pytest.raises(InputError, match=message):
        tracker.update(**good | change)
    assert tracker.update(**good).track_ids.tolist() == [1]


def test_a_bad_setting_is_refused():
    with pytest.raises(InputError, match=r"track_thresh must be a number from 0 to 1"):
        Tracker(track_thresh=7)


def test_masks_keypoints_and_oriented_boxes_stay_with_their_objects():
    boxes = np.float32([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]])
    found = Detections(
        boxes,
        np.float32([0.9, 0.15, 0.8]),
        np.zeros(3, np.int32),
        ["cup"] * 3,
        packed_masks=PackedMasks.from_crops(
            (64, 16), [(20 * index, 0, np.tri(10, k=index, dtype=bool)) for index in range(3)]
        ),
        keypoints=np.arange(18, dtype=np.float32).reshape(3, 2, 3),
        oriented_boxes=np.arange(15, dtype=np.float32).reshape(3, 5),
    )
    tracked = processor_of(found).process(TimedFrame(Frame(np.zeros((16, 64, 3), np.uint8), "bgr8")))
    assert tracked.track_id_list() == [1, 2]
    for name in ("masks", "keypoints", "oriented_boxes"):
        assert np.array_equal(getattr(tracked, name), getattr(found, name)[[0, 2]])
