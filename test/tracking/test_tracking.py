import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detections
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.settings import NODE
from jsk_dl_perception.tracking.kalman import KalmanFilter
from jsk_dl_perception.tracking.tracker import Tracker
from support.spotter import BGR

DEFAULTS = {name: setting.default for name, setting in NODE.items()}


def thing(left, score=0.9, label="cup", colour="red", top=100):
    return (left, top, left + 40, top + 80), score, label, colour


def show(tracker, seconds, *things, size=(640, 480), sequence=None, **settings):
    """The ids of the things that are reported. They must be given best first."""
    pixels = np.zeros((*size[::-1], 3), np.uint8)
    for (left, top, right, bottom), _, _, colour in things:
        pixels[int(top) : int(bottom), int(left) : int(right)] = BGR[colour]
    boxes, scores, labels = ([each[column] for each in things] for column in range(3))
    found = Detections(np.float32(boxes).reshape(-1, 4), np.float32(scores), np.zeros(len(things), "i4"), labels)
    kept, ids = tracker.follow(Frame(pixels, "bgr8"), found, seconds, DEFAULTS | settings, sequence)
    assert kept.boxes.tolist() == found.boxes[: len(ids)].tolist()
    return ids


@pytest.mark.parametrize("rate", [1, 5, 30, 200])
def test_tracks_age_in_seconds_and_not_in_frames(rate):
    tracker = Tracker()
    for begin, track in ((0, 1), (2.9, 1), (13.9, 2)):
        assert {show(tracker, begin + step / rate, thing(100))[0] for step in range(rate + 1)} == {track}
        for step in range(1, int(1.5 * rate)):
            assert show(tracker, begin + 1 + step / rate) == []


def test_a_moving_object_is_found_again_after_dropped_frames():
    tracker, times = Tracker(), [*np.arange(15) / 30, 1.5, 1.53, 2.5]
    assert [show(tracker, seconds, thing(200 * seconds)) for seconds in times] == [[1]] * len(times)


def test_a_late_frame_keeps_the_tracks_and_a_new_sequence_or_size_ends_them():
    tracker = Tracker()
    assert [show(tracker, seconds, thing(100)) for seconds in (5, 5.03, 5.01, 5.06)] == [[1]] * 4
    assert show(tracker, 5.1, thing(100), sequence="next") == [2]
    assert show(tracker, 5.2, thing(100), sequence="next", size=(320, 240)) == [3]


def test_a_weak_box_carries_a_track_but_starts_none_and_is_not_reported():
    tracker, slow = Tracker(), {"track_timeout": 0.25}
    assert show(tracker, 0, thing(100), thing(400, 0.5)) == show(tracker, 0.1, thing(100), thing(400, 0.5)) == [1, 0]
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
    tracker, generator, known = Tracker(), np.random.default_rng(0), {}
    for step in range(30):
        order = generator.permutation(50).tolist()
        things = [thing(n % 10 * 45 + 4 * step + generator.normal() + 9, top=n // 10 * 90) for n in order]
        ids = dict(zip(order, show(tracker, step / 30, *things), strict=True))
        assert ids == (known := known or ids) and len(set(ids.values())) == 50


def test_the_filter_is_opencvs_kalman_filter():
    ours, theirs, generator = KalmanFilter(), cv2.KalmanFilter(2, 1, type=cv2.CV_64F), np.random.default_rng(0)
    ours.add(np.array([[-5.0, 0, 5, 10]]))
    theirs.measurementMatrix, theirs.measurementNoiseCov = np.array([[1.0, 0]]), np.array([[0.25]])
    theirs.errorCovPost = np.diag([1, 18.75**2])
    for step, x in zip(generator.uniform(0.01, 0.5, 20), generator.normal(0, 9, 20), strict=True):
        theirs.transitionMatrix = np.array([[1, step], [0, 1]])
        drift = 30 * 1.875**2 * np.array([[step**3 / 3, step**2 / 2], [step**2 / 2, step]])
        theirs.processNoiseCov = drift + np.diag([7.5 * step, 0])
        ours.advance(step)
        assert ours.boxes[0, 0] + 5 == pytest.approx(theirs.predict()[0, 0])
        ours.correct(np.array([0]), np.array([[x - 5, 0, x + 5, 10]]), np.zeros(1))
        theirs.correct(np.array([[x]]))
