from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detections, InputError, Tracker
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.masks import PackedMasks
from jsk_dl_perception.processor import FrameProcessor, TimedFrame
from jsk_dl_perception.settings import ProcessorSettings, TrackingSettings
from jsk_dl_perception.tracking.kalman import KalmanFilter
from support.spotter import BGR


def thing(left, score=0.9, label="cup", colour="red", top=100):
    return (left, top, left + 40, top + 80), score, label, colour


def show(tracker, seconds, *things, size=(640, 480), sequence=None, **settings):
    """The ids of the things that are reported."""
    pixels = np.zeros((*size[::-1], 3), np.uint8)
    for (left, top, right, bottom), _, _, colour in things:
        pixels[int(top) : int(bottom), int(left) : int(right)] = BGR[colour]
    boxes, scores, labels = ([each[column] for each in things] for column in range(3))
    found = Detections(np.float32(boxes).reshape(-1, 4), np.float32(scores), np.zeros(len(things), "i4"), labels)
    tracker.settings = TrackingSettings.parse(settings)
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
    assert show(tracker, 0, thing(100), thing(400, 0.5)) == show(tracker, 0.1, thing(100), thing(400, 0.5)) == [1, -1]
    assert [show(tracker, step / 10, thing(100, 0.15), **slow) for step in range(2, 9)] == [[]] * 7
    assert show(tracker, 0.9, thing(100, 0.3), **slow) == [1]
    assert [show(tracker, step / 10, thing(100, 0.05), **slow) for step in range(10, 15)] == [[]] * 5
    assert show(tracker, 1.5, thing(100), thing(400, 0.5), track_thresh=0.4, **slow) == [2, 3]


def test_a_box_that_is_seen_once_leaves_no_track():
    tracker = Tracker()
    assert [show(tracker, 0, thing(100)), show(tracker, 0.1), show(tracker, 0.2, thing(100))] == [[1], [], [2]]


def test_an_id_never_changes_its_class():
    tracker = Tracker()
    assert show(tracker, 0, thing(100)) == show(tracker, 0.1, thing(100)) == [1]
    assert show(tracker, 0.2, thing(100, label="bowl")) == [2]
    assert show(tracker, 0.3, thing(100, label="bowl"), thing(100)) == [2, 1]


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
    with pytest.raises(InputError, match=r"track_thresh must be a number from 0\.1 to 1"):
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
    detector = SimpleNamespace(
        detection_params=lambda *_: DetectionParams(0.25, 0.5, 100), detect_frame=lambda *_: found
    )
    processor = FrameProcessor(detector, ProcessorSettings.parse({"track": True}))
    tracked = processor.process(TimedFrame(Frame(np.zeros((16, 64, 3), np.uint8), "bgr8")))
    assert tracked.track_id_list() == [1, 2]
    for name in ("masks", "keypoints", "oriented_boxes"):
        assert np.array_equal(getattr(tracked, name), getattr(found, name)[[0, 2]])
